//! How long messages take. It is sampled, so that most messages cost no reading of the clock.

use std::{
    sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

/// One of an actor's messages in this many is timed, which costs it some 200 ns…
const TIMED_ONE_IN: u16 = 64;

/// …and of a flood, up to this many times fewer, each of which counts for that many.
const WEIGHT_MAX: u8 = 32;

/// Four buckets to a doubling, from [`LATENCY_MIN`] to about 100 s.
const BUCKETS: usize = 80;
const LATENCY_MIN: f64 = 100e-6;

/// Picks the messages to time: about one in a millisecond, at most. Only one thread at a time may
/// use it.
pub(super) struct LatencySampler {
    /// Messages until the next pick.
    left: AtomicU16,
    weight: AtomicU8,
    /// The time of the last pick, in milliseconds modulo 256.
    millis: AtomicU8,
}

pub(super) struct Timing {
    pub(super) sent: Instant,
    pub(super) weight: u8,
}

impl LatencySampler {
    /// Each starts its count elsewhere, so that actors with few messages are sampled too.
    pub(super) fn new(actor: u64) -> Self {
        let left = (actor as u16).wrapping_neg() % TIMED_ONE_IN + 1;
        Self { left: left.into(), weight: 1.into(), millis: 0.into() }
    }

    /// After `true`, [`Self::pick`] must follow.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        let left = self.left.load(Relaxed) - 1;
        self.left.store(left, Relaxed);
        left == 0
    }

    pub(super) fn pick(&self, counts: &LatencyCounts) -> Box<Timing> {
        let sent = Instant::now();
        let weight = self.weight.load(Relaxed);
        let millis = (sent - counts.began).as_millis() as u8;
        let next = match millis.wrapping_sub(self.millis.swap(millis, Relaxed)) {
            0 => WEIGHT_MAX.min(weight * 2),
            1 => weight,
            _ => 1,
        };
        self.weight.store(next, Relaxed);
        self.left.store(TIMED_ONE_IN * u16::from(next), Relaxed);
        Box::new(Timing { sent, weight })
    }
}

/// Counts by duration. The actors' own are of sampled messages, from their sending until their actor
/// was free again.
pub(crate) struct LatencyCounts {
    buckets: [AtomicU64; BUCKETS],
    sum_micros: AtomicU64,
    began: Instant,
}

impl LatencyCounts {
    pub(crate) fn new() -> Self {
        let buckets = [const { AtomicU64::new(0) }; BUCKETS];
        Self { buckets, sum_micros: AtomicU64::new(0), began: Instant::now() }
    }

    /// A sample stands for `weight` of its kind.
    #[cold]
    pub(crate) fn record(&self, latency: Duration, weight: u8) {
        let bucket = Latencies::bucket_of(latency).min(BUCKETS - 1);
        let weight = u64::from(weight);
        self.buckets[bucket].fetch_add(weight, Relaxed);
        self.sum_micros.fetch_add(latency.as_micros() as u64 * weight, Relaxed);
    }

    pub(crate) fn read(&self) -> Latencies {
        let counts = self.buckets.each_ref().map(|count| count.load(Relaxed));
        Latencies { counts, sum_micros: self.sum_micros.load(Relaxed) }
    }
}

/// A reading of those counts.
#[derive(Clone)]
pub(crate) struct Latencies {
    counts: [u64; BUCKETS],
    sum_micros: u64,
}

impl Latencies {
    pub(crate) fn bucket_of(latency: Duration) -> usize {
        ((latency.as_secs_f64() / LATENCY_MIN).log2() * 4.0).ceil() as usize
    }

    /// In seconds.
    pub(crate) fn upper_edge(bucket: usize) -> f64 {
        LATENCY_MIN * (bucket.min(BUCKETS * 2) as f64 / 4.0).exp2()
    }

    /// The upper edge and the count of each doubling. The last edge is `f64::MAX`.
    #[cfg(feature = "http")]
    pub(crate) fn by_doubling(&self) -> Vec<(f64, u64)> {
        let groups = [&self.counts[..1]].into_iter().chain(self.counts[1..].chunks(4));
        let edges = (0..BUCKETS).step_by(4).map(Self::upper_edge).chain([f64::MAX]);
        edges.zip(groups.map(|group| group.iter().sum())).collect()
    }

    #[cfg(feature = "http")]
    pub(crate) fn sum(&self) -> Duration {
        Duration::from_micros(self.sum_micros)
    }

    pub(crate) fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Of the messages since `earlier`, to within a tenth.
    pub(crate) fn p95_since(&self, earlier: &Self) -> Duration {
        let mut left = ((self.count() - earlier.count()) * 95).div_ceil(100);
        let bucket = self.counts.iter().zip(earlier.counts).position(|(now, then)| {
            left = left.saturating_sub(now - then);
            left == 0
        });
        Duration::from_secs_f64(LATENCY_MIN * ((bucket.unwrap_or(0) as f64 - 0.5) / 4.0).exp2())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_95th_percentile_is_of_the_messages_between_two_readings() {
        let counts = LatencyCounts::new();
        let read = || counts.read();
        (0..1000).for_each(|_| counts.record(Duration::from_secs(1000), 1));
        let earlier = read();
        (0..100).for_each(|millis| counts.record(Duration::from_millis(millis * 3), 1));
        let p95 = read().p95_since(&earlier).as_millis();
        assert!((255..=310).contains(&p95), "{p95}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_timed_less_often_than_a_trickle_and_counts_in_full() {
        let sampler = LatencySampler::new(0);
        let counts = LatencyCounts::new();
        let weights = |messages| -> Vec<u64> {
            let picked = (0..messages).filter(|_| sampler.is_due());
            picked.map(|_| sampler.pick(&counts).weight.into()).collect()
        };
        let flood = weights(640_000);
        assert!(flood.len() < 400 && flood.iter().sum::<u64>().abs_diff(10_000) <= 32);
        let mut trickle = Vec::new();
        for _ in 0..100 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            trickle.extend(weights(64));
        }
        assert!(trickle.len() > 60 && trickle[1..].iter().all(|weight| *weight == 1));
    }
}
