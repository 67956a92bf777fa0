//! What a node's actors are doing. Reading it visits only the mailboxes that have a backlog, and
//! needs nothing from a scheduler, which may be blocked.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::{Weak, atomic::Ordering},
    time::Duration,
};

use actix::Actor;
use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Actors, Label, keeper::SAMPLE_EVERY, letter::Letter};
use crate::env::Moment;

/// With the keeper's pace, the oldest is between 1 and 1.5 seconds old.
const SAMPLES_KEPT: usize = 3;

/// The messages of one queue whose types are looked at, while its senders wait.
const SURVEYED_MAX: usize = 128;

/// The mailboxes that are surveyed at once.
const QUEUES_MAX: usize = 16;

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

/// A mailbox with a backlog.
#[derive(Debug, Clone)]
pub(crate) struct Queue {
    pub(crate) id: u64,
    pub(crate) label: Label,
    pub(crate) depth: usize,
    pub(crate) capacity: usize,
    pub(crate) handled: u64,
    pub(crate) types: Types,
}

/// About how many messages there are of each type.
type Types = BTreeMap<&'static str, usize>;

pub(super) fn count_types<A: Actor>(letters: &VecDeque<Letter<A>>) -> Types {
    // Odd, so that two types that take turns are both seen.
    let mut types = Types::new();
    let step = (letters.len() / SURVEYED_MAX) | 1;
    for letter in letters.iter().step_by(step) {
        *types.entry(letter.message_type()).or_default() += step;
    }
    types
}

impl Actors {
    /// The state at this moment. Idle actors add nothing to its cost.
    pub fn status(&self) -> Status {
        let core = &self.core;
        let (oldest, newest) = {
            let samples = core.samples.0.lock();
            (samples.front().cloned(), samples.back().cloned())
        };
        let now = core.env.now();
        let online = core.schedulers.online();
        let schedulers = core.schedulers.started().enumerate().map(|(index, scheduler)| {
            let busy = scheduler.busy();
            let utilisation = match &oldest {
                Some((then, before)) if now > *then => {
                    let before = before.get(index).map_or(Duration::ZERO, |it| it.busy);
                    busy.saturating_sub(before).div_duration_f64(now.since(*then)).min(1.0)
                }
                _ => 0.0,
            };
            let last = newest.as_ref().and_then(|(_, pulses)| pulses.get(index));
            let stall = last.filter(|last| last.progress == scheduler.progress());
            SchedulerStatus {
                busy,
                utilisation,
                run_queue: scheduler.run_queue(),
                actors: scheduler.actors.load(Ordering::Relaxed),
                is_removed: index >= online,
                stalled: SAMPLE_EVERY * stall.map_or(0, |stall| stall.stalls),
            }
        });
        let schedulers: Vec<_> = schedulers.collect();
        let (mailbox_depth, deepest_mailbox) = core.backlog.measure();
        Status {
            actors: schedulers.iter().map(|scheduler| scheduler.actors).sum(),
            mailbox_depth,
            deepest_mailbox,
            handled: core.schedulers.started().map(|scheduler| scheduler.handled()).sum(),
            deferred_replies: core.schedulers.started().map(|scheduler| scheduler.deferred()).sum(),
            dead_letters: core.dead_letters.counts(),
            schedulers,
        }
    }

    /// For how long every scheduler that takes actors has been stalled.
    pub(crate) fn wedged_for(&self) -> Duration {
        let schedulers = self.status().schedulers.into_iter();
        schedulers.filter(|it| !it.is_removed).map(|it| it.stalled).min().unwrap_or_default()
    }

    /// The deepest of the mailboxes whose depth and capacity are `worth_it`. The types of the
    /// messages that an actor has taken into its batch show from the second call on.
    pub(crate) fn queues(&self, worth_it: impl Fn(usize, usize) -> bool) -> Vec<Queue> {
        let backlog = &self.core.backlog;
        let listed: Vec<_> = backlog.listed.lock().iter().filter_map(Weak::upgrade).collect();
        let mut deep: Vec<_> = listed.iter().map(|it| (it.fullness(), it)).collect();
        deep.retain(|&((depth, capacity), _)| worth_it(depth, capacity));
        deep.sort_by_key(|&((depth, _), _)| Reverse(depth));
        let mut batches = std::mem::take(&mut *backlog.batches.lock());
        let surveys = deep.iter().take(QUEUES_MAX).map(|(_, mailbox)| {
            let mut queue = mailbox.survey();
            for (name, count) in batches.remove(&queue.id).unwrap_or_default() {
                *queue.types.entry(name).or_default() += count;
            }
            queue
        });
        surveys.collect()
    }

    /// Moves the window of utilisation on, and keeps the list short even if nobody reads it.
    pub(super) fn sample(&self) {
        let core = &self.core;
        core.backlog.measure();
        let mut samples = core.samples.0.lock();
        let pulses = core.schedulers.started().enumerate().map(|(index, scheduler)| {
            let busy = scheduler.busy();
            let progress = scheduler.progress();
            let last = samples.back().and_then(|(_, pulses)| pulses.get(index));
            let stall =
                last.filter(|it| it.progress == progress && busy > it.busy + SAMPLE_EVERY / 2);
            // Detached tasks can keep a thread busy without blocking it.
            stall.inspect(|_| scheduler.nudge());
            Pulse { busy, progress, stalls: stall.map_or(0, |it| it.stalls + 1) }
        });
        let pulses = pulses.collect();
        if samples.len() == SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back((core.env.now(), pulses));
    }
}

/// Each scheduler's pulse at recent moments.
#[derive(Default)]
pub(super) struct Samples(Mutex<VecDeque<(Moment, Vec<Pulse>)>>);

#[derive(Clone, Copy)]
struct Pulse {
    busy: Duration,
    progress: u64,
    /// Samples in a row without progress. They are counted, since a pause of the process is no stall.
    stalls: u32,
}

pub(super) trait Backlogged: Send + Sync {
    /// The mailbox's depth. At zero it counts itself as off the list.
    fn listed_depth(&self) -> usize;

    /// Its depth and its capacity.
    fn fullness(&self) -> (usize, usize);

    /// Also asks its actor to report on its batch.
    fn survey(&self) -> Queue;
}

/// The mailboxes that have had a backlog since the last measurement, each once.
#[derive(Default)]
pub(super) struct Backlog {
    added: SegQueue<Weak<dyn Backlogged>>,
    listed: Mutex<Vec<Weak<dyn Backlogged>>>,
    /// The answers to the last survey, by actor.
    batches: Mutex<BTreeMap<u64, Types>>,
}

impl Backlog {
    pub(super) fn add(&self, mailbox: Weak<impl Backlogged + 'static>) {
        self.added.push(mailbox);
    }

    pub(super) fn report_batch(&self, actor: u64, types: Types) {
        self.batches.lock().insert(actor, types);
    }

    /// The total and the greatest depth.
    fn measure(&self) -> (usize, usize) {
        let mut listed = self.listed.lock();
        listed.extend((0..self.added.len()).map_while(|_| self.added.pop()));
        let mut total = 0;
        let mut deepest = 0;
        listed.retain(|mailbox| {
            let depth = mailbox.upgrade().map_or(0, |mailbox| mailbox.listed_depth());
            total += depth;
            deepest = deepest.max(depth);
            depth > 0
        });
        (total, deepest)
    }
}
