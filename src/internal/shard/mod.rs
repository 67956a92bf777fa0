//! Shards: one Raft group each, a lease for its leader, and moves as nodes come and go.
//!
//! Gossip says who is alive, the ring says where a shard should be, and Raft says where it is.
//! The layers above are [`LeaseHooks`]s: they are handed a [`Lease`] while this node leads a shard.

mod activity;
pub(crate) mod archive;
mod bar;
mod client;
mod control;
mod directory;
mod drain;
mod driver;
mod effects;
mod founding;
#[cfg(any(test, feature = "sim"))]
mod holding;
mod layout;
mod lease;
mod majority;
mod members;
mod moves;
mod pacing;
mod readiness;
mod releases;
mod replica;
#[cfg(any(feature = "http", feature = "sim"))]
mod reserve;
mod rollback;
mod roster;
mod snapshot;
mod state;
mod sweep;
mod tenure;
mod threads;
mod timers;
mod wire;

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{Mutex, mpsc, watch};
use tokio_util::sync::CancellationToken;

#[cfg(any(test, feature = "sim"))]
pub(crate) use self::holding::Holding;
#[cfg(any(feature = "http", feature = "sim"))]
pub(crate) use self::reserve::ShardCounts;
pub(crate) use self::{
    activity::Activity,
    bar::Bar,
    directory::Directory,
    drain::DrainOrder,
    lease::{Lease, Proposal},
    releases::{Format, Need, Release, Releases, Verdict},
    rollback::RollbackCheck,
    roster::{Member, Roster},
    state::{State, Table, Writes, after, prefix_end},
    tenure::LeaseHooks,
    threads::Threads,
};
pub use self::{
    archive::ArchiveError,
    drain::{DrainError, DrainState, DrainStatus},
    releases::FormatStatus,
};
use self::{
    driver::{Command, Driver},
    lease::LeaseContext,
};
use crate::{
    codec,
    env::{Moment, SharedEnv},
    ids::{ClusterId, NodeName, ShardId},
    membership::Membership,
    storage::{self, Store},
    transport::Transport,
};

#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub(crate) shards: u16,
    pub(crate) replicas: usize,
    pub(crate) bootstrap_expect: usize,
    pub(crate) lease: Duration,
    pub(crate) hand_over_timeout: Duration,
    /// Bytes a second, for all the snapshots that a node sends.
    pub(crate) snapshot_rate: u64,
    pub(crate) release: Release,
}

/// Why the shards cannot go on. Each stops the node: restarting them could break a promise.
#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Storage(#[from] storage::Error),
    #[error("the data folder holds something that this release cannot read: {0}")]
    Unreadable(#[from] codec::Error),
    #[error("an invariant of the shards is broken: {0}")]
    Broken(String),
    #[error(transparent)]
    Barred(#[from] Bar),
    #[error(
        "this release is too old for the cluster, which has put to use {0}; start a release that \
         reads that or, if it was removed on purpose, name it in `Builder::dropped`"
    )]
    TooOld(String),
    #[error("the name {0:?} belongs to a member of the cluster; give the client another node.name")]
    NamedLikeMember(NodeName),
}

impl Error {
    fn panicked(error: tokio::task::JoinError) -> Self {
        Self::Broken(error.to_string())
    }
}

