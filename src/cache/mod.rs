//! A cache in memory, spread over the shards and copied to their replicas in the background.
//!
//! A planned move loses no write. A crash may undo the newest ones, so the cache is no lock.
//!
//! A read can pass three tiers: the near cache of the caller's node, the key's shard, and the
//! caller's loader. A busy shard can be split over several actors, and large values compressed.

mod claims;
mod client;
mod config;
mod copies;
mod copy;
mod error;
mod flights;
mod host;
mod invalidations;
mod leader;
mod meter;
mod near;
mod operation;
mod part;
mod replication;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod tiers;
mod tuning;
mod value;
mod wire;

use std::fmt;

#[doc(no_inline)]
pub use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::{
    client::Cache,
    config::Config,
    error::{Error, LoadError, SettingError},
    status::{CompressionStatus, NearStatus, ShardLoad, Status},
};
use crate::ids::Term;

/// Leaves room in one message for the batch that a value is copied with.
const VALUE_BYTES_MAX: usize = 8 * 1024 * 1024;

/// The most actors that one shard can be split over.
pub(crate) const PARTS_MAX: usize = table::STRIPES;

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
