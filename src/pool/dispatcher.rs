//! Matches a pool's jobs with its workers, and keeps the pool's status.
//!
//! A job is bound to no worker until one claims it. As long as there are idle workers, one is
//! woken for each queued job.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    actor::{Dispatch, JobEnd, WorkerHandle},
    collections::sort_by_key,
    env::{Moment, SharedEnv},
};

/// The state of one pool on one node.
///
/// The counters and times only grow. Between two readings, `arrived` over the time passed is the
/// arrival rate; `busy_time` over the jobs that ended is the mean service time; and `waiting_time`
/// over the same is the mean wait.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Unique on the node.
    pub name: String,
    /// The fewest workers it may have.
    pub min: usize,
    /// The most workers it may have, and the most jobs that ever run at once.
    pub max: usize,
    /// Its size, without those that are retiring.
    pub workers: usize,
    /// Workers that were removed, and are finishing their job or their hooks.
    pub retiring: usize,
    /// Workers with a job, retiring ones included.
    pub busy: usize,
    /// Jobs in the mailbox.
    pub queued: usize,
    /// Jobs that entered the mailbox.
    pub arrived: u64,
    /// Jobs that ran to their reply.
    pub completed: u64,
    /// Jobs that panicked, or were cut off by a stop.
    pub panicked: u64,
    /// Jobs that never ran, because their callers had given up.
    pub withdrawn: u64,
    /// The time that workers have spent on jobs, running ones included.
    pub busy_time: Duration,
    /// The time that jobs have spent in the mailbox, those still there included.
    pub waiting_time: Duration,
}

pub(super) struct Dispatcher {
    env: SharedEnv,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    status: Status,
    /// The times in `status` are complete up to here.
    accounted: Moment,
    members: BTreeMap<u64, WorkerEntry>,
    /// One for each scheduler that it has ever had.
    loads: Vec<SchedulerLoad>,
    /// Workers that were woken for a job, and have yet to claim it.
    woken: usize,
    /// The pool is stopping, and takes no new workers.
    is_closed: bool,
}

struct WorkerEntry {
    worker: WorkerHandle,
    scheduler: usize,
    activity: WorkerActivity,
    retiring: bool,
}

/// In the order in which workers are picked for removal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WorkerActivity {
    Idle,
    /// Starting, stopping, or occupied with something of its own.
    Unavailable,
    Woken,
    Busy,
}

/// The workers on one scheduler.
#[derive(Clone, Default)]
struct SchedulerLoad {
    idle: BTreeSet<u64>,
    /// Workers that are woken or busy.
    engaged: usize,
    /// Workers that are not retiring.
    size: usize,
}

/// What [`Dispatcher::resize`] decided; the caller carries it out, outside the lock.
#[derive(Default)]
pub(super) struct Resized {
    pub(super) added: Vec<WorkerHandle>,
    pub(super) retired: Vec<WorkerHandle>,
}

impl Dispatcher {
    pub(super) fn new(env: SharedEnv, status: Status) -> Self {
        let state = State { status, accounted: env.now(), ..State::default() };
        Self { env, state: Mutex::new(state) }
    }

    /// `None` once the pool is stopping.
    pub(super) fn status(&self) -> Option<Status> {
        self.update(|state| (!state.is_closed).then(|| state.status.clone()))
    }

    /// Spreads the workers evenly over the first `schedulers`. `new_worker` makes one for
    /// a scheduler.
    pub(super) fn resize(
        &self,
        size: usize,
        schedulers: usize,
        new_worker: &dyn Fn(usize) -> WorkerHandle,
    ) -> Resized {
        self.update(|state| {
            if state.is_closed {
                return Resized::default();
            }
            state.loads.resize(state.loads.len().max(schedulers), SchedulerLoad::default());
            let retired = state.retire_down_to(size, schedulers);
            let missing = state.status.workers..size;
            let added = missing.map(|_| state.add_worker(schedulers, new_worker)).collect();
            Resized { added, retired }
        })
    }

    pub(super) fn workers(&self) -> Vec<WorkerHandle> {
        self.state.lock().members.values().map(|member| member.worker.clone()).collect()
    }

    /// Refuses all further resizing, and returns the workers.
    pub(super) fn close(&self) -> Vec<WorkerHandle> {
        self.state.lock().is_closed = true;
        self.workers()
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.account(self.env.now());
        let outcome = change(&mut state);
        state.dispatch();
        outcome
    }
}

impl Dispatch for Dispatcher {
    fn job_arrived(&self) {
        self.update(|state| {
            state.status.arrived += 1;
            state.status.queued += 1;
        });
    }

    fn claim_job(&self, worker: u64) -> bool {
        self.update(|state| {
            // Retiring workers and their replacements together may be more than `max`.
            let has_job = state.status.queued > 0 && state.status.busy < state.status.max;
            state.status.queued -= usize::from(has_job);
            state.assign(worker, if has_job { WorkerActivity::Busy } else { WorkerActivity::Idle });
            has_job
        })
    }

