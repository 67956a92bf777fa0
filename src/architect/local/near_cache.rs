//! The rule that sizes the near cache, by the misses that more room would have turned into hits.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{bytes, mib};
use crate::architect::{
    Action, Config,
    decision::figures,
    gate::{Benefit, Guard, Proposal, percent},
    governor::{Finding, Plan, Rule, Trial},
    streak::Streak,
};

/// Shares of reads are taken over this many samples, if those have enough reads.
const SAMPLES: usize = 4;
const READS_MIN: u64 = 100;

/// The share of reads that twice the room must gain.
const GAIN_MIN: f64 = 0.03;

/// How long the new room may take to fill.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default)]
pub(in crate::architect) struct Snapshot {
    pub(in crate::architect) capacity: u64,
    pub(in crate::architect) bytes: u64,
    /// This and the next two are counts since the start.
    pub(in crate::architect) reads: u64,
    pub(in crate::architect) misses: u64,
    /// Misses that twice the capacity would have spared.
    pub(in crate::architect) avoidable: u64,
    /// The memory that the node has below its threshold, if that is known.
    pub(in crate::architect) room: Option<u64>,
}

#[derive(Default)]
pub(in crate::architect) struct NearCache {
    recent: VecDeque<Snapshot>,
    cramped: Streak,
    roomy: Streak,
    squeezed: Streak,
    /// Its capacity before this rule grew it, until it is back there. It is never made smaller.
    usual: Option<u64>,
}

impl NearCache {
    /// The shares of reads that missed, and that more room would have spared.
    fn shares(&self) -> Option<(f64, f64)> {
        let (then, now) = self.recent.front().zip(self.recent.back())?;
        let reads = Some(now.reads - then.reads).filter(|&reads| reads >= READS_MIN)? as f64;
        Some((
            (now.misses - then.misses) as f64 / reads,
            (now.avoidable - then.avoidable) as f64 / reads,
        ))
    }

    fn grow(&self, now: &Snapshot, config: &Config) -> Option<Plan<u64>> {
        let signal = self.cramped.sustained(config.move_after)?;
        let (missed, avoidable) = self.shares()?;
        let capacity = now.capacity * 2;
        let text = format!(
            "grow the near cache from {} to {}: {} of its reads miss a value that it had to evict",
            bytes(now.capacity),
            bytes(capacity),
            percent(avoidable),
        );
        let room = now.room.map(|room| Guard::AtMost {
            what: "the MiB that it adds",
            value: mib(now.capacity),
            limit: mib(room),
        });
        let proposal = Proposal::new(Action::GrowNearCache, "near cache", signal, text)
            .seeing([("capacity_mib", mib(now.capacity))])
            .guarded([Guard::AtMost {
                what: "its MiB",
                value: mib(capacity),
                limit: mib(config.near_cache_max),
            }])
            .guarded(room)
            .predicting([("capacity_mib", mib(capacity))])
            .expecting(
                Benefit::less("missed_share", missed, missed - avoidable).by_at_least(GAIN_MIN),
            );
        Some((proposal, Some(capacity)))
    }

    fn shrink(&self, now: &Snapshot, config: &Config) -> Option<Plan<u64>> {
        let squeezed = self.squeezed.sustained(config.move_after);
        let signal = squeezed.or(self.roomy.sustained(config.sustain))?;
        let capacity = self.usual.filter(|&usual| usual < now.capacity)?.max(now.capacity / 2);
        let cause = if squeezed.is_some() { "memory is short" } else { "it does not use the room" };
        let text = format!("shrink the near cache to {}: {cause}", bytes(capacity));
        let proposal = Proposal::new(Action::ShrinkNearCache, "near cache", signal, text)
            .seeing([("held_mib", mib(now.bytes))])
            .expecting(Benefit::less("capacity_mib", mib(now.capacity), mib(capacity)));
        Some((proposal, Some(capacity)))
    }
}

impl Rule for NearCache {
    type Snapshot = Snapshot;
    type Change = u64;

    fn observe(&mut self, snapshot: &Snapshot, _: &Config, now: Instant) {
        if self.recent.len() > SAMPLES {
            self.recent.pop_front();
        }
        self.recent.push_back(*snapshot);
        let shares = self.shares();
        self.cramped.note(shares.is_some_and(|(_, avoidable)| avoidable >= GAIN_MIN), now);
        self.roomy.note(shares.is_none() || snapshot.bytes <= snapshot.capacity / 2, now);
        self.squeezed.note(snapshot.room == Some(0), now);
    }

    fn propose(&self, snapshot: &Snapshot, config: &Config) -> Vec<Plan<u64>> {
        self.shrink(snapshot, config).or_else(|| self.grow(snapshot, config)).into_iter().collect()
    }

    /// Shares do not depend on the number of reads.
    fn review(
        &mut self,
        trial: &mut Trial<u64>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<u64>> {
        let (missed, avoidable) = self.shares().unwrap_or_default();
        if trial.age.as_secs() < SAMPLES as u64 {
            return None;
        }
        let finding = if trial.proposal.action == Action::ShrinkNearCache {
            match avoidable >= GAIN_MIN && self.squeezed.is_broken() {
                true => trial.failed(
                    mib(now.capacity),
                    "it misses what it evicts",
                    Some(trial.change * 2),
                    config.sustain,
                ),
                false => {
                    self.usual.take_if(|usual| *usual >= now.capacity);
                    trial.helped(mib(now.capacity))
                }
            }
        } else if trial.benefit.share_reached(missed) >= 0.5 {
            self.usual.get_or_insert(trial.change / 2);
            trial.helped(missed)
        } else if trial.age < PATIENCE {
            return None;
        } else {
            trial.failed(missed, "it misses nearly as often", Some(trial.change / 2), PATIENCE * 2)
        };
        (self.cramped, self.roomy) = Default::default();
        Some(finding.seeing(figures([("missed_share", missed)])))
    }
}
