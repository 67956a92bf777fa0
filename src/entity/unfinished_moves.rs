//! Planned moves whose states have not all reached the log.
//!
//! A hand-over that runs out of time leaves the lead where it is. The actors have stopped by then,
//! so their states are kept here for the node's next lease, and the next try is put off.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::hand_over::States;
use crate::{
    actor::Backoff,
    ids::{ShardId, Term},
    shard::Lease,
};

/// A node that has not led the shard again by then has lost the election.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// Each try closes the shard for seconds, so they are far apart.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(60), Duration::from_secs(3600));

#[derive(Clone, Default)]
pub(super) struct UnfinishedMoves(Arc<Mutex<BTreeMap<ShardId, Move>>>);

struct Move {
    term: Term,
    /// Shared with the task that lets go of them.
    kept: Arc<Mutex<KeptStates>>,
    failures: u32,
    next_try: Option<Instant>,
}

struct KeptStates {
    states: Option<Arc<States>>,
    /// Whether the log is known to have their manifest.
    is_announced: bool,
}

impl UnfinishedMoves {
    pub(super) fn begin(&self, lease: &Lease, states: Arc<States>) {
        let mut moves = self.0.lock();
        let failures = moves.get(&lease.shard()).map_or(0, |earlier| earlier.failures);
        let kept = Arc::new(Mutex::new(KeptStates { states: Some(states), is_announced: false }));
        moves.insert(lease.shard(), Move { term: lease.term(), kept, failures, next_try: None });
    }

    pub(super) fn announced(&self, lease: &Lease) {
        self.0.lock().entry(lease.shard()).and_modify(|it| it.kept.lock().is_announced = true);
    }

    pub(super) fn finish(&self, lease: &Lease) {
        self.0.lock().remove(&lease.shard());
    }

    /// The lease is over. If its states are not resumed in time, and no other leader knows of them,
    /// they are given to `count_lost`.
    pub(super) fn close(&self, lease: &Lease, count_lost: impl FnOnce(&States) + Send + 'static) {
        let shard = lease.shard();
        let term = lease.term();
        let Some(kept) =
            self.0.lock().get(&shard).filter(|it| it.term == term).map(|it| it.kept.clone())
        else {
            return;
        };
        tokio::spawn(async move {
            sleep(KEPT_FOR).await;
            let KeptStates { states, is_announced } = &mut *kept.lock();
            if let Some(states) = states.take().filter(|_| !*is_announced) {
                count_lost(&states);
            }
        });
    }

    /// The states of a hand-over that this node did not finish, unless another node may have served
    /// the shard since. `manifest` is the term of the one in the log, which that node would have taken.
    pub(super) fn resume(&self, lease: &Lease, manifest: Option<Term>) -> Option<States> {
        let shard = lease.shard();
        let mut moves = self.0.lock();
        let it = moves.get_mut(&shard)?;
        if manifest != Some(it.term) && lease.term().0 != it.term.0 + 1 {
            return None;
        }
        let states = it.kept.lock().states.take()?;
        let pause = BACKOFF.delay(it.failures, 0);
        it.failures += 1;
        it.next_try = Some(Instant::now() + pause);
        tracing::warn!(
            %shard,
            ?pause,
            "actors' states were not written in time, so their shard stays here for now; if this \
             goes on, raise cluster.hand_over_timeout"
        );
        Some(Arc::unwrap_or_clone(states))
    }

    pub(super) fn is_put_off(&self, shard: ShardId) -> bool {
        self.0.lock().get(&shard).and_then(|it| it.next_try).is_some_and(|at| Instant::now() < at)
    }
}
