//! A bounded queue with many senders and one receiver, who takes all that is queued in one swap.
//!
//! The protocol, which loom checks on this very file:
//! - A sender signals the receiver after the first push into an empty queue, and after joining
//!   the line of those who wait for room.
//! - After a signal the receiver owes one [`Mailbox::refill`], due once its batch is empty, and
//!   it calls [`Mailbox::admit`] at the end of every turn.
//! - The receiver's batch counts towards the capacity.
//!
//! Receivers that share a mailbox use [`Mailbox::pop`] instead, and hold no batch.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    task::Waker,
};

use super::{
    spin_lock::SpinLock,
    sync::{AtomicBool, AtomicUsize, Ordering},
};

/// An idle actor keeps buffers up to this length, so that a trickle of messages allocates nothing.
const IDLE_BUFFER_MAX: usize = 4;

pub(super) struct Mailbox<T> {
    state: SpinLock<State<T>>,
    pub(super) capacity: usize,
    /// The length of the receiver's batch. It only falls between refills, so a stale reading errs
    /// towards "full".
    held: AtomicUsize,
    /// Whether anybody waits in line; spares the receiver the lock.
    wanted: AtomicBool,
}

struct State<T> {
    queue: VecDeque<T>,
    /// The length of the batch at the last refill; spares senders reading `held`.
    held_at_most: usize,
    waiters: Option<Box<Waiters>>,
    closed: bool,
    /// Whether the node's list of mailboxes with a backlog has this one.
    listed: bool,
}

/// Senders that wait for room, served in order.
#[derive(Default)]
struct Waiters {
    waiting: BTreeMap<u64, Waker>,
    /// Room set aside for senders who were woken and have not pushed yet.
    granted: usize,
    last_ticket: u64,
}

/// A sender's place in the line. One that is given up goes to [`Mailbox::leave`].
#[derive(Default)]
pub(super) struct Ticket(Option<u64>);

/// What a sender must do after a push.
#[must_use]
pub(super) struct Pushed {
    /// The queue was empty: signal the receiver.
    pub(super) signal: bool,
    /// A backlog has begun: put the mailbox on the node's list.
    pub(super) list: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Refused {
    Full,
    Closed,
}

impl<T> Mailbox<T> {
    pub(super) fn new(capacity: usize) -> Self {
        let state = State {
            queue: VecDeque::new(),
            held_at_most: 0,
            waiters: None,
            closed: false,
            listed: false,
        };
        Self {
            state: SpinLock::new(state),
            capacity,
            held: AtomicUsize::new(0),
            wanted: AtomicBool::new(false),
        }
    }

    /// Pushes `wrap(value)` if there is room. With `slack`, it may pass the capacity by that much,
    /// and passes the line. It then takes the first in line along, or a stream of such pushes would
    /// keep the mailbox full and the line standing.
    #[inline]
    pub(super) fn try_push<V>(
        &self,
        value: V,
        slack: usize,
        wrap: impl FnOnce(V) -> T,
    ) -> Result<Pushed, (V, Refused)> {
        let mut state = self.state.lock();
        if state.closed {
            return Err((value, Refused::Closed));
        }
        if (slack == 0 && state.has_waiters()) || !self.has_room(&state, slack) {
            return Err((value, Refused::Full));
        }
        let pushed = state.push(wrap(value));
        if slack > 0
            && state.has_waiters()
            && self.has_room(&state, slack)
            && let Some(waker) = state.grant_first()
        {
            drop(state);
            waker.wake();
        }
        Ok(pushed)
    }

    /// Pushes if it is this sender's turn. After [`Refused::Full`] the sender has a place in the
    /// line, and `waker` is called when its turn comes or the mailbox closes.
    pub(super) fn push_or_wait<V>(
        &self,
        value: V,
        ticket: &mut Ticket,
        waker: &Waker,
        wrap: impl FnOnce(V) -> T,
    ) -> Result<Pushed, (V, Refused)> {
        let mut state = self.state.lock();
        if state.closed {
            ticket.0 = None;
            return Err((value, Refused::Closed));
        }
        if ticket.0.is_none() && !state.has_waiters() && self.has_room(&state, 0) {
            return Ok(state.push(wrap(value)));
        }
        let waiters = state.waiters.get_or_insert_default();
        if ticket.0.take_if(|ticket| !waiters.waiting.contains_key(ticket)).is_some() {
            waiters.granted -= 1;
            return Ok(state.push(wrap(value)));
        }
        let ticket = *ticket.0.get_or_insert_with(|| {
            waiters.last_ticket += 1;
            waiters.last_ticket
        });
        waiters.waiting.insert(ticket, waker.clone());
        self.wanted.store(true, Ordering::Relaxed);
        Err((value, Refused::Full))
    }

    /// Gives up a place; room that was set aside for it goes to the next in line.
    pub(super) fn leave(&self, ticket: &mut Ticket) {
        let Some(ticket) = ticket.0.take() else { return };
        self.change_and_admit(|state| {
            if let Some(waiters) = &mut state.waiters
                && waiters.waiting.remove(&ticket).is_none()
            {
                waiters.granted -= 1;
            }
        });
    }

