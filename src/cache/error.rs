//! How operations, loads and changes of settings fail.

use super::{Entry, config::Violation};
use crate::{
    actor::{CallError, Reason},
    ids::ShardId,
};

/// Why a cache operation failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The shard gave no answer. A read is always reported as not delivered.
    #[error(transparent)]
    Call(CallError<()>),
    /// The key did not have the expected version, and nothing was written.
    #[error("the key does not have the expected version")]
    #[non_exhaustive]
    Conflict {
        /// What the key has instead.
        current: Option<Entry>,
    },
    /// The key is over the limit.
    #[error("the key has {bytes} bytes, and the limit is {limit}")]
    #[non_exhaustive]
    KeyTooLong {
        /// The key's length.
        bytes: usize,
        /// The longest key.
        limit: usize,
    },
    /// The value is over 8 MiB, or would not fit in its shard even alone.
    #[error(
        "the value has {bytes} bytes, and the limit is {limit}: 8 MiB, or one shard's part of cache.memory_limit"
    )]
    #[non_exhaustive]
    ValueTooLarge {
        /// The value's length.
        bytes: usize,
        /// The largest value.
        limit: usize,
    },
}

impl Error {
    pub(super) fn unexpected_reply() -> Self {
        Self::Call(CallError::OutcomeUnknown(Reason::Encoding(
            "the reply is of another operation".into(),
        )))
    }
}

/// Why [`Cache::get_or_load`](super::Cache::get_or_load) has no answer. The loader in question may
/// be that of another caller, on any node. Nothing was stored, and the next call loads again.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The shard gave no answer, or the key or the loaded value is over its limit.
    #[error(transparent)]
    Cache(#[from] Error),
    /// The loader returned an error, whose text starts like this.
    #[error("the loader failed: {0:?}")]
    Failed(String),
    /// The loader panicked, with a message that starts like this.
    #[error("the loader panicked: {0:?}")]
    Panicked(String),
    /// The loader took longer than [`load_timeout`](super::Config::load_timeout), or several in a
    /// row came to no end.
    #[error("the value was not loaded within cache.load_timeout")]
    Timeout,
}

/// Why a setting was not changed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SettingError {
    /// The value cannot work.
    #[error("{setting} {rule}")]
    #[non_exhaustive]
    OutOfRange {
        /// What was to be changed.
        setting: &'static str,
        /// What it must be.
        rule: String,
    },
    /// Only a shard's leader can split or merge it.
    #[error("this node does not lead shard {0}; ask the node that does")]
    NotLed(ShardId),
    /// The parts from before the last change have yet to empty their mailboxes.
    #[error("shard {0} is still being split or merged; try again in a moment")]
    Changing(ShardId),
}

impl SettingError {
    pub(super) fn out_of_range((setting, rule): Violation) -> Self {
        Self::OutOfRange { setting, rule }
    }
}
