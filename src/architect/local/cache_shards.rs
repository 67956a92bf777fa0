//! The rule that splits one hot shard of the cache over more actors, and merges it again.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    architect::{
        Action, Config,
        condition::ConditionTracker,
        proposal::{Benefit, Candidate, Proposal, SafetyCheck, number, percent},
        rule::{Review, Rule, Trial},
    },
    ids::ShardId,
};

/// A part shares its scheduler, so it is hot well before it has all of it.
const HOT: f64 = 0.6;

/// Parts are merged if the busiest would then be at most this busy.
const COOL: f64 = 0.3;

/// One sample for the change, and two to judge it by.
const SETTLE_TIME: Duration = Duration::from_millis(2500);

const FIRST_COOLDOWN: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub(crate) struct CacheShardSample {
    pub(crate) shard: ShardId,
    pub(crate) parts: usize,
    /// Since this node took the lead. Stripe `s` belongs to part `s % parts`.
    pub(crate) operations_by_stripe: Vec<u64>,
    pub(crate) busy: Duration,
    pub(crate) schedulers: usize,
}

#[derive(Default)]
pub(crate) struct CacheShardRule {
    last: Option<(Instant, CacheShardSample)>,
    /// Operations a second on each stripe.
    rates: Vec<f64>,
    /// The seconds that all parts together work in a second.
    busy: f64,
    hot: ConditionTracker,
    cool: ConditionTracker,
}

impl CacheShardRule {
    fn rate(&self) -> f64 {
        self.rates.iter().sum()
    }

    /// The utilisation of the busiest of so many parts.
    fn busiest(&self, parts: usize) -> f64 {
        let rates = (0..parts).map(|part| self.rates.iter().skip(part).step_by(parts).sum::<f64>());
        self.busy * rates.fold(0.0, f64::max) / self.rate().max(1e-9)
    }

    fn split(&self, sample: &CacheShardSample, config: &Config) -> Option<Candidate<usize>> {
        let signal = self.hot.sustained(config.move_after / 2)?;
        let from = sample.parts;
        let limit = sample.schedulers.min(self.rates.len());
        // Two hot stripes may need more than the next number of parts to be apart.
        let helps = |&parts: &usize| self.busiest(parts) <= 0.75 * self.busiest(from);
        let parts = ((from * 2).min(limit)..=limit).find(helps).unwrap_or(limit).max(from + 1);
        let text = format!(
            "split shard {} of the cache from {from} into {parts} parts: {} operations a second \
             keep one {} busy",
            sample.shard,
            number(self.rate()),
            percent(self.busiest(from)),
        );
        let benefit = Benefit::less("busiest_part", self.busiest(from), self.busiest(parts));
        let proposal = Proposal::new(Action::SplitTable, sample.shard, signal, text)
            .seeing(&[("parts", from as f64), ("operations_per_second", self.rate())])
            .requiring(SafetyCheck::count_at_most(
                "its parts, one for each scheduler,",
                parts,
                limit,
            ))
            .expecting(benefit.by_at_least(0.2));
        Some(proposal.by(parts))
    }

    fn merge(&self, sample: &CacheShardSample, config: &Config) -> Option<Candidate<usize>> {
        let signal = self.cool.sustained(config.shrink_after)?;
        let from = sample.parts;
        let parts = (1..from).find(|&parts| self.busiest(parts) <= COOL)?;
        let text = format!(
            "merge shard {} of the cache from {from} parts into {parts}: it has cooled",
            sample.shard
        );
        let proposal = Proposal::new(Action::MergeTable, sample.shard, signal, text)
            .seeing(&[("operations_per_second", self.rate()), ("busiest_part", self.busiest(from))])
            .predicting(&[("busiest_part", self.busiest(parts))])
            .expecting(Benefit::less("parts", from as f64, parts as f64));
        Some(proposal.by(parts))
    }
}

impl Rule for CacheShardRule {
    type Sample = CacheShardSample;
    type Change = usize;

    fn observe(&mut self, sample: &CacheShardSample, _: &Config, now: Instant) {
        let Some((then, before)) = self.last.replace((now, sample.clone())) else { return };
        let span = (now - then).as_secs_f64().max(1e-3);
        let counts = sample.operations_by_stripe.iter().zip(before.operations_by_stripe);
        self.rates = counts.map(|(now, before)| now.saturating_sub(before) as f64 / span).collect();
        self.busy = sample.busy.saturating_sub(before.busy).as_secs_f64() / span;
        self.hot.record(self.busiest(sample.parts) >= HOT, now);
        self.cool.record(sample.parts > 1 && self.busiest(sample.parts / 2) <= COOL, now);
    }

    fn propose(&self, sample: &CacheShardSample, config: &Config) -> Vec<Candidate<usize>> {
        self.split(sample, config).or_else(|| self.merge(sample, config)).into_iter().collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<usize>,
        sample: &CacheShardSample,
        config: &Config,
    ) -> Review<usize> {
        if trial.age < SETTLE_TIME {
            return None;
        }
        self.hot.reset();
        self.cool.reset();
        let busiest = self.busiest(sample.parts);
        // At the load of before, so that more callers are not taken for a failure.
        let scaled = busiest * trial.before("operations_per_second") / self.rate().max(1e-9);
        let from = Some(trial.before("parts") as usize);
        let result = match trial.proposal.action {
            Action::SplitTable if trial.benefit.share_reached(scaled.min(busiest)) >= 0.25 => {
                trial.helped(scaled.min(busiest))
            }
            Action::SplitTable => {
                trial.failed(busiest, "the busiest part has as much to do", from, FIRST_COOLDOWN)
            }
            _ if scaled.min(busiest) < HOT => trial.helped(sample.parts as f64),
            _ => {
                let reason = "it became hot under no more load";
                trial.failed(sample.parts as f64, reason, from, config.shrink_after * 2)
            }
        };
        Some(result.seeing(&[("operations_per_second", self.rate())]))
    }
}
