//! The rule that frees memory: it passivates, compresses and evicts, and then asks for capacity.

use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::Instant;

use crate::{
    architect::{
        Action, Config,
        condition::ConditionTracker,
        proposal::{Benefit, Candidate, Proposal, SafetyCheck, mib, percent},
        rule::{Review, Rule, Trial},
    },
    entity::RESERVE_DIVISOR,
};

/// Memory is freed until it is this far below the threshold, and given back only below that.
const MARGIN: f64 = 0.05;

/// A step must free this share of what is used.
const GAIN_MIN: f64 = 0.01;

/// The cache keeps this part of its limit, and never less than it allows itself.
const CACHE_DIVISOR_MAX: u64 = 8;
const CACHE_MIN: u64 = 1024 * 1024;

/// Actors are swept, values compressed and a larger cache filled a part at a time.
const EFFECT_TIMEOUT: Duration = Duration::from_secs(20);

const FIRST_COOLDOWN: Duration = Duration::from_secs(60);

/// Capacity is asked for, and the cache restored, after this many times `move_after`.
const SLOW_FACTOR: u32 = 6;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct MemorySample {
    pub(crate) used: u64,
    /// What is used, plus what is still free. `None` if that is not known.
    pub(crate) available: Option<u64>,
    pub(crate) actors: usize,
    /// Those that could be passivated early. Counted only while memory is short.
    pub(crate) idle_actors: usize,
    pub(crate) bytes_per_actor: u64,
    pub(crate) cache_bytes: u64,
    pub(crate) cache_limit: u64,
    /// What compression would save, if it is off.
    pub(crate) compressible: u64,
    /// What it saves.
    pub(crate) compressed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MemoryChange {
    Passivate,
    Compress(bool),
    LimitCache(u64),
}

#[derive(Default)]
pub(crate) struct MemoryRule {
    short: ConditionTracker,
    ample: ConditionTracker,
    /// An allocator keeps what is freed, and uses it first. So until the process grows beyond its
    /// size at the last step, what the steps have freed counts as free.
    size_at_last_step: u64,
    freed: u64,
    /// The cache's limit before this rule lowered it, until that is restored.
    usual_limit: Option<u64>,
}

impl MemoryRule {
    fn used(&self, sample: &MemorySample) -> u64 {
        let size = self.size_at_last_step;
        let has_grown = sample.used > size + size / 50;
        if has_grown { sample.used } else { sample.used.min(size.saturating_sub(self.freed)) }
    }

    /// The share of the available memory that is in use.
    pub(crate) fn share(&self, sample: &MemorySample) -> f64 {
        sample.available.map_or(0.0, |available| self.used(sample) as f64 / available.max(1) as f64)
    }

    /// All steps have had their time, and memory is still short.
    pub(crate) fn needs_capacity(&self, config: &Config) -> bool {
        self.short.sustained(config.move_after * SLOW_FACTOR).is_some()
    }

    fn free(&self, sample: &MemorySample, config: &Config) -> Option<Vec<Candidate<MemoryChange>>> {
        let signal = self.short.sustained(config.move_after)?;
        let used = self.used(sample);
        let available = sample.available?;
        let candidate = |action, what: String, freed: u64, change| {
            let text = format!(
                "{what}: {} of {} are in use",
                percent(self.share(sample)),
                ByteSize(available)
            );
            let benefit = Benefit::less("used_mib", mib(used), mib(used.saturating_sub(freed)));
            let proposal = Proposal::new(action, "memory", signal, text).seeing(&[
                ("available_mib", mib(available)),
                ("actors", sample.actors as f64),
                ("idle_actors", sample.idle_actors as f64),
                ("cache_mib", mib(sample.cache_bytes)),
                ("compressed_mib", mib(sample.compressed)),
                ("cache_limit", sample.cache_limit as f64),
            ]);
            (freed > 0).then(|| proposal.expecting(benefit.by_at_least(GAIN_MIN)).by(change))
        };
        let excess = used.saturating_sub((available as f64 * (config.memory - MARGIN)) as u64);
        let floor =
            (self.usual_limit.unwrap_or(sample.cache_limit) / CACHE_DIVISOR_MAX).max(CACHE_MIN);
        let limit = sample.cache_bytes.saturating_sub(excess).max(floor);
        let idle = sample.idle_actors;
        let idle_bytes = idle as u64 * sample.bytes_per_actor;
        // So little is not what makes memory short, and not worth their states.
        let idle_bytes = if idle_bytes < available / RESERVE_DIVISOR { 0 } else { idle_bytes };
        let evicted = sample.cache_bytes.saturating_sub(limit);
        let candidates = [
            candidate(
                Action::PassivateActors,
                format!("passivate {idle} idle actors early"),
                idle_bytes,
                MemoryChange::Passivate,
            ),
            candidate(
                Action::CompressCache,
                "compress the cache's values".into(),
                sample.compressible,
                MemoryChange::Compress(true),
            ),
            candidate(
                Action::EvictCache,
                format!("limit the cache to {}", ByteSize(limit)),
                evicted,
                MemoryChange::LimitCache(limit),
            ),
        ];
        Some(candidates.into_iter().flatten().collect())
    }

    fn restore(
        &self,
        sample: &MemorySample,
        config: &Config,
    ) -> Option<Vec<Candidate<MemoryChange>>> {
        let signal = self.ample.sustained(config.move_after * SLOW_FACTOR)?;
        let usual = self.usual_limit.filter(|&usual| usual > sample.cache_limit)?;
        let available = sample.available? as f64;
        let room = (available * (config.memory - MARGIN)) as u64;
        let limit = usual.min(sample.cache_bytes + room.saturating_sub(self.used(sample)));
        let after =
            (self.used(sample) + limit.saturating_sub(sample.cache_bytes)) as f64 / available;
        let text = format!(
            "raise the cache's limit to {}: {} of the memory is in use",
            ByteSize(limit),
            percent(self.share(sample))
        );
        let proposal = Proposal::new(Action::RestoreCache, "memory", signal, text)
            .seeing(&[("cache_limit", sample.cache_limit as f64)])
            .requiring(SafetyCheck::at_most("the share of memory in use", after, config.memory))
            .expecting(Benefit::more("limit_mib", mib(sample.cache_limit), mib(limit)));
        (limit == usual || limit > sample.cache_limit + sample.cache_limit / 4)
            .then(|| vec![proposal.by(MemoryChange::LimitCache(limit))])
    }

    fn review_restoration(
        &mut self,
        trial: &Trial<MemoryChange>,
        sample: &MemorySample,
    ) -> Review<MemoryChange> {
        let is_short = self.short.is_active();
        if !is_short && trial.age < EFFECT_TIMEOUT {
            return None;
        }
        self.ample.reset();
        let limit = mib(sample.cache_limit);
        if is_short {
            let undo = MemoryChange::LimitCache(trial.before("cache_limit") as u64);
            return Some(trial.failed(limit, "memory is short again", Some(undo), FIRST_COOLDOWN));
        }
        self.usual_limit.take_if(|usual| *usual <= sample.cache_limit);
        Some(trial.helped(limit))
    }
}

impl Rule for MemoryRule {
    type Sample = MemorySample;
    type Change = MemoryChange;

    fn observe(&mut self, sample: &MemorySample, config: &Config, now: Instant) {
        if self.used(sample) == sample.used {
            self.size_at_last_step = 0;
            self.freed = 0;
        }
        self.short.record(self.share(sample) > config.memory, now);
        self.ample.record(self.share(sample) < config.memory - MARGIN, now);
    }

    fn propose(&self, sample: &MemorySample, config: &Config) -> Vec<Candidate<MemoryChange>> {
        self.free(sample, config).or_else(|| self.restore(sample, config)).unwrap_or_default()
    }

    /// Judges by what was let go, since the size of the process also follows its load.
    fn review(
        &mut self,
        trial: &mut Trial<MemoryChange>,
        sample: &MemorySample,
        config: &Config,
    ) -> Review<MemoryChange> {
        if trial.proposal.action == Action::RestoreCache {
            return self.review_restoration(trial, sample);
        }
        let freed = match trial.change {
            MemoryChange::Passivate => {
                // New actors may have started meanwhile, and others become idle.
                let fewer = (trial.before("actors") - sample.actors as f64)
                    .max(trial.before("idle_actors") - sample.idle_actors as f64);
                fewer.min(trial.before("idle_actors")) * mib(sample.bytes_per_actor)
            }
            MemoryChange::Compress(_) => mib(sample.compressed) - trial.before("compressed_mib"),
            MemoryChange::LimitCache(_) => trial.before("cache_mib") - mib(sample.cache_bytes),
        };
        let after = trial.benefit.before - freed;
        let reached = trial.benefit.share_reached(after);
        if reached < 0.9 && trial.age < EFFECT_TIMEOUT.min(config.move_after * 2) {
            return None;
        }
        let resident = &[("resident_mib", mib(sample.used))];
        if reached >= 0.25 {
            if let MemoryChange::LimitCache(_) = trial.change {
                self.usual_limit.get_or_insert(trial.before("cache_limit") as u64);
            }
            let left = (after.max(0.0) * 1024.0 * 1024.0) as u64;
            let freed_in_all = self.freed + (freed * 1024.0 * 1024.0) as u64;
            self.freed = sample.used.saturating_sub(left).min(freed_in_all);
            self.size_at_last_step = sample.used;
            return Some(trial.helped(after).estimated().seeing(resident));
        }
        let undo = match trial.change {
            MemoryChange::Passivate => None,
            MemoryChange::Compress(_) => Some(MemoryChange::Compress(false)),
            MemoryChange::LimitCache(_) => {
                Some(MemoryChange::LimitCache(trial.before("cache_limit") as u64))
            }
        };
        let result = trial.failed(after, "it freed too little", undo, FIRST_COOLDOWN);
        Some(result.estimated().seeing(resident))
    }
}
