//! Planned moves whose states have not all reached the log.
//!
//! A hand-over that runs out of time leaves the lead where it is. The actors have stopped by then,
//! so their states are kept here for the node's next lease, and the next try is put off.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::hand_over::States;
use crate::{
    ids::{ShardId, Term},
    shard::Lease,
};

/// A node that has not led the shard again by then has lost the election.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// Each try closes the shard for seconds, so the pause doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Clone, Default)]
pub(super) struct UnfinishedMoves(Arc<Mutex<BTreeMap<ShardId, Move>>>);

struct Move {
    term: Term,
    states: Option<Arc<States>>,
    /// Whether the log has their manifest.
    is_announced: bool,
    pause: Duration,
    next_try: Option<Instant>,
}

impl UnfinishedMoves {
    pub(super) fn begin(&self, lease: &Lease, states: Arc<States>) {
        let mut moves = self.0.lock();
        let pause = moves.get(&lease.shard()).map_or(Duration::ZERO, |earlier| earlier.pause);
        let states = Some(states);
        let it = Move { term: lease.term(), states, is_announced: false, pause, next_try: None };
        moves.insert(lease.shard(), it);
    }

    pub(super) fn announced(&self, lease: &Lease) {
        self.0.lock().entry(lease.shard()).and_modify(|it| it.is_announced = true);
    }

    pub(super) fn finish(&self, lease: &Lease) {
        self.0.lock().remove(&lease.shard());
    }

    /// The lease is over. Gives the states of which no other leader will know that they are lost.
    pub(super) fn close(&self, lease: &Lease) -> Option<Arc<States>> {
        let (shard, term) = (lease.shard(), lease.term());
        let mut moves = self.0.lock();
        let it = moves.get_mut(&shard).filter(|it| it.term == term)?;
        if !it.is_announced {
            return it.states.take();
        }
        let this = self.clone();
        tokio::spawn(async move {
            sleep(KEPT_FOR).await;
            this.0.lock().get_mut(&shard).filter(|it| it.term == term)?.states.take()
        });
        None
    }

    /// The states of the hand-over in `term`, if this node began it and did not finish.
    pub(super) fn resume(&self, shard: ShardId, term: Term) -> Option<States> {
        let mut moves = self.0.lock();
        let it = moves.get_mut(&shard).filter(|it| it.term == term)?;
        let states = it.states.take()?;
        it.pause = (it.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        it.next_try = Some(Instant::now() + it.pause);
        tracing::warn!(
            %shard,
            pause = ?it.pause,
            "actors' states were not written in time, so their shard stays here for now; if this \
             goes on, raise cluster.hand_over_timeout"
        );
        Some(Arc::unwrap_or_clone(states))
    }

    pub(super) fn is_put_off(&self, shard: ShardId) -> bool {
        self.0.lock().get(&shard).and_then(|it| it.next_try).is_some_and(|at| Instant::now() < at)
    }
}
