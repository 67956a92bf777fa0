//! A stage's accounts, which its driver writes and anyone may read.

use std::time::Duration;

use parking_lot::Mutex;

use super::StageStatus;
use crate::env::{Moment, SharedEnv};

pub(super) struct Gauge {
    env: SharedEnv,
    books: Mutex<Books>,
}

pub(super) struct Books {
    pub(super) status: StageStatus,
    pub(super) posture: Posture,
    /// The times in `status` are complete up to here.
    accounted: Moment,
}

/// What a stage does from one change to the next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Posture {
    /// Items that are with a worker, or wait to be tried again.
    pub(super) running: usize,
    pub(super) idle: Idle,
}

/// Why the workers that have no item have none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Idle {
    Starved,
    Blocked,
    /// No more items will come, or results wait behind a slow one for the sake of their order.
    #[default]
    Otherwise,
}

impl Gauge {
    pub(super) fn new(env: SharedEnv, status: StageStatus) -> Self {
        let books = Books { status, posture: Posture::default(), accounted: env.now() };
        Self { env, books: Mutex::new(books) }
    }

    pub(super) fn concurrency(&self) -> usize {
        self.books.lock().status.concurrency
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.books.lock();
        books.account(self.env.now());
        change(&mut books)
    }
}

impl Books {
    /// A local stage's pool knows best how long its workers were busy.
    pub(super) fn measured_busy(&mut self, time: Option<Duration>) {
        self.status.busy_time = self.status.busy_time.max(time.unwrap_or_default());
    }

    fn account(&mut self, now: Moment) {
        let passed = now.since(std::mem::replace(&mut self.accounted, now));
        let status = &mut self.status;
        let busy = self.posture.running.min(status.concurrency);
        let idle = status.concurrency - busy;
        let add = |time: &mut Duration, count: usize| {
            *time = time.saturating_add(passed.saturating_mul(count as u32));
        };
        if status.is_remote {
            add(&mut status.busy_time, busy);
        }
        match self.posture.idle {
            Idle::Starved => add(&mut status.starved_time, idle),
            Idle::Blocked => add(&mut status.blocked_time, idle),
            Idle::Otherwise => {}
        }
    }
}
