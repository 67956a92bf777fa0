//! What can call for another node, and what one more should make of it.

use super::sample::ClusterSample;
use crate::{
    architect::{
        Config,
        node_load::NodeLoad,
        proposal::{Benefit, SafetyCheck, mean, number, percent},
    },
    ids::NodeName,
};

/// Nodes are wanted until each is this far within the threshold that was passed.
const TARGET_SHARE: f64 = 0.8;

/// Below this mean load, moving shards does more for a saturated node than a new one would.
const SHARED_LOAD_MIN: f64 = 0.6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bottleneck {
    Utilisation,
    Latency,
    Memory,
    Actors,
}

pub(super) const BOTTLENECKS: [Bottleneck; 4] =
    [Bottleneck::Utilisation, Bottleneck::Latency, Bottleneck::Memory, Bottleneck::Actors];

/// What one more node should make of a bottleneck.
pub(super) struct Forecast {
    /// The bottleneck, in words.
    pub(super) cause: String,
    pub(super) benefit: Benefit,
    /// The number of nodes that would end it; zero if the model cannot tell.
    pub(super) nodes_needed: usize,
}

/// How near the node is to the most that it can do.
fn occupancy(node: &NodeLoad) -> f64 {
    if node.has_full_pool { 0.95 } else { node.load().min(0.95) }
}

impl Bottleneck {
    /// The nodes that share it. All hold replicas, but work and actors go with the leads.
    pub(super) fn sharers(self, cluster: &ClusterSample) -> Vec<(&NodeName, &NodeLoad)> {
        match self {
            Self::Memory => cluster.nodes.iter().collect(),
            _ => cluster.leaders().collect(),
        }
    }

    pub(super) fn mean(self, cluster: &ClusterSample) -> f64 {
        mean(self.sharers(cluster).into_iter().map(|(_, it)| self.of_node(it)))
    }

    pub(super) fn holds(self, cluster: &ClusterSample, config: &Config) -> bool {
        let mut nodes =
            self.sharers(cluster).into_iter().map(|(_, it)| it).filter(|it| it.wedged_seconds == 0);
        match self {
            Self::Utilisation => nodes.any(|it| it.load() > config.saturation),
            Self::Latency => nodes.any(|it| u128::from(it.p95_ms) > config.latency.as_millis()),
            Self::Memory => nodes.any(|it| it.needs_memory),
            Self::Actors => self.figure(cluster) > config.actors as f64,
        }
    }

    /// What a node has of the load that a newcomer would share.
    pub(super) fn of_node(self, node: &NodeLoad) -> f64 {
        match self {
            Self::Utilisation | Self::Latency => node.load(),
            Self::Memory => node.memory_share(),
            Self::Actors => node.actors.into(),
        }
    }

    /// The one number that shows it for the whole cluster.
    pub(super) fn figure(self, cluster: &ClusterSample) -> f64 {
        match self {
            Self::Latency => cluster.leaders().map(|(_, it)| it.p95_ms).max().unwrap_or(0).into(),
            _ => self.mean(cluster),
        }
    }

    /// Whether the figure that it would have `after` a node's removal is well within its threshold.
    pub(super) fn leaves_room(self, after: f64, config: &Config) -> Option<SafetyCheck> {
        let (what, limit) = match self {
            Self::Utilisation => ("the mean utilisation", SHARED_LOAD_MIN),
            Self::Memory => ("the share of memory in use", config.memory * TARGET_SHARE),
            Self::Actors => ("each node's actors", config.actors as f64 * TARGET_SHARE),
            Self::Latency => return None,
        };
        Some(SafetyCheck::at_most(what, after, limit))
    }

    pub(super) fn forecast(self, cluster: &ClusterSample, config: &Config) -> Forecast {
        let sharers = self.sharers(cluster).len();
        let before = self.figure(cluster);
        let count = sharers as f64;
        let others = cluster.nodes.len() - sharers;
        let thinned = count / (count + 1.0);
        let enough =
            |limit: f64| (count * before / (limit * TARGET_SHARE)).ceil() as usize + others;
        match self {
            Self::Utilisation => {
                let after = if before < SHARED_LOAD_MIN { before } else { before * thinned };
                let cause =
                    format!("a node is saturated, and the mean utilisation is {}", percent(before));
                let benefit = Benefit::less("mean_utilisation", before, after);
                Forecast { cause, benefit, nodes_needed: enough(config.saturation) }
            }
            Self::Latency => {
                // The time in a queue goes with 1 / (1 − occupancy). Time that is not spent in one
                // stays.
                let slowest = cluster.leaders().map(|(_, it)| it).max_by_key(|it| it.p95_ms);
                let busy = slowest.map_or(0.0, occupancy);
                let after = before * (1.0 - busy) / (1.0 - busy * thinned);
                let cause = format!(
                    "one message in twenty takes over {} ms on a node that is {} busy",
                    number(before),
                    percent(busy)
                );
                let benefit = Benefit::less("p95_ms", before, after).by_at_least(0.2);
                Forecast { cause, benefit, nodes_needed: 0 }
            }
            Self::Memory => Forecast {
                cause: "a node has freed what it can, and is still short of memory".into(),
                benefit: Benefit::less("mean_memory_share", before, before * thinned),
                nodes_needed: enough(config.memory),
            },
            Self::Actors => Forecast {
                cause: format!("the nodes have {} actors each", number(before)),
                benefit: Benefit::less("mean_actors", before, before * thinned),
                nodes_needed: enough(config.actors as f64),
            },
        }
    }
}
