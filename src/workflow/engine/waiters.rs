//! Calls that wait for a workflow's end. Callers' windows bound them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::{remote::Responder, shard::Lease};

/// Clients wait for less. This bounds what any other could ask.
const WAIT_MAX: Duration = Duration::from_secs(60);

pub(super) struct Parked {
    responder: Option<Responder>,
    lease: Lease,
    /// It wants a description, and not just the outcome.
    pub(super) in_full: bool,
}

impl Parked {
    pub(super) fn new(responder: Responder, lease: Lease, in_full: bool) -> Self {
        Self { responder: Some(responder), lease, in_full }
    }

    pub(super) fn into_responder(mut self) -> Responder {
        self.responder.take().expect("it is taken once")
    }
}

/// When the lease ends, the call follows the shard.
impl Drop for Parked {
    fn drop(&mut self) {
        if let Some(responder) = self.responder.take().filter(|_| !self.lease.is_held()) {
            responder.ask_again();
        }
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    by_key: BTreeMap<Arc<str>, BTreeMap<(Instant, u64), Parked>>,
    by_time: BTreeSet<((Instant, u64), Arc<str>)>,
    count: u64,
}

impl Waiters {
    pub(super) fn park(&mut self, key: Arc<str>, wait: Duration, parked: Parked) {
        self.count += 1;
        let place = (Instant::now() + wait.min(WAIT_MAX), self.count);
        self.by_time.insert((place, key.clone()));
        self.by_key.entry(key).or_default().insert(place, parked);
    }

    pub(super) fn take_all(&mut self, key: &Arc<str>) -> Vec<Parked> {
        let all = self.by_key.remove(key).unwrap_or_default().into_iter();
        all.inspect(|(place, _)| _ = self.by_time.remove(&(*place, key.clone())))
            .map(|(_, parked)| parked)
            .collect()
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.by_time.first().map(|((due, _), _)| *due)
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<(Arc<str>, Parked)> {
        self.next_due().filter(|due| *due <= now)?;
        let (place, key) = self.by_time.pop_first()?;
        let all = self.by_key.get_mut(&key)?;
        let parked = all.remove(&place)?;
        if all.is_empty() {
            self.by_key.remove(&key);
        }
        Some((key, parked))
    }
}
