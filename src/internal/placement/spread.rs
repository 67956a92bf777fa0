//! Keeps a shard's replicas apart: in different regions first, then in different zones.

use std::ops::Add;

use super::{Node, Site};

/// For each node, numbers that are equal where the region is, and where region and zone are.
pub(super) struct Topology(Vec<(usize, usize)>);

/// How many pairs of replicas share a region, and how many a zone. Less is better, regions first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Crowding(usize, usize);

impl Add for Crowding {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1)
    }
}

impl Topology {
    pub(super) fn new(sites: &[&Site]) -> Self {
        let places = sites.iter().map(|site| {
            let region = sites.iter().take_while(|other| other.region != site.region);
            let zone = sites
                .iter()
                .take_while(|other| (&other.region, &other.zone) != (&site.region, &site.zone));
            (region.count(), zone.count())
        });
        Self(places.collect())
    }

    pub(super) fn nodes(&self) -> usize {
        self.0.len()
    }

    /// Up to `replicas` nodes, each the first of the walk that crowds the others least. Zones nest
    /// in regions, so no other choice is better spread.
    pub(super) fn choose(&self, walk: &[Node], replicas: usize) -> Vec<Node> {
        let mut chosen = Vec::new();
        for _ in 0..replicas.min(walk.len()) {
            let free = walk.iter().filter(|node| !chosen.contains(*node));
            let next = free.min_by_key(|&&node| self.crowding_of(node, chosen.iter()));
            chosen.extend(next);
        }
        chosen
    }

    /// Whether `node` can take `slot` with the shard as well spread as before.
    pub(super) fn may_replace(&self, nodes: &[Node], slot: usize, node: Node) -> bool {
        let others = || nodes[..slot].iter().chain(&nodes[slot + 1..]);
        !nodes.contains(&node)
            && self.crowding_of(node, others()) <= self.crowding_of(nodes[slot], others())
    }

    /// The crowding of the whole shard if `node` took `slot`.
    pub(super) fn crowding_with(&self, nodes: &[Node], slot: usize, node: Node) -> Crowding {
        let mut nodes = nodes.to_vec();
        nodes[slot] = node;
        let each = (0..nodes.len()).map(|at| self.crowding_of(nodes[at], nodes[..at].iter()));
        each.fold(Crowding::default(), Add::add)
    }

    fn crowding_of<'a>(&self, node: Node, others: impl Iterator<Item = &'a Node>) -> Crowding {
        let (region, zone) = self.0[node];
        let each = others.map(|&other| {
            Crowding((self.0[other].0 == region).into(), (self.0[other].1 == zone).into())
        });
        each.fold(Crowding::default(), Add::add)
    }
}