    fn job_ended(&self, worker: u64, end: JobEnd) {
        self.update(|state| {
            *match end {
                JobEnd::Completed => &mut state.status.completed,
                JobEnd::Failed => &mut state.status.panicked,
                JobEnd::Withdrawn => &mut state.status.withdrawn,
            } += 1;
            state.assign(worker, WorkerActivity::Unavailable);
        });
    }

    fn worker_unavailable(&self, worker: u64) {
        self.update(|state| state.assign(worker, WorkerActivity::Unavailable));
    }

    fn worker_ended(&self, worker: u64) {
        self.update(|state| {
            state.assign(worker, WorkerActivity::Unavailable);
            match state.members.remove(&worker) {
                Some(WorkerEntry { retiring: true, .. }) => state.status.retiring -= 1,
                Some(member) => {
                    state.status.workers -= 1;
                    state.loads[member.scheduler].size -= 1;
                }
                None => {}
            }
        });
    }
}

impl State {
    /// Summing the queue's length over time gives the jobs' waits without a time stamp on each.
    fn account(&mut self, now: Moment) {
        let passed = now.since(std::mem::replace(&mut self.accounted, now));
        let times = |count: usize| passed.saturating_mul(count.try_into().unwrap_or(u32::MAX));
        let status = &mut self.status;
        status.busy_time = status.busy_time.saturating_add(times(status.busy));
        status.waiting_time = status.waiting_time.saturating_add(times(status.queued));
    }

    /// Prefers the scheduler with the fewest jobs, so that jobs that compute run side by side.
    fn dispatch(&mut self) {
        while self.woken < self.status.queued
            && self.woken + self.status.busy < self.status.max
            && let loads = self.loads.iter().filter(|load| !load.idle.is_empty())
            && let Some(load) = loads.min_by_key(|load| load.engaged)
            && let Some(&id) = load.idle.first()
        {
            self.assign(id, WorkerActivity::Woken);
            self.members[&id].worker.wake();
        }
    }

    fn assign(&mut self, id: u64, activity: WorkerActivity) {
        let Some(member) = self.members.get_mut(&id) else { return };
        let before = std::mem::replace(&mut member.activity, activity);
        let recount = |count: &mut usize, counts: fn(WorkerActivity) -> bool| {
            *count = *count + usize::from(counts(activity)) - usize::from(counts(before));
        };
        let load = &mut self.loads[member.scheduler];
        recount(&mut self.woken, |activity| activity == WorkerActivity::Woken);
        recount(&mut self.status.busy, |activity| activity == WorkerActivity::Busy);
        recount(&mut load.engaged, |activity| activity >= WorkerActivity::Woken);
        if activity == WorkerActivity::Idle {
            load.idle.insert(id);
        } else if before == WorkerActivity::Idle {
            load.idle.remove(&id);
        }
    }

    fn add_worker(
        &mut self,
        schedulers: usize,
        new_worker: &dyn Fn(usize) -> WorkerHandle,
    ) -> WorkerHandle {
        let emptiest = (0..schedulers).min_by_key(|&index| self.loads[index].size);
        let scheduler = emptiest.unwrap_or_default();
        let worker = new_worker(scheduler);
        let member = WorkerEntry {
            worker: worker.clone(),
            scheduler,
            activity: WorkerActivity::Unavailable,
            retiring: false,
        };
        self.members.insert(worker.id(), member);
        self.loads[scheduler].size += 1;
        self.status.workers += 1;
        worker
    }

    /// Leaves each of the first `schedulers` at most its share of `size`, and the others nothing.
    /// Takes from the fullest each time, those without a job first.
    fn retire_down_to(&mut self, size: usize, schedulers: usize) -> Vec<WorkerHandle> {
        let mut candidates = vec![Vec::new(); self.loads.len()];
        for (&id, member) in self.members.iter().filter(|(_, member)| !member.retiring) {
            candidates[member.scheduler].push((member.activity, id));
        }
        // The first to go is last.
        candidates.iter_mut().for_each(|workers| sort_by_key(workers, |&it| Reverse(it)));
        let mut retired = Vec::new();
        let share = |index| if index < schedulers { size.div_ceil(schedulers) } else { 0 };
        while let Some((index, fullest)) =
            candidates.iter_mut().enumerate().max_by_key(|(at, left)| {
                (left.len() > share(*at), left.len(), Reverse(left.last().copied()))
            })
            && (self.status.workers > size || fullest.len() > share(index))
            && let Some((_, id)) = fullest.pop()
            && let Some(member) = self.members.get_mut(&id)
        {
            member.retiring = true;
            retired.push(member.worker.clone());
            self.loads[member.scheduler].size -= 1;
            self.status.workers -= 1;
            self.status.retiring += 1;
        }
        retired
    }
}
