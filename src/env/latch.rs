//! A lock for a few instructions' work on a message's path.
//!
//! It is released by a plain store, where a lock that can park needs a second atomic exchange.
//! That exchange is a fifth of a tell.

use std::time::Duration;

use crossbeam::utils::Backoff;
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// A holder that takes this long has lost its core, so waiters give theirs up too.
const NAP: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(crate) struct Latch<T>(SpinMutex<T>);

impl<T> Latch<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinMutexGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, T> {
        let backoff = Backoff::new();
        loop {
            if backoff.is_completed() {
                std::thread::sleep(NAP);
            } else {
                backoff.snooze();
            }
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}
