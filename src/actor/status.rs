//! What a node's actors are doing. Reading it visits only the mailboxes that have a backlog, and
//! needs nothing from a scheduler, which may be blocked.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Weak, atomic::Ordering},
    time::Duration,
};

use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Actors;
use crate::env::Moment;

/// With the keeper's pace, the oldest is between 1 and 1.5 seconds old.
const SAMPLES_KEPT: usize = 3;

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
    /// One for each scheduler.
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
}

impl Actors {
    /// The state at this moment. Idle actors add nothing to its cost.
    pub fn status(&self) -> Status {
        let core = &self.core;
        let oldest = core.samples.0.lock().front().cloned();
        let now = core.env.now();
        let schedulers = core.schedulers.iter().enumerate().map(|(index, scheduler)| {
            let busy = scheduler.busy();
            let utilisation = match &oldest {
                Some((then, before)) if now > *then => {
                    busy.saturating_sub(before[index]).div_duration_f64(now.since(*then)).min(1.0)
                }
                _ => 0.0,
            };
            let actors = scheduler.actors.load(Ordering::Relaxed);
            SchedulerStatus { busy, utilisation, run_queue: scheduler.run_queue(), actors }
        });
        let schedulers: Vec<_> = schedulers.collect();
        let (mailbox_depth, deepest_mailbox) = core.backlog.measure();
        Status {
            actors: schedulers.iter().map(|scheduler| scheduler.actors).sum(),
            mailbox_depth,
            deepest_mailbox,
            handled: core.schedulers.iter().map(|scheduler| scheduler.handled()).sum(),
            deferred_replies: core.schedulers.iter().map(|scheduler| scheduler.deferred()).sum(),
            dead_letters: core.dead_letters.counts(),
            schedulers,
        }
    }

    /// Moves the window of utilisation on, and keeps the list short even if nobody reads it.
    pub(super) fn sample(&self) {
        let core = &self.core;
        core.backlog.measure();
        let busy = core.schedulers.iter().map(|scheduler| scheduler.busy()).collect();
        let mut samples = core.samples.0.lock();
        if samples.len() == SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back((core.env.now(), busy));
    }
}

/// Each scheduler's busy time at recent moments.
#[derive(Default)]
pub(super) struct Samples(Mutex<VecDeque<(Moment, Vec<Duration>)>>);

pub(super) trait Backlogged: Send + Sync {
    /// The mailbox's depth. At zero it counts itself as off the list.
    fn listed_depth(&self) -> usize;
}

/// The mailboxes that have had a backlog since the last measurement, each once.
#[derive(Default)]
pub(super) struct Backlog {
    added: SegQueue<Weak<dyn Backlogged>>,
    listed: Mutex<Vec<Weak<dyn Backlogged>>>,
}

impl Backlog {
    pub(super) fn add(&self, mailbox: Weak<impl Backlogged + 'static>) {
        self.added.push(mailbox);
    }

    /// The total and the greatest depth.
    fn measure(&self) -> (usize, usize) {
        let mut listed = self.listed.lock();
        listed.extend((0..self.added.len()).map_while(|_| self.added.pop()));
        let (mut total, mut deepest) = (0, 0);
        listed.retain(|mailbox| {
            let depth = mailbox.upgrade().map_or(0, |mailbox| mailbox.listed_depth());
            total += depth;
            deepest = deepest.max(depth);
            depth > 0
        });
        (total, deepest)
    }
}
