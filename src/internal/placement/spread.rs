//! Keeps a shard's replicas apart: in different regions first, then in different zones.

use crate::ids::NodeName;

/// A node and its location. Nodes that name no zone, or no region, count as sharing one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Site {
    pub(crate) name: NodeName,
    pub(crate) zone: Option<String>,
    pub(crate) region: Option<String>,
}

/// A site's position in the order of names.
pub(super) type NodeIndex = usize;

/// Each node's location.
pub(super) struct Topology(Vec<LocationIds>);

/// Numbers that are equal for nodes of one region, and for nodes of one zone in it.
#[derive(Clone, Copy)]
struct LocationIds {
    region: usize,
    zone: usize,
}

/// How many pairs of replicas share a region, and how many a zone. Less is better, regions first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Crowding {
    regions: usize,
    zones: usize,
}

impl Topology {
    pub(super) fn new(sites: &[&Site]) -> Self {
        let places = sites.iter().map(|site| {
            let region = sites.iter().take_while(|other| other.region != site.region);
            let zone = sites
                .iter()
                .take_while(|other| (&other.region, &other.zone) != (&site.region, &site.zone));
            LocationIds { region: region.count(), zone: zone.count() }
        });
        Self(places.collect())
    }

    pub(super) fn nodes(&self) -> usize {
        self.0.len()
    }

    /// Up to `replicas` nodes, each the first of the walk that crowds the others least. Zones nest
    /// in regions, so no other choice is better spread.
    pub(super) fn choose(&self, walk: &[NodeIndex], replicas: usize) -> Vec<NodeIndex> {
        let mut chosen = Vec::new();
        for _ in 0..replicas.min(walk.len()) {
            let free = walk.iter().filter(|node| !chosen.contains(*node));
            let next = free.min_by_key(|&&node| self.crowding_of(node, chosen.iter()));
            chosen.extend(next);
        }
        chosen
    }

    /// Whether `node` can take `slot` with the shard as well spread as before.
    pub(super) fn may_replace(&self, nodes: &[NodeIndex], slot: usize, node: NodeIndex) -> bool {
        let others = || nodes[..slot].iter().chain(&nodes[slot + 1..]);
        !nodes.contains(&node)
            && self.crowding_of(node, others()) <= self.crowding_of(nodes[slot], others())
    }

    /// The crowding of the whole shard if `node` took `slot`.
    pub(super) fn crowding_with(
        &self,
        nodes: &[NodeIndex],
        slot: usize,
        node: NodeIndex,
    ) -> Crowding {
        let mut nodes = nodes.to_vec();
        nodes[slot] = node;
        self.crowding(
            nodes
                .iter()
                .enumerate()
                .flat_map(|(at, &node)| nodes[..at].iter().map(move |&other| (node, other))),
        )
    }

    fn crowding_of<'a>(
        &self,
        node: NodeIndex,
        others: impl Iterator<Item = &'a NodeIndex>,
    ) -> Crowding {
        self.crowding(others.map(|&other| (node, other)))
    }

    fn crowding(&self, pairs: impl Iterator<Item = (NodeIndex, NodeIndex)>) -> Crowding {
        let mut crowding = Crowding::default();
        for (one, other) in pairs {
            crowding.regions += usize::from(self.0[one].region == self.0[other].region);
            crowding.zones += usize::from(self.0[one].zone == self.0[other].zone);
        }
        crowding
    }
}
