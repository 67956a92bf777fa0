//! Switches that break the product on purpose, to prove that the simulator's checkers notice.
//! They exist only in this crate's tests. A simulated cluster has a thread to itself, so they
//! reach one cluster.

use std::{cell::Cell, time::Duration};

use crate::ids::{ShardId, Term};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Guard {
    /// No vote while a lease may run.
    VoteRule,
    /// No proposal under a lease of an earlier term.
    TermFence,
    /// No acknowledgement before the sync.
    Sync,
    /// No second effect under one idempotency key.
    Deduplication,
    /// No report of health or readiness that the replicas do not bear out.
    Health,
    /// No call of a workflow that cannot be taken back. Without it calls are stored as in format 1.
    Withdrawal,
}

thread_local! {
    static OFF: Cell<Option<Guard>> = const { Cell::new(None) };
    static STALL: Cell<Option<Duration>> = const { Cell::new(None) };
    static STALLED: Cell<Option<(ShardId, Term)>> = const { Cell::new(None) };
}

pub(crate) fn switch_off(guard: Option<Guard>) {
    OFF.set(guard);
}

pub(crate) fn is_off(guard: Guard) -> bool {
    OFF.get() == Some(guard)
}

/// The next holder of a data shard's lease to use it stands still for `span`, between checking
/// that lease and proposing. A real thread can; a simulated one has no such moment.
pub(crate) fn stall_next_proposer(span: Duration) {
    STALL.set(Some(span));
}

/// How long a request under this lease is held up.
pub(crate) fn stall(shard: ShardId, term: Term) -> Option<Duration> {
    let span = STALL.get().filter(|_| shard != ShardId::CONTROL)?;
    STALLED.set(STALLED.get().or(Some((shard, term))));
    (STALLED.get() == Some((shard, term))).then_some(span)
}
