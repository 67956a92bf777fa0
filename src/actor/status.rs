//! What a node's actors are doing, as plain data.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

/// The state of a node's actors.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Live actors, with pools' workers and sharded actors.
    pub actors: usize,
    /// Messages that wait in all mailboxes. A lone message for an actor that is waiting for its
    /// turn may show in `run_queue` instead.
    pub mailbox_depth: usize,
    /// The most messages that wait in one mailbox.
    pub deepest_mailbox: usize,
    /// Messages taken from mailboxes since the start.
    pub handled: u64,
    /// Messages whose handler has returned a future that has yet to reply.
    pub deferred_replies: usize,
    /// Dead letters since the start, by [`Reason::code`](super::Reason::code).
    pub dead_letters: BTreeMap<String, u64>,
    /// One for each scheduler, those that were removed last.
    pub schedulers: Vec<SchedulerStatus>,
}

/// The state of one scheduler thread.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SchedulerStatus {
    /// The time it has worked since the start, up to this moment.
    pub busy: Duration,
    /// The share of the last second or so that it worked, from 0 to 1.
    pub utilisation: f64,
    /// Actors that wait for a turn.
    pub run_queue: usize,
    /// Live actors.
    pub actors: usize,
    /// It was removed: it takes no new actors, and only goes on with what it has.
    pub is_removed: bool,
    /// For how long it has been busy without finishing a message, in steps of half a second.
    pub stalled: Duration,
}

impl Status {
    /// For how long every scheduler that takes actors has been stalled.
    pub(crate) fn wedged_for(&self) -> Duration {
        let schedulers = self.schedulers.iter().filter(|it| !it.is_removed);
        schedulers.map(|it| it.stalled).min().unwrap_or_default()
    }
}
