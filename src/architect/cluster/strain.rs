//! What can call for another node, and what one more should make of it.

use super::{Snapshot, mean, summary::Summary};
use crate::{
    architect::{
        Config,
        gate::{Benefit, number, percent},
    },
    ids::NodeName,
};

/// Nodes are wanted until each is this far within the threshold that was passed.
pub(super) const AIM: f64 = 0.8;

/// Below this mean load, moving shards does more for a saturated node than a new one would.
pub(super) const SHARED_LOAD_MIN: f64 = 0.6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::architect) enum Strain {
    Utilisation,
    Latency,
    Memory,
    Actors,
}

pub(super) const STRAINS: [Strain; 4] =
    [Strain::Utilisation, Strain::Latency, Strain::Memory, Strain::Actors];

/// How near the node is to the most that it can do.
fn occupancy(node: &Summary) -> f64 {
    if node.has_full_pool { 0.95 } else { node.load().min(0.95) }
}

impl Strain {
    /// Those that share it. All hold replicas, but work and actors go with the leads.
    pub(super) fn bearers(self, now: &Snapshot) -> Vec<(&NodeName, &Summary)> {
        match self {
            Self::Memory => now.nodes.iter().collect(),
            _ => now.leaders().collect(),
        }
    }

    pub(super) fn mean(self, now: &Snapshot) -> f64 {
        mean(self.bearers(now).into_iter().map(|(_, it)| self.of_node(it)))
    }

    pub(super) fn holds(self, now: &Snapshot, config: &Config) -> bool {
        let mut nodes =
            self.bearers(now).into_iter().map(|(_, it)| it).filter(|it| it.wedged_seconds == 0);
        match self {
            Self::Utilisation => nodes.any(|it| it.load() > config.saturation),
            Self::Latency => nodes.any(|it| u128::from(it.p95_ms) > config.latency.as_millis()),
            Self::Memory => nodes.any(|it| it.needs_memory),
            Self::Actors => self.figure(now) > config.actors as f64,
        }
    }

    /// What a node has of the load that a newcomer would share.
    pub(super) fn of_node(self, node: &Summary) -> f64 {
        match self {
            Self::Utilisation | Self::Latency => node.load(),
            Self::Memory => node.memory_share(),
            Self::Actors => node.actors.into(),
        }
    }

    pub(super) fn figure(self, now: &Snapshot) -> f64 {
        match self {
            Self::Latency => now.leaders().map(|(_, it)| it.p95_ms).max().unwrap_or(0).into(),
            _ => self.mean(now),
        }
    }

    /// Its name, what one more node should make of it, and the nodes that would end it.
    pub(super) fn forecast(self, now: &Snapshot, config: &Config) -> (String, Benefit, usize) {
        let bearers = self.bearers(now).len();
        let before = self.figure(now);
        let count = bearers as f64;
        let others = now.nodes.len() - bearers;
        let thinned = count / (count + 1.0);
        let enough = |limit: f64| (count * before / (limit * AIM)).ceil() as usize + others;
        match self {
            Self::Utilisation => {
                let after = if before < SHARED_LOAD_MIN { before } else { before * thinned };
                let cause =
                    format!("a node is saturated, and the mean utilisation is {}", percent(before));
                (cause, Benefit::less("mean_utilisation", before, after), enough(config.saturation))
            }
            Self::Latency => {
                // The time in a queue goes with 1 / (1 − occupancy). Time that is not spent in one stays.
                let slowest = now.leaders().map(|(_, it)| it).max_by_key(|it| it.p95_ms);
                let busy = slowest.map_or(0.0, occupancy);
                let after = before * (1.0 - busy) / (1.0 - busy * thinned);
                let cause = format!(
                    "one message in twenty takes over {} ms on a node that is {} busy",
                    number(before),
                    percent(busy)
                );
                (cause, Benefit::less("p95_ms", before, after).by_at_least(0.2), 0)
            }
            Self::Memory => {
                let cause = "a node has freed what it can, and is still short of memory".into();
                (
                    cause,
                    Benefit::less("mean_memory_share", before, before * thinned),
                    enough(config.memory),
                )
            }
            Self::Actors => {
                let cause = format!("the nodes have {} actors each", number(before));
                (
                    cause,
                    Benefit::less("mean_actors", before, before * thinned),
                    enough(config.actors as f64),
                )
            }
        }
    }
}
