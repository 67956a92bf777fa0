//! Tells nodes that a partition has jobs, so that none has to poll.
//!
//! A node is *awake* from a ring until a visit finds nothing left. One that is awake comes by itself
//! when it has a free worker, so only the others are ever rung.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{crew::Crew, feeder::Event, wire::Taker};
use crate::{
    env::Env,
    ids::{NodeName, ShardId},
    transport::{Lane, Request, Transport},
};

/// One node is rung for each new job. If jobs are left after this long, all are.
const RING_ALL_AFTER: Duration = Duration::from_millis(50);

const RING_TIMEOUT: Duration = Duration::from_secs(1);

/// The pause before a node that was not reached may be rung again.
const RING_RETRY: Duration = Duration::from_millis(250);

/// Whom one partition must ring.
#[derive(Default)]
pub(super) struct Bell {
    awake: BTreeSet<Taker>,
    /// Jobs that have become ready since the last ring.
    unannounced: u64,
    ring_all_at: Option<Instant>,
}

impl Bell {
    pub(super) fn announce(&mut self, jobs: u64) {
        self.unannounced += jobs;
    }

    pub(super) fn set_awake(&mut self, taker: &Taker, is_awake: bool) {
        if is_awake {
            self.awake.insert(taker.clone());
        } else {
            self.awake.remove(taker);
        }
    }

    pub(super) fn keep_to(&mut self, crew: &Crew) {
        self.awake.retain(|taker| crew.is_live(taker));
    }

    /// Those of `able` that are to be rung now. They count as awake from here on.
    pub(super) fn due(
        &mut self,
        backlog: u64,
        able: impl Iterator<Item = Taker>,
        now: Instant,
        env: &dyn Env,
    ) -> Vec<Taker> {
        let unannounced = std::mem::take(&mut self.unannounced).min(backlog);
        if backlog == 0 {
            self.ring_all_at = None;
            return Vec::new();
        }
        let is_overdue = now >= *self.ring_all_at.get_or_insert(now + RING_ALL_AFTER);
        let mut asleep: Vec<_> = able.filter(|taker| !self.awake.contains(taker)).collect();
        if !is_overdue && unannounced < asleep.len() as u64 {
            let first = env.random() % asleep.len() as u64;
            asleep.rotate_left(first as usize);
            asleep.truncate(unannounced as usize);
        }
        self.awake.extend(asleep.iter().cloned());
        asleep
    }

    pub(super) fn wake_at(&self, now: Instant) -> Option<Instant> {
        self.ring_all_at.filter(|at| *at > now)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ring {
    /// Another node than this passes it on.
    pub(super) to: NodeName,
    pub(super) queue: Arc<str>,
    pub(super) shard: ShardId,
    pub(super) backlog: u64,
}

impl Request for Ring {
    const NAME: &'static str = "jobs.ring";
    const LANE: Lane = Lane::Calls;
    /// Whether it arrived.
    type Reply = bool;
}

/// Carries rings to the feeders of this node and of others.
pub(super) struct Ringer {
    transport: Transport,
    feeders: BTreeMap<Arc<str>, mpsc::UnboundedSender<Event>>,
}

impl Ringer {
    pub(super) fn serve(
        transport: Transport,
        feeders: BTreeMap<Arc<str>, mpsc::UnboundedSender<Event>>,
    ) -> Arc<Self> {
        let ringer = Arc::new(Self { transport, feeders });
        let serving = ringer.clone();
        ringer.transport.handle::<Ring, _>(move |_, ring| {
            let ringer = serving.clone();
            async move { ringer.pass(&ring.to, &ring).await }
        });
        ringer
    }

    /// Goes by way of `relay` if the node cannot be reached directly. A failure comes after a pause.
    pub(super) async fn ring(&self, ring: Ring, relay: Option<NodeName>) -> bool {
        let mut has_arrived = self.pass(&ring.to, &ring).await;
        if !has_arrived && let Some(relay) = relay {
            has_arrived = self.pass(&relay, &ring).await;
        }
        if !has_arrived {
            sleep(RING_RETRY).await;
        }
        has_arrived
    }

    async fn pass(&self, node: &NodeName, ring: &Ring) -> bool {
        if *node == self.transport.identity().name {
            let rung = Event::Rung(ring.shard, ring.backlog);
            self.feeders.get(&ring.queue).inspect(|feeder| _ = feeder.send(rung));
            return *node == ring.to;
        }
        self.transport.link(node, Lane::Calls).is_some()
            && self.transport.call(node, ring, RING_TIMEOUT).await == Ok(true)
    }
}
