//! Lets a scheduler send what its actors have queued in one go, and from its own thread.
//!
//! A write to a socket costs as much as fifty messages, and waking another thread to make it costs
//! as much again. So while a scheduler runs actors, senders only note here what they have queued.
//! The scheduler flushes when it runs out of work, and every [`LINGER`] until then.
//!
//! A handler may block its thread. Whoever holds something back must therefore also have a timer
//! on another thread that sends it.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    num::NonZero,
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

/// About twenty writes to a socket, so a busy scheduler spends a small part of its time on them.
const LINGER: Duration = Duration::from_micros(200);

/// One turn may make many calls. When they weigh this much they are flushed, so that the peer works
/// on them while the rest are made.
const WEIGHT_TO_FLUSH: u32 = 512;

/// Raises that threshold for each further target, since only calls to one target share their costs.
const WEIGHT_PER_TARGET: u32 = 32;

/// The threshold rises no further than this.
const WEIGHT_MAX: u32 = 2048;

/// Something that has been held back.
pub(crate) trait Flushable: Send + Sync + 'static {
    /// Sends it. This runs no user's code, and may hold something else back.
    fn flush_deferred(self: Arc<Self>, token: u64);
}

/// Names a scheduler's thread that has promised to flush what senders hold back on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeferredFlush(NonZero<usize>);

thread_local! {
    static IS_DEFERRING: Cell<bool> = const { Cell::new(false) };
    /// Whether `HELD` has anything. Having no destructor, it is read in one instruction.
    static IS_HOLDING: Cell<bool> = const { Cell::new(false) };
    static HELD: RefCell<VecDeque<(Arc<dyn Flushable>, u64)>> = const { RefCell::new(VecDeque::new()) };
    static WEIGHT: Cell<u32> = const { Cell::new(0) };
    static SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// For senders.
impl DeferredFlush {
    /// `None` unless this thread is a scheduler that is running actors.
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        IS_DEFERRING
            .with(|is_deferring| {
                NonZero::new(std::ptr::from_ref(is_deferring).addr()).filter(|_| is_deferring.get())
            })
            .map(Self)
    }

    pub(crate) fn hold(self, held: Arc<dyn Flushable>, token: u64) {
        IS_HOLDING.set(true);
        HELD.with_borrow_mut(|all| all.push_back((held, token)));
    }

    /// It may flush, so the caller must hold no lock that a [`Flushable`] takes.
    #[inline]
    pub(crate) fn count_call(self, weight: u32) {
        let weight = WEIGHT.get() + weight;
        WEIGHT.set(weight);
        let further = || HELD.with_borrow(VecDeque::len).saturating_sub(1) as u32;
        if weight >= WEIGHT_TO_FLUSH
            && weight >= WEIGHT_MAX.min(WEIGHT_TO_FLUSH + WEIGHT_PER_TARGET * further())
        {
            Self::flush();
        }
    }
}

/// For schedulers.
impl DeferredFlush {
    /// Whoever turns it on owes a flush.
    pub(crate) fn set_deferring(is_deferring: bool) {
        IS_DEFERRING.set(is_deferring);
    }

    pub(crate) fn is_holding() -> bool {
        IS_HOLDING.get()
    }

    /// What is held from now on lingers from `now`.
    pub(crate) fn begin(now: Instant) {
        SINCE.set(Some(now));
    }

    #[inline]
    pub(crate) fn flush_if_due(now: Instant) {
        if IS_HOLDING.get() && SINCE.get().is_none_or(|since| now >= since + LINGER) {
            Self::flush();
            Self::begin(Instant::now());
        }
    }

    pub(crate) fn flush() {
        WEIGHT.set(0);
        if !IS_HOLDING.get() {
            return;
        }
        let was_deferring = IS_DEFERRING.replace(true);
        while let Some((held, token)) = HELD.with_borrow_mut(VecDeque::pop_front) {
            held.flush_deferred(token);
        }
        IS_HOLDING.set(false);
        IS_DEFERRING.set(was_deferring);
    }
}
