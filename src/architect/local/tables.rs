//! The rule that splits one hot shard of the cache over more actors, and merges it again.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    architect::{
        Action, Config,
        decision::figures,
        gate::{Benefit, Guard, Proposal, number, percent},
        governor::{Finding, Plan, Rule, Trial},
        streak::Streak,
    },
    ids::ShardId,
};

/// A part shares its scheduler, so it is hot well before it has all of it.
const HOT: f64 = 0.6;

/// Parts are merged if the busiest would then be at most this busy.
const COOL: f64 = 0.3;

/// One sample for the change, and two to judge it by.
const SETTLE: Duration = Duration::from_millis(2500);

const FIRST_HOLD: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub(in crate::architect) struct Snapshot {
    pub(in crate::architect) shard: ShardId,
    pub(in crate::architect) parts: usize,
    /// Since this node took the lead. Stripe `s` belongs to part `s % parts`.
    pub(in crate::architect) operations_by_stripe: Vec<u64>,
    pub(in crate::architect) busy: Duration,
    pub(in crate::architect) schedulers: usize,
}

#[derive(Default)]
pub(in crate::architect) struct Table {
    last: Option<(Instant, Snapshot)>,
    /// Operations a second on each stripe, and the time that all work in a second.
    rates: Vec<f64>,
    busy: f64,
    hot: Streak,
    cool: Streak,
}

impl Table {
    fn rate(&self) -> f64 {
        self.rates.iter().sum()
    }

    /// The utilisation of the busiest of so many parts.
    fn busiest(&self, parts: usize) -> f64 {
        let rates = (0..parts).map(|part| self.rates.iter().skip(part).step_by(parts).sum::<f64>());
        self.busy * rates.fold(0.0, f64::max) / self.rate().max(1e-9)
    }

    fn split(&self, now: &Snapshot, config: &Config) -> Option<Plan<usize>> {
        let signal = self.hot.sustained(config.move_after / 2)?;
        let from = now.parts;
        let limit = now.schedulers.min(self.rates.len());
        // Two hot stripes may need more than the next number of parts to be apart.
        let helps = |&parts: &usize| self.busiest(parts) <= 0.75 * self.busiest(from);
        let parts = ((from * 2).min(limit)..=limit).find(helps).unwrap_or(limit).max(from + 1);
        let text = format!(
            "split shard {} of the cache from {from} into {parts} parts: {} operations a second keep one {} busy",
            now.shard,
            number(self.rate()),
            percent(self.busiest(from)),
        );
        let proposal = Proposal::new(Action::SplitTable, now.shard, signal, text)
            .seeing([("parts", from as f64), ("operations_per_second", self.rate())])
            .guarded([Guard::at_most("its parts, one for each scheduler,", parts, limit)])
            .expecting(
                Benefit::less("busiest_part", self.busiest(from), self.busiest(parts))
                    .by_at_least(0.2),
            );
        Some((proposal, Some(parts)))
    }

    fn merge(&self, now: &Snapshot, config: &Config) -> Option<Plan<usize>> {
        let signal = self.cool.sustained(config.shrink_after)?;
        let from = now.parts;
        let parts = (1..from).find(|&parts| self.busiest(parts) <= COOL)?;
        let text = format!(
            "merge shard {} of the cache from {from} parts into {parts}: it has cooled",
            now.shard
        );
        let proposal = Proposal::new(Action::MergeTable, now.shard, signal, text)
            .seeing([("operations_per_second", self.rate()), ("busiest_part", self.busiest(from))])
            .predicting([("busiest_part", self.busiest(parts))])
            .expecting(Benefit::less("parts", from as f64, parts as f64));
        Some((proposal, Some(parts)))
    }
}

impl Rule for Table {
    type Snapshot = Snapshot;
    type Change = usize;

    fn observe(&mut self, snapshot: &Snapshot, _: &Config, now: Instant) {
        let Some((then, before)) = self.last.replace((now, snapshot.clone())) else { return };
        let span = (now - then).as_secs_f64().max(1e-3);
        let counts = snapshot.operations_by_stripe.iter().zip(before.operations_by_stripe);
        self.rates = counts.map(|(now, before)| now.saturating_sub(before) as f64 / span).collect();
        self.busy = snapshot.busy.saturating_sub(before.busy).as_secs_f64() / span;
        self.hot.note(self.busiest(snapshot.parts) >= HOT, now);
        self.cool.note(snapshot.parts > 1 && self.busiest(snapshot.parts / 2) <= COOL, now);
    }

    fn propose(&self, snapshot: &Snapshot, config: &Config) -> Vec<Plan<usize>> {
        self.split(snapshot, config).or_else(|| self.merge(snapshot, config)).into_iter().collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<usize>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<usize>> {
        if trial.age < SETTLE {
            return None;
        }
        (self.hot, self.cool) = Default::default();
        let before = &trial.proposal.evidence;
        let busiest = self.busiest(now.parts);
        // At the load of before, so that more callers are not taken for a failure.
        let scaled = busiest * before["operations_per_second"] / self.rate().max(1e-9);
        let from = Some(before["parts"] as usize);
        let finding = match trial.proposal.action {
            Action::SplitTable if trial.benefit.share_reached(scaled.min(busiest)) >= 0.25 => {
                trial.helped(scaled.min(busiest))
            }
            Action::SplitTable => {
                trial.failed(busiest, "the busiest part has as much to do", from, FIRST_HOLD)
            }
            _ if scaled.min(busiest) < HOT => trial.helped(now.parts as f64),
            _ => trial.failed(
                now.parts as f64,
                "it became hot under no more load",
                from,
                config.shrink_after * 2,
            ),
        };
        Some(finding.seeing(figures([("operations_per_second", self.rate())])))
    }
}
