//! What a router sees, and has done.

use serde::{Deserialize, Serialize};

use super::{Health, Policy};
use crate::ids::NodeName;

/// The state of one router. The counters only grow.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The policy in force.
    pub policy: Policy,
    /// Tells and asks that it was given.
    pub calls: u64,
    /// Attempts after one that was not delivered.
    pub failovers: u64,
    /// Attempts after one whose outcome is unknown.
    pub repeats: u64,
    /// Calls that ended in an error.
    pub failed: u64,
    /// The pools that it may use, healthy or not, in the order of the route's pools and then of the
    /// nodes' names.
    pub targets: Vec<TargetStatus>,
}

/// One node's pool.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TargetStatus {
    /// The node.
    pub node: NodeName,
    /// The pool.
    pub pool: String,
    /// How far it is from the router's node.
    pub distance: Distance,
    /// Whether it gets traffic.
    pub health: Health,
    /// Its workers.
    pub workers: usize,
    /// Its jobs that run or wait: as last reported, corrected by this node's calls since.
    pub jobs: usize,
}

/// How far apart two nodes are. Nodes that name no zone, or no region, count as sharing one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Distance {
    /// In the same zone.
    Zone,
    /// In another zone of the same region.
    Region,
    /// In another region.
    Abroad,
}
