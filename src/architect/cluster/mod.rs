//! The rules about the whole cluster. All are pure. Every node feeds them, so that a new leader of
//! the control shard does not start from nothing, but only that leader decides.

pub(super) mod leads;
pub(super) mod losses;
pub(super) mod nodes;
pub(super) mod readers;
pub(super) mod region;
mod steady;
mod strain;
pub(super) mod summary;
pub(super) mod wedged;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use self::summary::Summary;
use super::{Config, gate::Guard};
use crate::{
    ids::{NodeName, ShardId},
    placement::Site,
};

/// After a change, summaries take this long to be measured and gossiped anew.
const SETTLE: Duration = Duration::from_secs(5);

/// What has not moved by then will not: it outlasts hand-overs, and the copying of most shards.
const PATIENCE: Duration = Duration::from_secs(120);

const FIRST_HOLD: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Default)]
pub(super) struct Snapshot {
    /// The members that are alive and staying.
    pub(super) nodes: BTreeMap<NodeName, Summary>,
    /// The members that gossip does not show alive.
    pub(super) gone: BTreeSet<NodeName>,
    pub(super) members: BTreeSet<NodeName>,
    /// The members on which shards are placed.
    pub(super) sites: Vec<Site>,
    pub(super) replicas: usize,
    pub(super) shards: Vec<Shard>,
    pub(super) pins: BTreeMap<ShardId, NodeName>,
    pub(super) lead_region: Option<String>,
    pub(super) shunned: BTreeSet<NodeName>,
    pub(super) readers: BTreeSet<(ShardId, NodeName)>,
    /// Those that this node has begun in the last minute.
    pub(super) moves: usize,
    pub(super) nodes_min: usize,
    /// The members that the provisioner could take back. `None` if there is no provisioner.
    pub(super) removable: Option<BTreeSet<NodeName>>,
    /// The roster names a node that is being added or removed.
    pub(super) has_errand: bool,
    /// That node, if it is being removed.
    pub(super) removing: Option<NodeName>,
    /// The node that this architect has last ordered, or taken over.
    pub(super) ordered: Option<NodeName>,
    /// Why the last addition or removal of a node has failed.
    pub(super) provision_error: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Shard {
    pub(super) leader: Option<NodeName>,
    pub(super) voters: Vec<NodeName>,
}

/// A change to the roster.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Amendment {
    Pin(ShardId, Option<NodeName>),
    Region(Option<String>),
    Shun(NodeName, bool),
    Reader(ShardId, NodeName, bool),
    Retire(NodeName),
    EndErrand(NodeName),
}

impl Snapshot {
    fn shard(&self, shard: ShardId) -> Option<&Shard> {
        self.shards.get(shard.index())
    }

    fn leads_of(&self, node: &NodeName) -> usize {
        self.shards.iter().filter(|shard| shard.leader.as_ref() == Some(node)).count()
    }

    fn is_in(&self, node: &NodeName, region: &str) -> bool {
        self.sites.iter().any(|site| site.name == *node && site.region.as_deref() == Some(region))
    }

    /// The nodes that can be given leads.
    fn leaders(&self) -> impl Iterator<Item = (&NodeName, &Summary)> {
        let able = || {
            self.nodes
                .iter()
                .filter(|(node, it)| !self.shunned.contains(*node) && it.wedged_seconds == 0)
        };
        let region = self.lead_region.as_deref();
        let region = region.filter(|region| able().any(|(node, _)| self.is_in(node, region)));
        able().filter(move |(node, _)| region.is_none_or(|region| self.is_in(node, region)))
    }

    /// For any move of `shard`.
    fn guards(&self, shard: &Shard, config: &Config) -> [Guard; 2] {
        let live = shard.voters.iter().filter(|node| !self.gone.contains(*node)).count();
        [
            Guard::Quorum { live, voters: shard.voters.len() },
            Guard::Moves { made: self.moves, budget: config.moves_per_minute },
        ]
    }
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0_u32), |(sum, count), value| (sum + value, count + 1));
    sum / f64::from(count.max(1))
}
