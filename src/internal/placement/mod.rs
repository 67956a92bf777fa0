//! Where shards should be: pure functions of the roster and the pins.
//!
//! A shard takes the first nodes of its walk round the ring that spread it over regions, then
//! zones. Replicas then move from full nodes to emptier ones, leads are evened out, and so are the
//! second choices of each leader. Leads then go to nodes of better standing. Pins come last, so they
//! touch no other shard.
//!
//! Every node and every release must compute the same, so nothing here may depend on the platform
//! or on the order of the input. Tests pin golden values.

mod balance;
mod ring;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::spread::Site;
use self::{
    ring::Ring,
    spread::{NodeIndex, Topology},
};
use crate::{
    collections::sort_by,
    ids::{NodeName, ShardId},
};

/// Whether a node should lead shards. The first is best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LeadPreference {
    Preferred,
    Ordinary,
    Shunned,
}

/// The shard of a key. Stored data depends on it, so it can never change.
pub(crate) fn shard_of(key: &[u8], shards: u16) -> ShardId {
    ShardId(((u128::from(xxh3_64(key)) * u128::from(shards)) >> 64) as u16)
}

/// For each shard, `replicas` distinct nodes, or all if there are fewer, in the order in which they
/// should lead. A pin names a shard's first node; one on an unknown node or shard is ignored, and
/// so is one on a node of worse standing than the shard's leader.
pub(crate) fn place_by(
    sites: &[Site],
    shards: u16,
    replicas: usize,
    pins: &BTreeMap<ShardId, NodeName>,
    standing: impl Fn(&Site) -> LeadPreference,
) -> Vec<Vec<NodeName>> {
    let sites = by_name(sites);
    if sites.is_empty() || replicas == 0 {
        return vec![Vec::new(); shards.into()];
    }
    let ring = Ring::new(&sites);
    let topology = Topology::new(&sites);
    let walks: Vec<_> = (0..shards).map(|shard| ring.walk(ShardId(shard))).collect();
    let mut placed: Vec<_> = walks.iter().map(|walk| topology.choose(walk, replicas)).collect();

    balance::replicas(&mut placed, &walks, &topology);
    balance::leads(&mut placed, sites.len());
    let standings: Vec<_> = sites.iter().map(|site| standing(site)).collect();
    promote(&mut placed, &standings, &topology);
    for (shard, name) in pins {
        let node = sites.binary_search_by(|site| site.name.cmp(name));
        if let (Some(nodes), Ok(node)) = (placed.get_mut(shard.index()), node)
            && standings[node] <= standings[nodes[0]]
        {
            pin(nodes, node, &topology);
        }
    }
    placed.iter().map(|nodes| names(nodes, &sites)).collect()
}

/// The control shard's voters, spread as those of any shard, in the order in which they should lead.
pub(crate) fn place_control(sites: &[Site], replicas: usize) -> Vec<NodeName> {
    let sites = by_name(sites);
    let walk = Ring::new(&sites).walk(ShardId::CONTROL);
    names(&Topology::new(&sites).choose(&walk, replicas), &sites)
}

/// Gives each lead to a node of the best standing that there is: a replica if possible, and the
/// one with the fewest leads.
fn promote(placed: &mut [Vec<NodeIndex>], standings: &[LeadPreference], topology: &Topology) {
    let mut leads = vec![0; standings.len()];
    placed.iter().for_each(|nodes| leads[nodes[0]] += 1);
    for nodes in placed {
        let better = (0..standings.len()).filter(|&node| standings[node] < standings[nodes[0]]);
        let best =
            better.min_by_key(|node| (standings[*node], !nodes.contains(node), leads[*node]));
        if let Some(best) = best {
            leads[best] += 1;
            pin(nodes, best, topology);
        }
    }
}

/// Puts `leader` first. If it is new, it replaces the last of the nodes that are least missed.
fn pin(nodes: &mut Vec<NodeIndex>, leader: NodeIndex, topology: &Topology) {
    let least_missed = || {
        let crowding = |&slot: &usize| topology.crowding_with(nodes, slot, leader);
        (0..nodes.len()).rev().min_by_key(crowding)
    };
    if let Some(slot) = nodes.iter().position(|&node| node == leader).or_else(least_missed) {
        nodes.remove(slot);
        nodes.insert(0, leader);
    }
}

fn by_name(sites: &[Site]) -> Vec<&Site> {
    let mut sites: Vec<_> = sites.iter().collect();
    sort_by(&mut sites, Ord::cmp);
    sites.dedup_by(|a, b| a.name == b.name);
    sites
}

fn names(nodes: &[NodeIndex], sites: &[&Site]) -> Vec<NodeName> {
    nodes.iter().map(|&node| sites[node].name.clone()).collect()
}
