//! The settings that the shards take from the node's configuration.

use std::time::Duration;

use super::Release;

#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub(crate) shards: u16,
    pub(crate) replicas: usize,
    pub(crate) bootstrap_expect: usize,
    pub(crate) lease: Duration,
    pub(crate) hand_over_timeout: Duration,
    /// Bytes a second, for all the snapshots that a node sends.
    pub(crate) snapshot_rate: u64,
    pub(crate) release: Release,
}

impl Config {
    /// Each layer keeps to `hand_over_timeout`. This is for them all, and for a disk or peer that
    /// hangs.
    pub(super) fn hand_over_limit(&self) -> Duration {
        self.hand_over_timeout * 4
    }
}
