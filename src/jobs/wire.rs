//! What nodes say to a queue's partitions.
//!
//! A call is sent again when its outcome is unknown, and any may arrive late. Those that change
//! something are recorded under their request's key, except a [`WorkerPoll`], which has a number.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    JobId,
    lines::{Backlog, LineId},
};
use crate::{
    collections::VecMap,
    ids::{Generation, NodeName, StoreId},
};

/// Where producers and operators call the job queues.
pub(super) const PRODUCERS_ADDRESS: &str = "$jobs";

/// Where workers do. It has a window of its own, so a flood of jobs holds up no result.
pub(super) const WORKERS_ADDRESS: &str = "$jobs.work";

/// Where workers poll the task queues, which the workflows' service keeps.
pub(crate) const TASK_WORKERS_ADDRESS: &str = "$jobs.tasks";

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum QueueRequest {
    /// The reply is an `Option<PollReply>`, which is `None` if the poll was ignored. The workflows'
    /// requests have the same variant.
    Poll(WorkerPoll),
    Operate {
        queue: Arc<str>,
        operation: QueueOperation,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum QueueOperation {
    /// The reply is an [`EnqueueReply`].
    Enqueue {
        id: JobId,
        body: Bytes,
        delay_ms: u64,
    },
    /// The reply is a [`Status`](super::Status).
    Count,
    Adjust(Adjust),
    /// The reply is the next [`DeadRecord`]s, each with its job. It is empty if there are no more.
    ListDead {
        from: JobId,
        limit: usize,
    },
    /// Takes the first dead letters of `from..=to` off the list. The reply is their number, and
    /// where to go on if there may be more.
    Dispose {
        from: JobId,
        to: JobId,
        disposal: Disposal,
    },
}

/// It is stored under the call's request key, where format 1 has a plain `bool`.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum EnqueueReply {
    /// False if the partition is full.
    Accepted(bool),
    /// It is accepted, but the queue has a backlog, and its workers are kept waiting by the shards.
    SlowDown,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Adjust {
    /// Of the whole queue; `None` for what its specification says.
    Capacity(Option<u64>),
    Paused(bool),
}

/// Why a job was given up. This is stored too.
#[derive(Serialize, Deserialize)]
pub(super) struct DeadRecord {
    pub(super) id: JobId,
    pub(super) attempts: u32,
    pub(super) error: String,
    pub(super) node: NodeName,
    /// The wall clock, in milliseconds.
    pub(super) time: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Disposal {
    SendAgain,
    Discard,
}

/// A node that runs jobs, from one start until it stops.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct WorkerNode {
    #[serde(rename = "node")]
    pub(crate) name: NodeName,
    pub(crate) generation: Generation,
    /// Its data folder, which one process has at a time. Format 1 did not record it.
    #[serde(default)]
    pub(crate) store: Option<StoreId>,
}

impl fmt::Display for WorkerNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.name)
    }
}

/// One attempt of one [`WorkerNode`]: the job, and the number of the poll that took it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct AttemptId(pub(crate) JobId, pub(crate) u64);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum AttemptOutcome {
    Done,
    Failed {
        error: String,
        is_final: bool,
    },
    /// Cut off or never begun, through no fault of the job. It counts as no attempt.
    Released,
    /// The next four are for task queues alone. This is a success with a result.
    Returned(Bytes),
    /// Its result is over the limit, as this text says.
    Oversized(String),
    TimedOut {
        is_silent: bool,
    },
    /// An outside system, not its worker, will end it.
    Deferred,
    /// Its node cannot decode it or lacks its code, as this text says. It counts as no attempt.
    Unreadable(String),
}

/// All that a node has to say to one partition: it reports, renews its lease and takes. A node has
/// one poll to a partition under way at a time.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct WorkerPoll {
    /// Its [partition name](super::QueueSettings::partition_name).
    pub(crate) queue: Arc<str>,
    pub(crate) node: WorkerNode,
    /// Rises from 1. A partition ignores a poll unless this is higher than any that it knows.
    pub(crate) number: u64,
    pub(crate) reports: Vec<(AttemptId, AttemptOutcome)>,
    /// All other attempts that the node has. It never heard of one that is in neither list.
    pub(crate) held: Vec<AttemptId>,
    /// Its workers that wait for a job.
    pub(crate) want: usize,
    /// The lines of which it takes fewer jobs than that.
    pub(crate) limits: VecMap<LineId, usize>,
    /// Whether a fifth or more of its workers wait for a job.
    pub(crate) is_kept_waiting: bool,
    /// The length of its lease. A node's own setting counts, since it stops its attempts by that.
    pub(crate) lease_ms: u64,
    /// The details of attempts' latest heartbeats.
    pub(crate) beats: Vec<(AttemptId, Bytes)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PollReply {
    pub(crate) granted: Vec<Grant>,
    /// Those of [`WorkerPoll::held`] that are to be dropped.
    pub(crate) revoked: Vec<AttemptId>,
    /// Those that have sent a heartbeat, and whose activity has been cancelled.
    pub(crate) stopping: Vec<AttemptId>,
    /// The jobs that are left to take. With none, the node stays away until it is woken up.
    pub(crate) backlog: Backlog,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) id: JobId,
    /// From 1.
    pub(crate) attempt: u32,
    pub(crate) line: LineId,
    pub(crate) body: Bytes,
}

#[cfg(test)]
#[test]
fn replies_match_their_fixtures() {
    crate::codec::fixtures::Samples::default()
        .cbor::<Option<PollReply>>("poll")
        .cbor::<super::Status>("count")
        .cbor::<Vec<(DeadRecord, Bytes)>>("list_dead")
        .cbor::<(u64, Option<JobId>)>("dispose")
        .check("wire", "jobs");
}
