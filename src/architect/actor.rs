//! The thin actor that samples the node and feeds the rules.

use std::{collections::BTreeMap, time::Duration};

use actix::Message;
use tokio::time::Instant;

use super::{
    Config, DecisionLog, Outcome,
    cluster::Overseer,
    decision::{DecisionId, figures},
    summary::{GOSSIP_KEY, Summary},
    workers::{Sample, Sizer, Verdict},
};
use crate::{
    actor::{Actors, Async, AsyncActor, AsyncHandler, Ctx, Spec},
    entity::{Entities, Load},
    ids::ShardId,
    membership::Membership,
    pool::{self, Pools},
    shard::Shards,
};

/// Workers are cheap to add and remove, so pools are sampled often.
const POOL_INTERVAL: Duration = Duration::from_millis(250);

/// Each summary is a change that gossip must carry to every node.
const CLUSTER_INTERVAL: Duration = Duration::from_secs(1);

/// What the architect reads and acts on.
#[derive(Clone)]
pub(crate) struct Levers {
    pub(crate) actors: Actors,
    pub(crate) pools: Pools,
    pub(crate) entities: Entities,
    pub(crate) shards: Shards,
    pub(crate) membership: Membership,
    pub(crate) log: DecisionLog,
}

pub(crate) struct Architect {
    config: Config,
    levers: Levers,
    pools: BTreeMap<String, Watched>,
    loads: (Instant, BTreeMap<ShardId, Load>),
    overseer: Overseer,
}

struct Watched {
    sizer: Sizer,
    /// The last decision and the size that it aims at, until the pool has that size.
    resizing: Option<(DecisionId, usize)>,
}

#[derive(Message)]
#[rtype("()")]
struct SamplePools;

#[derive(Message)]
#[rtype("()")]
struct SampleCluster;

impl Architect {
    pub(crate) fn spec(config: Config, levers: Levers) -> Spec<Async<Self>> {
        let factory = move || {
            Async::new(Self {
                config: config.clone(),
                loads: (Instant::now(), levers.entities.loads()),
                levers: levers.clone(),
                pools: BTreeMap::new(),
                overseer: Overseer::default(),
            })
        };
        Spec::new("greenroom.architect", factory).critical()
    }

    fn size(&mut self, pool: &pool::Status, sample: Sample) {
        let log = &self.levers.log;
        let Some(watched) = self.pools.get_mut(&pool.name) else {
            let sizer = Sizer::new(pool.name.clone(), sample);
            self.pools.insert(pool.name.clone(), Watched { sizer, resizing: None });
            return;
        };
        let observed =
            || figures([("workers", pool.workers as f64), ("mailbox_depth", pool.queued as f64)]);
        if let Some((decision, _)) = watched.resizing.take_if(|(_, size)| *size == pool.workers) {
            log.observe(decision, observed(), Outcome::Verified);
        }
        match watched.sizer.decide(sample, &self.config) {
            Some(Verdict::Resize(size, proposal)) => {
                let is_new = watched.resizing.is_none_or(|(_, aim)| aim != size);
                if is_new && self.levers.pools.resize(&pool.name, size).is_ok() {
                    let decision = log.record(proposal, Outcome::Pending);
                    if let Some((overtaken, _)) = watched.resizing.replace((decision, size)) {
                        log.observe(overtaken, observed(), Outcome::Reverted);
                    }
                }
            }
            Some(Verdict::Reject(proposal)) => _ = log.record(proposal, Outcome::Rejected),
            None => {}
        }
    }
}

impl AsyncActor for Architect {
    async fn started(&mut self, ctx: &mut Ctx<Self>) {
        ctx.every(POOL_INTERVAL, || SamplePools);
        ctx.every(CLUSTER_INTERVAL, || SampleCluster);
    }
}

impl AsyncHandler<SamplePools> for Architect {
    async fn handle(&mut self, _: SamplePools, _: &mut Ctx<Self>) {
        let (pools, actors) = (self.levers.pools.status(), self.levers.actors.status());
        let node = Summary::of_actors(&actors);
        self.pools.retain(|name, _| pools.iter().any(|pool| pool.name == *name));
        for pool in &pools {
            let sample = Sample {
                at: Instant::now(),
                min: pool.min,
                max: pool.max,
                workers: pool.workers,
                busy: pool.busy,
                queued: pool.queued,
                arrived: pool.arrived,
                completed: pool.completed,
                busy_time: pool.busy_time,
                schedulers: actors.schedulers.len(),
                utilisation: node.utilisation,
                run_queue: node.run_queue,
            };
            self.size(pool, sample);
        }
    }
}

impl AsyncHandler<SampleCluster> for Architect {
    async fn handle(&mut self, _: SampleCluster, _: &mut Ctx<Self>) {
        let (now, levers) = (Instant::now(), &self.levers);
        let (then, before) = std::mem::replace(&mut self.loads, (now, levers.entities.loads()));
        let span = (now - then).max(POOL_INTERVAL);
        let summary =
            Summary::of_actors(&levers.actors.status()).with_rates(&before, &self.loads.1, span);
        levers.membership.publish(GOSSIP_KEY, summary.to_gossip());
        self.overseer.step(levers, &self.config, now).await;
    }
}
