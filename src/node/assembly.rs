//! Puts a node's layers together, from the lowest up.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    Error, advertise, application::Application, clocks::Clocks, identity, layers::Layers,
    provisioners,
};
use crate::{
    actor::Actors,
    architect::{Architect, ArchitectContext, DecisionLog, guard_memory},
    cache::Cache,
    config::{ClusterConfig, Config},
    entity::{DurableEntities, ReplicaReader, ShardedActors},
    jobs::Queues,
    membership::{self, Membership},
    pipeline::Pipelines,
    pool::{Pools, resource::Resources},
    remote::{ErasedProtocol, Remotes},
    routing::Routing,
    runtime::Runtime,
    shard::{self, RollbackCheck, Runner, Shards},
    status::ObservedLayers,
    storage::Store,
    topic::Topics,
    transport::{Identity, Transport},
    workflow::{NodeHandles, Workflows},
};

/// No shard is served before the runner runs.
pub(super) async fn assemble(
    config: Config,
    application: Application,
    actors: Actors,
    store: Arc<dyn Store>,
    threads: &shard::Threads,
) -> Result<(Arc<Layers>, Runner), Error> {
    let env = actors.env().clone();
    let release = application.release().map_err(Error::Protocol)?;
    let Application {
        mut protocols, sharded, durable, mut queues, mut workflows, provisioner, ..
    } = application;
    let Config { cluster, node, .. } = &config;
    let stored_cluster = Shards::stored_cluster(&*store)?;
    identity::bind(&*store, &config, stored_cluster.is_some()).await?;
    let is_release_accepted = release.advertise_formats(&*store).await?;
    let rollback = RollbackCheck::begin(store.clone(), &*env).await?;

    let identity = Identity {
        cluster_name: cluster.name.clone(),
        name: node.name.clone(),
        store: store.id(),
        generation: store.generation(),
        address: advertise::find(&*env, &config).await?,
    };
    let silence = cluster.lease * 2;
    let keyring = cluster.keyring().map_err(crate::config::ConfigError::from)?;
    if cluster.accept_unsecured {
        tracing::warn!("cluster.accept_unsecured is set: nodes without the secret can join");
    }
    let transport = Transport::bind(env.clone(), node.listen, identity, silence, keyring).await?;
    rollback.serve(&transport);
    if let Some(id) = stored_cluster {
        transport.set_cluster(id);
    }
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
        is_release_accepted,
        env.clone(),
        store.clone(),
        transport.clone(),
        membership.clone(),
        threads,
    );
    protocols.extend([Cache::kind(), ReplicaReader::kind()]);
    ErasedProtocol::check(&protocols).map_err(Error::Protocol)?;
    let directory = shards.directory().clone();
    let remotes =
        Remotes::new(actors.clone(), transport.clone(), membership.clone(), directory, protocols);
    let mut close_on_failure = CloseOnFailure(Some(remotes.clone()));
    let cache = Cache::new(&config.cache, shards.clone(), transport.clone(), remotes.clone());

    let runtime = Runtime::new(remotes.clone(), shards.clone(), config.entities.key_retention);
    let durable_entities = DurableEntities::start(durable, &runtime, shards.clone());
    let pools = Pools::new(&actors);
    let topics = Topics::serve(remotes.clone(), transport.clone(), membership.clone(), silence);
    queues.extend(workflows.take_queues().map_err(Error::Protocol)?);
    let queues =
        Queues::new(queues, &node.capabilities, &transport, &membership, &shards, &runtime, &pools);
    let queues = queues.map_err(Error::Protocol)?;
    let resources = Resources::new(&actors);
    #[cfg(feature = "forecast")]
    let recorder = crate::capacity::Recorder::serve(
        crate::capacity::Gauges {
            actors: actors.clone(),
            pools: pools.clone(),
            resources: resources.clone(),
        },
        store.clone(),
        transport.clone(),
        membership.clone(),
        shards.clone(),
    );
    let clocks = Clocks::start(env.clone(), store.clone(), transport.clone(), shards.clone());
    let routing = Routing::serve(
        remotes.clone(),
        transport.clone(),
        membership.clone(),
        pools.clone(),
        cluster.gossip_interval,
    );
    let handles = NodeHandles {
        remotes: remotes.clone(),
        cache: cache.clone(),
        pools: pools.clone(),
        resources: resources.clone(),
        topics: topics.clone(),
    };
    let workflows = Workflows::start(workflows, &queues, &runtime, handles).await;
    let workflows =
        workflows.map_err(|why| Error::Broken(format!("cannot run activities: {why}")))?;
    let entities = ShardedActors::new(sharded, &durable_entities, &remotes, shards.releases());
    let observed = Arc::new(ObservedLayers {
        pipelines: Pipelines::new(&actors),
        started: Instant::now(),
        recent: Default::default(),
        actors,
        pools,
        resources,
        cache,
        entities,
        shards,
        membership,
        transport,
    });
    observed.actors.spawn_background(observed.clone().record_history());
    observed.actors.spawn_background(guard_memory(observed.clone(), config.architect.clone()));
    let architect = Arc::new(ArchitectContext {
        layers: observed,
        provisioner: provisioner.or_else(|| provisioners::configured(&config, &*env)),
        nodes_min: cluster.bootstrap_expect,
        log: DecisionLog::open(node.name.clone(), env, store)?,
        desired_nodes: 0.into(),
    });
    let layers = Arc::new(Layers {
        config,
        architect,
        remotes,
        topics,
        runtime,
        durable_entities,
        queues,
        workflows,
        routing,
        clocks,
        #[cfg(feature = "forecast")]
        recorder,
        rollback,
        stopped: false.into(),
    });
    layers.serve_requests();

    let architect = Architect::spec(layers.config.architect.clone(), layers.architect.clone());
    let architect = layers.actors.spawn_dedicated(architect).await;
    architect.map_err(|error| Error::Broken(format!("cannot start the architect: {error}")))?;
    let reader = layers.actors.spawn(ReplicaReader::spec(layers.durable_entities.clone())).await;
    reader
        .map_err(|error| Error::Broken(format!("cannot start the reader of replicas: {error}")))?;
    close_on_failure.0 = None;
    Ok((layers, runner))
}

/// The layers and their `Remotes` hold each other, so a start that fails must part them.
struct CloseOnFailure(Option<Remotes>);

impl Drop for CloseOnFailure {
    fn drop(&mut self) {
        if let Some(remotes) = &self.0 {
            remotes.close();
        }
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
