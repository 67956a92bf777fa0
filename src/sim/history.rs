//! What a runner saw, for the checkers. Times count from the moment when the cluster had formed.

use std::time::Duration;

use super::plan::Request;
use crate::{architect::Decision, cluster::ClusterStatus, ids::NodeName};

#[derive(Debug, Clone, Default)]
pub(crate) struct History {
    /// Every attempt. After the healing, a runner retries each write until it is answered, and
    /// then reads every counter once more.
    pub(crate) calls: Vec<Call>,
    /// In the order in which they happened.
    pub(crate) deliveries: Vec<Delivery>,
    /// When the last fault had ended.
    pub(crate) healed: Duration,
    /// When, after that, every member had had all closing calls answered.
    pub(crate) recovered: Option<Duration>,
    /// The first look at the cluster that was settled, or else the last.
    pub(crate) survey: Survey,
    pub(crate) decisions: Vec<Decision>,
    /// Panics, and nodes that stopped by themselves, unless the scenario asked for it.
    pub(crate) failures: Vec<String>,
    /// `None` if nothing went wrong on purpose, or the runner cannot see into the nodes.
    pub(crate) safety: Option<Safety>,
}

/// What the cluster said of its health, beside what was true.
#[derive(Debug, Clone, Default)]
pub(crate) struct Safety {
    pub(crate) looks: Vec<Look>,
    /// From question to answer, each time that a node said `healthy`.
    pub(crate) healthy: Vec<(Duration, Duration)>,
    /// Nodes that were first ready before they had caught up.
    pub(crate) ready_too_soon: Vec<(Duration, String)>,
}

#[derive(Debug, Clone)]
pub(crate) struct Look {
    pub(crate) at: Duration,
    pub(crate) all_ready: bool,
    /// Why one more loss would stop a shard, counting every replica that runs.
    pub(crate) missing: Option<String>,
    /// The same, counting only those that keep up, reach each other and have a working disk.
    pub(crate) unsound: Option<String>,
}

impl Look {
    pub(crate) const EVERY: Duration = Duration::from_millis(100);
}

/// One attempt at an operation.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Call {
    /// The same for all attempts of one operation.
    pub(crate) operation: u64,
    /// The number of the node that was asked.
    pub(crate) via: usize,
    pub(crate) key: usize,
    pub(crate) request: Request,
    pub(crate) began: Duration,
    pub(crate) ended: Duration,
    pub(crate) answer: Answer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Answer {
    /// A counter's value.
    Value(u64),
    /// Any other success.
    Done,
    /// It was not delivered, so it has had no effect.
    Refused,
    /// It may have had an effect, or may yet have one.
    Unknown,
}

impl Answer {
    pub(crate) fn is_success(self) -> bool {
        matches!(self, Self::Value(_) | Self::Done)
    }
}

/// Each ask to a room is a sender of its own: this, plus its operation.
pub(crate) const FIRST_ASKER: u64 = 1 << 32;

/// A sharded actor took a message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Delivery {
    pub(crate) at: Duration,
    pub(crate) key: usize,
    /// Differs between any two activations of a key.
    pub(crate) activation: u64,
    /// Differs between nodes, and between a node's starts.
    pub(crate) sender: u64,
    /// Rises with each message that the sender sends.
    pub(crate) number: u64,
}

/// The cluster, as each of its nodes saw it at about one moment.
#[derive(Debug, Clone, Default)]
pub(crate) struct Survey {
    pub(crate) at: Duration,
    /// The nodes that it should have.
    pub(crate) members: Vec<NodeName>,
    /// Of those that answered.
    pub(crate) views: Vec<(NodeName, ClusterStatus)>,
    /// For each shard, where ring and pins want it, the leader first; if the runner can tell.
    pub(crate) ideal: Option<Vec<Vec<NodeName>>>,
}
