//! A spin lock for a few instructions' work on a message's path. loom checks this very file.
//!
//! It is released by a plain store, where a lock that can park needs a second atomic exchange.
//! That exchange is a fifth of a tell.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
    time::Duration,
};

use super::sync::{AtomicBool, Ordering, SpinWait, UnsafeCell};

/// A holder that outlasts a waiter's spinning has lost its core, so waiters give theirs up too.
const SLEEP: Duration = Duration::from_micros(50);

pub(super) struct SpinLock<T> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: Only the holder of the one guard reaches the value, which so passes from thread to thread.
unsafe impl<T: Send> Sync for SpinLock<T> {}

pub(super) struct SpinGuard<'a, T> {
    lock: &'a SpinLock<T>,
    /// Makes the guard `Sync` only if the value is.
    borrow: PhantomData<&'a mut T>,
}

impl<T> SpinLock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { is_locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub(super) fn lock(&self) -> SpinGuard<'_, T> {
        if !self.try_acquire() {
            self.acquire_contended();
        }
        SpinGuard { lock: self, borrow: PhantomData }
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        self.is_locked.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn acquire_contended(&self) {
        let spin = SpinWait::new();
        loop {
            if spin.is_completed() {
                std::thread::sleep(SLEEP);
            } else {
                spin.snooze();
            }
            // Reading first leaves the cache line with the holder.
            if !self.is_locked.load(Ordering::Relaxed) && self.try_acquire() {
                return;
            }
        }
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: This guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: This guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.is_locked.store(false, Ordering::Release);
    }
}
