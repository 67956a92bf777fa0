//! What a runner saw, for the checkers. Times count from the moment when the cluster had formed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{check::Check, plan::OperationKind};
use crate::{architect::Decision, cluster::ClusterStatus, ids::NodeName};

#[derive(Default)]
pub(crate) struct History {
    /// Every attempt. After the healing, a runner retries each write until it is answered, and
    /// then reads every counter once more.
    pub(crate) calls: Vec<CallRecord>,
    /// In the order in which they happened.
    pub(crate) deliveries: Vec<Delivery>,
    /// When the last fault had ended.
    pub(crate) healed: Duration,
    /// When, after that, every member had got answers to all its closing operations.
    pub(crate) recovered: Option<Duration>,
    /// The first one that found the cluster settled, or else the last.
    pub(crate) survey: Survey,
    pub(crate) decisions: Vec<Decision>,
    /// Panics, and nodes that stopped by themselves, unless the scenario asked for it.
    pub(crate) failures: Vec<String>,
    /// `None` if nothing went wrong on purpose, or the runner cannot see into the nodes.
    pub(crate) safety: Option<SafetyLog>,
    /// The nodes that answered, at even intervals.
    pub(crate) samples: Vec<(Duration, Vec<NodeSample>)>,
    /// Those that the runner or its workloads have made themselves.
    pub(crate) checks: Vec<Check>,
}

/// One node at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeSample {
    pub(crate) name: NodeName,
    /// The shards that it serves.
    pub(crate) leads: usize,
    /// The workers of its pools.
    pub(crate) workers: usize,
    /// The messages that wait in its mailboxes.
    pub(crate) mailbox_depth: usize,
}

/// What the cluster said of its health, beside what was true.
#[derive(Default)]
pub(crate) struct SafetyLog {
    pub(crate) samples: Vec<SafetySample>,
    /// From question to answer, each time that a node said `healthy`.
    pub(crate) healthy: Vec<(Duration, Duration)>,
    /// Nodes that were first ready before they had caught up.
    pub(crate) ready_too_soon: Vec<(Duration, String)>,
}

/// What was true at one moment.
pub(crate) struct SafetySample {
    pub(crate) at: Duration,
    pub(crate) all_ready: bool,
    /// Why one more loss would stop a shard, counting every replica that runs.
    pub(crate) missing: Option<String>,
    /// The same, counting only those that keep up, reach each other and have a working disk.
    pub(crate) unsound: Option<String>,
}

impl SafetySample {
    pub(crate) const INTERVAL: Duration = Duration::from_millis(100);
}

/// One attempt at an operation.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct CallRecord {
    /// The same for all attempts of one operation.
    pub(crate) operation: u64,
    /// The number of the node that was asked.
    pub(crate) via: usize,
    pub(crate) key: usize,
    pub(crate) kind: OperationKind,
    pub(crate) began: Duration,
    pub(crate) ended: Duration,
    pub(crate) answer: CallOutcome,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallOutcome {
    /// A counter's value.
    Value(u64),
    /// Any other success.
    Done,
    /// It was not delivered, so it has had no effect.
    Refused,
    /// It may have had an effect, or may yet have one.
    Unknown,
}

impl CallOutcome {
    pub(crate) fn is_success(self) -> bool {
        matches!(self, Self::Value(_) | Self::Done)
    }
}

/// Each ask to a room counts as a sender of its own, whose number is this plus its operation's id.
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
#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) at: Duration,
    /// The nodes that it should have.
    pub(crate) members: Vec<NodeName>,
    /// Of those that answered.
    pub(crate) views: Vec<(NodeName, ClusterStatus)>,
    /// For each shard, where ring and pins want it, the leader first; if the runner can tell.
    pub(crate) ideal: Option<Vec<Vec<NodeName>>>,
}
