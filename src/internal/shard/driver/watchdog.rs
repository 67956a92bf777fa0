//! Notices a read of the store that blocks the lease thread or the reader thread.
//!
//! Raft goes on meanwhile, so the node would keep its leases and serve nothing.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use crate::shard::Shards;

/// Seldom enough to cost an idle node nothing, and far more often than a stall has consequences.
const PROBES_BETWEEN_PINGS: u32 = 5;

/// Counts the probes since a ping last passed both threads. Unlike a clock, that takes no pause of
/// the whole process for a stall.
#[derive(Default)]
pub(super) struct Watchdog(Arc<AtomicU32>);

impl Watchdog {
    pub(super) fn count_probe(&self, shards: &Shards) {
        if self.0.fetch_add(1, Relaxed) == PROBES_BETWEEN_PINGS {
            let probes = self.0.clone();
            let reset = Box::pin(async move { probes.store(0, Relaxed) });
            let reader = shards.0.reader.clone();
            shards.0.lease_thread.spawn(Box::pin(async move { reader.spawn(reset) }));
        }
    }

    /// For how many probes the last ping has been under way.
    pub(super) fn probes_blocked(&self) -> u32 {
        self.0.load(Relaxed).saturating_sub(PROBES_BETWEEN_PINGS + 1)
    }
}
