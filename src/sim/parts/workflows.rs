//! Workloads and checks for workflows.

use super::{Part, Simulation, Spec};

pub(super) const PART: Part = Part { workloads: &[], scenarios: files![], equip };

fn equip(simulation: Simulation, _: &Spec) -> Simulation {
    simulation
}
