//! The `[cache]` section, and the rules that also hold for changes at run time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const MIB: u64 = 1024 * 1024;

/// More than any machine has: a larger size is a slip.
const BYTES_MAX: u64 = 16 * MIB * MIB;

const HOUR: Duration = Duration::from_secs(60 * 60);

/// A setting, and the rule that it breaks.
pub(super) type Violation = (&'static str, String);

/// The `[cache]` section.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The bytes that a node gives the cache, replicas included: 256 MiB by default. Each shard
    /// gets an equal part, and evicts its least recently used entries to stay within it.
    #[serde(with = "crate::codec::units::size")]
    pub memory_limit: u64,
    /// The bytes that the node's near cache may hold beside that: 32 MiB by default.
    #[serde(with = "crate::codec::units::size")]
    pub near_capacity: u64,
    /// How old a value from the near cache may be if its invalidation is lost: 5 s by default.
    /// With zero, every read goes to its shard.
    #[serde(with = "crate::codec::units::duration")]
    pub near_staleness: Duration,
    /// How long a loader may take: 10 s by default.
    #[serde(with = "crate::codec::units::duration")]
    pub load_timeout: Duration,
    /// Whether the shards that this node leads compress values of 1 KiB or more. Off by default.
    pub compression: bool,
}

impl Config {
    /// The key that is wrong, and the rule that it breaks.
    pub(crate) fn check(&self) -> Result<(), Violation> {
        check_near_capacity(self.near_capacity)?;
        check_near_staleness(self.near_staleness)?;
        let is_valid = (Duration::from_millis(1)..=HOUR).contains(&self.load_timeout);
        require(is_valid, "cache.load_timeout", "must be from 1ms to 1h")
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            memory_limit: 256 * MIB,
            near_capacity: 32 * MIB,
            near_staleness: Duration::from_secs(5),
            load_timeout: Duration::from_secs(10),
            compression: false,
        }
    }
}

pub(super) fn check_memory_limit(bytes: u64) -> Result<(), Violation> {
    require((MIB..=BYTES_MAX).contains(&bytes), "cache.memory_limit", "must be from 1MiB to 16TiB")
}

pub(super) fn check_near_capacity(bytes: u64) -> Result<(), Violation> {
    let is_valid = (MIB / 16..=BYTES_MAX).contains(&bytes);
    require(is_valid, "cache.near_capacity", "must be from 64KiB to 16TiB")
}

pub(super) fn check_near_staleness(bound: Duration) -> Result<(), Violation> {
    require(bound <= HOUR, "cache.near_staleness", "must be at most 1h")
}

fn require(holds: bool, setting: &'static str, rule: &str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err((setting, rule.into())) }
}

pub(super) fn addressable(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}
