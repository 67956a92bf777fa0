//! What a careful client does with one operation: which node it asks, and when it asks again.
//!
//! It does no I/O. Each runner makes the calls in its own way, and says how they ended.

use std::time::Duration;

use super::{
    history::{CallOutcome, CallRecord},
    plan::{OperationKind, PlannedOperation},
};
use crate::actor::{Backoff, Retries};

pub(crate) struct Client {
    pub(crate) operation: PlannedOperation,
    retries: Retries,
}

impl Client {
    pub(crate) fn new(operation: PlannedOperation, backoff: Backoff) -> Self {
        Self { retries: backoff.retries(operation.id), operation }
    }

    /// Whether it goes on until it has an answer.
    pub(crate) fn is_persistent(&self) -> bool {
        self.operation.is_pinned || self.operation.kind.is_for_counter()
    }

    /// The record of an attempt that begins now. It names the node to ask, and has no outcome yet.
    pub(crate) fn begin_attempt(&self, running: &[usize], now: Duration) -> CallRecord {
        let PlannedOperation { id, via, is_pinned, key, ref kind, .. } = self.operation;
        CallRecord {
            operation: id,
            via: if is_pinned { via } else { pick_node(via, running) },
            key,
            kind: kind.clone(),
            began: now,
            ended: now,
            answer: CallOutcome::Unknown,
        }
    }

    /// The delay before the next attempt, or `None` if the operation is over.
    pub(crate) fn end_attempt(&mut self, answer: CallOutcome) -> Option<Duration> {
        let goes_on = match &mut self.operation.kind {
            OperationKind::Add { repeat, .. } if answer.is_success() => std::mem::take(repeat),
            _ => !answer.is_success() && self.is_persistent(),
        };
        self.operation.via += usize::from(!self.operation.is_pinned);
        goes_on.then(|| self.retries.next_delay())
    }
}

/// One of the `running` nodes, for any number. If none runs it is the first, which will refuse.
pub(crate) fn pick_node(number: usize, running: &[usize]) -> usize {
    number.checked_rem(running.len()).map_or(0, |index| running[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nodes that are asked, while 1 and 4 run, if the attempts end as `answers` say.
    fn asked(kind: OperationKind, is_pinned: bool, answers: &[CallOutcome]) -> Vec<usize> {
        let operation =
            PlannedOperation { id: 0, at: Duration::ZERO, via: 2, is_pinned, key: 0, kind };
        let mut client = Client::new(operation, Backoff::BRIEF);
        let mut nodes = Vec::new();
        for &answer in answers {
            nodes.push(client.begin_attempt(&[1, 4], Duration::ZERO).via);
            if client.end_attempt(answer).is_none() {
                return nodes;
            }
        }
        panic!("it would go on after {nodes:?}");
    }

    #[test]
    fn counters_are_retried_through_the_next_node_and_pinned_calls_through_their_own() {
        let answers = [
            CallOutcome::Refused,
            CallOutcome::Unknown,
            CallOutcome::Value(1),
            CallOutcome::Value(1),
        ];
        assert_eq!(asked(OperationKind::Get, false, &answers), [1, 4, 1]);
        assert_eq!(asked(OperationKind::Add { n: 1, repeat: true }, false, &answers), [1, 4, 1, 4]);
        assert_eq!(asked(OperationKind::Play { spin_ms: 0 }, false, &answers), [1]);
        assert_eq!(asked(OperationKind::Play { spin_ms: 0 }, true, &answers), [2, 2, 2]);
    }
}
