//! What this node's replicas have done since it started.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Shards;
use crate::actor::LatencyCounts;

pub(crate) struct Activity {
    pub(crate) proposals: AtomicU64,
    /// Those that were received and installed.
    pub(crate) snapshots: AtomicU64,
    /// Of each round, from its submission until the store had it.
    pub(crate) writes: LatencyCounts,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self { proposals: 0.into(), snapshots: 0.into(), writes: LatencyCounts::new() }
    }

    pub(super) fn proposed(&self) {
        self.proposals.fetch_add(1, Relaxed);
    }

    pub(super) fn installed(&self) {
        self.snapshots.fetch_add(1, Relaxed);
    }
}

impl Shards {
    pub(crate) fn activity(&self) -> &Activity {
        &self.0.activity
    }
}
