//! How calls fail, how actors end, and why one could not be started.

use std::{
    any::Any,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use serde::{Deserialize, Serialize};

/// Why a tell or an ask failed, and whether it is safe to try again.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError<M> {
    /// The message never reached the handler. Here it is back; sending it again is safe.
    #[error("not delivered: {1}")]
    NotDelivered(M, Reason),
    /// The handler may have run. Try again only if running it twice is harmless.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(Reason),
}

impl<M> CallError<M> {
    /// The cause.
    pub fn reason(&self) -> &Reason {
        match self {
            Self::NotDelivered(_, reason) | Self::OutcomeUnknown(reason) => reason,
        }
    }

    /// The message, if it was not delivered.
    pub fn into_message(self) -> Option<M> {
        match self {
            Self::NotDelivered(message, _) => Some(message),
            Self::OutcomeUnknown(_) => None,
        }
    }

    /// Replaces the message, for example with `()` to pass the error on without it.
    pub fn map_message<N>(self, map: impl FnOnce(M) -> N) -> CallError<N> {
        match self {
            Self::NotDelivered(message, reason) => CallError::NotDelivered(map(message), reason),
            Self::OutcomeUnknown(reason) => CallError::OutcomeUnknown(reason),
        }
    }
}

impl<M> fmt::Debug for CallError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotDelivered(_, reason) => write!(f, "NotDelivered(.., {reason:?})"),
            Self::OutcomeUnknown(reason) => write!(f, "OutcomeUnknown({reason:?})"),
        }
    }
}

/// A [`CallError`] without the message.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Failure {
    NotDelivered(Reason),
    OutcomeUnknown(Reason),
}

impl Failure {
    pub(crate) fn into_reason(self) -> Reason {
        let (Self::NotDelivered(reason) | Self::OutcomeUnknown(reason)) = self;
        reason
    }

    pub(crate) fn with_message<M>(self, message: M) -> CallError<M> {
        match self {
            Self::NotDelivered(reason) => CallError::NotDelivered(message, reason),
            Self::OutcomeUnknown(reason) => CallError::OutcomeUnknown(reason),
        }
    }
}

impl<M> From<CallError<M>> for Failure {
    fn from(error: CallError<M>) -> Self {
        match error {
            CallError::NotDelivered(_, reason) => Self::NotDelivered(reason),
            CallError::OutcomeUnknown(reason) => Self::OutcomeUnknown(reason),
        }
    }
}

// Frames name a variant of `Reason` or `Exit` by its position, so new ones go last.

/// The cause of a failed call or of a dead letter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The mailbox had no room, or got none in time.
    #[error("the mailbox is full")]
    MailboxFull,
    /// The actor has ended, or stopped before it replied.
    #[error("the actor has stopped")]
    Stopped,
    /// The deadline passed.
    #[error("the deadline passed")]
    Timeout,
    /// The actor panicked.
    #[error("the actor panicked")]
    Panicked,
    /// The actor's node cannot be reached.
    #[error("the actor's node cannot be reached")]
    Unreachable,
    /// No node that can be reached leads the actor's shard.
    #[error("the actor's shard has no leader")]
    NoLeader,
    /// The message or its reply is over the size limit.
    #[error("the message or its reply is too large")]
    TooLarge,
    /// The actor's shard went to another node.
    #[error("the actor moved to another node")]
    Moved,
    /// The message or its reply could not be encoded or decoded.
    #[error("bad encoding: {0}")]
    Encoding(String),
    /// The type or the message has a name that is not registered.
    #[error("unknown name: {0}")]
    Unknown(String),
    /// The idempotency key was first used for another command.
    #[error(
        "the idempotency key was used for another command, or for one with a list or a set in another order"
    )]
    KeyReused,
    /// What is stored cannot be decoded by this code. It is left as it is.
    #[error("cannot read {0}")]
    Unreadable(String),
    /// No node can take a routed call at present, for this reason.
    #[error("no node can take the call: {0}")]
    Unavailable(String),
    /// The call needs a type, a message or a stored version that not every node's release has yet.
    #[error("waiting for an upgrade: {0}")]
    AwaitsUpgrade(String),
    /// The actor is not running, and its node has no memory to start it.
    #[error("the actor's node has no memory for another actor")]
    MemoryFull,
}

impl From<crate::codec::Error> for Reason {
    fn from(error: crate::codec::Error) -> Self {
        Self::Encoding(error.to_string())
    }
}

impl Reason {
    /// A stable name without the detail, for labels and error codes.
    pub fn code(&self) -> &'static str {
        match self {
            Self::MailboxFull => "mailbox_full",
            Self::Stopped => "stopped",
            Self::Timeout => "timeout",
            Self::Panicked => "panicked",
            Self::Unreachable => "unreachable",
            Self::NoLeader => "no_leader",
            Self::TooLarge => "too_large",
            Self::Moved => "moved",
            Self::Encoding(_) => "encoding",
            Self::Unknown(_) => "unknown",
            Self::KeyReused => "key_reused",
            Self::Unreadable(_) => "unreadable",
            Self::Unavailable(_) => "unavailable",
            Self::AwaitsUpgrade(_) => "awaits_upgrade",
            Self::MemoryFull => "memory_full",
        }
    }
}

/// How an actor or a supervisor ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Exit {
    /// It stopped, and its hooks ran.
    Normal,
    /// It panicked with this message.
    Panicked(String),
    /// It was dropped without its hooks: it missed a deadline, or lost its shard.
    Killed,
    /// Its node cannot be reached. It may still be running there.
    Unreachable,
    /// The supervisor gave up, because the child of this name kept failing.
    Escalated(String),
}

impl Exit {
    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::Panicked(text.unwrap_or("a value that is not text").to_owned())
    }
}

/// Runs code that may panic. The caller must drop the state that it touched, and never use it.
#[inline]
pub(crate) fn catch_panic<T>(run: impl FnOnce() -> T) -> Result<T, Exit> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|payload| Exit::from_panic(&*payload))
}

/// For a value whose destructor is the user's code, and may panic.
pub(crate) fn drop_catching_panic<T>(value: T) {
    let _ = catch_panic(move || drop(value));
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Normal => f.write_str("stopped"),
            Self::Panicked(message) => write!(f, "panicked: {message:?}"),
            Self::Killed => f.write_str("was killed"),
            Self::Unreachable => f.write_str("became unreachable"),
            Self::Escalated(child) => write!(f, "gave up on its child {child:?}"),
        }
    }
}

/// Why an actor or a supervisor was not started. Nothing of it remains, and its name is free.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SpawnError {
    /// The specification cannot work.
    #[error("{0}")]
    Invalid(String),
    /// Another actor on this node has the name.
    #[error("an actor named {0:?} already runs on this node")]
    NameTaken(String),
    /// The factory or the start hook panicked with this message.
    #[error("the actor panicked while starting: {0:?}")]
    Panicked(String),
    /// It took longer than [`Config::start_timeout`](super::Config::start_timeout).
    #[error("the actor did not start within `start_timeout`")]
    Timeout,
    /// The supervisor has ended, is stopping, or waits to be restarted.
    #[error("the supervisor is not running")]
    Stopped,
}
