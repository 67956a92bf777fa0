//! The check `majority_within`: which nodes must take writes while links are cut, and which must not.

use std::{collections::BTreeSet, time::Duration};

use super::CheckResult;
use crate::sim::{
    history::CallRecord,
    names::node_name,
    plan::{Fault, FaultEffect, OperationKind, RunPlan},
};

/// A write that begins this near the end of a cut may fairly be answered after it.
const MARGIN: Duration = Duration::from_secs(1);

/// From `limit` into each cut until its end, a node that reaches a majority both ways takes every
/// write, and one that reaches no such node acknowledges none. Every node must hold every shard.
pub(super) fn check(
    plan: &RunPlan,
    calls: &[CallRecord],
    keys: usize,
    limit: Duration,
) -> CheckResult {
    let mut cuts = 0;
    let mut taken = 0;
    let mut withheld = 0;
    for cut in plan.faults.iter().filter(|fault| fault.effect == FaultEffect::Cut) {
        let (more_taken, more_withheld) = check_cut(plan, cut, calls, keys, limit)
            .map_err(|problem| format!("{cut}, at {:?}: {problem}", cut.from))?;
        cuts += 1;
        taken += more_taken;
        withheld += more_withheld;
    }
    match cuts {
        0 => Err("no link was cut".into()),
        _ => Ok(format!(
            "from {limit:?} into each of {cuts} cuts, a majority took all of {taken} writes, and a \
             minority none of {withheld}"
        )),
    }
}

/// Counts the writes that the majority took, and those that the minority withheld.
fn check_cut(
    plan: &RunPlan,
    cut: &Fault,
    calls: &[CallRecord],
    keys: usize,
    limit: Duration,
) -> Result<(usize, usize), String> {
    let overlaps = |it: &&Fault| *it != cut && it.from < cut.until && cut.from < it.until;
    if let Some(other) = plan.faults.iter().find(overlaps) {
        return Err(format!("it cannot be judged, because {other} overlaps it"));
    }
    let nodes = || 0..plan.founders;
    let talks = |a, b| !cut.links.contains(&(a, b)) && !cut.links.contains(&(b, a));
    let has_majority = |a| nodes().filter(|&b| talks(a, b)).count() > plan.founders / 2;
    let is_cut_off = |a| !nodes().any(|b| talks(a, b) && has_majority(b));

    let mut written = BTreeSet::new();
    let mut taken = 0;
    let mut withheld = 0;
    let writes = calls.iter().filter(|call| matches!(call.kind, OperationKind::Add { .. }));
    for call in writes.filter(|call| (cut.from + limit..cut.until).contains(&call.began)) {
        let &CallRecord { via, key, began, ended, answer, .. } = call;
        let name = node_name(via);
        let is_taken = answer.is_success() && ended < cut.until;
        if is_cut_off(via) {
            if is_taken {
                return Err(format!("{name} is cut off, yet acknowledged a write at {ended:.1?}"));
            }
            withheld += 1;
        } else if has_majority(via) && began + MARGIN < cut.until {
            if !is_taken {
                return Err(format!(
                    "{name} reaches a majority, yet did not take a write to counter {key} at \
                     {began:.1?}"
                ));
            }
            written.insert(key);
            taken += 1;
        }
    }
    let more = "make the cut longer or the rate higher";
    match (0..keys).find(|key| !written.contains(key)) {
        Some(key) if nodes().any(has_majority) => {
            Err(format!("the majority was given no write to counter {key}; {more}"))
        }
        _ if withheld == 0 && nodes().any(is_cut_off) => {
            Err(format!("the minority was given no write; {more}"))
        }
        _ => Ok((taken, withheld)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{Scenario, history::CallOutcome};

    /// One write through each of a, b and c, four seconds into the cut.
    fn judge(cut: &str, keys: usize, acknowledged: [bool; 3]) -> CheckResult {
        let text = format!("duration = '9s'\nfault = [{{at = '1s', nodes = ['a'], {cut}}}]");
        let plan = RunPlan::new(&Scenario::parse("test", &text, &[]).unwrap(), 1);
        let calls = [0, 1, 2].map(|via| CallRecord {
            operation: via as u64,
            via,
            key: 0,
            kind: OperationKind::Add { n: 1, repeat: false },
            began: Duration::from_secs(5),
            ended: Duration::from_secs(6),
            answer: if acknowledged[via] { CallOutcome::Value(1) } else { CallOutcome::Refused },
        });
        check(&plan, &calls, keys, Duration::from_secs(3))
    }

    #[test]
    fn exactly_those_who_reach_a_majority_both_ways_must_take_writes() {
        for (cut, right) in [
            ("kind = 'partition'", [false, true, true]),
            ("kind = 'one_way'", [false, true, true]),
            ("kind = 'cut_link', to = ['b']", [true; 3]),
        ] {
            for bits in 0..8 {
                let acknowledged = [0, 1, 2].map(|node| bits >> node & 1 == 1);
                assert_eq!(judge(cut, 1, acknowledged).is_ok(), acknowledged == right, "{cut}");
            }
            assert!(judge(cut, 2, right).unwrap_err().contains("no write to counter 1"));
        }
        assert!(judge("kind = 'partition', for = '2s'", 1, [false, true, true]).is_err());
    }
}
