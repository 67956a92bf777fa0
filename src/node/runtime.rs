//! The node's own thread: it puts the layers together, runs them, and takes them down in order.
//!
//! Raft, gossip and the transport run here, apart from the schedulers, so a blocked handler costs
//! no lease.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};

use super::{
    Error, advertise, identity,
    scaling::{self, Scaling},
    services::{Declared, Footing, Services, Types},
};
use crate::{
    actor::Actors,
    cache::Cache,
    config::{ClusterConfig, Config},
    entity::{Durables, Entities, Reader},
    env::{Env, SharedEnv},
    membership::{self, Membership},
    pool::Pools,
    remote::{Kind, Remotes},
    runtime::Runtime,
    shard::{self, LeaseHooks, RollbackCheck, Runner, Shards},
    status::Reporter,
    storage::{self, Store},
    topic::Topics,
    transport::{Identity, Transport},
};

/// How long a stopping node waits for its last calls to reach other nodes.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// How long it waits for its disk.
const CLOSE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stop {
    Gracefully,
    Abruptly,
}

pub(crate) type OpenStore =
    Box<dyn FnOnce(&dyn Env) -> Result<Arc<dyn Store>, storage::Error> + Send>;

pub(super) struct Plan {
    pub(super) env: SharedEnv,
    pub(super) config: Config,
    pub(super) actors: Actors,
    pub(super) open_store: OpenStore,
    pub(super) types: Types,
    pub(super) services: Declared,
    pub(super) scaling: scaling::Declared,
}

/// Handles to the running layers.
pub(crate) struct Parts {
    pub(crate) env: SharedEnv,
    pub(crate) actors: Actors,
    pub(crate) pools: Pools,
    pub(crate) topics: Topics,
    pub(crate) transport: Transport,
    pub(crate) membership: Membership,
    pub(crate) shards: Shards,
    pub(crate) remotes: Remotes,
    pub(crate) entities: Entities,
    pub(crate) durables: Durables,
    pub(super) runtime: Runtime,
    pub(crate) cache: Cache,
    pub(super) services: Services,
    pub(super) scaling: Scaling,
    pub(crate) reporter: Arc<Reporter>,
    rollback: Arc<RollbackCheck>,
    stopped: AtomicBool,
}

impl Parts {
    pub(crate) fn has_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }
}

pub(super) async fn run(
    plan: Plan,
    started: oneshot::Sender<Arc<Parts>>,
    stopping: watch::Receiver<Option<Stop>>,
) -> Result<(), Error> {
    let Plan { env, config, actors, open_store, types, services, scaling } = plan;
    let threads = shard::Threads::start(&*env).await;
    let threads = threads
        .map_err(|error| Error::Broken(format!("cannot start the node's threads: {error}")))?;
    let store = open_store(&*env)?;
    let running = async {
        let (parts, runner) = assemble(
            env,
            &config,
            actors.clone(),
            store.clone(),
            &threads,
            types,
            services,
            scaling,
        )
        .await?;
        let _ = started.send(parts.clone());
        let served =
            AssertUnwindSafe(serve(&parts, &config, runner, stopping)).catch_unwind().await;
        parts.stopped.store(true, Relaxed);
        parts.remotes.close();
        parts.topics.close();
        parts.transport.close();
        served.unwrap_or_else(|panic| {
            Err(Error::Broken(format!("the node {}", crate::actor::Exit::from_panic(&*panic))))
        })
    };
    let outcome = running.await.inspect_err(|error| tracing::debug!(%error, "the node stops"));
    actors.shutdown().await;
    let closed = threads.stop().then(|()| store.close());
    if tokio::time::timeout(CLOSE_LIMIT, closed).await.is_err() {
        tracing::error!(
            "the disk does not answer; the data folder may stay locked until the process ends"
        );
    }
    outcome
}

