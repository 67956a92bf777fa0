//! The workloads, checks and scenarios of the library's parts. They use what an application's own
//! would use.

mod architect;
mod cache;
mod jobs;
mod pipelines;
mod resources;
mod routing;
pub(crate) mod timers;
mod workflows;

use super::{Simulation, scenario::Spec};

pub(crate) const ALL: [Part; 8] = [
    resources::PART,
    architect::PART,
    cache::PART,
    jobs::PART,
    pipelines::PART,
    routing::PART,
    timers::PART,
    workflows::PART,
];

pub(crate) struct Part {
    pub(crate) workloads: &'static [&'static str],
    /// The name and the text of each file.
    pub(crate) scenarios: &'static [(&'static str, &'static str)],
    /// Adds the workloads, with the actors and checks that they need, for one run.
    equip: fn(Simulation, &Spec) -> Simulation,
}

/// With each part whose workloads the scenario names, unless the application has its own of that name.
pub(crate) fn equip(simulation: &Simulation, spec: &Spec) -> Simulation {
    let mut spec = spec.clone();
    spec.workloads.retain(|workload| !simulation.workloads.contains_key(&workload.kind));
    let used = ALL.iter().filter(|part| part.workloads.iter().any(|kind| spec.has_workload(kind)));
    let mut equipped = used.fold(simulation.clone(), |it, part| (part.equip)(it, &spec));
    // A part may add more workloads than the scenario names.
    equipped.workloads.extend(simulation.workloads.clone());
    equipped
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{Report, Scenario};

    fn play(simulation: &Simulation, kinds: [&str; 2]) -> Report {
        let workloads = kinds.map(|kind| format!("{{kind = '{kind}', rate = 20}}")).join(", ");
        let text = format!(
            "duration = '1s'\nworkload = [{workloads}]\ncluster.nodes = 1\n\
             settings.cluster.shards = 2\nexpect.recovery = '1s'"
        );
        simulation.run(&Scenario::parse("test", &text, &[]).unwrap(), 1)
    }

    #[test]
    fn an_applications_workload_is_not_replaced_by_a_part_that_has_its_name() {
        for [own, other] in [["queries", "hot_table"], ["database_write", "database_read"]] {
            let simulation = Simulation::default().workload(own, async |_, _| Err("never"));
            let report = play(&simulation, [own, other]).to_string();
            assert!(report.contains(&format!("no operation of the workload `{own}`")), "{report}");
        }
    }

    #[test]
    fn a_scenario_may_name_one_kind_of_workload_twice() {
        let report = play(&Simulation::default(), ["queries"; 2]);
        assert!(report.passed, "{report}");
    }
}
