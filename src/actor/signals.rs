//! Why an actor should run, in one atomic byte that also keeps it from being queued twice.

use super::sync::{AtomicU8, Ordering};

/// The mailbox needs its receiver.
pub(super) const MAIL: u8 = 1;
/// The actor's waker was called.
pub(super) const WOKEN: u8 = 2;
/// Its `Control` has changed: there is a request, a phase, a move or a survey to read.
pub(super) const CONTROL: u8 = 4;
/// The last turn left work undone.
pub(super) const AGAIN: u8 = 8;
/// An activation is to stop, if it has nothing to do in this turn.
pub(super) const PASSIVATE: u8 = 16;
/// With `PASSIVATE`: that is before its own idle time, and is to be counted.
pub(super) const EARLY: u8 = 32;

/// Not zero exactly while the actor is in a run queue, or has ended.
pub(super) struct Signals(AtomicU8);

impl Signals {
    /// For an actor on its way to its first turn.
    pub(super) fn new() -> Self {
        Self(AtomicU8::new(CONTROL))
    }

    /// Whether the caller must put the actor in its run queue.
    #[inline]
    pub(super) fn raise(&self, signal: u8) -> bool {
        self.0.fetch_or(signal, Ordering::AcqRel) == 0
    }

    /// Begins a turn. What is raised from here on leads to another.
    #[inline]
    pub(super) fn take(&self) -> u8 {
        self.0.swap(0, Ordering::AcqRel)
    }

    /// A hint only.
    #[inline]
    pub(super) fn is_raised(&self, signal: u8) -> bool {
        self.0.load(Ordering::Relaxed) & signal != 0
    }
}
