//! The thin actor that keeps time for the steward of its node and the overseer of the cluster.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use actix::Message;
use tokio::time::Instant;

use super::{
    AnyProvisioner, Config, DecisionLog, cluster::summary::GOSSIP_KEY, governor::Governor,
    overseer::Overseer, steward::Steward,
};
use crate::{
    actor::{Actors, Async, AsyncActor, AsyncHandler, Ctx, Spec},
    cache::Cache,
    entity::Entities,
    membership::Membership,
    pipeline::Pipelines,
    pool::{Pools, resource::Resources},
    shard::Shards,
};

/// Workers are cheap to add and remove, so they are sampled often.
pub(super) const FAST: Duration = Duration::from_millis(250);

/// Each summary is a change that gossip must carry to every node.
const SLOW: Duration = Duration::from_secs(1);

/// What the architect reads and acts on.
#[derive(Clone)]
pub(crate) struct Means {
    pub(crate) actors: Actors,
    pub(crate) pools: Pools,
    pub(crate) pipelines: Pipelines,
    pub(crate) resources: Resources,
    pub(crate) cache: Cache,
    pub(crate) entities: Entities,
    pub(crate) shards: Shards,
    pub(crate) membership: Membership,
    pub(crate) provisioner: Option<Arc<dyn AnyProvisioner>>,
    /// The fewest nodes, by the rest of the configuration.
    pub(crate) nodes_min: usize,
    pub(crate) log: DecisionLog,
    pub(crate) desired_nodes: Arc<AtomicUsize>,
}

pub(crate) struct Architect {
    means: Means,
    governor: Governor,
    steward: Steward,
    overseer: Overseer,
}

#[derive(Message)]
#[rtype("()")]
enum Tick {
    Fast,
    Slow,
}

impl Architect {
    pub(crate) fn spec(config: Config, means: Means) -> Spec<Async<Self>> {
        let factory = move || {
            Async::new(Self {
                governor: Governor::new(config.clone(), means.log.clone()),
                steward: Steward::new(&means),
                overseer: Overseer::default(),
                means: means.clone(),
            })
        };
        Spec::new("greenroom.architect", factory).critical()
    }
}

impl AsyncActor for Architect {
    async fn started(&mut self, ctx: &mut Ctx<Self>) {
        ctx.every(FAST, || Tick::Fast);
        ctx.every(SLOW, || Tick::Slow);
    }
}

impl AsyncHandler<Tick> for Architect {
    async fn handle(&mut self, tick: Tick, _: &mut Ctx<Self>) {
        let Self { means, governor, steward, overseer } = self;
        let now = Instant::now();
        match tick {
            Tick::Fast => steward.size(means, (governor, now)).await,
            Tick::Slow => {
                let summary = steward.step(means, (governor, now)).await;
                means.membership.publish(GOSSIP_KEY, summary.to_gossip());
                overseer.step(means, (governor, now)).await;
                governor.tidy(now);
            }
        }
    }
}
