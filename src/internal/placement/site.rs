//! The nodes that shards are placed on.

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
