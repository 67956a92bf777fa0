//! The record of failures and restarts: what limits and paces restarts, and what operators see.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Backoff, Exit, wait::deadline};
use crate::env::Moment;

/// The actors whose last failure is remembered.
const FAILURES_MAX: usize = 32;

/// A panic's message, and an unnamed actor's type, may have any length.
pub(super) const TEXT_CHARS_MAX: usize = 300;

/// What follows an actor's failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RestartOutcome {
    Restarted,
    GivenUp,
}

/// How many restarts are too many.
#[derive(Debug, Clone, Copy)]
pub(super) struct Intensity {
    pub(super) max_restarts: u32,
    pub(super) window: Duration,
}

/// The times of recent restarts: at most `max_restarts` of them.
#[derive(Default)]
pub(super) struct RestartBudget(VecDeque<Instant>);

impl RestartBudget {
    /// Records a restart, unless it is one too many.
    pub(super) fn spend(&mut self, intensity: Intensity, now: Instant) -> bool {
        while self.0.front().is_some_and(|&then| now - then >= intensity.window) {
            self.0.pop_front();
        }
        let allowed = self.0.len() < intensity.max_restarts as usize;
        if allowed {
            self.0.push_back(now);
        }
        allowed
    }
}

/// The restarts of one actor, supervisor or partition.
#[derive(Default)]
pub(super) struct RestartHistory {
    pub(super) budget: RestartBudget,
    pub(super) count: u64,
    /// What the last restart followed.
    pub(super) last_exit: Option<String>,
    in_a_row: u32,
    restarted: Option<Instant>,
}

impl RestartHistory {
    pub(super) fn record(&mut self, exit: &Exit) {
        self.count += 1;
        self.last_exit = Some(describe(exit));
    }

    /// When to restart after a failure at `now`. A run longer than the longest delay starts the
    /// delays afresh.
    pub(super) fn restart_at(&mut self, backoff: Backoff, now: Instant, random: u64) -> Instant {
        if self.restarted.is_some_and(|then| now.saturating_duration_since(then) > backoff.max) {
            self.in_a_row = 0;
        }
        let due = deadline(now, backoff.delay(self.in_a_row, random));
        self.in_a_row = self.in_a_row.saturating_add(1);
        *self.restarted.insert(due)
    }
}

/// The instances on a node that have panicked or were killed.
#[derive(Default)]
pub(super) struct FailureLog {
    /// One for each actor, with the latest last.
    recent: VecDeque<(Moment, FailedActor)>,
    pub(super) total: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct FailedActor {
    pub(super) actor: String,
    /// Since it came on the list.
    pub(super) count: u64,
    pub(super) exit: String,
    age_ms: u64,
}

impl FailureLog {
    pub(super) fn record(&mut self, actor: &str, exit: &Exit, now: Moment) {
        self.total += 1;
        let actor = shorten(actor);
        let known = self.recent.iter().position(|(_, it)| it.actor == actor);
        let before = known.and_then(|at| self.recent.remove(at)).map_or(0, |(_, it)| it.count);
        if self.recent.len() == FAILURES_MAX {
            self.recent.pop_front();
        }
        let failed = FailedActor { actor, count: before + 1, exit: describe(exit), age_ms: 0 };
        self.recent.push_back((now, failed));
    }

    pub(super) fn latest_first(&self, now: Moment) -> Vec<FailedActor> {
        let age_ms = |at| now.since(at).as_millis() as u64;
        let recent = self.recent.iter().rev();
        recent.map(|(at, failed)| FailedActor { age_ms: age_ms(*at), ..failed.clone() }).collect()
    }
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(TEXT_CHARS_MAX) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

fn describe(exit: &Exit) -> String {
    match exit {
        Exit::Panicked(message) => format!("panicked: {}", shorten(message)),
        other => other.to_string(),
    }
}
