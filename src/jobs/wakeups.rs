//! Tells nodes that a partition has jobs, so that none has to keep asking.
//!
//! A node is *awake* from a wakeup until a poll finds nothing left. One that is awake polls by
//! itself when it has a free worker, so only the others are ever woken up.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    events::{DispatchEvent, EventSender},
    wire::WorkerNode,
    worker_nodes::WorkerNodes,
};
use crate::{
    actor::Backoff,
    collections::{VecMap, VecSet},
    env::Env,
    ids::{NodeName, ShardId},
    transport::{Lane, PeerRequest, Transport},
};

/// One node is woken up for each new job. If jobs are left after this long, all are.
const WAKE_ALL_AFTER: Duration = Duration::from_millis(50);

const WAKEUP_TIMEOUT: Duration = Duration::from_secs(1);

/// Whom one partition must wake up.
#[derive(Default)]
pub(super) struct Wakeups {
    awake: VecSet<WorkerNode>,
    /// Jobs that have become ready since the last wakeup.
    unannounced: u64,
    wake_all_at: Option<Instant>,
}

impl Wakeups {
    pub(super) fn announce(&mut self, jobs: u64) {
        self.unannounced += jobs;
    }

    pub(super) fn set_awake(&mut self, node: &WorkerNode, is_awake: bool) {
        if is_awake {
            self.awake.insert(node.clone());
        } else {
            self.awake.remove(node);
        }
    }

    pub(super) fn forget_gone(&mut self, nodes: &WorkerNodes) {
        self.awake.retain(|node| nodes.is_live(node));
    }

    /// Those of `able` that are to be woken up now. They count as awake from here on.
    pub(super) fn due(
        &mut self,
        backlog: u64,
        able: impl Iterator<Item = WorkerNode>,
        now: Instant,
        env: &dyn Env,
    ) -> Vec<WorkerNode> {
        let unannounced = std::mem::take(&mut self.unannounced).min(backlog);
        if backlog == 0 {
            self.wake_all_at = None;
            return Vec::new();
        }
        let is_overdue = now >= *self.wake_all_at.get_or_insert(now + WAKE_ALL_AFTER);
        let mut asleep: Vec<_> = able.filter(|node| !self.awake.contains(node)).collect();
        if !is_overdue && unannounced < asleep.len() as u64 {
            let first = env.random() % asleep.len() as u64;
            asleep.rotate_left(first as usize);
            asleep.truncate(unannounced as usize);
        }
        self.awake.extend(asleep.iter().cloned());
        asleep
    }

    pub(super) fn wake_at(&self, now: Instant) -> Option<Instant> {
        self.wake_all_at.filter(|at| *at > now)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Wakeup {
    /// Another node than this passes it on.
    pub(super) to: NodeName,
    pub(super) queue: Arc<str>,
    pub(super) shard: ShardId,
    pub(super) backlog: u64,
}

impl PeerRequest for Wakeup {
    const NAME: &'static str = "jobs.ring";
    const LANE: Lane = Lane::Calls;
    /// Whether it arrived.
    type Reply = bool;
}

/// Carries wakeups to the dispatchers of this node and of others.
pub(super) struct WakeupSender {
    transport: Transport,
    dispatchers: VecMap<Arc<str>, EventSender>,
}

impl WakeupSender {
    pub(super) fn serve(
        transport: Transport,
        dispatchers: VecMap<Arc<str>, EventSender>,
    ) -> Arc<Self> {
        let sender = Arc::new(Self { transport, dispatchers });
        let serving = sender.clone();
        sender.transport.handle::<Wakeup, _>(move |_, wakeup| {
            let sender = serving.clone();
            async move { sender.pass(&wakeup.to, &wakeup).await }
        });
        sender
    }

    /// Goes by way of `relay` if the node cannot be reached directly. It reports a failure only after a
    /// delay, since the next wakeup follows at once.
    pub(super) async fn send(
        &self,
        wakeup: &Wakeup,
        relay: Option<&NodeName>,
        random: u64,
    ) -> bool {
        let mut has_arrived = self.pass(&wakeup.to, wakeup).await;
        if !has_arrived && let Some(relay) = relay {
            has_arrived = self.pass(relay, wakeup).await;
        }
        if !has_arrived {
            sleep(Backoff::PEER.delay(u32::MAX, random)).await;
        }
        has_arrived
    }

    async fn pass(&self, node: &NodeName, wakeup: &Wakeup) -> bool {
        if *node == self.transport.identity().name {
            let woken_up = DispatchEvent::WokenUp(wakeup.shard, wakeup.backlog);
            if let Some(dispatcher) = self.dispatchers.get(&wakeup.queue) {
                let _ = dispatcher.send(woken_up);
            }
            return *node == wakeup.to;
        }
        self.transport.link(node, Lane::Calls).is_some()
            && self.transport.call(node, wakeup, WAKEUP_TIMEOUT).await == Ok(true)
    }
}
