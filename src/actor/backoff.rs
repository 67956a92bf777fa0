//! The crate's one retry policy.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// Delays that double from a first to a longest one, with jitter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Backoff {
    #[serde(with = "crate::codec::units::duration")]
    first: Duration,
    #[serde(with = "crate::codec::units::duration")]
    pub(super) max: Duration,
}

impl Backoff {
    /// Delays from `first` up to `max`. None is longer than `max`, even if `first` is.
    pub const fn new(first: Duration, max: Duration) -> Self {
        Self { first, max }
    }

    /// For what passes within moments: a shard between two leaders, a full window, a busy lock.
    pub(crate) const BRIEF: Self = Self::new(Duration::from_millis(10), Duration::from_millis(100));

    /// For a peer or a socket that does not answer. The longest delay is half the default lease, so
    /// that a peer which is back is noticed within one.
    pub(crate) const PEER: Self = Self::new(Duration::from_millis(25), Duration::from_millis(500));

    /// For what may pass at once, or may last until someone repairs it.
    pub(crate) const PATIENT: Self = Self::new(Duration::from_millis(20), Duration::from_secs(10));

    /// The delays of one retry loop. `seed`, usually `env.random()`, decides their jitter.
    pub(crate) fn retries(self, seed: u64) -> Retries {
        Retries { backoff: self, failures: 0, jitter: fastrand::Rng::with_seed(seed) }
    }

    /// The delay before retry number `attempt`, counted from 0. `random`, any evenly spread
    /// number, picks it from the upper half of the full delay, so that those who failed together
    /// do not come back together.
    pub(crate) fn delay(&self, attempt: u32, random: u64) -> Duration {
        let doubled = self.first.as_nanos().saturating_mul(1 << attempt.min(127));
        let full = u64::try_from(doubled.min(self.max.as_nanos())).unwrap_or(u64::MAX);
        Duration::from_nanos(full - random % (full / 2 + 1))
    }
}

/// From 10 ms to 2 s.
impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(10), Duration::from_secs(2))
    }
}

/// Counts the failures of one retry loop, and waits between its attempts.
#[derive(Debug, Clone)]
pub(crate) struct Retries {
    backoff: Backoff,
    failures: u32,
    jitter: fastrand::Rng,
}

impl Retries {
    /// Counts a failure, and gives the delay before the next attempt.
    pub(crate) fn next_delay(&mut self) -> Duration {
        let delay = self.backoff.delay(self.failures, self.jitter.u64(..));
        self.failures = self.failures.saturating_add(1);
        delay
    }

    pub(crate) async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Gives false at once if the next attempt could not begin before `deadline`.
    pub(crate) async fn wait_within(&mut self, deadline: Instant) -> bool {
        let next_attempt = Instant::now() + self.next_delay();
        if next_attempt < deadline {
            tokio::time::sleep_until(next_attempt).await;
        }
        next_attempt < deadline
    }

    /// Call it after a success, so that the delays start afresh.
    pub(crate) fn reset(&mut self) {
        self.failures = 0;
    }
}
