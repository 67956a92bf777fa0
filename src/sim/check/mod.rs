//! The checkers: pure functions of a recorded history.

mod counters;
mod deliveries;
pub(super) mod health;
mod linearizable;
pub(crate) mod liveness;
pub(super) mod majority;
#[cfg(test)]
mod tests;

use super::{history::History, report::Check, scenario::Scenario};

/// What was checked, or what is wrong.
pub(crate) type Verdict = Result<String, String>;

/// Runs every checker that has something to judge in this scenario.
pub(crate) fn all(scenario: &Scenario, history: &History) -> Vec<Check> {
    let spec = &scenario.spec;
    let expect = &scenario.spec.expect;

    let mut checks = vec![Check::new("no_panic", no_panic(&history.failures))];
    if spec.has_workload("counter") {
        let counters = counters::of(&history.calls);
        checks.push(Check::new("linearizable", linearizable::check(&counters)));
        checks.push(Check::new("writes_once", counters::writes_once(&counters)));
    }
    if spec.has_workload("room") {
        checks.push(Check::new("one_activation", deliveries::one_activation(&history.deliveries)));
        checks.push(Check::new("sender_order", deliveries::sender_order(&history.deliveries)));
        let verdict = deliveries::honest_answers(&history.calls, &history.deliveries);
        checks.push(Check::new("honest_answers", verdict));
    }
    if let Some(safety) = &history.safety {
        checks.push(Check::new("healthy_is_safe", health::healthy_is_safe(safety)));
        checks.push(Check::new("ready_is_safe", health::ready_is_safe(safety)));
    }
    checks.push(Check::new("progress", liveness::progress(history)));
    checks.push(Check::new("recovery", liveness::recovery(history, expect.recovery.0)));
    let replicas = spec.settings.cluster.replicas;
    let limit = expect.convergence.0;
    checks.push(Check::new("convergence", liveness::convergence(history, replicas, limit)));
    if let Some(limit) = expect.answer_within {
        checks.push(Check::new("answer_within", liveness::answers(&history.calls, limit.0)));
    }
    if !expect.decisions.is_empty() {
        let verdict = liveness::decisions(&history.decisions, &expect.decisions);
        checks.push(Check::new("decisions", verdict));
    }
    checks
}

fn no_panic(failures: &[String]) -> Verdict {
    match failures {
        [] => Ok("no panic, and no node stopped by itself".into()),
        [only] => Err(only.clone()),
        [first, rest @ ..] => Err(format!("{first} (and {} more)", rest.len())),
    }
}
