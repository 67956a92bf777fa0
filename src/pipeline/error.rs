//! How pipelines fail, and why an item is rejected.

use std::fmt;

use crate::actor::{Reason, SpawnError};

/// Why a pipeline was not started or changed, or did not finish.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The specification cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The concurrency is outside the stage's bounds.
    #[error("stage {stage:?} has a concurrency of {min} to {max}, so it cannot have {wanted}")]
    #[non_exhaustive]
    Concurrency {
        /// The stage.
        stage: String,
        /// Its minimum.
        min: usize,
        /// Its maximum.
        max: usize,
        /// The concurrency that was asked for.
        wanted: usize,
    },
    /// No pipeline of this name runs on the node.
    #[error("no pipeline named {0:?} runs on this node")]
    Unknown(String),
    /// The pipeline has no stage of this name.
    #[error("there is no stage {stage:?}; the stages are {stages:?}")]
    #[non_exhaustive]
    UnknownStage {
        /// The name that was asked for.
        stage: String,
        /// The names that there are.
        stages: Vec<String>,
    },
    /// A name was refused, or one of a stage's first workers did not start.
    #[error(transparent)]
    Spawn(#[from] SpawnError),
    /// The producer failed for good. What it had produced has been handled.
    #[error("the producer failed: {0}")]
    Producer(String),
    /// For longer than the pipeline's patience, an item could not be delivered to a stage's address.
    #[error("stage {stage:?} cannot be reached: {reason}")]
    #[non_exhaustive]
    Unreachable {
        /// The stage.
        stage: String,
        /// Why the last attempt was not delivered.
        reason: Reason,
    },
    /// Every item is settled, but a sink failed to close, and may not have kept what it took.
    #[error("the sink of stage {stage:?} failed to close: {cause}")]
    #[non_exhaustive]
    Close {
        /// The stage.
        stage: String,
        /// Its error, its panic, or that it took too long.
        cause: String,
    },
    /// It was stopped, its node shut down, or its outlet was dropped.
    #[error("the pipeline was stopped before it had finished")]
    Stopped,
}

/// Why a stage gives an item back. See [`Stage::on_reject`](super::Stage::on_reject).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// Every attempt failed; this is the last cause. The item counts as settled.
    #[error("every attempt failed, the last because {0}")]
    Failed(String),
    /// The pipeline ended first. The stage may have begun on the item, which is not settled.
    #[error("the pipeline ended before the item was done")]
    Unfinished,
}

/// An [`Inlet`](super::Inlet) takes no more items: it was closed, or its pipeline drains or has
/// ended.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("the pipeline takes no more items")]
pub struct Closed<T>(pub(super) T);

impl<T> Closed<T> {
    /// The item that was refused.
    pub fn into_item(self) -> T {
        self.0
    }
}

impl<T> fmt::Debug for Closed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Closed(..)")
    }
}
