//! Sums the node up for the other architects.

use std::cmp::Reverse;

use super::Steward;
use crate::{
    actor::{self, Usage},
    architect::{
        Config, Means,
        cluster::summary::{LISTED_MAX, Summary},
    },
    ids::ShardId,
};

/// Keys are users' text, and gossip must stay small.
const KEY_CHARS_MAX: usize = 100;

/// A shorter stall is a long message.
const WEDGED_SECONDS_MIN: u32 = 2;

impl Steward {
    pub(super) fn summary(
        &self,
        means: &Means,
        status: &actor::Status,
        actors: &[(Usage, f64)],
        config: &Config,
    ) -> Summary {
        let hundredths = |share: f64| (share * 100.0).round() as u32;
        let is_led = |shard: &ShardId| means.shards.serving(*shard).is_some();
        let mut loads = means.entities.loads();
        for (shard, actors) in means.cache.actor_counts() {
            loads.entry(shard).or_default().actors += actors;
        }
        let led = || loads.iter().filter(|(shard, _)| is_led(shard));
        let online = || status.schedulers.iter().filter(|it| !it.is_removed);
        let is_waiting = status.mailbox_depth > 0 || online().any(|it| it.run_queue > 0);
        let is_saturated = self.senses.latest_utilisation(online().count()) >= config.saturation;
        let wedged = online().map(|it| it.stalled.as_secs() as u32).min().unwrap_or(0);
        let hot_key = actors
            .iter()
            .find(|(usage, _)| usage.label.is_name() && usage.shard.as_ref().is_some_and(is_led));
        let reads = self
            .senses
            .reads()
            .into_iter()
            .map(|(shard, (remote, all))| (shard, remote as u32, all as u32));
        let grain = (config.actors / 100).max(1);
        Summary {
            schedulers: means.actors.config().schedulers_max as u32,
            work: hundredths(self.senses.work()),
            is_pressed: (is_saturated && is_waiting)
                || self.schedulers.rule.is_queueing(config).is_some(),
            has_full_pool: means
                .pools
                .status()
                .iter()
                .any(|it| it.workers == it.max && it.queued > 0),
            p95_ms: self
                .senses
                .p95()
                .filter(|p95| *p95 > config.latency / 2)
                .map_or(0, |it| it.as_millis() as u32),
            wedged_seconds: if wedged >= WEDGED_SECONDS_MIN { wedged } else { 0 },
            memory: hundredths(self.memory.0.rule.share(&self.memory.1)),
            needs_memory: self.memory.0.rule.needs_capacity(config),
            actors: (status.actors / grain * grain) as u32,
            hot: largest(
                led().map(|(shard, _)| (*shard, hundredths(self.senses.work_of(*shard)))),
                |it| it.1,
            ),
            full: largest(
                led()
                    .filter(|_| status.actors > config.actors)
                    .map(|(shard, it)| (*shard, it.actors as u32)),
                |it| it.1,
            ),
            hot_key: hot_key.filter(|(_, share)| *share >= config.idle).map(|(usage, share)| {
                (usage.label.as_str().chars().take(KEY_CHARS_MAX).collect(), hundredths(*share))
            }),
            reads: largest(reads.filter(|it| u64::from(it.2) * 8 >= config.hot_reads), |it| it.2),
        }
    }
}

fn largest<T>(items: impl Iterator<Item = T>, size: fn(&T) -> u32) -> Vec<T> {
    let mut items: Vec<_> = items.filter(|item| size(item) > 0).collect();
    items.sort_by_key(|item| Reverse(size(item)));
    items.truncate(LISTED_MAX);
    items
}
