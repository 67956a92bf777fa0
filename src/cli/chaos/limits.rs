//! What a run on real processes cannot do of a scenario, and how the report says so.

use super::workloads::{CACHE, SAGAS};
use crate::sim::{
    Scenario,
    plan::{FaultEffect, OperationKind, RunPlan},
    scenario::BASIC_WORKLOADS,
};

/// The checks that need to see each message inside its actor.
pub(super) const UNCHECKED: [&str; 3] = ["one_activation", "sender_order", "honest_answers"];

/// Takes out of `plan` the faults that cannot be injected, and says all that the run falls short of.
pub(super) fn apply(scenario: &Scenario, plan: &mut RunPlan) -> Vec<String> {
    let mut limits = Vec::new();
    plan.faults.retain(|fault| {
        let (is_kept, verb, why) = match fault.effect {
            FaultEffect::ClockSkew(_) | FaultEffect::ClockDrift(_) => {
                (false, "not", "the processes share this machine's clock")
            }
            FaultEffect::SlowDisk(_)
            | FaultEffect::HungDisk
            | FaultEffect::SlowReads(_)
            | FaultEffect::FailedSync
            | FaultEffect::Damage(_) => {
                (false, "not", "the processes use this machine's disk as it is")
            }
            FaultEffect::RollBack | FaultEffect::SlowSnapshots(_) => {
                (false, "not", "only the simulator has it")
            }
            FaultEffect::Wipe if fault.once_ready => {
                (false, "not", "only the simulator waits until all nodes are ready")
            }
            FaultEffect::PowerLoss => {
                (true, "partly", "the nodes die in silence, but their unsynced writes survive")
            }
            FaultEffect::Crash
            | FaultEffect::Stop
            | FaultEffect::Wipe
            | FaultEffect::Pause
            | FaultEffect::Join
            | FaultEffect::Drain
            | FaultEffect::Cut
            | FaultEffect::Delay(_)
            | FaultEffect::Loss(_)
            | FaultEffect::Reorder(_)
            | FaultEffect::Panic => return true,
        };
        limits.push(format!("{verb} injected: {fault}, at {:?}: {why}", fault.from));
        is_kept
    });
    plan.operations.retain(|operation| match &operation.kind {
        OperationKind::Custom { workload, .. } => is_played(workload),
        _ => true,
    });
    for kind in scenario.spec.workloads.iter().map(|workload| &*workload.kind) {
        let (verb, why) = match kind {
            CACHE => ("partly", "no loader runs, and staleness is not checked"),
            SAGAS => ("partly", "the orders get no signal, and only their ends are checked"),
            _ if is_played(kind) => continue,
            _ => ("not", "only the simulator has it"),
        };
        limits.push(format!("{verb} played: the workload {kind}: {why}"));
    }
    if scenario.spec.has_workload("room") {
        let names = UNCHECKED.join(", ");
        limits.push(format!("not checked: {names}: a client cannot see inside an actor"));
    }
    limits.push(
        "partly checked: convergence: the nodes must agree on a full placement, but it is not \
         compared with the ring's"
            .into(),
    );
    limits
}

fn is_played(kind: &str) -> bool {
    BASIC_WORKLOADS.contains(&kind) || [CACHE, SAGAS].contains(&kind)
}
