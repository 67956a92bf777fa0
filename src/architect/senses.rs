//! The last few seconds of one node's schedulers, shards and messages, as means.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

use super::local::schedulers::{Portion, SMOOTHED_OVER};
use crate::{
    actor::{self, Latencies, Mover, Usage},
    ids::ShardId,
};

/// The busiest actors of each second that are kept.
const ACTORS_MAX: usize = 512;

/// A percentile is taken over the latest seconds that have this many timed messages…
const TIMED_WANTED: u64 = 40;

/// …or over this many seconds, if those have a quarter as many.
const LATENCY_SECONDS: usize = 60;

/// What happened between two readings, which are about a second apart.
#[derive(Default)]
struct Second {
    span: f64,
    /// By scheduler.
    busy: Vec<f64>,
    handled: u64,
    shards: BTreeMap<ShardId, f64>,
    actors: Vec<Usage>,
    reads: Vec<(ShardId, [u64; 2])>,
}

#[derive(Default)]
pub(super) struct Senses {
    /// Since the last reading, by actor.
    usages: BTreeMap<u64, Usage>,
    last: Option<(Instant, actor::Status)>,
    seconds: VecDeque<Second>,
    latencies: VecDeque<Latencies>,
}

/// Adds up each actor's time, and keeps the scheduler that it was last on.
fn merge(sums: &mut BTreeMap<u64, Usage>, usages: impl IntoIterator<Item = Usage>) {
    for mut usage in usages {
        usage.time += sums.get(&usage.id).map_or(Duration::ZERO, |sum| sum.time);
        sums.insert(usage.id, usage);
    }
}

fn busiest_first(sums: BTreeMap<u64, Usage>) -> Vec<Usage> {
    let mut usages: Vec<_> = sums.into_values().collect();
    usages.sort_by_key(|usage| Reverse(usage.time));
    usages
}

impl Senses {
    pub(super) fn add(&mut self, usages: Vec<Usage>) {
        merge(&mut self.usages, usages);
    }

    /// Ends a second.
    pub(super) fn read(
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
        let mut shards = BTreeMap::new();
        for (shard, usage) in actors.iter().filter_map(|usage| Some((usage.shard?, usage))) {
            *shards.entry(shard).or_default() += usage.time.as_secs_f64();
        }
        actors.truncate(ACTORS_MAX);
        let busy = status.schedulers.iter().enumerate().map(|(index, scheduler)| {
            let before = before.schedulers.get(index).map_or(Duration::ZERO, |it| it.busy);
            scheduler.busy.saturating_sub(before).as_secs_f64()
        });
        let span = (now - then).as_secs_f64();
        let handled = status.handled - before.handled;
        self.seconds.drain(..self.seconds.len().saturating_sub(SMOOTHED_OVER - 1));
        self.seconds.push_back(Second {
            span,
            busy: busy.collect(),
            handled,
            shards,
            actors,
            reads,
        });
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

    /// Each with the share of a scheduler that it takes, the busiest first.
    pub(super) fn actors(&self) -> Vec<(Usage, f64)> {
        let mut sums = BTreeMap::new();
        merge(&mut sums, self.seconds.iter().flat_map(|second| second.actors.iter().cloned()));
        let per_second = self.rate(|_| 1.0) / self.seconds.len().max(1) as f64;
        let shares = busiest_first(sums).into_iter().map(|usage| {
            let share = usage.time.as_secs_f64() * per_second;
            (usage, share)
        });
        shares.collect()
    }

    /// For each shard, the reads of its nearest replica in a second: those that left the node, and all.
    pub(super) fn reads(&self) -> BTreeMap<ShardId, (f64, f64)> {
        let mut reads = BTreeMap::new();
        let per_second = self.rate(|_| 1.0) / self.seconds.len().max(1) as f64;
        for &(shard, [remote, local]) in self.seconds.iter().flat_map(|second| &second.reads) {
            let sums: &mut (f64, f64) = reads.entry(shard).or_default();
            *sums = (
                sums.0 + remote as f64 * per_second,
                sums.1 + (remote + local) as f64 * per_second,
            );
        }
        reads
    }

    pub(super) fn p95(&self) -> Option<Duration> {
        let now = self.latencies.back()?;
        let has = |wanted: u64| move |then: &&Latencies| now.count() - then.count() >= wanted;
        let then = self
            .latencies
            .iter()
            .rfind(has(TIMED_WANTED))
            .or(self.latencies.front().filter(has(TIMED_WANTED / 4)));
        then.map(|then| now.p95_since(then))
    }
}

/// Those of `actors` that can be moved, and the means to.
pub(super) fn movable(actors: &[(Usage, f64)]) -> (Vec<Portion>, BTreeMap<u64, Mover>) {
    let each = actors.iter().filter_map(|(usage, share)| {
        let portion = Portion { actor: usage.id, scheduler: usage.scheduler, share: *share };
        Some((portion, (usage.id, usage.mover.clone()?)))
    });
    each.unzip()
}
