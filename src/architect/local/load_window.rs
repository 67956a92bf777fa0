//! The last few seconds of one node's schedulers, shards and messages, as means.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

use super::schedulers::SMOOTHED_OVER;
use crate::{
    actor::{self, Latencies, SchedulerUsage},
    collections::{VecMap, sort_by_key},
    ids::ShardId,
};

/// The busiest actors of each second that are kept.
const ACTORS_MAX: usize = 512;

/// A percentile is taken over the latest seconds that have this many timed messages…
const TIMED_WANTED: u64 = 40;

/// …or over this many seconds, if those have a quarter as many.
const LATENCY_SECONDS: usize = 60;

/// An actor's time in the window, and the share of a scheduler that this is.
pub(super) struct BusyActor {
    pub(super) usage: SchedulerUsage,
    pub(super) share: f64,
}

/// The reads of a shard's nearest replica in a second.
#[derive(Default)]
pub(super) struct ReadRates {
    /// Those that left the node.
    pub(super) remote: f64,
    pub(super) all: f64,
}

/// What happened between two samples, which are about a second apart.
struct Second {
    span: f64,
    /// By scheduler.
    busy: Vec<f64>,
    handled: u64,
    shards: VecMap<ShardId, f64>,
    actors: Vec<SchedulerUsage>,
    /// The remote and the local ones.
    reads: Vec<(ShardId, [u64; 2])>,
}

#[derive(Default)]
pub(super) struct LoadWindow {
    /// Since the last sample, by actor.
    usages: BTreeMap<u64, SchedulerUsage>,
    last: Option<(Instant, actor::Status)>,
    seconds: VecDeque<Second>,
    latencies: VecDeque<Latencies>,
}

/// Adds up each actor's time, and keeps the scheduler that it was last on.
fn merge(
    sums: &mut BTreeMap<u64, SchedulerUsage>,
    usages: impl IntoIterator<Item = SchedulerUsage>,
) {
    for mut usage in usages {
        usage.time += sums.get(&usage.id).map_or(Duration::ZERO, |sum| sum.time);
        sums.insert(usage.id, usage);
    }
}

fn busiest_first(sums: BTreeMap<u64, SchedulerUsage>) -> Vec<SchedulerUsage> {
    let mut usages: Vec<_> = sums.into_values().collect();
    sort_by_key(&mut usages, |usage| Reverse(usage.time));
    usages
}

impl LoadWindow {
    pub(super) fn add_usages(&mut self, usages: Vec<SchedulerUsage>) {
        merge(&mut self.usages, usages);
    }

    pub(super) fn end_second(
        &mut self,
        status: &actor::Status,
        latencies: Latencies,
        reads: Vec<(ShardId, [u64; 2])>,
        now: Instant,
    ) {
        self.latencies.drain(..self.latencies.len().saturating_sub(LATENCY_SECONDS));
        self.latencies.push_back(latencies);
        let mut actors = busiest_first(std::mem::take(&mut self.usages));
        let Some((then, before)) = self.last.replace((now, status.clone())) else { return };
        let mut shards = VecMap::new();
        for (shard, usage) in actors.iter().filter_map(|usage| Some((usage.shard?, usage))) {
            *shards.entry(shard).or_default() += usage.time.as_secs_f64();
        }
        actors.truncate(ACTORS_MAX);
        let busy = status.schedulers.iter().enumerate().map(|(index, scheduler)| {
            let before = before.schedulers.get(index).map_or(Duration::ZERO, |it| it.busy);
            scheduler.busy.saturating_sub(before).as_secs_f64()
        });
        let busy = busy.collect();
        let span = (now - then).as_secs_f64();
        let handled = status.handled - before.handled;
        self.seconds.drain(..self.seconds.len().saturating_sub(SMOOTHED_OVER - 1));
        self.seconds.push_back(Second { span, busy, handled, shards, actors, reads });
    }

    /// `amount` in a second.
    fn rate(&self, amount: impl Fn(&Second) -> f64) -> f64 {
        let span: f64 = self.seconds.iter().map(|second| second.span).sum();
        self.seconds.iter().map(amount).sum::<f64>() / span.max(1e-3)
    }

    pub(super) fn utilisation(&self, scheduler: usize) -> f64 {
        self.rate(|second| second.busy.get(scheduler).copied().unwrap_or(0.0)).min(1.0)
    }

    /// The mean over the first `schedulers`, in the last second alone.
    pub(super) fn latest_utilisation(&self, schedulers: usize) -> f64 {
        let busy = |it: &Second| it.busy.iter().take(schedulers).sum::<f64>() / it.span.max(1e-3);
        (self.seconds.back().map_or(0.0, busy) / schedulers as f64).min(1.0)
    }

    /// The schedulers that are kept busy.
    pub(super) fn work(&self) -> f64 {
        self.rate(|second| second.busy.iter().sum())
    }

    pub(super) fn work_of(&self, shard: ShardId) -> f64 {
        self.rate(|second| second.shards.get(&shard).copied().unwrap_or(0.0))
    }

    pub(super) fn messages_per_second(&self) -> f64 {
        self.rate(|second| second.handled as f64)
    }

    /// Turns a sum over the whole window into a rate.
    fn per_second(&self) -> f64 {
        self.rate(|_| 1.0) / self.seconds.len().max(1) as f64
    }

    /// The busiest first.
    pub(super) fn busiest_actors(&self) -> Vec<BusyActor> {
        let mut sums = BTreeMap::new();
        merge(&mut sums, self.seconds.iter().flat_map(|second| second.actors.iter().cloned()));
        let per_second = self.per_second();
        let busy = |usage: SchedulerUsage| BusyActor {
            share: usage.time.as_secs_f64() * per_second,
            usage,
        };
        busiest_first(sums).into_iter().map(busy).collect()
    }

    pub(super) fn reads(&self) -> VecMap<ShardId, ReadRates> {
        let mut reads = VecMap::<_, ReadRates>::new();
        let per_second = self.per_second();
        for &(shard, [remote, local]) in self.seconds.iter().flat_map(|second| &second.reads) {
            let rates = reads.entry(shard).or_default();
            rates.remote += remote as f64 * per_second;
            rates.all += (remote + local) as f64 * per_second;
        }
        reads
    }

    pub(super) fn p95(&self) -> Option<Duration> {
        let now = self.latencies.back()?;
        let has = |wanted: u64| move |then: &&Latencies| now.count() - then.count() >= wanted;
        let oldest = self.latencies.front().filter(has(TIMED_WANTED / 4));
        let then = self.latencies.iter().rfind(has(TIMED_WANTED)).or(oldest);
        then.map(|then| now.p95_since(then))
    }
}
