//! A node's handle to its shards, and the state that the driver shares with its other users.
//!
//! The files beside this one add the methods of their subjects, such as `drain` and `amend`.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Config, Directory, Error, Lease, Releases, Roster, State,
    archive::LocalCuts,
    layout::Slot,
    lease::LeaseContext,
    report::{DriverReport, ReplicaMetrics},
    threads::Spawner,
};
use crate::{
    actor::{Backoff, Retries},
    env::{Env, Moment},
    ids::{NodeName, ShardId},
    membership::{self, Membership},
    storage::Store,
    transport::{PeerRequest, RequestError, Transport},
};

#[derive(Clone)]
pub(crate) struct Shards(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) config: Config,
    pub(super) context: LeaseContext,
    pub(super) transport: Transport,
    pub(super) membership: Membership,
    pub(super) directory: Arc<Directory>,
    pub(super) raft_thread: Weak<Handle>,
    pub(super) lease_thread: Spawner,
    pub(super) reader: Spawner,
    /// Leases that have begun to serve.
    pub(super) leases: DashMap<ShardId, Lease>,
    /// For stale reads: where each replica's data is, and as of when it shows every commit.
    pub(super) fresh: DashMap<ShardId, (Slot, Moment)>,
    /// As this node's replica of the control shard has it, or as a client last fetched it.
    pub(super) roster: Mutex<Option<Arc<Roster>>>,
    pub(super) report: watch::Sender<Option<DriverReport>>,
    /// When the Raft thread last showed that it is not blocked.
    pub(super) last_turn: Mutex<Moment>,
    #[cfg(any(test, feature = "sim"))]
    pub(super) replica_facts: Mutex<Arc<[super::ReplicaFacts]>>,
    /// Why this node has no cluster, until it has one.
    pub(super) obstacle: Mutex<String>,
    pub(super) leaving: AtomicBool,
    /// Whether its release is known to read all that is in use, so that it may lead data shards.
    pub(super) is_release_accepted: AtomicBool,
    /// Held from reading the roster until a change to it has committed.
    pub(super) amending: tokio::sync::Mutex<()>,
    /// What the operator should do, while some shards have no majority.
    pub(super) lost_majority_advice: Mutex<Option<String>>,
    /// Cancelled when this node learns that a drain has removed it.
    pub(super) removed: CancellationToken,
    pub(super) cuts: LocalCuts,
    pub(super) activity: ReplicaMetrics,
}

impl Shards {
    pub(crate) fn directory(&self) -> &Arc<Directory> {
        &self.0.directory
    }

    pub(crate) fn releases(&self) -> &Releases {
        self.0.directory.releases()
    }

    pub(crate) fn roster(&self) -> Option<Arc<Roster>> {
        self.0.roster.lock().clone()
    }

    pub(crate) fn activity(&self) -> &ReplicaMetrics {
        &self.0.activity
    }

    /// This node's replicas at the last probe. Empty outside a simulation.
    #[cfg(any(test, feature = "sim"))]
    pub(crate) fn replica_facts(&self) -> Arc<[super::ReplicaFacts]> {
        self.0.replica_facts.lock().clone()
    }

    /// The shard's lease, if this node serves it now.
    pub(crate) fn serving(&self, shard: ShardId) -> Option<Lease> {
        self.0.leases.get(&shard).map(|lease| lease.clone()).filter(Lease::is_serving)
    }

    /// This node's replica of the shard, if it shows every commit older than `staleness`, plus
    /// the delay of one message from its leader.
    pub(crate) fn replica_state(&self, shard: ShardId, staleness: Duration) -> Option<State> {
        let (slot, as_of) = *self.0.fresh.get(&shard)?;
        let state = State::new(self.store().view(), slot);
        // A slot is taken off this list before it is swept.
        let is_whole = self.0.fresh.get(&shard).is_some_and(|fresh| fresh.0 == slot);
        (is_whole && self.env().now().since(as_of) <= staleness).then_some(state)
    }

    /// Hands over every lead, and seeks no more. Returns when that is done or out of time.
    pub(crate) async fn leave(&self) {
        self.0.leaving.store(true, Relaxed);
        let mut report = self.0.report.subscribe();
        // Only a report made from now on counts, unless there has never been one.
        let handed_over = async {
            while report.borrow().is_some() && report.changed().await.is_ok() {
                if report.borrow().is_some_and(|report| report.leads == 0) {
                    break;
                }
            }
        };
        // A lease each for finding a successor and for the transfer.
        let limit = self.0.config.hand_over_limit() + self.0.config.lease * 2;
        if timeout(limit, handed_over).await.is_err() {
            tracing::warn!("some leads could not be handed over; their shards will fail over");
        }
    }

    /// The runtime of the thread that runs Raft, until the node has stopped.
    pub(crate) fn raft_thread(&self) -> Option<Handle> {
        self.0.raft_thread.upgrade().as_deref().cloned()
    }

    /// Starts `work`, which may read the store, off the Raft thread. Dropping the future that is
    /// returned cancels it. That gives `None` if the node has stopped, or if `work` has panicked.
    #[cfg(any(test, feature = "forecast"))]
    pub(crate) fn on_reader_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> BoxFuture<'static, Option<T>> {
        self.0.reader.run(work.map(Ok).boxed()).map(Result::ok).boxed()
    }

    /// Runs `read` on the reader thread. Take its view beforehand: that needs no disk, and later a
    /// slot may have been swept.
    pub(super) fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> BoxFuture<'static, Result<T, Error>> {
        self.0.reader.run(Box::pin(async move { read() }))
    }

    /// Answers other nodes' requests of one type.
    pub(super) fn serve<R: PeerRequest, F>(&self, answer: fn(Self, R) -> F)
    where
        F: Future<Output = R::Reply> + Send + 'static,
    {
        let shards = self.clone();
        self.0.transport.handle::<R, _>(move |_, request| answer(shards.clone(), request));
    }

    /// Asks `node`, which may be this one. `answer` is what was given to [`Shards::serve`].
    pub(super) fn call<R: PeerRequest, F>(
        &self,
        node: &NodeName,
        request: R,
        limit: Duration,
        answer: fn(Self, R) -> F,
    ) -> BoxFuture<'static, Result<R::Reply, RequestError>>
    where
        F: Future<Output = R::Reply> + Send + 'static,
    {
        if node != self.name() {
            return self.0.transport.call(node, &request, limit).boxed();
        }
        let answer = answer(self.clone(), request);
        let late = move |_| RequestError::OutcomeUnknown(format!("no answer in {limit:?}"));
        Box::pin(async move { timeout(limit, answer).await.map_err(late) })
    }

    /// This node's.
    pub(super) fn name(&self) -> &NodeName {
        &self.0.transport.identity().name
    }

    pub(super) fn env(&self) -> &dyn Env {
        &*self.0.context.env
    }

    pub(super) fn store(&self) -> &Arc<dyn Store> {
        &self.0.context.store
    }

    pub(super) fn retries(&self, backoff: Backoff) -> Retries {
        backoff.retries(self.env().random())
    }

    pub(super) fn is_client(&self) -> bool {
        membership::is_client(self.0.transport.identity().generation)
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.0.leaving.load(Relaxed)
    }

    pub(super) fn is_release_accepted(&self) -> bool {
        self.0.is_release_accepted.load(Relaxed)
    }
}
