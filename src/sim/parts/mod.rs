//! The workloads, checks and scenarios of the library's parts. They use what an application's own
//! would use.

mod architect;
mod cache;
mod jobs;
mod pipelines;
mod resources;
mod routing;
mod workflows;

use super::{Simulation, scenario::Spec};

pub(super) const ALL: [Part; 7] = [
    resources::PART,
    architect::PART,
    cache::PART,
    jobs::PART,
    pipelines::PART,
    routing::PART,
    workflows::PART,
];

pub(super) struct Part {
    pub(super) workloads: &'static [&'static str],
    /// The name and the text of each file.
    pub(super) scenarios: &'static [(&'static str, &'static str)],
    /// Adds the workloads, with the actors and checks that they need, for one run.
    equip: fn(Simulation, &Spec) -> Simulation,
}

/// With each part whose workloads the scenario names, unless the application has its own of that name.
pub(super) fn equip(simulation: &Simulation, spec: &Spec) -> Simulation {
    let kinds = spec.workloads.iter().map(|workload| &*workload.kind);
    let kinds: Vec<_> = kinds.filter(|kind| !simulation.workloads.contains_key(*kind)).collect();
    let used = ALL.iter().filter(|part| part.workloads.iter().any(|kind| kinds.contains(kind)));
    used.fold(simulation.clone(), |simulation, part| (part.equip)(simulation, spec))
}
