//! The latency and the errors of the requests of the last minutes.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{actor::Latencies, collections::VecMap};

/// What is remembered, in under a megabyte. Longer views are the business of the metrics.
pub(crate) const TRAFFIC_WINDOW_MAX: Duration = Duration::from_secs(600);

/// Requests are remembered in steps of this.
const STEP: Duration = Duration::from_secs(1);

/// The latencies and the errors of some requests. Those of several nodes add up without loss.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RequestTally {
    pub(crate) errors: u64,
    /// By [`Latencies::bucket_of`].
    buckets: VecMap<usize, u64>,
}

impl RequestTally {
    pub(crate) fn record(&mut self, latency: Duration, has_failed: bool) {
        *self.buckets.entry(Latencies::bucket_of(latency)).or_default() += 1;
        self.errors += u64::from(has_failed);
    }

    pub(crate) fn plus(mut self, other: &Self) -> Self {
        for (&bucket, count) in &other.buckets {
            *self.buckets.entry(bucket).or_default() += count;
        }
        self.errors += other.errors;
        self
    }

    pub(crate) fn requests(&self) -> u64 {
        self.buckets.values().sum()
    }

    /// Rounded up, by at most a fifth, so that no limit is passed by rounding.
    pub(crate) fn percentile(&self, percent: u64) -> Option<Duration> {
        let mut left = (self.requests() * percent).div_ceil(100);
        let found = self.buckets.iter().find(|&(_, &count)| {
            left = left.saturating_sub(count);
            left == 0
        });
        found.map(|(&bucket, _)| Duration::from_secs_f64(Latencies::upper_edge(bucket)))
    }
}

/// One node's requests, by the step in which they ended, oldest first.
#[derive(Default)]
pub(crate) struct RecentRequests(Mutex<VecDeque<(Instant, RequestTally)>>);

impl RecentRequests {
    pub(crate) fn record(&self, latency: Duration, has_failed: bool) {
        let mut steps = self.0.lock();
        let now = Instant::now();
        if steps.back().is_none_or(|(began, _)| now - *began >= STEP) {
            while steps
                .pop_front_if(|(began, _)| now - *began >= TRAFFIC_WINDOW_MAX + STEP)
                .is_some()
            {}
            steps.push_back((now, RequestTally::default()));
        }
        let (_, tally) = steps.back_mut().expect("there is a present step");
        tally.record(latency, has_failed);
    }

    /// All of the last `window`, and up to a step more.
    pub(crate) fn within(&self, window: Duration) -> RequestTally {
        let steps = self.0.lock();
        let now = Instant::now();
        let reach = window.saturating_add(STEP);
        let recent = steps.iter().rev().take_while(|(began, _)| now - *began < reach);
        recent.fold(RequestTally::default(), |sum, (_, step)| sum.plus(step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_never_too_low_and_at_most_a_fifth_too_high() {
        let mut tally = RequestTally::default();
        assert_eq!(tally.percentile(99), None);
        (1..=1000).for_each(|millis| tally.record(Duration::from_millis(millis), false));
        for percent in [1, 50, 99, 100] {
            let found = tally.percentile(percent).unwrap();
            let exact = STEP * percent as u32 / 100;
            assert!((exact..exact * 6 / 5).contains(&found), "{percent}: {found:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn requests_leave_the_window_and_then_the_memory() {
        let recent = RecentRequests::default();
        recent.record(STEP * 9, true);
        for _ in 0..30 {
            tokio::time::advance(STEP).await;
            recent.record(STEP / 100, false);
        }
        let short = recent.within(STEP * 10);
        let long = recent.within(STEP * 60);
        assert_eq!([short.requests(), short.errors, long.requests(), long.errors], [11, 0, 31, 1]);
        assert!(short.percentile(99) < Some(STEP) && long.percentile(99) >= Some(STEP * 9));
        for _ in 0..2000 {
            tokio::time::advance(STEP).await;
            recent.record(STEP, false);
        }
        assert_eq!(recent.0.lock().len(), 601);
    }
}
