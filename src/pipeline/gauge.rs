//! A stage's status, which its driver writes and anyone may read.

use std::time::Duration;

use parking_lot::Mutex;

use super::StageStatus;
use crate::env::{Moment, SharedEnv};

pub(super) struct Gauge {
    pub(super) stage: String,
    env: SharedEnv,
    state: Mutex<GaugeState>,
}

pub(super) struct GaugeState {
    pub(super) status: StageStatus,
    activity: StageActivity,
    /// The times in `status` are complete up to here.
    accounted: Moment,
}

/// What a stage does from one change to the next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct StageActivity {
    /// Items that are with a worker, or wait to be tried again.
    pub(super) running: usize,
    pub(super) idle: IdleCause,
    /// These three are as in [`StageStatus`].
    pub(super) held: usize,
    pub(super) arrived: u64,
    pub(super) done: u64,
}

/// Why the workers that have no item have none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum IdleCause {
    Starved,
    Blocked,
    /// No more items will come, or results wait behind a slow one for the sake of their order.
    #[default]
    Otherwise,
}

impl Gauge {
    pub(super) fn new(env: SharedEnv, status: StageStatus) -> Self {
        let stage = status.name.clone();
        let state = GaugeState { status, activity: StageActivity::default(), accounted: env.now() };
        Self { stage, env, state: Mutex::new(state) }
    }

    pub(super) fn concurrency(&self) -> usize {
        self.state.lock().status.concurrency
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut GaugeState) -> T) -> T {
        let mut state = self.state.lock();
        state.account(self.env.now());
        change(&mut state)
    }
}

impl GaugeState {
    pub(super) fn set_activity(&mut self, activity: StageActivity) {
        self.activity = activity;
        self.status.held = activity.held;
        self.status.arrived = activity.arrived;
        self.status.done = activity.done;
    }

    fn account(&mut self, now: Moment) {
        let passed = now.since(std::mem::replace(&mut self.accounted, now));
        let status = &mut self.status;
        let busy = self.activity.running.min(status.concurrency);
        let idle = status.concurrency - busy;
        let add = |time: &mut Duration, count: usize| {
            *time = time.saturating_add(passed.saturating_mul(count as u32));
        };
        if status.is_remote {
            add(&mut status.busy_time, busy);
        }
        match self.activity.idle {
            IdleCause::Starved => add(&mut status.starved_time, idle),
            IdleCause::Blocked => add(&mut status.blocked_time, idle),
            IdleCause::Otherwise => {}
        }
    }
}
