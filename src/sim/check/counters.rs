//! The calls to each durable counter, and the check that every write counts exactly once.

use std::{collections::BTreeMap, time::Duration};

use super::CheckResult;
use crate::sim::{
    history::{CallOutcome, CallRecord},
    plan::OperationKind,
};

#[derive(Default)]
pub(super) struct Counter {
    pub(super) writes: BTreeMap<u64, Write>,
    pub(super) reads: Vec<Read>,
}

/// All attempts under one idempotency key, apart from those that were refused.
pub(super) struct Write {
    pub(super) n: u64,
    pub(super) began: Duration,
    /// When each came and what it said, earliest first. None: it may or may not have counted.
    pub(super) answers: Vec<(Duration, u64)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Read {
    pub(super) began: Duration,
    pub(super) ended: Duration,
    pub(super) value: u64,
}

pub(super) fn by_key(calls: &[CallRecord]) -> BTreeMap<usize, Counter> {
    let mut counters = BTreeMap::<_, Counter>::new();
    for &CallRecord { operation, key, ref kind, began, ended, answer, .. } in calls {
        match (kind, answer) {
            (&OperationKind::Add { n, .. }, CallOutcome::Value(_) | CallOutcome::Unknown) => {
                let write = counters.entry(key).or_default().writes.entry(operation);
                let write = write.or_insert(Write { n, began, answers: Vec::new() });
                write.began = write.began.min(began);
                if let CallOutcome::Value(value) = answer {
                    let place = write.answers.partition_point(|&it| it < (ended, value));
                    write.answers.insert(place, (ended, value));
                }
            }
            (OperationKind::Get, CallOutcome::Value(value)) => {
                counters.entry(key).or_default().reads.push(Read { began, ended, value });
            }
            _ => {}
        }
    }
    counters
}

/// A repeated write gets its first answer, and the last read shows the sum of the writes.
pub(super) fn writes_once(counters: &BTreeMap<usize, Counter>) -> CheckResult {
    let mut acknowledged = 0;
    for (key, Counter { writes, reads }) in counters {
        for (operation, write) in writes {
            if let Some([(_, first), (at, second)]) =
                write.answers.array_windows().find(|[one, other]| one.1 != other.1)
            {
                return Err(format!(
                    "counter {key}: write {operation} was answered {first}, and at {at:?} {second}"
                ));
            }
        }
        let Some(last) = reads.iter().max_by_key(|read| read.began) else {
            return Err(format!("counter {key} was written, and could never be read"));
        };
        let is_before = |write: &&Write| write.answers.first().is_some_and(|it| it.0 < last.began);
        let least: u64 = writes.values().filter(is_before).map(|write| write.n).sum();
        let most: u64 = writes.values().filter(|it| it.began <= last.ended).map(|it| it.n).sum();
        let value = last.value;
        if value < least {
            return Err(format!("counter {key} ends at {value}, but {least} was acknowledged"));
        }
        if value > most {
            return Err(format!("counter {key} ends at {value}, but only {most} was added"));
        }
        acknowledged += writes.values().filter(is_before).count();
    }
    match acknowledged {
        0 => Err("no write was acknowledged".into()),
        _ => Ok(format!("{acknowledged} acknowledged writes, none lost or doubled")),
    }
}
