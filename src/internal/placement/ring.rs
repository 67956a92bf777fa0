//! The hash ring, which gives each shard an order of all nodes that a join or a loss does not upset.

use std::hash::{Hash, Hasher};

use hashring::HashRing;

use super::spread::{NodeIndex, Site};
use crate::ids::ShardId;

/// With this many, a node's share of the ring varies less than a few dozen shards' luck does.
const POINTS_PER_NODE: u16 = 64;

pub(super) struct Ring<'a> {
    ring: HashRing<Point<'a>>,
    /// The node of each point, in the ring's order.
    owners: Vec<NodeIndex>,
    /// For each node, where in `owners` its points are.
    positions: Vec<[usize; POINTS_PER_NODE as usize]>,
}

#[derive(Clone)]
struct Point<'a> {
    name: &'a str,
    number: u16,
    node: NodeIndex,
}

/// Explicit bytes, because derived hashes differ between platforms and compilers.
impl Hash for Point<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.number.to_be_bytes());
        state.write(self.name.as_bytes());
    }
}

impl<'a> Ring<'a> {
    pub(super) fn new(sites: &[&'a Site]) -> Self {
        let points = sites.iter().enumerate().flat_map(|(node, site)| {
            (0..POINTS_PER_NODE).map(move |number| Point { name: site.name.as_str(), number, node })
        });
        let mut ring = HashRing::new();
        ring.batch_add(points.collect());

        let mut owners = Vec::with_capacity(ring.len());
        let mut positions = vec![[0; POINTS_PER_NODE as usize]; sites.len()];
        for Point { node, number, .. } in ring.clone() {
            positions[node][usize::from(number)] = owners.len();
            owners.push(node);
        }
        Self { ring, owners, positions }
    }

    /// Every node once, as met going round from the shard's place.
    pub(super) fn walk(&self, shard: ShardId) -> Vec<NodeIndex> {
        // No node has an empty name, so no shard sits exactly on a point.
        let Some(first) = self.ring.get(&Point { name: "", number: shard.0, node: 0 }) else {
            return Vec::new();
        };
        let start = self.positions[first.node][usize::from(first.number)];
        let (before, after) = self.owners.split_at(start);
        let mut met = vec![false; self.positions.len()];
        let is_new = |&node: &NodeIndex| !std::mem::replace(&mut met[node], true);
        after.iter().chain(before).copied().filter(is_new).take(self.positions.len()).collect()
    }
}
