//! Where the schedulers' time goes, and how long messages take. Both are sampled, so that most
//! turns and most messages cost no reading of the clock.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Actors, control::Control};
use crate::ids::ShardId;

/// A scheduler times about one turn in this much work…
const WORK_A_SAMPLE: Duration = Duration::from_millis(1);

/// …and of the shortest turns, one in this many.
const STRIDE_MAX: u32 = 256;

/// One of an actor's messages in this many is timed, which costs it some 200 ns…
const TIMED_ONE_IN: u16 = 64;

/// …and of a flood, up to this many times fewer, each of which counts for that many.
const WEIGHT_MAX: u8 = 32;

/// More than a scheduler can sample in a second.
const ACTORS_MAX: usize = 8192;

/// Four buckets to a doubling, from [`LATENCY_MIN`] to about 100 s.
const BUCKETS: usize = 80;
const LATENCY_MIN: f64 = 100e-6;

/// An actor's name, or else its type's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Label(pub(super) Option<Arc<str>>, pub(super) &'static str);

impl Label {
    pub(crate) fn is_name(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn as_str(&self) -> &str {
        self.0.as_deref().unwrap_or(self.1)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The time that one actor, or one pool's workers, took of one scheduler.
#[derive(Clone)]
pub(crate) struct Usage {
    pub(crate) id: u64,
    pub(crate) label: Label,
    pub(crate) shard: Option<ShardId>,
    pub(crate) mover: Option<Mover>,
    pub(crate) scheduler: usize,
    pub(crate) time: Duration,
}

/// Moves an actor that allows it.
#[derive(Clone)]
pub(crate) struct Mover(pub(super) Weak<Control>);

impl Mover {
    /// It restarts on that scheduler as soon as it has no work in hand.
    pub(crate) fn move_to(&self, scheduler: usize) {
        self.0.upgrade().inspect(|control| control.move_to(scheduler));
    }
}

/// One scheduler's samples since they were last taken; `None` until somebody wants them.
#[derive(Default)]
pub(super) struct Profile(Mutex<Option<BTreeMap<u64, Usage>>>);

impl Profile {
    pub(super) fn add(&self, id: u64, time: Duration, describe: impl FnOnce() -> Usage) {
        if let Some(usages) = &mut *self.0.lock()
            && usages.len() < ACTORS_MAX
        {
            usages.entry(id).or_insert_with(describe).time += time;
        }
    }
}

/// Picks the turns to time. Each stands for those that were skipped before it.
pub(super) struct Sampler {
    left: u32,
    weight: u32,
    mean: Duration,
    /// Even strides would fall into step with a ring of actors.
    jitter: fastrand::Rng,
}

impl Sampler {
    pub(super) fn new() -> Self {
        Self { left: 1, weight: 1, mean: WORK_A_SAMPLE, jitter: fastrand::Rng::with_seed(1) }
    }

    /// The number of turns that the next one stands for, if it is to be timed.
    #[inline]
    pub(super) fn next(&mut self) -> Option<u32> {
        self.left -= 1;
        (self.left == 0).then(|| self.draw())
    }

    pub(super) fn learn(&mut self, turn: Duration) {
        self.mean = (self.mean * 7 + turn) / 8;
    }

    #[cold]
    fn draw(&mut self) -> u32 {
        let stride = WORK_A_SAMPLE.as_nanos() / self.mean.as_nanos().max(1);
        self.left = self.jitter.u32(1..2 * (stride as u32).clamp(1, STRIDE_MAX));
        std::mem::replace(&mut self.weight, self.left)
    }
}

/// Picks the messages to time: about one in a millisecond, at most. Its users take turns.
pub(super) struct Picker {
    left: AtomicU16,
    weight: AtomicU8,
    /// The last digits of the time of the last pick.
    millis: AtomicU8,
}

pub(super) struct Timing {
    pub(super) sent: Instant,
    pub(super) weight: u8,
}

impl Picker {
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
        let (sent, weight) = (Instant::now(), self.weight.load(Relaxed));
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
        let (bucket, weight) = (Latencies::bucket_of(latency).min(BUCKETS - 1), u64::from(weight));
        self.buckets[bucket].fetch_add(weight, Relaxed);
        self.sum_micros.fetch_add(latency.as_micros() as u64 * weight, Relaxed);
    }

    pub(crate) fn read(&self) -> Latencies {
        let counts = self.buckets.each_ref().map(|count| count.load(Relaxed));
        Latencies(counts, self.sum_micros.load(Relaxed))
    }
}

/// A reading of those counts.
#[derive(Clone)]
pub(crate) struct Latencies([u64; BUCKETS], u64);

impl Latencies {
    pub(crate) fn bucket_of(latency: Duration) -> usize {
        ((latency.as_secs_f64() / LATENCY_MIN).log2() * 4.0).ceil() as usize
    }

    /// In seconds.
    #[cfg(feature = "http")]
    pub(crate) fn upper_edge(bucket: usize) -> f64 {
        LATENCY_MIN * (bucket.min(BUCKETS * 2) as f64 / 4.0).exp2()
    }

    /// The upper edge and the count of each doubling. The last edge is `f64::MAX`.
    #[cfg(feature = "http")]
    pub(crate) fn by_doubling(&self) -> Vec<(f64, u64)> {
        let groups = [&self.0[..1]].into_iter().chain(self.0[1..].chunks(4));
        let edges = (0..BUCKETS).step_by(4).map(Self::upper_edge).chain([f64::MAX]);
        edges.zip(groups.map(|group| group.iter().sum())).collect()
    }

    #[cfg(feature = "http")]
    pub(crate) fn sum(&self) -> Duration {
        Duration::from_micros(self.1)
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Of the messages since `earlier`, to within a tenth.
    pub(crate) fn p95_since(&self, earlier: &Self) -> Duration {
        let mut left = ((self.count() - earlier.count()) * 95).div_ceil(100);
        let bucket = self.0.iter().zip(earlier.0).position(|(now, then)| {
            left = left.saturating_sub(now - then);
            left == 0
        });
        Duration::from_secs_f64(LATENCY_MIN * ((bucket.unwrap_or(0) as f64 - 0.5) / 4.0).exp2())
    }
}

impl Actors {
    /// What was sampled since the last call. The first call begins the collection.
    pub(crate) fn take_usage(&self) -> Vec<Usage> {
        let each = self.core.schedulers.started().filter_map(|scheduler| {
            scheduler.profile.0.lock().replace(BTreeMap::new()).map(BTreeMap::into_values)
        });
        each.flatten().collect()
    }

    pub(crate) fn latencies(&self) -> Latencies {
        self.core.latencies.read()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_turns_are_timed_and_they_give_each_actor_of_a_ring_its_share() {
        let costs = [100, 100, 200, 1600].map(Duration::from_nanos);
        let (mut sampler, mut times, mut timed) = (Sampler::new(), [Duration::ZERO; 4], 0);
        for turn in 0..2_000_000 {
            if let Some(weight) = sampler.next() {
                sampler.learn(costs[turn % 4]);
                times[turn % 4] += costs[turn % 4] * weight;
                timed += 1;
            }
        }
        assert!(timed < 10_000, "{timed}");
        for (time, cost) in times.into_iter().zip(costs) {
            let share = time.div_duration_f64(cost * 500_000);
            assert!((0.9..1.1).contains(&share), "{share}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_timed_less_often_than_a_trickle_and_counts_in_full() {
        let (picker, counts) = (Picker::new(0), LatencyCounts::new());
        let weights = |messages| -> Vec<u64> {
            let picked = (0..messages).filter(|_| picker.is_due());
            picked.map(|_| picker.pick(&counts).weight.into()).collect()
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
}
