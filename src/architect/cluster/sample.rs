//! The cluster at one moment, as its rules see it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    architect::{Config, node_load::NodeLoad, proposal::SafetyCheck},
    collections::VecMap,
    ids::{NodeName, ShardId},
    placement::Site,
};

#[derive(Debug, Clone, Default)]
pub(crate) struct ClusterSample {
    /// The members that are alive and staying.
    pub(crate) nodes: VecMap<NodeName, NodeLoad>,
    /// The members that gossip does not show alive.
    pub(crate) gone: BTreeSet<NodeName>,
    pub(crate) members: BTreeSet<NodeName>,
    /// The members on which shards are placed.
    pub(crate) sites: Vec<Site>,
    pub(crate) replicas: usize,
    pub(crate) shards: Vec<ShardSample>,
    pub(crate) pins: BTreeMap<ShardId, NodeName>,
    pub(crate) lead_region: Option<String>,
    /// The nodes that are kept from leading.
    pub(crate) shunned: BTreeSet<NodeName>,
    pub(crate) readers: BTreeSet<(ShardId, NodeName)>,
    /// The moves of leads and read replicas that this node has begun in the last minute.
    pub(crate) moves: usize,
    pub(crate) nodes_min: usize,
    /// The members that the provisioner could take back. `None` if there is no provisioner.
    pub(crate) removable: Option<BTreeSet<NodeName>>,
    /// The roster names a node that is being added or removed.
    pub(crate) is_provisioning: bool,
    /// That node, if it is being removed.
    pub(crate) removing: Option<NodeName>,
    /// The node that this architect has last ordered, or taken over.
    pub(crate) ordered: Option<NodeName>,
    /// Why the last addition or removal of a node has failed.
    pub(crate) provision_error: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct ShardSample {
    pub(crate) leader: Option<NodeName>,
    pub(crate) voters: Vec<NodeName>,
}

impl ClusterSample {
    pub(super) fn shard(&self, shard: ShardId) -> Option<&ShardSample> {
        self.shards.get(shard.index())
    }

    pub(super) fn leads_of(&self, node: &NodeName) -> usize {
        self.shards.iter().filter(|shard| shard.leader.as_ref() == Some(node)).count()
    }

    pub(super) fn is_in(&self, node: &NodeName, region: &str) -> bool {
        self.sites.iter().any(|site| site.name == *node && site.region.as_deref() == Some(region))
    }

    /// The nodes whose schedulers run, and which are not kept from leading.
    pub(super) fn unblocked(&self) -> impl Iterator<Item = (&NodeName, &NodeLoad)> {
        self.nodes
            .iter()
            .filter(|(node, it)| !self.shunned.contains(*node) && it.wedged_seconds == 0)
    }

    /// The nodes that can be given leads.
    pub(super) fn leaders(&self) -> impl Iterator<Item = (&NodeName, &NodeLoad)> {
        let region = self.lead_region.as_deref();
        let region =
            region.filter(|region| self.unblocked().any(|(node, _)| self.is_in(node, region)));
        self.unblocked()
            .filter(move |(node, _)| region.is_none_or(|region| self.is_in(node, region)))
    }

    /// What must hold for any move of `shard`.
    pub(super) fn move_safety(&self, shard: &ShardSample, config: &Config) -> SafetyCheck {
        let live = shard.voters.iter().filter(|node| !self.gone.contains(*node)).count();
        SafetyCheck::quorum(live, shard.voters.len())
            .and(SafetyCheck::moves(self.moves, config.moves_per_minute))
    }
}
