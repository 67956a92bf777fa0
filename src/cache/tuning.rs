//! The load of one node's share of the cache, and the settings that can change while it runs.
//!
//! Each acts on this node alone, and lasts until it stops.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Cache, CompressionStatus, NearStatus, PARTS_MAX, SettingError, ShardLoad, Status,
    config::{self, addressable},
    table::hash,
};
use crate::{collections::sort_by_key, ids::ShardId};

/// The values that a sample compresses, which takes a millisecond or two at the most.
const SAMPLE_VALUES: usize = 16;

impl Cache {
    /// What this node holds, as leader and as replica.
    pub fn status(&self) -> Status {
        let mut status = Status::default();
        for shared in self.0.copies.all().into_values() {
            let copy = shared.copy.lock();
            status.entries += copy.table.len();
            status.bytes += copy.table.bytes();
            status.evictions += copy.evictions;
        }
        status
    }

    /// The load on each shard that this node leads, by shard.
    pub fn shard_loads(&self) -> Vec<ShardLoad> {
        self.0.host.serving().map(|shard| shard.read().load()).collect()
    }

    /// Splits a shard that this node leads over `parts` actors, on as many of its schedulers as
    /// there are, or merges it again. Each key's operations keep their order, and none is refused.
    /// A shard's next leader starts with one part.
    ///
    /// # Errors
    /// If `parts` is not from 1 to 16, this node does not lead the shard, or the last change is not
    /// through yet.
    pub fn set_parts(&self, shard: ShardId, parts: usize) -> Result<(), SettingError> {
        if !(1..=PARTS_MAX).contains(&parts) {
            let rule = format!("must be from 1 to {PARTS_MAX}");
            return Err(SettingError::out_of_range(("the number of parts", rule)));
        }
        self.0.host.set_parts(shard, parts)
    }

    /// The state of this node's near cache.
    pub fn near_status(&self) -> NearStatus {
        self.0.near.status()
    }

    /// Changes [`near_capacity`](super::Config::near_capacity), and evicts what no longer fits.
    ///
    /// # Errors
    /// If it is below 64 KiB or above 16 TiB.
    pub fn set_near_capacity(&self, bytes: u64) -> Result<(), SettingError> {
        config::check_near_capacity(bytes).map_err(SettingError::out_of_range)?;
        self.0.near.set_capacity(bytes);
        Ok(())
    }

    /// Changes [`near_staleness`](super::Config::near_staleness), also for the values already held.
    ///
    /// # Errors
    /// If it is above an hour.
    pub fn set_near_staleness(&self, bound: Duration) -> Result<(), SettingError> {
        config::check_near_staleness(bound).map_err(SettingError::out_of_range)?;
        self.0.near.staleness_nanos.store(bound.as_nanos() as u64, Relaxed);
        Ok(())
    }

    /// What compression saves in the shards that this node leads, and what more it could. It
    /// compresses a small sample, on the caller's thread.
    pub fn compression_status(&self) -> CompressionStatus {
        let leaders: Vec<_> = self.0.host.serving().map(|it| it.read().leader.clone()).collect();
        // A stripe seldom has more than two of the lowest hashes.
        let mut sample: Vec<_> = leaders.iter().flat_map(|it| it.table.to_compress(2)).collect();
        sort_by_key(&mut sample, |(key, _)| hash(key));
        sample.truncate(SAMPLE_VALUES);
        let before: usize = sample.iter().map(|(_, item)| item.value.stored().len()).sum();
        let after: f64 = sample.iter().map(|(_, item)| item.value.estimate()).sum();
        CompressionStatus {
            is_enabled: self.0.copies.compresses(),
            uncompressed_bytes: leaders.iter().map(|it| it.table.bytes_to_compress()).sum(),
            sampled_ratio: (before > 0).then(|| before as f64 / after),
            saved_bytes: leaders.iter().map(|it| it.table.saved_bytes()).sum(),
        }
    }

    /// Changes [`compression`](super::Config::compression). On, it also compresses the values
    /// already held, in the background. Off, those stay compressed until they are written again.
    pub fn set_compression(&self, enabled: bool) {
        self.0.copies.compresses.store(enabled, Relaxed);
    }

    /// The [`memory_limit`](super::Config::memory_limit) in force.
    pub fn memory_limit(&self) -> u64 {
        self.0.copies.limit.load(Relaxed) as u64
    }

    /// Changes [`memory_limit`](super::Config::memory_limit), and evicts what no longer fits, on
    /// the caller's thread.
    ///
    /// # Errors
    /// If it is below 1 MiB or above 16 TiB.
    pub fn set_memory_limit(&self, bytes: u64) -> Result<(), SettingError> {
        config::check_memory_limit(bytes).map_err(SettingError::out_of_range)?;
        self.0.copies.set_limit(addressable(bytes));
        Ok(())
    }

    /// Frees at least `bytes` on this node if it holds as many, once, and says how many it freed.
    /// The near cache and each shard's copy give the same share of their least recently used
    /// entries. It works on the caller's thread.
    pub fn evict(&self, bytes: u64) -> u64 {
        let held = || (self.status().bytes + self.near_status().bytes) as u64;
        let before = held();
        if before == 0 {
            return 0;
        }
        let kept = u128::from(before.saturating_sub(bytes));
        let share = |bytes: usize| (bytes as u128 * kept / u128::from(before)) as usize;
        self.0.near.shrink(share);
        self.0.copies.shrink(share);
        before.saturating_sub(held())
    }

    /// Makes each operation keep its simulated scheduler busy for `cost`, and count as that long.
    #[cfg(any(test, feature = "sim"))]
    pub(crate) fn simulate_cost(&self, cost: Duration) {
        self.0.copies.simulated_nanos.store(cost.as_nanos() as u64, Relaxed);
    }
}
