//! The checkers: pure functions of a recorded history.

mod counters;
mod deliveries;
pub(super) mod health;
mod linearizable;
pub(crate) mod liveness;
mod majority;
mod result;
#[cfg(test)]
mod tests;

pub use self::result::Check;
pub(crate) use self::result::{CheckResult, Findings};
use super::{history::History, plan::RunPlan, scenario::Scenario};

/// Runs every checker that has something to judge in this scenario.
pub(crate) fn all(scenario: &Scenario, plan: &RunPlan, history: &History) -> Vec<Check> {
    let spec = &scenario.spec;
    let expect = &scenario.spec.expect;

    let mut checks = vec![Check::new("no_panic", no_panic(&history.failures))];
    if spec.has_workload("counter") {
        let counters = counters::by_key(&history.calls);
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
        checks.push(Check::new("answer_within", liveness::answer_within(&history.calls, limit.0)));
    }
    if !expect.decisions.is_empty() {
        let verdict = liveness::decisions(&history.decisions, &expect.decisions);
        checks.push(Check::new("decisions", verdict));
    }
    if let Some(limit) = expect.majority_within {
        let verdict = majority::check(plan, &history.calls, spec.most_keys("counter"), limit.0);
        checks.push(Check::new("majority_within", verdict));
    }
    checks.extend_from_slice(&history.checks);
    checks
}

fn no_panic(failures: &[String]) -> CheckResult {
    match failures {
        [] => Ok("no panic, and no node stopped by itself".into()),
        [only] => Err(only.clone()),
        [first, rest @ ..] => Err(format!("{first} (and {} more)", rest.len())),
    }
}
