//! For how long a condition has held. Pure.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::gate::Signal;

/// A condition may fail in one sample of this many, and never this many times in a row. Otherwise
/// one quiet second would hide five minutes of overload.
const MISSES_ONE_IN: u32 = 10;

/// One sample is no evidence, however short the time that is asked for.
const SAMPLES_MIN: u32 = 2;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Streak(Option<Run>);

#[derive(Debug, Clone, Copy)]
struct Run {
    first: Instant,
    last: Instant,
    hits: u32,
    misses: u32,
    misses_in_a_row: u32,
}

impl Streak {
    pub(super) fn note(&mut self, holds: bool, now: Instant) {
        if holds {
            let fresh = Run { first: now, last: now, hits: 0, misses: 0, misses_in_a_row: 0 };
            let run = self.0.get_or_insert(fresh);
            (run.last, run.hits, run.misses_in_a_row) = (now, run.hits.saturating_add(1), 0);
        } else if let Some(run) = &mut self.0 {
            (run.misses, run.misses_in_a_row) = (run.misses + 1, run.misses_in_a_row + 1);
            if run.misses > run.hits / MISSES_ONE_IN || run.misses_in_a_row >= MISSES_ONE_IN {
                self.reset();
            }
        }
    }

    /// For a condition that must hold in every sample.
    pub(super) fn note_strictly(&mut self, holds: bool, now: Instant) {
        if holds { self.note(true, now) } else { self.reset() }
    }

    pub(super) fn reset(&mut self) {
        self.0 = None;
    }

    pub(super) fn is_broken(&self) -> bool {
        self.0.is_none()
    }

    /// `None` unless the condition held in the last sample.
    pub(super) fn signal(&self, held_min: Duration) -> Option<Signal> {
        let run = self.0.filter(|run| run.misses_in_a_row == 0)?;
        // Samples come a little early or late.
        let held = run.last - run.first + Duration::from_millis(50);
        Some(Signal { held, held_min, samples: run.hits, samples_min: SAMPLES_MIN })
    }

    /// For a rule that has a choice of signals, or for which a proposal is work.
    pub(super) fn sustained(&self, held_min: Duration) -> Option<Signal> {
        self.signal(held_min).filter(Signal::is_sustained)
    }
}

/// A streak for each of many things.
#[derive(Debug)]
pub(super) struct Streaks<K>(BTreeMap<K, Streak>);

impl<K> Default for Streaks<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Streaks<K> {
    /// The condition holds for `holding`, and for no others.
    pub(super) fn note(&mut self, holding: impl IntoIterator<Item = K>, now: Instant) {
        let mut others = std::mem::take(&mut self.0);
        for key in holding {
            let mut streak = others.remove(&key).unwrap_or_default();
            streak.note(true, now);
            self.0.entry(key).or_insert(streak);
        }
        others.values_mut().for_each(|streak| streak.note(false, now));
        self.0.extend(others.into_iter().filter(|(_, streak)| !streak.is_broken()));
    }

    pub(super) fn note_strictly(&mut self, holding: impl IntoIterator<Item = K>, now: Instant) {
        self.note(holding, now);
        self.0.retain(|_, streak| streak.signal(Duration::ZERO).is_some());
    }

    pub(super) fn sustained(&self, held_min: Duration) -> impl Iterator<Item = (&K, Signal)> {
        self.0.iter().filter_map(move |(key, streak)| Some((key, streak.sustained(held_min)?)))
    }
}
