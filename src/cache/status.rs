//! What the cache holds and does on one node.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ids::ShardId;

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

/// The load on one shard that this node leads. The counts begin when it takes the lead.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShardLoad {
    /// Which shard.
    pub shard: ShardId,
    /// The actors that share its operations.
    pub parts: usize,
    /// The operations that they have handled.
    pub operations: u64,
    /// The same for each of the shard's 16 stripes. Stripe `s` belongs to part `s % parts`, so this
    /// says how evenly a split would divide the load.
    pub(crate) operations_by_stripe: Vec<u64>,
    /// The operations that wait in their mailboxes.
    pub mailbox_depth: usize,
    /// The time that they have worked, added up. One part can work a second in a second.
    pub busy: Duration,
}

/// One node's near cache. The counts begin when the node starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NearStatus {
    /// The bytes that it may hold.
    pub capacity: u64,
    /// How old a value may be.
    pub staleness: Duration,
    /// Entries held.
    pub entries: usize,
    /// Their keys, values and bookkeeping.
    pub bytes: usize,
    /// Reads that it answered.
    pub hits: u64,
    /// Reads that it could not answer.
    pub misses: u64,
    /// Those of the misses whose value had been evicted lately, and would still have been good:
    /// about the hits that twice the capacity would have added.
    pub misses_of_evicted: u64,
    /// Values that were still good, and were dropped to make room.
    pub evictions: u64,
    /// Values that were dropped because their key changed.
    pub invalidations: u64,
    /// Loaders that were called on this node.
    pub loads: u64,
    /// Those that failed, panicked or took too long.
    pub failed_loads: u64,
}

/// The large values, of 1 KiB or more, in the shards that this node leads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompressionStatus {
    /// Whether this node compresses them.
    pub is_enabled: bool,
    /// The bytes of those on which compression has not been tried.
    pub uncompressed_bytes: usize,
    /// By what factor a sample of those shrinks: 1 or more. `None` if there are none.
    pub sampled_ratio: Option<f64>,
    /// The bytes that compression saves at present. Each replica saves as many.
    pub saved_bytes: usize,
}
