//! Counts the operations of one shard, and estimates the time that they take.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crossbeam::utils::CachePadded;
use tokio::time::Instant;

use super::table::STRIPES;

/// Timing every operation would add a tenth to a read. Odd, so as not to fall in step with a caller
/// that reads and writes in turn.
const TIMED_ONE_IN: u64 = 7;

#[derive(Default)]
pub(super) struct Meter {
    /// By stripe, so that no two actors share a counter.
    stripes: [CachePadded<Counters>; STRIPES],
}

#[derive(Default)]
struct Counters {
    operations: AtomicU64,
    nanos: AtomicU64,
}

/// An operation that has begun. It has a start only if it is one of those that are timed.
pub(super) struct Stopwatch(Option<Instant>);

impl Meter {
    /// By stripe.
    pub(super) fn operations(&self) -> Vec<u64> {
        self.stripes.iter().map(|stripe| stripe.operations.load(Relaxed)).collect()
    }

    pub(super) fn busy(&self) -> Duration {
        Duration::from_nanos(self.stripes.iter().map(|stripe| stripe.nanos.load(Relaxed)).sum())
    }

    pub(super) fn start(&self, stripe: usize) -> Stopwatch {
        let is_timed = self.stripes[stripe].operations.load(Relaxed).is_multiple_of(TIMED_ONE_IN);
        Stopwatch(is_timed.then(Instant::now))
    }

    pub(super) fn stop(&self, stripe: usize, Stopwatch(began): Stopwatch, simulated_nanos: u64) {
        let took = began.map_or(0, |began| began.elapsed().as_nanos() as u64 * TIMED_ONE_IN);
        #[cfg(any(test, feature = "sim"))]
        crate::actor::spend(Duration::from_nanos(simulated_nanos));
        self.stripes[stripe].operations.fetch_add(1, Relaxed);
        self.stripes[stripe].nanos.fetch_add(took + simulated_nanos, Relaxed);
    }
}
