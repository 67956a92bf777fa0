//! Admits as many callers at once as a pool's size, in order of arrival, and counts them.
//!
//! The semaphore's permits and the permits in use add up to the size and the debt.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Status, spec::ResourceSettings};
use crate::env::{Moment, SharedEnv};

pub(super) struct Limiter {
    pub(super) env: SharedEnv,
    queue: usize,
    semaphore: Semaphore,
    state: Mutex<LimiterState>,
}

pub(super) struct LimiterState {
    pub(super) status: Status,
    /// Permits that a shrink has yet to take away, because they were in use.
    debt: usize,
    /// When the times were last brought up to date.
    as_of: Moment,
}

/// The right to hold one resource.
pub(super) struct Permit(Arc<Limiter>);

/// Counts a caller as waiting, until it is dropped.
struct Waiter<'a>(&'a Limiter);

impl Limiter {
    pub(super) fn new(env: SharedEnv, settings: &ResourceSettings) -> Arc<Self> {
        let ResourceSettings { min, max, .. } = *settings;
        let status =
            Status { name: settings.name.clone(), min, max, size: min, ..Status::default() };
        let state = Mutex::new(LimiterState { status, debt: 0, as_of: env.now() });
        Arc::new(Self { env, queue: settings.queue, semaphore: Semaphore::new(min), state })
    }

    /// With the times up to date.
    pub(super) fn state(&self) -> MutexGuard<'_, LimiterState> {
        let mut state = self.state.lock();
        let now = self.env.now().max(state.as_of);
        let passed = now.since(std::mem::replace(&mut state.as_of, now));
        let status = &mut state.status;
        status.held_time += passed * status.in_use as u32;
        status.waiting_time += passed * status.waiting as u32;
        state
    }

    /// `None` if the queue is full.
    pub(super) async fn enter(self: &Arc<Self>) -> Option<Permit> {
        if let Some(permit) = self.semaphore.try_acquire().ok().and_then(|it| self.admit(it)) {
            return Some(permit);
        }
        let _waiter = self.queue_up()?;
        loop {
            let permit = self.semaphore.acquire().await.expect("the semaphore is never closed");
            if let Some(permit) = self.admit(permit) {
                return Some(permit);
            }
        }
    }

    pub(super) fn resize(&self, size: usize) {
        let mut state = self.state();
        let before = std::mem::replace(&mut state.status.size, size);
        if size < before {
            state.debt += before - size - self.semaphore.forget_permits(before - size);
        } else {
            let forgiven = state.debt.min(size - before);
            state.debt -= forgiven;
            self.semaphore.add_permits(size - before - forgiven);
        }
    }

    fn queue_up(&self) -> Option<Waiter<'_>> {
        let mut state = self.state();
        (state.status.waiting < self.queue).then(|| {
            state.status.waiting += 1;
            Waiter(self)
        })
    }

    /// A permit that was on its way to a waiter during a shrink may be one too many.
    fn admit(self: &Arc<Self>, permit: SemaphorePermit<'_>) -> Option<Permit> {
        permit.forget();
        let mut state = self.state();
        if state.debt > 0 && state.status.in_use >= state.status.size {
            state.debt -= 1;
            return None;
        }
        state.status.in_use += 1;
        Some(Permit(self.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.status.in_use -= 1;
        match state.debt {
            0 => self.0.semaphore.add_permits(1),
            _ => state.debt -= 1,
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.state().status.waiting -= 1;
    }
}
