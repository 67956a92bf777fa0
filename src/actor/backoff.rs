//! The retry policy, and the record of failures that feeds it.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{tree::Restarts, wait::deadline};

/// Delays that double from a first to a longest one, with jitter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Backoff {
    #[serde(with = "crate::codec::units::duration")]
    first: Duration,
    #[serde(with = "crate::codec::units::duration")]
    max: Duration,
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

/// How many restarts are too many.
#[derive(Debug, Clone, Copy)]
pub(super) struct Intensity {
    pub(super) max_restarts: u32,
    pub(super) window: Duration,
}

/// The times of recent restarts: at most `max_restarts` of them.
#[derive(Default)]
pub(super) struct Budget(VecDeque<Instant>);

impl Budget {
    /// Records a restart, unless it is one too many.
    pub(super) fn spend(&mut self, intensity: Intensity, now: Instant) -> bool {
        while self.0.front().is_some_and(|&then| now - then >= intensity.window) {
            self.0.pop_front();
        }
        let allowed = self.0.len() < intensity.max_restarts as usize;
        if allowed {
            self.0.push_back(now);
        }
        allowed
    }
}

/// One actor's failures.
#[derive(Default)]
pub(super) struct Failures {
    pub(super) budget: Budget,
    pub(super) restarts: Restarts,
    in_a_row: u32,
    restarted: Option<Instant>,
}

impl Failures {
    /// When to restart after a failure at `now`. A run longer than the longest delay starts the
    /// delays afresh.
    pub(super) fn restart_at(&mut self, backoff: Backoff, now: Instant, random: u64) -> Instant {
        if self.restarted.is_some_and(|then| now.saturating_duration_since(then) > backoff.max) {
            self.in_a_row = 0;
        }
        let due = deadline(now, backoff.delay(self.in_a_row, random));
        self.in_a_row = self.in_a_row.saturating_add(1);
        *self.restarted.insert(due)
    }
}
