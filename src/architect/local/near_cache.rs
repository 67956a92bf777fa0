//! The rule that sizes the near cache, by the misses that more room would have turned into hits.

use std::{collections::VecDeque, time::Duration};

use bytesize::ByteSize;
use tokio::time::Instant;

use crate::architect::{
    Action, Config,
    condition::ConditionTracker,
    proposal::{Benefit, Candidate, Proposal, SafetyCheck, mib, percent},
    rule::{Review, Rule, Trial},
};

/// Shares of reads are taken over this many samples, if those have enough reads.
const SAMPLES: usize = 4;
const READS_MIN: u64 = 100;

/// The share of reads that twice the room must gain.
const GAIN_MIN: f64 = 0.03;

/// How long the new room may take to fill.
const EFFECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct NearCacheSample {
    pub(crate) capacity: u64,
    pub(crate) bytes: u64,
    /// This and the next two are counts since the start.
    pub(crate) reads: u64,
    pub(crate) misses: u64,
    /// Misses that twice the capacity would have spared.
    pub(crate) avoidable: u64,
    /// The memory that the node has below its threshold, if that is known.
    pub(crate) room: Option<u64>,
}

#[derive(Default)]
pub(crate) struct NearCacheRule {
    recent: VecDeque<NearCacheSample>,
    too_small: ConditionTracker,
    too_large: ConditionTracker,
    memory_short: ConditionTracker,
    /// Its capacity before this rule grew it, until it is back there. It is never made smaller.
    usual: Option<u64>,
}

impl NearCacheRule {
    /// The shares of reads that missed, and that more room would have spared.
    fn shares(&self) -> Option<(f64, f64)> {
        let (then, sample) = self.recent.front().zip(self.recent.back())?;
        let reads = Some(sample.reads - then.reads).filter(|&reads| reads >= READS_MIN)? as f64;
        Some((
            (sample.misses - then.misses) as f64 / reads,
            (sample.avoidable - then.avoidable) as f64 / reads,
        ))
    }

    fn grow(&self, sample: &NearCacheSample, config: &Config) -> Option<Candidate<u64>> {
        let signal = self.too_small.sustained(config.move_after)?;
        let (missed, avoidable) = self.shares()?;
        let capacity = sample.capacity * 2;
        let text = format!(
            "grow the near cache from {} to {}: {} of its reads miss a value that it had to evict",
            ByteSize(sample.capacity),
            ByteSize(capacity),
            percent(avoidable),
        );
        let room = sample.room.map_or(f64::INFINITY, mib);
        let benefit = Benefit::less("missed_share", missed, missed - avoidable);
        let proposal = Proposal::new(Action::GrowNearCache, "near cache", signal, text)
            .seeing(&[("capacity_mib", mib(sample.capacity))])
            .requiring(SafetyCheck::at_most("its MiB", mib(capacity), mib(config.near_cache_max)))
            .requiring(SafetyCheck::at_most("the MiB that it adds", mib(sample.capacity), room))
            .predicting(&[("capacity_mib", mib(capacity))])
            .expecting(benefit.by_at_least(GAIN_MIN));
        Some(proposal.by(capacity))
    }

    fn shrink(&self, sample: &NearCacheSample, config: &Config) -> Option<Candidate<u64>> {
        let memory_short = self.memory_short.sustained(config.move_after);
        let signal = memory_short.or(self.too_large.sustained(config.sustain))?;
        let capacity =
            self.usual.filter(|&usual| usual < sample.capacity)?.max(sample.capacity / 2);
        let cause =
            if memory_short.is_some() { "memory is short" } else { "it does not use the room" };
        let text = format!("shrink the near cache to {}: {cause}", ByteSize(capacity));
        let proposal = Proposal::new(Action::ShrinkNearCache, "near cache", signal, text)
            .seeing(&[("held_mib", mib(sample.bytes))])
            .expecting(Benefit::less("capacity_mib", mib(sample.capacity), mib(capacity)));
        Some(proposal.by(capacity))
    }
}

impl Rule for NearCacheRule {
    type Sample = NearCacheSample;
    type Change = u64;

    fn observe(&mut self, sample: &NearCacheSample, _: &Config, now: Instant) {
        if self.recent.len() > SAMPLES {
            self.recent.pop_front();
        }
        self.recent.push_back(*sample);
        let shares = self.shares();
        self.too_small.record(shares.is_some_and(|(_, avoidable)| avoidable >= GAIN_MIN), now);
        self.too_large.record(shares.is_none() || sample.bytes <= sample.capacity / 2, now);
        self.memory_short.record(sample.room == Some(0), now);
    }

    fn propose(&self, sample: &NearCacheSample, config: &Config) -> Vec<Candidate<u64>> {
        self.shrink(sample, config).or_else(|| self.grow(sample, config)).into_iter().collect()
    }

    /// Shares do not depend on the number of reads.
    fn review(
        &mut self,
        trial: &mut Trial<u64>,
        sample: &NearCacheSample,
        config: &Config,
    ) -> Review<u64> {
        let (missed, avoidable) = self.shares().unwrap_or_default();
        if trial.age.as_secs() < SAMPLES as u64 {
            return None;
        }
        let result = if trial.proposal.action == Action::ShrinkNearCache {
            if avoidable >= GAIN_MIN && !self.memory_short.is_active() {
                let undo = Some(trial.change * 2);
                trial.failed(mib(sample.capacity), "it misses what it evicts", undo, config.sustain)
            } else {
                self.usual.take_if(|usual| *usual >= sample.capacity);
                trial.helped(mib(sample.capacity))
            }
        } else if trial.benefit.share_reached(missed) >= 0.5 {
            self.usual.get_or_insert(trial.change / 2);
            trial.helped(missed)
        } else if trial.age < EFFECT_TIMEOUT {
            return None;
        } else {
            trial.failed(
                missed,
                "it misses nearly as often",
                Some(trial.change / 2),
                EFFECT_TIMEOUT * 2,
            )
        };
        self.too_small.reset();
        self.too_large.reset();
        Some(result.seeing(&[("missed_share", missed)]))
    }
}
