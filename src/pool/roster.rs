//! Who in a pool does what, and the pool's accounts.
//!
//! A job is bound to no worker until one claims it. As long as there are idle workers, one is
//! called for each queued job.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use super::Status;
use crate::{
    actor::{Crew, JobEnd, Worker},
    env::{Moment, SharedEnv},
};

pub(super) struct Roster {
    env: SharedEnv,
    state: Mutex<State>,
}

struct State {
    status: Status,
    /// The times in `status` are complete up to here.
    accounted: Moment,
    members: BTreeMap<u64, Member>,
    /// One for each scheduler that it has ever had.
    benches: Vec<Bench>,
    called: usize,
    disbanded: bool,
}

struct Member {
    worker: Worker,
    scheduler: usize,
    duty: Duty,
    retiring: bool,
}

/// In the order in which workers are picked for removal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Duty {
    Idle,
    /// Starting, stopping, or occupied with something of its own.
    Absent,
    Called,
    Busy,
}

#[derive(Clone, Default)]
struct Bench {
    idle: BTreeSet<u64>,
    /// Workers that are called or busy.
    engaged: usize,
    /// Workers that are not retiring.
    size: usize,
}

/// What [`Roster::resize`] decided; the caller carries it out, outside the lock.
#[derive(Default)]
pub(super) struct Change {
    pub(super) hired: Vec<Worker>,
    pub(super) retired: Vec<Worker>,
}

impl Roster {
    pub(super) fn new(env: SharedEnv, status: Status) -> Self {
        let state = State {
            status,
            accounted: env.now(),
            members: BTreeMap::new(),
            benches: Vec::new(),
            called: 0,
            disbanded: false,
        };
        Self { env, state: Mutex::new(state) }
    }

    /// `None` once the pool is stopping.
    pub(super) fn status(&self) -> Option<Status> {
        self.update(|state| (!state.disbanded).then(|| state.status.clone()))
    }

    /// Spreads the workers evenly over the first `schedulers`. `recruit` makes one for a scheduler.
    pub(super) fn resize(
        &self,
        size: usize,
        schedulers: usize,
        recruit: impl Fn(usize) -> Worker,
    ) -> Change {
        self.update(|state| {
            if state.disbanded {
                return Change::default();
            }
            state.benches.resize(state.benches.len().max(schedulers), Bench::default());
            let retired = state.retire_down_to(size, schedulers);
            let missing = state.status.workers..size;
            Change { hired: missing.map(|_| state.hire(schedulers, &recruit)).collect(), retired }
        })
    }

    pub(super) fn workers(&self) -> Vec<Worker> {
        self.state.lock().members.values().map(|member| member.worker.clone()).collect()
    }

    /// Ends all hiring, and returns the workers.
    pub(super) fn disband(&self) -> Vec<Worker> {
        self.state.lock().disbanded = true;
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

impl Crew for Roster {
    fn arrived(&self) {
        self.update(|state| {
            state.status.arrived += 1;
            state.status.queued += 1;
        });
    }

    fn claim(&self, worker: u64) -> bool {
        self.update(|state| {
            // Retiring workers and their replacements together may be more than `max`.
            let has_job = state.status.queued > 0 && state.status.busy < state.status.max;
            state.status.queued -= usize::from(has_job);
            state.assign(worker, if has_job { Duty::Busy } else { Duty::Idle });
            has_job
        })
    }

    fn finished(&self, worker: u64, end: JobEnd) {
        self.update(|state| {
            *match end {
                JobEnd::Completed => &mut state.status.completed,
                JobEnd::Failed => &mut state.status.panicked,
                JobEnd::Withdrawn => &mut state.status.withdrawn,
            } += 1;
            state.assign(worker, Duty::Absent);
        });
    }

    fn absent(&self, worker: u64) {
        self.update(|state| state.assign(worker, Duty::Absent));
    }

    fn left(&self, worker: u64) {
        self.update(|state| {
            state.assign(worker, Duty::Absent);
            match state.members.remove(&worker) {
                Some(Member { retiring: true, .. }) => state.status.retiring -= 1,
                Some(member) => {
                    state.status.workers -= 1;
                    state.benches[member.scheduler].size -= 1;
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
        while self.called < self.status.queued
            && self.called + self.status.busy < self.status.max
            && let benches = self.benches.iter().filter(|bench| !bench.idle.is_empty())
            && let Some(bench) = benches.min_by_key(|bench| bench.engaged)
            && let Some(&id) = bench.idle.first()
        {
            self.assign(id, Duty::Called);
            self.members[&id].worker.call();
        }
    }

    fn assign(&mut self, id: u64, duty: Duty) {
        let Some(member) = self.members.get_mut(&id) else { return };
        let before = std::mem::replace(&mut member.duty, duty);
        let recount = |count: &mut usize, counts: fn(Duty) -> bool| {
            *count = *count + usize::from(counts(duty)) - usize::from(counts(before));
        };
        let bench = &mut self.benches[member.scheduler];
        recount(&mut self.called, |duty| duty == Duty::Called);
        recount(&mut self.status.busy, |duty| duty == Duty::Busy);
        recount(&mut bench.engaged, |duty| duty >= Duty::Called);
        if duty == Duty::Idle {
            bench.idle.insert(id);
        } else if before == Duty::Idle {
            bench.idle.remove(&id);
        }
    }

    fn hire(&mut self, schedulers: usize, recruit: impl Fn(usize) -> Worker) -> Worker {
        let emptiest = (0..schedulers).min_by_key(|&index| self.benches[index].size);
        let scheduler = emptiest.unwrap_or_default();
        let worker = recruit(scheduler);
        let member =
            Member { worker: worker.clone(), scheduler, duty: Duty::Absent, retiring: false };
        self.members.insert(worker.id(), member);
        self.benches[scheduler].size += 1;
        self.status.workers += 1;
        worker
    }

    /// Leaves each of the first `schedulers` at most its share of `size`, and the others nothing.
    /// Takes from the fullest each time, those without a job first.
    fn retire_down_to(&mut self, size: usize, schedulers: usize) -> Vec<Worker> {
        let mut candidates = vec![BTreeSet::new(); self.benches.len()];
        for (&id, member) in self.members.iter().filter(|(_, member)| !member.retiring) {
            candidates[member.scheduler].insert((member.duty, id));
        }
        let mut retired = Vec::new();
        let share = |index| if index < schedulers { size.div_ceil(schedulers) } else { 0 };
        while let Some((index, fullest)) =
            candidates.iter_mut().enumerate().max_by_key(|(at, left)| {
                (left.len() > share(*at), left.len(), std::cmp::Reverse(left.first().copied()))
            })
            && (self.status.workers > size || fullest.len() > share(index))
            && let Some((_, id)) = fullest.pop_first()
            && let Some(member) = self.members.get_mut(&id)
        {
            member.retiring = true;
            retired.push(member.worker.clone());
            self.benches[member.scheduler].size -= 1;
            self.status.workers -= 1;
            self.status.retiring += 1;
        }
        retired
    }
}