#[expect(clippy::too_many_arguments)]
async fn assemble(
    env: SharedEnv,
    config: &Config,
    actors: Actors,
    store: Arc<dyn Store>,
    threads: &shard::Threads,
    types: Types,
    services: Declared,
    scaling: scaling::Declared,
) -> Result<(Arc<Parts>, Runner), Error> {
    let release = types.release().map_err(Error::Protocol)?;
    let Types { mut kinds, sharded, durable, .. } = types;
    let Config { cluster, node, .. } = config;
    let stored_cluster = Shards::stored_cluster(&*store)?;
    identity::bind(&*store, config, stored_cluster.is_some()).await?;
    let is_cleared = release.pledge(&*store).await?;
    let rollback = RollbackCheck::begin(store.clone(), &*env).await?;

    let identity = Identity {
        cluster_name: cluster.name.clone(),
        name: node.name.clone(),
        store: store.id(),
        generation: store.generation(),
        address: advertise::find(&*env, config).await?,
    };
    let silence = cluster.lease * 2;
    let keyring = cluster.keyring().map_err(crate::config::ConfigError::from)?;
    if cluster.accept_unsecured {
        tracing::warn!("cluster.accept_unsecured is set: nodes without the secret can join");
    }
    let transport = Transport::bind(env.clone(), node.listen, identity, silence, keyring).await?;
    rollback.serve(&transport);
    stored_cluster.into_iter().for_each(|id| transport.set_cluster(id));
    let gossip = membership::Config {
        seeds: cluster.seeds.clone(),
        listen: node.listen,
        zone: node.zone.clone(),
        region: node.region.clone(),
        capabilities: node.capabilities.iter().cloned().collect(),
        values: if node.client { Default::default() } else { release.to_gossip() },
        gossip_interval: cluster.gossip_interval,
    };
    let membership = Membership::start(env.clone(), transport.clone(), gossip).await?;

    let (shards, runner) = Shards::new(
        shard::Config { release, ..sharding(cluster) },
        is_cleared,
        env.clone(),
        store.clone(),
        transport.clone(),
        membership.clone(),
        threads,
    );
    kinds.extend([Cache::kind(), Reader::kind()]);
    Kind::check(&kinds).map_err(Error::Protocol)?;
    let directory = shards.directory().clone();
    let remotes =
        Remotes::new(actors.clone(), transport.clone(), membership.clone(), directory, kinds);
    let mut unfinished = Unfinished(Some(remotes.clone()));
    let cache = Cache::new(&config.cache, shards.clone(), transport.clone(), remotes.clone());

    let runtime = Runtime::new(remotes.clone(), shards.clone(), config.entities.key_retention);
    let durables = Durables::start(durable, &runtime, shards.clone());
    let pools = Pools::new(&actors);
    let topics = Topics::serve(remotes.clone(), transport.clone(), membership.clone(), silence);
    let footing = Footing {
        config,
        actors: &actors,
        pools: &pools,
        cache: &cache,
        topics: &topics,
        store: &store,
        transport: &transport,
        membership: &membership,
        shards: &shards,
        remotes: &remotes,
        runtime: &runtime,
    };
    let services = services.start(&footing).await?;
    let entities = Entities::new(sharded, &durables, &remotes, shards.releases());
    let parts = Arc::new(Parts {
        reporter: Reporter::start(
            &actors,
            &pools,
            &cache,
            &entities,
            &shards,
            &membership,
            &transport,
        ),
        services,
        pools,
        topics,
        entities,
        runtime,
        durables,
        cache,
        scaling: Scaling::new(scaling, config, &env, &store)?,
        rollback,
        stopped: AtomicBool::new(false),
        env,
        actors,
        transport,
        membership,
        shards,
        remotes,
    });
    parts.serve_requests();
    scaling::start(&parts, config).await?;
    let reader = parts.actors.spawn(Reader::spec(parts.durables.clone())).await;
    reader
        .map_err(|error| Error::Broken(format!("cannot start the reader of replicas: {error}")))?;
    unfinished.0 = None;
    Ok((parts, runner))
}

/// The layers and their `Remotes` hold each other, so a start that fails must part them.
struct Unfinished(Option<Remotes>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(Remotes::close);
    }
}

pub(crate) fn sharding(cluster: &ClusterConfig) -> shard::Config {
    shard::Config {
        shards: cluster.shards,
        replicas: cluster.replicas,
        bootstrap_expect: cluster.bootstrap_expect,
        lease: cluster.lease,
        hand_over_timeout: cluster.hand_over_timeout,
        snapshot_rate: cluster.snapshot_rate,
        release: shard::Release::default(),
    }
}

async fn serve(
    parts: &Parts,
    config: &Config,
    runner: Runner,
    stopping: watch::Receiver<Option<Stop>>,
) -> Result<(), Error> {
    // What the actors rely on opens before them, and hands over after them.
    let tenants: Vec<Arc<dyn LeaseHooks>> = vec![
        parts.cache.lease_hooks(),
        Arc::new(parts.runtime.clone()),
        Arc::new(parts.entities.clone()),
    ];
    let mut to_abort = stopping.clone();
    let mut to_leave = stopping;
    let aborted = to_abort.wait_for(|stop| *stop == Some(Stop::Abruptly)).map(|stop| stop.is_ok());
    let left = async {
        tokio::select! {
            biased;
            // An error means that the last handle is gone, which asks for the same.
            _ = to_leave.wait_for(Option::is_some) => {}
            () = parts.shards.dismissed() => {}
            () = parts.actors.host_ended() => {}
        }
        parts.membership.begin_leave();
        parts.services.leave().await;
        parts.shards.leave().await;
        parts.actors.shutdown().await;
        parts.remotes.flush(FLUSH_LIMIT).await;
        parts.topics.leave().await;
        parts.membership.leave().await;
    };
    tokio::select! {
        biased;
        true = aborted => Ok(()),
        error = parts.rollback.refused() => Err(error.into()),
        error = runner.run(tenants) => Err(error.into()),
        never = parts.remotes.run() => match never {},
        never = parts.cache.run(&parts.membership) => match never {},
        never = parts.topics.run() => match never {},
        never = parts.services.run() => match never {},
        error = parts.membership.failed() => Err(error.into()),
        error = advertise::moved(&*parts.env, config, parts.transport.identity().address) => Err(error),
        child = parts.actors.failed() => Err(Error::Broken(format!("the critical actor {child:?} kept failing"))),
        () = left => Ok(()),
    }
}
