//! Why a step or a workflow failed, and why a client's call did.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Blockage;
use crate::{
    actor::{CallError, Failure},
    codec::text::shorten,
};

/// An error's text is stored in the history.
const MESSAGE_BYTES_MAX: usize = 2048;

/// Why a step failed, which the workflow can catch, or why a workflow did.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct WorkflowError {
    kind: ErrorKind,
    message: String,
}

/// What a [`WorkflowError`] tells of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The application's own error: an activity's final or last one, or a workflow's.
    Failed,
    /// No worker took the activity in time.
    ScheduleToStart,
    /// The activity's last attempt took too long.
    StartToClose,
    /// The activity's attempts together took too long.
    ScheduleToClose,
    /// The activity's last attempt sent no heartbeat in time.
    Heartbeat,
    /// The workflow was asked to cancel.
    Cancelled,
    /// The workflow was ended without running its code.
    Terminated,
    /// A payload, the history or the pending steps are over their limit.
    Limit,
    /// A value cannot be encoded, or a name or an id cannot work.
    Invalid,
    /// The child's id is taken.
    AlreadyStarted,
}

impl WorkflowError {
    /// The application's own error.
    pub fn new(cause: impl fmt::Display) -> Self {
        Self::of(ErrorKind::Failed, cause)
    }

    pub(super) fn of(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self { kind, message: shorten(cause.to_string(), MESSAGE_BYTES_MAX) }
    }

    pub(super) fn cancelled() -> Self {
        Self::of(ErrorKind::Cancelled, "it was cancelled")
    }

    /// What it tells of.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Its text. For an activity's error, that is the text which the activity gave.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether it is one of an activity's four timeouts.
    pub fn is_timeout(&self) -> bool {
        use ErrorKind::{Heartbeat, ScheduleToClose, ScheduleToStart, StartToClose};
        matches!(self.kind, ScheduleToStart | StartToClose | ScheduleToClose | Heartbeat)
    }
}

/// Why a client's call did not do what it was asked. Nothing has changed, unless this is a
/// [`Call`](Self::Call) whose outcome is unknown, or tells how a workflow ended.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The shard gave no answer or has no room, or the idempotency key was used for another call.
    #[error(transparent)]
    Call(CallError<()>),
    /// No type of workflow, signal or query has the name.
    #[error("{0}")]
    Unknown(String),
    /// An id, a token or a value cannot work.
    #[error("{0}")]
    Invalid(String),
    /// A value is over the limit for payloads.
    #[error("{0}")]
    TooLarge(String),
    /// A workflow with this id is running, or has ended and is still kept.
    #[error("a workflow of this type has this id already")]
    AlreadyStarted,
    /// No workflow has this id.
    #[error("no workflow of this type has this id: it was never started, or is no longer kept")]
    NotFound,
    /// The workflow has ended, so it takes no signal and cannot be stopped.
    #[error("the workflow has ended")]
    Ended,
    /// The workflow has as many signals, or bytes of them, waiting as it may.
    #[error("too many signals, or too many names of signals, are waiting for this workflow")]
    Full,
    /// No activity waits for this token: it has ended or timed out, or the token is wrong.
    #[error("no activity has this token: it has ended or timed out, or the token is wrong")]
    NoActivity,
    /// The workflow's code cannot run, so it answers no query.
    #[error("the workflow is blocked: {0}")]
    Blocked(Box<Blockage>),
    /// The workflow failed, or was cancelled or terminated.
    #[error("the workflow did not complete: {0}")]
    Failed(WorkflowError),
    /// The query's handler panicked, or its answer cannot be given.
    #[error("the query failed: {0}")]
    Query(String),
}

impl Error {
    pub(super) fn call(failure: impl Into<Failure>) -> Self {
        Self::Call(failure.into().with_message(()))
    }

    /// For a value that was not sent.
    pub(super) fn unsent(error: WorkflowError) -> Self {
        match error.kind {
            ErrorKind::Limit => Self::TooLarge(error.message),
            _ => Self::Invalid(error.message),
        }
    }
}
