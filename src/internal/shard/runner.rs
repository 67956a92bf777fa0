//! Builds a node's shards, and runs their driver and their background work on the Raft thread.

use std::{convert::Infallible, sync::Arc};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    Config, Directory, Error, LeaseHooks, Releases, Shards, StartRefusal, Threads, archive, client,
    control, drain,
    driver::Driver,
    founding,
    handle::Shared,
    layout::{self, START_REFUSAL},
    lease::{LeaseContext, LeaseRequest},
    majority, releases,
    report::ReplicaMetrics,
};
use crate::{
    actor::LatencyCounts, env::SharedEnv, ids::ClusterId, membership::Membership, storage::Store,
    transport::Transport,
};

/// The shards before they run. Meanwhile the layers above are built on their handle.
pub(crate) struct Runner {
    shards: Shards,
    requests: mpsc::UnboundedReceiver<LeaseRequest>,
}

impl Shards {
    /// The cluster that `store` belongs to, if any. Fails if no node may start on it.
    pub(crate) fn stored_cluster(store: &dyn Store) -> Result<Option<ClusterId>, Error> {
        if let Some(refusal) = layout::read::<StartRefusal>(&*store.view(), START_REFUSAL)? {
            return Err(refusal.into());
        }
        Ok(founding::stored_first_roster(store)?.map(|first_roster| first_roster.cluster))
    }

    /// `is_release_accepted` is what the release said when it recorded its formats in `store`.
    pub(crate) fn new(
        config: Config,
        is_release_accepted: bool,
        env: SharedEnv,
        store: Arc<dyn Store>,
        transport: Transport,
        membership: Membership,
        threads: &Threads,
    ) -> (Self, Runner) {
        // Bounded by what is put in: leases bound their proposals, and tasks wait for theirs.
        let (driver, requests) = mpsc::unbounded_channel();
        let releases = Releases::new(transport.identity().name.clone(), config.release.clone());
        let shards = Self(Arc::new(Shared {
            config,
            last_turn: Mutex::new(env.now()),
            context: LeaseContext { env, store, driver, busy_leases: Arc::default() },
            transport,
            membership,
            directory: Arc::new(Directory::new(releases)),
            raft_thread: threads.raft(),
            lease_thread: threads.leases.clone(),
            reader: threads.reader.clone(),
            leases: DashMap::with_shard_amount(16),
            fresh: DashMap::with_shard_amount(16),
            roster: Default::default(),
            report: Default::default(),
            #[cfg(any(test, feature = "sim"))]
            replica_facts: Default::default(),
            obstacle: Mutex::new("it is starting".into()),
            leaving: false.into(),
            is_release_accepted: is_release_accepted.into(),
            amending: Default::default(),
            lost_majority_advice: Default::default(),
            removed: Default::default(),
            cuts: Default::default(),
            activity: ReplicaMetrics {
                proposals: 0.into(),
                snapshots: 0.into(),
                writes: LatencyCounts::new(),
            },
        }));
        (shards.clone(), Runner { shards, requests })
    }
}

impl Runner {
    /// Founds or joins a cluster, and runs this node's replicas until something breaks.
    pub(crate) async fn run(self, hooks: Vec<Arc<dyn LeaseHooks>>) -> Error {
        let shards = self.shards.clone();
        let Err(error) = tokio::select! {
            biased;
            ended = self.join_and_drive(hooks) => ended,
            never = releases::run(&shards) => match never {},
            never = shards.note_turns() => match never {},
        };
        // A later leader would not know what this node has acknowledged, so it must remember.
        if let Error::StartRefused(refusal) = &error
            && let Err(error) =
                layout::write_synced(&**shards.store(), START_REFUSAL, refusal).await
        {
            tracing::error!(%error, "cannot record that the data folder must not be used again");
        }
        error
    }

    async fn join_and_drive(self, hooks: Vec<Arc<dyn LeaseHooks>>) -> Result<Infallible, Error> {
        let Self { shards, requests } = self;
        if shards.is_client() {
            return client::run(&shards).await;
        }
        releases::serve(&shards);
        let first_roster =
            shards.store().failure().interrupt(founding::found_or_join(&shards)).await??;
        let config = &shards.0.config;
        if config.shards != first_roster.shard_count() || config.lease != first_roster.lease {
            tracing::warn!(
                shards = first_roster.shard_count(),
                lease = ?first_roster.lease,
                "cluster.shards and cluster.lease are fixed at founding; using the founders'"
            );
        }
        shards.0.directory.set_shard_count(first_roster.shard_count());
        shards.0.transport.set_cluster(first_roster.cluster);
        shards.0.membership.set_cluster(first_roster.cluster);
        shards.0.membership.remember(first_roster.members.values().map(|it| it.address).collect());
        let driver = Driver::load(shards.clone(), &first_roster, hooks.into())?;
        tokio::select! {
            biased;
            ended = driver.run(requests) => ended,
            ended = control::run(&shards) => ended,
            ended = releases::watch_acceptance(&shards) => ended,
            ended = drain::run(&shards) => ended,
            never = archive::run(&shards) => match never {},
            never = majority::watch(&shards, &first_roster) => match never {},
        }
    }
}
