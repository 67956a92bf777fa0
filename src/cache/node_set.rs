//! Names nodes in one word each, so that every entry can record whose near caches have it.

use std::ops::BitOrAssign;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::ids::NodeName;

/// A node, by a hash of its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NodeHash(u64);

/// A set of nodes in one word, so that every entry can have one. Nodes may share a bit, and then
/// hear of each other's keys.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NodeSet(u64);

impl NodeHash {
    pub(super) fn of(node: &NodeName) -> Self {
        Self(xxh3_64(node.as_str().as_bytes()))
    }
}

impl NodeSet {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn includes(self, node: NodeHash) -> bool {
        self.0 & Self::from(node).0 != 0
    }
}

impl From<NodeHash> for NodeSet {
    fn from(node: NodeHash) -> Self {
        Self(1 << (node.0 % 64))
    }
}

impl BitOrAssign for NodeSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
