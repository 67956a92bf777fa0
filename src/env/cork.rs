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

/// About five writes to a socket, so a busy scheduler spends a small part of its time on them.
const LINGER: Duration = Duration::from_micros(50);

/// One turn may make many calls. The peer gets some to work on while the rest are made: this many
/// tells, which is half of a stream's window…
const CALLS_MAX: u32 = 512;

/// Something that has been held back.
pub(crate) trait Corked: Send + Sync + 'static {
    /// Sends it. This runs no user's code, and may hold something else back.
    fn uncork(self: Arc<Self>, token: u64);
}

/// The promise of one thread to flush.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cork(NonZero<usize>);

thread_local! {
    static IS_IN: Cell<bool> = const { Cell::new(false) };
    /// Whether `HELD` has anything. Having no destructor, it is read in one instruction.
    static IS_HOLDING: Cell<bool> = const { Cell::new(false) };
    static HELD: RefCell<VecDeque<(Arc<dyn Corked>, u64)>> = const { RefCell::new(VecDeque::new()) };
    static CALLS: Cell<u32> = const { Cell::new(0) };
    static SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// For senders.
impl Cork {
    /// `None` unless this thread is a scheduler that is running actors.
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        IS_IN
            .with(|is_in| NonZero::new(std::ptr::from_ref(is_in).addr()).filter(|_| is_in.get()))
            .map(Self)
    }

    pub(crate) fn hold(self, held: Arc<dyn Corked>, token: u64) {
        IS_HOLDING.set(true);
        HELD.with_borrow_mut(|all| all.push_back((held, token)));
    }

    /// It may flush, so the caller must hold no lock that a [`Corked`] takes.
    #[inline]
    pub(crate) fn count_call(self, is_ask: bool) {
        CALLS.set(CALLS.get() + if is_ask { knob!("K_ASK", 4) } else { knob!("K_TELL", 1) });
        if CALLS.get() >= CALLS_MAX {
            let held = HELD.with_borrow(VecDeque::len) as u32;
            if CALLS.get() >= (CALLS_MAX + knob!("K_STREAM", 32) * held.saturating_sub(1)).min(4 * CALLS_MAX) {
                Self::flush();
            }
        }
    }
}

/// For schedulers.
impl Cork {
    /// Whoever puts it in owes a flush.
    pub(crate) fn set_in(is_in: bool) {
        IS_IN.set(is_in);
    }

    /// What is held from now on lingers from `now`.
    pub(crate) fn begin(now: Instant) {
        SINCE.set(Some(now));
    }

    #[inline]
    pub(crate) fn flush_if_due(now: Instant) {
        if IS_HOLDING.get() && SINCE.get().is_none_or(|since| now >= since + Duration::from_micros(knob!("K_LINGER", 200).into())) {
            Self::flush();
            Self::begin(Instant::now());
        }
    }

    pub(crate) fn flush() {
        CALLS.set(0);
        if !IS_HOLDING.get() {
            return;
        }
        let was_in = IS_IN.replace(true);
        while let Some((held, token)) = HELD.with_borrow_mut(VecDeque::pop_front) {
            held.uncork(token);
        }
        IS_HOLDING.set(false);
        IS_IN.set(was_in);
    }
}
