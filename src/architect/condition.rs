//! Tracks for how long a condition, such as "the node is saturated", has held. Pure.

use std::time::Duration;

use tokio::time::Instant;

use super::proposal::LoadSignal;
use crate::collections::VecMap;

/// A condition may fail in one sample of this many, and never this many times in a row. Otherwise
/// one quiet second would hide five minutes of overload.
const MISSES_ONE_IN: u32 = 10;

/// One sample is no evidence, however short the time that is asked for.
const SAMPLES_MIN: u32 = 2;

#[derive(Clone, Copy, Default)]
pub(crate) struct ConditionTracker {
    /// The first sample in which the condition held. `None` while it does not count as holding.
    since: Option<Instant>,
    /// From then to the last sample in which it held.
    held: Duration,
    hits: u32,
    misses: u32,
    misses_in_a_row: u32,
}

impl ConditionTracker {
    pub(super) fn record(&mut self, holds: bool, now: Instant) {
        if holds {
            self.held = now - *self.since.get_or_insert(now);
            self.hits = self.hits.saturating_add(1);
            self.misses_in_a_row = 0;
        } else {
            self.misses += 1;
            self.misses_in_a_row += 1;
            if self.misses > self.hits / MISSES_ONE_IN || self.misses_in_a_row >= MISSES_ONE_IN {
                self.reset();
            }
        }
    }

    /// For a condition that must hold in every sample.
    pub(super) fn record_strictly(&mut self, holds: bool, now: Instant) {
        if holds { self.record(true, now) } else { self.reset() }
    }

    pub(super) fn reset(&mut self) {
        *self = Self::default();
    }

    pub(super) fn is_active(&self) -> bool {
        self.since.is_some()
    }

    /// The signal, if the condition has held for `held_min`, and held in the last sample.
    pub(super) fn sustained(&self, held_min: Duration) -> Option<LoadSignal> {
        // Samples come a little early or late.
        let held = self.held + Duration::from_millis(50);
        let signal = LoadSignal { held, held_min, samples: self.hits, samples_min: SAMPLES_MIN };
        (self.misses_in_a_row == 0 && signal.is_sustained()).then_some(signal)
    }
}

/// Tracks one condition for each of many things.
pub(crate) struct ConditionTrackers<K>(VecMap<K, ConditionTracker>);

impl<K> Default for ConditionTrackers<K> {
    fn default() -> Self {
        Self(VecMap::new())
    }
}

impl<K: Ord> ConditionTrackers<K> {
    /// The condition holds for `holding`, and for no others.
    pub(super) fn record(&mut self, holding: Vec<K>, now: Instant) {
        let mut others = std::mem::take(&mut self.0);
        for key in holding {
            let mut tracker = others.remove(&key).unwrap_or_default();
            tracker.record(true, now);
            self.0.entry(key).or_insert(tracker);
        }
        for (key, mut tracker) in others {
            tracker.record(false, now);
            if tracker.is_active() {
                self.0.insert(key, tracker);
            }
        }
    }

    pub(super) fn record_strictly(&mut self, holding: Vec<K>, now: Instant) {
        self.record(holding, now);
        self.0.retain(|_, tracker| tracker.misses_in_a_row == 0);
    }

    pub(super) fn sustained(&self, held_min: Duration) -> impl Iterator<Item = (&K, LoadSignal)> {
        self.0.iter().filter_map(move |(key, tracker)| Some((key, tracker.sustained(held_min)?)))
    }
}
