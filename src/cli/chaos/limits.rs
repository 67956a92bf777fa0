//! What a run on real processes cannot do, in words.

use super::parts;
use crate::sim::{
    Scenario,
    plan::{Effect, Plan, Request},
    scenario::WORKLOADS,
};

/// The checks that need to see each message inside its actor.
pub(super) const UNSEEN: [&str; 3] = ["one_activation", "sender_order", "honest_answers"];

/// Takes out of `plan` the faults that cannot be injected, and says all that the run falls short of.
pub(super) fn apply(scenario: &Scenario, plan: &mut Plan) -> Vec<String> {
    let mut limits = Vec::new();
    plan.faults.retain(|fault| {
        let (is_kept, verb, why) = match fault.effect {
            Effect::ClockSkew(_) | Effect::ClockDrift(_) => {
                (false, "not", "the processes share this machine's clock")
            }
            Effect::SlowDisk(_)
            | Effect::HungDisk
            | Effect::SlowReads(_)
            | Effect::FailedSync
            | Effect::Damage(_) => (false, "not", "the processes use this machine's disk as it is"),
            Effect::RollBack | Effect::SlowSnapshots(_) => {
                (false, "not", "only the simulator has it")
            }
            Effect::Wipe if fault.once_ready => {
                (false, "not", "only the simulator waits until all nodes are ready")
            }
            Effect::PowerLoss => {
                (true, "partly", "the nodes die in silence, but their unsynced writes survive")
            }
            Effect::Crash
            | Effect::Stop
            | Effect::Wipe
            | Effect::Pause
            | Effect::Join
            | Effect::Drain
            | Effect::Cut
            | Effect::Delay(_)
            | Effect::Loss(_)
            | Effect::Reorder(_)
            | Effect::Panic => return true,
        };
        limits.push(format!("{verb} injected: {fault}, at {:?}: {why}", fault.from));
        is_kept
    });
    plan.operations.retain(|operation| match &operation.request {
        Request::Custom { workload, .. } => is_played(workload),
        _ => true,
    });
    for kind in scenario.spec.workloads.iter().map(|workload| &*workload.kind) {
        let (verb, why) = match kind {
            parts::CACHE => ("partly", "no loader runs, and staleness is not checked"),
            parts::SAGAS => ("partly", "the orders get no signal, and only their ends are checked"),
            _ if is_played(kind) => continue,
            _ => ("not", "only the simulator has it"),
        };
        limits.push(format!("{verb} played: the workload {kind}: {why}"));
    }
    if scenario.spec.workloads.iter().any(|workload| workload.kind == "room") {
        let names = UNSEEN.join(", ");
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
    WORKLOADS.contains(&kind) || [parts::CACHE, parts::SAGAS].contains(&kind)
}
