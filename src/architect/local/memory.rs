//! The rule that frees memory: it passivates, compresses and evicts, and then asks for capacity.

use std::time::Duration;

use tokio::time::Instant;

use super::{bytes, mib};
use crate::architect::{
    Action, Config,
    decision::figures,
    gate::{Benefit, Guard, Proposal, percent},
    governor::{Finding, Plan, Rule, Trial},
    streak::Streak,
};

/// Memory is freed until it is this far below the threshold, and given back only below that.
const MARGIN: f64 = 0.05;

/// A step must free this share of what is used.
const GAIN_MIN: f64 = 0.01;

/// The cache keeps this part of its limit, and never less than it allows itself.
const CACHE_DIVISOR_MAX: u64 = 8;
const CACHE_MIN: u64 = 1024 * 1024;

/// Actors are swept, values compressed and a larger cache filled a part at a time.
const PATIENCE: Duration = Duration::from_secs(20);

const FIRST_HOLD: Duration = Duration::from_secs(60);

/// Capacity is asked for, and the cache restored, after this many times `move_after`.
const SLOW_FACTOR: u32 = 6;

#[derive(Debug, Clone, Copy, Default)]
pub(in crate::architect) struct Snapshot {
    pub(in crate::architect) used: u64,
    /// What is used, and what could be. `None` if that is not known.
    pub(in crate::architect) available: Option<u64>,
    pub(in crate::architect) actors: usize,
    /// Those that could be passivated early. Counted only while memory is short.
    pub(in crate::architect) idle_actors: usize,
    pub(in crate::architect) bytes_an_actor: u64,
    pub(in crate::architect) cache_bytes: u64,
    pub(in crate::architect) cache_limit: u64,
    /// What compression would save, if it is off.
    pub(in crate::architect) compressible: u64,
    /// What it saves.
    pub(in crate::architect) compressed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::architect) enum Change {
    Passivate,
    Compress(bool),
    LimitCache(u64),
}

#[derive(Default)]
pub(in crate::architect) struct Memory {
    short: Streak,
    ample: Streak,
    /// An allocator keeps what is freed, and uses it first. So until the process grows beyond its
    /// size at the last step, what the steps have freed counts as free: that size, and those bytes.
    credit: (u64, u64),
    /// The cache's limit before this rule lowered it, until that is restored.
    usual_limit: Option<u64>,
}

impl Memory {
    fn used(&self, now: &Snapshot) -> u64 {
        let (size, freed) = self.credit;
        if now.used > size + size / 50 {
            now.used
        } else {
            now.used.min(size.saturating_sub(freed))
        }
    }

    /// Of what is available.
    pub(in crate::architect) fn share(&self, now: &Snapshot) -> f64 {
        now.available.map_or(0.0, |available| self.used(now) as f64 / available.max(1) as f64)
    }

    /// All steps have had their time, and memory is still short.
    pub(in crate::architect) fn needs_capacity(&self, config: &Config) -> bool {
        self.short.sustained(config.move_after * SLOW_FACTOR).is_some()
    }

    fn free(&self, now: &Snapshot, config: &Config) -> Option<Vec<Plan<Change>>> {
        let signal = self.short.sustained(config.move_after)?;
        let used = self.used(now);
        let available = now.available?;
        let plan = |action, what: String, freed: u64, change| {
            let text =
                format!("{what}: {} of {} are in use", percent(self.share(now)), bytes(available));
            let benefit = Benefit::less("used_mib", mib(used), mib(used.saturating_sub(freed)));
            let proposal = Proposal::new(action, "memory", signal, text).seeing([
                ("available_mib", mib(available)),
                ("actors", now.actors as f64),
                ("idle_actors", now.idle_actors as f64),
                ("cache_mib", mib(now.cache_bytes)),
                ("compressed_mib", mib(now.compressed)),
            ]);
            (freed > 0).then(|| (proposal.expecting(benefit.by_at_least(GAIN_MIN)), Some(change)))
        };
        let excess = used.saturating_sub((available as f64 * (config.memory - MARGIN)) as u64);
        let floor =
            (self.usual_limit.unwrap_or(now.cache_limit) / CACHE_DIVISOR_MAX).max(CACHE_MIN);
        let limit = now.cache_bytes.saturating_sub(excess).max(floor);
        let idle = now.idle_actors;
        let evicted = now.cache_bytes.saturating_sub(limit);
        let plans = [
            plan(
                Action::PassivateActors,
                format!("passivate {idle} idle actors early"),
                idle as u64 * now.bytes_an_actor,
                Change::Passivate,
            ),
            plan(
                Action::CompressCache,
                "compress the cache's values".into(),
                now.compressible,
                Change::Compress(true),
            ),
            plan(
                Action::EvictCache,
                format!("limit the cache to {}", bytes(limit)),
                evicted,
                Change::LimitCache(limit),
            ),
        ];
        let mut plans: Vec<_> = plans.into_iter().flatten().collect();
        for (proposal, _) in &mut plans {
            proposal.evidence.insert("cache_limit".into(), now.cache_limit as f64);
        }
        Some(plans)
    }

