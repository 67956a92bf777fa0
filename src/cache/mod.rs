//! A cache in memory, spread over the shards and copied to their replicas in the background.
//!
//! A planned move loses no write. A crash may undo the newest ones, so the cache is no lock.

mod actor;
mod client;
mod copies;
mod copy;
mod leading;
mod table;
mod wire;

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::client::Cache;
pub(crate) use self::{actor::CacheActor, copies::Copies, leading::Leading};
use crate::{
    actor::{CallError, Reason},
    ids::Term,
};

/// Leaves room in one message for the batch that a value is copied with.
const VALUE_BYTES_MAX: usize = 8 * 1024 * 1024;

/// The `[cache]` section.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The bytes that a node gives the cache, replicas included: 256 MiB by default. Each shard
    /// gets an equal part, and evicts its least recently used entries to stay within it.
    #[serde(with = "crate::codec::units::size")]
    pub memory_limit: u64,
}

impl Config {
    /// The key that is wrong, and the rule that it breaks.
    pub(crate) fn check(&self) -> Result<(), (&'static str, String)> {
        Ok(())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self { memory_limit: 256 * 1024 * 1024 }
    }
}

/// A value and its version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The bytes that were stored.
    pub value: Bytes,
    /// For [`Cache::compare_and_set`].
    pub version: Version,
}

/// Names one write. A key never has the same version twice, not even after a crash has undone a
/// write, and its later versions are greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    term: Term,
    sequence: u64,
}

#[cfg(test)]
impl Version {
    const FIRST: Self = Self { term: Term(1), sequence: 1 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.term, self.sequence)
    }
}

/// Why a cache operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The shard gave no answer. A read is always reported as not delivered.
    #[error(transparent)]
    Call(CallError<()>),
    /// The key did not have the expected version, and nothing was written.
    #[error("the key does not have the expected version")]
    Conflict {
        /// What the key has instead.
        current: Option<Entry>,
    },
    /// The key is over the limit.
    #[error("the key has {bytes} bytes, and the limit is {limit}")]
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
    ValueTooLarge {
        /// The value's length.
        bytes: usize,
        /// The largest value.
        limit: usize,
    },
}

impl Error {
    fn out_of_protocol() -> Self {
        Self::Call(CallError::OutcomeUnknown(Reason::Encoding(
            "the reply is of another operation".into(),
        )))
    }
}

/// What one node holds, as leader and as replica.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Entries held.
    pub entries: usize,
    /// Their keys, values and bookkeeping.
    pub bytes: usize,
    /// Entries that this node has evicted since it started.
    pub evictions: u64,
}