    /// Swaps the empty `batch` for all that is queued.
    #[inline]
    pub(super) fn refill(&self, batch: &mut VecDeque<T>) {
        debug_assert!(batch.is_empty());
        let mut state = self.state.lock();
        mem::swap(&mut state.queue, batch);
        state.held_at_most = batch.len();
        self.held.store(batch.len(), Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn next(&self, batch: &mut VecDeque<T>) -> Option<T> {
        let item = batch.pop_front()?;
        self.held.store(batch.len(), Ordering::Relaxed);
        Some(item)
    }

    /// Gives the room that there is to those who wait.
    #[inline]
    pub(super) fn admit(&self) {
        if self.wanted.load(Ordering::Relaxed) {
            self.change_and_admit(|_| ());
        }
    }

    pub(super) fn pop(&self) -> Option<T> {
        self.change_and_admit(|state| state.queue.pop_front())
    }

    /// Frees the buffers that a burst left behind.
    #[inline]
    pub(super) fn trim(&self, batch: &mut VecDeque<T>) {
        if batch.is_empty() && batch.capacity() > IDLE_BUFFER_MAX {
            *batch = VecDeque::new();
            let mut state = self.state.lock();
            if state.queue.is_empty() {
                state.queue = VecDeque::new();
            }
        }
    }

    /// Refuses all further pushes, and moves what is queued to the end of `batch`.
    pub(super) fn close(&self, batch: &mut VecDeque<T>) {
        let waiters = {
            let mut state = self.state.lock();
            state.closed = true;
            batch.append(&mut mem::take(&mut state.queue));
            self.held.store(0, Ordering::Relaxed);
            state.waiters.take()
        };
        waiters.into_iter().flat_map(|waiters| waiters.waiting.into_values()).for_each(Waker::wake);
    }

    /// Closes unless a message is queued, held or waiting for room. Only the receiver may call it.
    pub(super) fn close_if_empty(&self) -> bool {
        let mut state = self.state.lock();
        if self.count(&state) + state.granted() == 0 && !state.has_waiters() {
            state.closed = true;
        }
        state.closed
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    pub(super) fn depth(&self) -> usize {
        self.count(&self.state.lock())
    }

    /// Looks at what is queued, without the receiver's batch. Senders wait meanwhile.
    pub(super) fn peek<R>(&self, look: impl FnOnce(&VecDeque<T>) -> R) -> R {
        look(&self.state.lock().queue)
    }

    /// Whether the caller must put the mailbox on the node's list.
    pub(super) fn enlist(&self) -> bool {
        let mut state = self.state.lock();
        self.count(&state) > 0 && !mem::replace(&mut state.listed, true)
    }

    /// The depth of a listed mailbox. At zero the caller must take it off the list.
    pub(super) fn listed_depth(&self) -> usize {
        let mut state = self.state.lock();
        let depth = self.count(&state);
        state.listed = depth > 0;
        depth
    }

    fn count(&self, state: &State<T>) -> usize {
        state.queue.len() + self.held.load(Ordering::Relaxed)
    }

    #[inline]
    fn has_room(&self, state: &State<T>, slack: usize) -> bool {
        let limit = self.capacity.saturating_add(slack);
        let taken = state.queue.len() + state.granted();
        taken + state.held_at_most < limit || taken + self.held.load(Ordering::Relaxed) < limit
    }

    /// Wakers are foreign code, so they run after the lock is released.
    fn change_and_admit<R>(&self, change: impl FnOnce(&mut State<T>) -> R) -> R {
        let mut admitted = Vec::new();
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        while self.has_room(&state, 0)
            && let Some(waker) = state.grant_first()
        {
            admitted.push(waker);
        }
        self.wanted.store(state.has_waiters(), Ordering::Relaxed);
        drop(state);
        admitted.into_iter().for_each(Waker::wake);
        outcome
    }
}

impl<T> State<T> {
    #[inline]
    fn push(&mut self, item: T) -> Pushed {
        let first = self.queue.is_empty();
        if self.queue.capacity() == 0 {
            // The last batch is the best guess at the next.
            self.queue.reserve_exact(self.held_at_most.max(1));
        }
        self.queue.push_back(item);
        Pushed { signal: first, list: !first && !mem::replace(&mut self.listed, true) }
    }

    /// Sets room aside for the first in line.
    fn grant_first(&mut self) -> Option<Waker> {
        let waiters = self.waiters.as_mut()?;
        let (_, waker) = waiters.waiting.pop_first()?;
        waiters.granted += 1;
        Some(waker)
    }

    #[inline]
    fn has_waiters(&self) -> bool {
        self.waiters.as_ref().is_some_and(|waiters| !waiters.waiting.is_empty())
    }

    #[inline]
    fn granted(&self) -> usize {
        self.waiters.as_ref().map_or(0, |waiters| waiters.granted)
    }
}