    fn restore(&self, now: &Snapshot, config: &Config) -> Option<Vec<Plan<Change>>> {
        let signal = self.ample.sustained(config.move_after * SLOW_FACTOR)?;
        let usual = self.usual_limit.filter(|&usual| usual > now.cache_limit)?;
        let available = now.available? as f64;
        let room = (available * (config.memory - MARGIN)) as u64;
        let limit = usual.min(now.cache_bytes + room.saturating_sub(self.used(now)));
        let after = (self.used(now) + limit.saturating_sub(now.cache_bytes)) as f64 / available;
        let text = format!(
            "raise the cache's limit to {}: {} of the memory is in use",
            bytes(limit),
            percent(self.share(now))
        );
        let proposal = Proposal::new(Action::RestoreCache, "memory", signal, text)
            .seeing([("cache_limit", now.cache_limit as f64)])
            .guarded([Guard::AtMost {
                what: "the share of memory in use",
                value: after,
                limit: config.memory,
            }])
            .expecting(Benefit::more("limit_mib", mib(now.cache_limit), mib(limit)));
        (limit == usual || limit > now.cache_limit + now.cache_limit / 4)
            .then(|| vec![(proposal, Some(Change::LimitCache(limit)))])
    }

    fn review_restoration(
        &mut self,
        trial: &Trial<Change>,
        now: &Snapshot,
    ) -> Option<Finding<Change>> {
        let is_short = !self.short.is_broken();
        if !is_short && trial.age < PATIENCE {
            return None;
        }
        self.ample.reset();
        let limit = mib(now.cache_limit);
        if is_short {
            let undo = Change::LimitCache(trial.proposal.evidence["cache_limit"] as u64);
            return Some(trial.failed(limit, "memory is short again", Some(undo), FIRST_HOLD));
        }
        self.usual_limit.take_if(|usual| *usual <= now.cache_limit);
        Some(trial.helped(limit))
    }
}

impl Rule for Memory {
    type Snapshot = Snapshot;
    type Change = Change;

    fn observe(&mut self, snapshot: &Snapshot, config: &Config, now: Instant) {
        if self.used(snapshot) == snapshot.used {
            self.credit = (0, 0);
        }
        self.short.note(self.share(snapshot) > config.memory, now);
        self.ample.note(self.share(snapshot) < config.memory - MARGIN, now);
    }

    fn propose(&self, snapshot: &Snapshot, config: &Config) -> Vec<Plan<Change>> {
        self.free(snapshot, config).or_else(|| self.restore(snapshot, config)).unwrap_or_default()
    }

    /// Judges by what was let go, since the size of the process also follows its load.
    fn review(
        &mut self,
        trial: &mut Trial<Change>,
        now: &Snapshot,
        config: &Config,
    ) -> Option<Finding<Change>> {
        if trial.proposal.action == Action::RestoreCache {
            return self.review_restoration(trial, now);
        }
        let before = |figure: &str| trial.proposal.evidence[figure];
        let freed = match trial.change {
            Change::Passivate => {
                // New actors may have started meanwhile, and others become idle.
                let fewer = (before("actors") - now.actors as f64)
                    .max(before("idle_actors") - now.idle_actors as f64);
                fewer.min(before("idle_actors")) * mib(now.bytes_an_actor)
            }
            Change::Compress(_) => mib(now.compressed) - before("compressed_mib"),
            Change::LimitCache(_) => before("cache_mib") - mib(now.cache_bytes),
        };
        let after = trial.benefit.before - freed;
        let reached = trial.benefit.share_reached(after);
        if reached < 0.9 && trial.age < PATIENCE.min(config.move_after * 2) {
            return None;
        }
        let resident = figures([("resident_mib", mib(now.used))]);
        if reached >= 0.25 {
            if let Change::LimitCache(_) = trial.change {
                self.usual_limit.get_or_insert(before("cache_limit") as u64);
            }
            let left = (after.max(0.0) * 1024.0 * 1024.0) as u64;
            self.credit = (
                now.used,
                now.used.saturating_sub(left).min(self.credit.1 + (freed * 1024.0 * 1024.0) as u64),
            );
            return Some(trial.helped(after).estimated().seeing(resident));
        }
        let undo = match trial.change {
            Change::Passivate => None,
            Change::Compress(_) => Some(Change::Compress(false)),
            Change::LimitCache(_) => Some(Change::LimitCache(before("cache_limit") as u64)),
        };
        Some(
            trial
                .failed(after, "it freed too little", undo, FIRST_HOLD)
                .estimated()
                .seeing(resident),
        )
    }
}