impl From<raft::Error> for Error {
    fn from(error: raft::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

/// A node's handle to its shards.
#[derive(Clone)]
pub(crate) struct Shards(Arc<Shared>);

struct Shared {
    config: Config,
    context: LeaseContext,
    transport: Transport,
    membership: Membership,
    directory: Arc<Directory>,
    /// Leases that have begun to serve.
    leases: DashMap<ShardId, Lease>,
    /// Where each replica's data is, and as of when it shows every commit.
    fresh: DashMap<ShardId, (layout::Slot, Moment)>,
    roster: watch::Sender<Option<Arc<Roster>>>,
    report: watch::Sender<Option<readiness::Report>>,
    /// When the thread that runs Raft last had a turn.
    last_turn: parking_lot::Mutex<Moment>,
    #[cfg(any(test, feature = "sim"))]
    holdings: parking_lot::Mutex<Arc<[Holding]>>,
    /// Why this node has no cluster, until it has one.
    obstacle: watch::Sender<String>,
    leaving: AtomicBool,
    /// Whether its release is known to read all that is in use, so that it may lead data shards.
    is_cleared: AtomicBool,
    amending: Mutex<()>,
    /// What to do, while some shards have no majority.
    stranded: parking_lot::Mutex<Option<String>>,
    dismissed: CancellationToken,
    cuts: archive::Cuts,
    activity: Activity,
    raft_thread: Weak<tokio::runtime::Handle>,
    lease_thread: threads::Spawner,
    reader: threads::Spawner,
}

/// The shards before they run; tenants are built on the handle in between.
pub(crate) struct Runner {
    shards: Shards,
    commands: mpsc::UnboundedReceiver<Command>,
}

impl Shards {
    /// The cluster that `store` belongs to, if any. Fails if no node may start on it.
    pub(crate) fn stored_cluster(store: &dyn Store) -> Result<Option<ClusterId>, Error> {
        Bar::check(store)?;
        Ok(founding::stored_charter(store)?.map(|charter| charter.cluster))
    }

    /// `is_cleared` is what [`Release::pledge`] gave.
    pub(crate) fn new(
        config: Config,
        is_cleared: bool,
        env: SharedEnv,
        store: Arc<dyn Store>,
        transport: Transport,
        membership: Membership,
        threads: &Threads,
    ) -> (Self, Runner) {
        // Bounded by what is put in: leases bound their proposals, and tasks wait for theirs.
        let (driver, commands) = mpsc::unbounded_channel();
        let releases = Releases::new(transport.identity().name.clone(), config.release.clone());
        let directory = Arc::new(Directory::new(releases));
        let shards = Self(Arc::new(Shared {
            config,
            last_turn: parking_lot::Mutex::new(env.now()),
            context: LeaseContext { env, store, driver, uncommitted: Arc::default() },
            transport,
            membership,
            directory,
            leases: DashMap::with_shard_amount(16),
            fresh: DashMap::with_shard_amount(16),
            roster: watch::Sender::default(),
            report: watch::Sender::default(),
            #[cfg(any(test, feature = "sim"))]
            holdings: parking_lot::Mutex::default(),
            obstacle: watch::Sender::new("it is starting".into()),
            leaving: AtomicBool::new(false),
            is_cleared: AtomicBool::new(is_cleared),
            amending: Mutex::new(()),
            stranded: parking_lot::Mutex::default(),
            dismissed: CancellationToken::new(),
            cuts: archive::Cuts::default(),
            activity: Activity::new(),
            raft_thread: threads.raft(),
            lease_thread: threads.leases.clone(),
            reader: threads.reader.clone(),
        }));
        (shards.clone(), Runner { shards, commands })
    }

    pub(crate) fn directory(&self) -> &Arc<Directory> {
        &self.0.directory
    }

    pub(crate) fn releases(&self) -> &Releases {
        self.0.directory.releases()
    }

    /// The runtime of the thread that runs Raft, until the node has stopped.
    #[cfg_attr(not(test), allow(dead_code))]
    pub(crate) fn raft_thread(&self) -> Option<tokio::runtime::Handle> {
        self.0.raft_thread.upgrade().as_deref().cloned()
    }

    /// Starts `work`, which may read the store, off the Raft thread. Dropping the future that is
    /// returned cancels it. That gives `None` if the node has stopped, or if `work` has panicked.
    #[allow(dead_code)]
    pub(crate) fn on_reader_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> BoxFuture<'static, Option<T>> {
        self.0.reader.run(work.map(Ok).boxed()).map(Result::ok).boxed()
    }

    fn is_client(&self) -> bool {
        crate::membership::is_client(self.0.transport.identity().generation)
    }

    fn is_cleared(&self) -> bool {
        self.0.is_cleared.load(Relaxed)
    }

    pub(crate) fn roster(&self) -> Option<Arc<Roster>> {
        self.0.roster.borrow().clone()
    }

    /// The shard's lease, if this node serves it now.
    pub(crate) fn serving(&self, shard: ShardId) -> Option<Lease> {
        self.0.leases.get(&shard).map(|lease| lease.clone()).filter(Lease::is_serving)
    }

    /// This node's replica of the shard, if it shows every commit older than `staleness`, plus
    /// the delay of one message from its leader.
    pub(crate) fn replica_state(&self, shard: ShardId, staleness: Duration) -> Option<State> {
        let (slot, as_of) = *self.0.fresh.get(&shard)?;
        let LeaseContext { env, store, .. } = &self.0.context;
        let state = State::new(store.view(), slot);
        // A slot is taken off this list before it is swept.
        let is_whole = self.0.fresh.get(&shard).is_some_and(|fresh| fresh.0 == slot);
        (is_whole && env.now().since(as_of) <= staleness).then_some(state)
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
        let limit = tenure::hand_over_limit(&self.0.config) + self.0.config.lease * 2;
        if tokio::time::timeout(limit, handed_over).await.is_err() {
            tracing::warn!("some leads could not be handed over; their shards will fail over");
        }
    }
}

impl Runner {
    /// Founds or joins a cluster, and runs this node's replicas until something breaks.
    pub(crate) async fn run(self, tenants: Vec<Arc<dyn LeaseHooks>>) -> Error {
        let Self { shards, commands } = self;
        let running = async {
            if shards.is_client() {
                return client::run(&shards).await;
            }
            releases::serve(&shards);
            let failure = shards.0.context.store.failure();
            let charter = failure.interrupt(founding::charter(&shards)).await??;
            let config = &shards.0.config;
            let count = charter.shard_count();
            if (config.shards, config.lease) != (count, charter.lease) {
                tracing::warn!(
                    shards = count,
                    lease = ?charter.lease,
                    "cluster.shards and cluster.lease are fixed at founding; using the founders'"
                );
            }
            shards.0.directory.set_shard_count(count);
            shards.0.transport.set_cluster(charter.cluster);
            shards.0.membership.set_cluster(charter.cluster);
            shards.0.membership.remember(charter.members.values().map(|it| it.address).collect());
            tokio::select! {
                biased;
                ended = Driver::run(shards.clone(), &charter, tenants.into(), commands) => ended,
                ended = control::run(&shards) => ended,
                ended = releases::watch_enrolment(&shards) => ended,
                ended = drain::run(&shards) => ended,
                never = archive::run(&shards) => match never {},
                never = majority::watch(&shards, &charter) => match never {},
            }
        };
        let Err(error) = tokio::select! {
            biased;
            ended = running => ended,
            never = releases::run(&shards) => match never {},
            never = shards.note_turns() => match never {},
        };
        // A later leader would not know what this node has acknowledged, so it must remember.
        if let Error::Barred(bar) = error
            && let Err(error) = bar.raise(&*shards.0.context.store).await
        {
            tracing::error!(%error, "cannot record that the data folder must not be used again");
        }
        error
    }
}
