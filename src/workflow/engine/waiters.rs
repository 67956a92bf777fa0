//! Calls that wait for a workflow's end. Callers' windows bound them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::runtime::DeferredReply;

/// Clients wait for less. This bounds what any other could ask.
const WAIT_MAX: Duration = Duration::from_secs(60);

pub(super) struct Waiter {
    pub(super) call: DeferredReply,
    /// It wants more than the outcome.
    pub(super) wants_description: bool,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// By workflow, deadline, and a number that tells equal deadlines apart.
    by_key: BTreeMap<(Arc<str>, Instant, u64), Waiter>,
    by_time: BTreeSet<(Instant, u64, Arc<str>)>,
    count: u64,
}

impl Waiters {
    pub(super) fn add(&mut self, key: Arc<str>, wait: Duration, waiter: Waiter) {
        self.count += 1;
        let due = Instant::now() + wait.min(WAIT_MAX);
        self.by_time.insert((due, self.count, key.clone()));
        self.by_key.insert((key, due, self.count), waiter);
    }

    /// Any one of the workflow's waiters.
    pub(super) fn take(&mut self, key: &Arc<str>) -> Option<Waiter> {
        let last = (key.clone(), Instant::now() + WAIT_MAX, u64::MAX);
        let (place, _) = self.by_key.range(..=last).next_back().filter(|(it, _)| it.0 == *key)?;
        let (key, due, number) = place.clone();
        self.by_time.remove(&(due, number, key.clone()));
        self.by_key.remove(&(key, due, number))
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.by_time.first().map(|(due, ..)| *due)
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<(Arc<str>, Waiter)> {
        self.next_due().filter(|due| *due <= now)?;
        let (due, number, key) = self.by_time.pop_first()?;
        Some((key.clone(), self.by_key.remove(&(key, due, number))?))
    }
}
