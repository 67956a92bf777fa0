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
mod error;
mod host;
mod invalidations;
mod leader;
mod meter;
mod near;
mod node_set;
mod operation;
mod part;
mod read_through;
mod replication;
mod shard_copy;
mod single_flight;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod tuning;
mod value;
mod wire;

#[doc(no_inline)]
pub use bytes::Bytes;

pub use self::{
    client::Cache,
    config::Config,
    error::{Error, LoadError, SettingError},
    status::{CompressionStatus, NearStatus, ShardLoad, Status},
    value::{Entry, Version},
};

/// The most actors that one shard can be split over.
pub(crate) const PARTS_MAX: usize = table::STRIPES;
