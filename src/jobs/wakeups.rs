//! Tells nodes that a partition has jobs, so that none has to keep asking.
//!
//! A node is *awake* to a line from a wakeup until a poll finds nothing left in it. It then polls by
//! itself when it has a worker for that line, so it is woken up only for other lines.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    events::{DispatchEvent, EventSender},
    lines::{Backlog, LineId},
    wire::WorkerNode,
    worker_nodes::WorkerNodes,
};
use crate::{
    actor::Backoff,
    collections::VecMap,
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
    /// What each node was last told.
    awake: VecMap<WorkerNode, Backlog>,
    /// Jobs that have become ready since the last wakeup.
    unannounced: u64,
    /// It is woken up first, so that a workflow's steps need not leave its shard's node.
    preferred: Option<NodeName>,
    wake_all_at: Option<Instant>,
}

impl Wakeups {
    pub(super) fn preferring(node: Option<NodeName>) -> Self {
        Self { preferred: node, ..Self::default() }
    }

    pub(super) fn announce(&mut self, jobs: u64) {
        self.unannounced += jobs;
    }

    /// With an empty `backlog`, the node is asleep.
    pub(super) fn told(&mut self, node: &WorkerNode, backlog: Backlog) {
        self.awake.insert(node.clone(), backlog);
    }

    pub(super) fn forget_gone(&mut self, nodes: &WorkerNodes) {
        self.awake.retain(|node, _| nodes.may_be_up(node));
    }

    /// The nodes to wake up now, each with its `backlog`. They count as awake from here on. `ready`
    /// counts the jobs that any node could take.
    pub(super) fn due(
        &mut self,
        ready: u64,
        backlog: impl Fn(&WorkerNode) -> Backlog,
        live: impl Iterator<Item = WorkerNode>,
        suspected: impl Iterator<Item = WorkerNode>,
        now: Instant,
        env: &dyn Env,
    ) -> Vec<(WorkerNode, Backlog)> {
        let unannounced = std::mem::take(&mut self.unannounced).min(ready);
        self.wake_all_at = (ready > 0).then(|| self.wake_all_at.unwrap_or(now + WAKE_ALL_AFTER));
        let is_for_all = self.wake_all_at.is_none_or(|at| now >= at);
        let has_news = |(node, backlog): &(WorkerNode, Backlog)| {
            let is_known =
                |line: &LineId| self.awake.get(node).is_some_and(|it| it.contains_key(line));
            !backlog.keys().all(is_known)
        };
        let nodes = live.chain(suspected.filter(|_| is_for_all));
        let offers = nodes.map(|node| (node.clone(), backlog(&node)));
        let mut asleep: Vec<_> = offers.filter(has_news).collect();
        if !is_for_all && unannounced < asleep.len() as u64 {
            let is_preferred = |node: &WorkerNode| self.preferred.as_ref() == Some(&node.name);
            let preferred = asleep.iter().position(|(node, _)| is_preferred(node));
            let first = preferred.unwrap_or_else(|| (env.random() % asleep.len() as u64) as usize);
            asleep.rotate_left(first);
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
    /// If it is empty, the partition has revoked an attempt.
    pub(super) backlog: Backlog,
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
            let woken_up = DispatchEvent::WokenUp(wakeup.shard, wakeup.backlog.clone());
            if let Some(dispatcher) = self.dispatchers.get(&wakeup.queue) {
                let _ = dispatcher.send(woken_up);
            }
            return *node == wakeup.to;
        }
        self.transport.link(node, Lane::Calls).is_some()
            && self.transport.call(node, wakeup, WAKEUP_TIMEOUT).await == Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ids::Generation, sim::SimEnv};

    #[tokio::test(start_paused = true)]
    async fn the_preferred_node_is_woken_up_first_and_the_others_while_it_is_awake() {
        let node = |name: &str| WorkerNode {
            name: name.parse().unwrap(),
            generation: Generation(1),
            store: None,
        };
        for seed in 0..20 {
            let env = SimEnv::new(seed);
            let mut wakeups = Wakeups::preferring(Some(node("b").name));
            let mut wake_for_one_job = || {
                wakeups.announce(1);
                let backlog = |_: &WorkerNode| [(LineId::MAIN, 1)].into_iter().collect();
                let live = ["a", "b", "c"].map(node).into_iter();
                let due = wakeups.due(1, backlog, live, [].into_iter(), Instant::now(), &env);
                Vec::from_iter(due.into_iter().map(|(node, _)| node))
            };
            assert_eq!(wake_for_one_job(), [node("b")]);
            assert!(matches!(&wake_for_one_job()[..], [other] if *other != node("b")));
        }
    }
}
