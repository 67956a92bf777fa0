//! Looks at every node at even intervals, without costing it time or packets.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    architect::Decision,
    node::Node,
    sim::{
        report::NodeSample,
        world::{EPOCH, World},
    },
};

const INTERVAL_MIN: Duration = Duration::from_millis(250);

/// About what a chart can show.
const SAMPLES_MAX: u32 = 400;

type Taken = Vec<(Duration, Vec<NodeSample>)>;

pub(super) struct Samples {
    /// The world's time when the cluster had formed.
    pub(super) origin: Duration,
    interval: Duration,
    taken: Taken,
    /// By node, its own time, and summary. Gathered all along, since a crash forgets them.
    decisions: BTreeMap<(usize, u64, String), Decision>,
}

impl Samples {
    pub(super) fn new(duration: Duration) -> Self {
        let (origin, taken, decisions) = Default::default();
        Self { origin, interval: INTERVAL_MIN.max(duration / SAMPLES_MAX), taken, decisions }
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
                let claimed = Duration::from_millis(key.1).saturating_sub(EPOCH + self.origin);
                let at = claimed.clamp(before, now).as_millis() as u64;
                decision.time_ms = self.decisions.get(&key).map_or(at, |known| known.time_ms);
                self.decisions.insert(key, decision);
            }
        }
        self.taken.push((now, nodes));
    }

    pub(super) fn finish(self) -> (Taken, Vec<Decision>) {
        let mut decisions: Vec<_> = self.decisions.into_values().collect();
        decisions.sort_by_key(|decision| decision.time_ms);
        (self.taken, decisions)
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
