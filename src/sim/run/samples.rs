//! Looks at every node at even intervals, without costing it time or packets.

use std::time::Duration;

use crate::{
    architect::Decision,
    collections::{VecMap, sort_by_key},
    node::Node,
    sim::{
        history::{History, NodeSample},
        world::{EPOCH, World},
    },
};

const INTERVAL_MIN: Duration = Duration::from_millis(250);

/// About what a chart can show.
const SAMPLES_MAX: u32 = 400;

#[derive(Default)]
pub(super) struct Sampler {
    /// The world's time when the cluster had formed.
    pub(super) origin: Duration,
    interval: Duration,
    taken: Vec<(Duration, Vec<NodeSample>)>,
    /// By node, its own time, and summary. Gathered all along, since a crash forgets them.
    decisions: VecMap<(usize, u64, String), Decision>,
}

impl Sampler {
    pub(super) fn new(duration: Duration) -> Self {
        Self { interval: INTERVAL_MIN.max(duration / SAMPLES_MAX), ..Self::default() }
    }

    pub(super) fn take_if_due(&mut self, world: &World, now: Duration) {
        if now >= self.interval * self.taken.len() as u32 {
            self.take(world, now);
        }
    }

    pub(super) fn take(&mut self, world: &World, now: Duration) {
        let before = self.taken.last().map_or(Duration::ZERO, |(at, _)| *at);
        let mut nodes = Vec::new();
        for (number, host) in world.hosts.iter().enumerate().filter(|(_, host)| !host.paused) {
            nodes.extend(host.peek(sample));
            for mut decision in host.peek(Node::own_decisions).into_iter().flatten() {
                let key = (number, decision.time_ms, decision.summary.clone());
                // The node's clock may be off, and the decision was made since the last look.
                let claimed =
                    Duration::from_millis(decision.time_ms).saturating_sub(EPOCH + self.origin);
                let at = claimed.clamp(before, now).as_millis() as u64;
                decision.time_ms = self.decisions.get(&key).map_or(at, |known| known.time_ms);
                self.decisions.insert(key, decision);
            }
        }
        self.taken.push((now, nodes));
    }

    pub(super) fn add_to(self, history: &mut History) {
        history.samples = self.taken;
        history.decisions = self.decisions.into_values().collect();
        sort_by_key(&mut history.decisions, |decision| decision.time_ms);
    }
}

fn sample(node: &Node) -> NodeSample {
    let roster = node.shards().roster();
    let shards = roster.iter().flat_map(|roster| roster.shards());
    NodeSample {
        name: node.name().clone(),
        leads: shards.filter_map(|shard| node.shards().serving(shard)).count(),
        workers: node.pools().status().iter().map(|pool| pool.workers).sum(),
        mailbox_depth: node.actors().status().mailbox_depth,
    }
}
