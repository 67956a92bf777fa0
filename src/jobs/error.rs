//! Why a queue did not do what it was asked.

use crate::{
    actor::{CallError, Failure},
    pool,
};

/// Why a queue did not do what it was asked. Nothing has changed, unless this is a
/// [`Call`](Self::Call) whose outcome is unknown.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shard gave no answer, the job cannot be encoded, or its key was used for another job.
    #[error(transparent)]
    Call(CallError<()>),
    /// The node's builder was given no queue of this name.
    #[error("there is no queue {name:?}; the queues are: {}", known.join(", "))]
    #[non_exhaustive]
    Unknown {
        /// The name that was asked for.
        name: String,
        /// The node's queues.
        known: Vec<String>,
    },
    /// The queue's jobs have another type.
    #[error("the jobs of queue {queue:?} are {declared}, not {wanted}")]
    #[non_exhaustive]
    WrongType {
        /// The queue.
        queue: String,
        /// The type in its specification.
        declared: &'static str,
        /// The type that was asked for.
        wanted: &'static str,
    },
    /// The queue has no room.
    #[error(
        "queue {queue:?} is full: wait for its jobs to finish, discard dead letters, or raise its capacity"
    )]
    #[non_exhaustive]
    Full {
        /// The queue.
        queue: String,
    },
    /// The job is over the queue's limit.
    #[error("the job has {bytes} bytes, and queue {queue:?} takes at most {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The queue.
        queue: String,
        /// The job's size as CBOR.
        bytes: usize,
        /// The queue's limit.
        limit: usize,
    },
    /// No node could run the job.
    #[error("queue {queue:?} requires {capability:?}, and no node has that in `node.capabilities`")]
    #[non_exhaustive]
    UnknownCapability {
        /// The queue.
        queue: String,
        /// What it requires.
        capability: String,
    },
    /// This node cannot run the queue's jobs.
    #[error("queue {queue:?} requires {capability:?}, which this node's `node.capabilities` lacks")]
    #[non_exhaustive]
    LacksCapability {
        /// The queue.
        queue: String,
        /// What it requires.
        capability: String,
    },
    /// A key, an id or a setting cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The queue's pool did not start.
    #[error(transparent)]
    Pool(#[from] pool::Error),
}

impl Error {
    pub(super) fn call(failure: impl Into<Failure>) -> Self {
        Self::Call(failure.into().with_message(()))
    }

    /// For a change to all shards: one that missed a shard has still reached the others.
    pub(super) fn in_part(self) -> Self {
        match self {
            Self::Call(error) => Self::Call(CallError::OutcomeUnknown(error.reason().clone())),
            other => other,
        }
    }
}
