//! loom runs the real source of the mailbox and of its lock through the interleavings of a few
//! threads. A lost wake-up shows as a deadlock, and a faulty lock as a causality violation.

#[path = "../../src/actor/mailbox.rs"]
#[expect(dead_code, reason = "the model does not survey a mailbox")]
mod mailbox;
#[path = "../../src/actor/signals.rs"]
#[expect(dead_code, reason = "the model raises only some of the signals")]
mod signals;
#[path = "../../src/actor/spin_lock.rs"]
mod spin_lock;

mod sync {
    pub(super) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};

    /// loom's cell, with the standard one's signature. Every access counts as a write, so loom
    /// fails unless each happens after the last.
    pub(super) struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub(super) fn new(value: T) -> Self {
            Self(loom::cell::UnsafeCell::new(value))
        }

        pub(super) fn get(&self) -> *mut T {
            self.0.with_mut(|value| value)
        }
    }

    /// Lets loom run the holder, and never asks for a real sleep.
    ///
    /// loom would let two spinning threads yield to each other for ever, so only one spins at a
    /// time. It gives way before it enters the critical section, which so gains no ordering from this.
    pub(super) struct SpinWait {
        _turn: loom::sync::MutexGuard<'static, ()>,
    }

    loom::lazy_static! {
        static ref SPINNER: loom::sync::Mutex<()> = loom::sync::Mutex::new(());
    }

    impl SpinWait {
        pub(super) fn new() -> Self {
            Self { _turn: SPINNER.lock().unwrap() }
        }

        pub(super) fn is_completed(&self) -> bool {
            false
        }

        pub(super) fn snooze(&self) {
            loom::thread::yield_now();
        }
    }
}

use std::{
    collections::VecDeque,
    convert::identity,
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use loom::{
    future::block_on,
    sync::{Condvar, Mutex},
    thread::{self, JoinHandle},
};

use self::{
    mailbox::{Mailbox, Pushed, Refused, Ticket},
    signals::{AGAIN, CONTROL, MAIL, Signals, WOKEN},
    spin_lock::SpinLock,
};

/// Takes a few seconds. `LOOM_MAX_PREEMPTIONS` asks for a deeper search.
const PREEMPTIONS: usize = 2;

fn model(story: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(story);
}

/// A mailbox with a run queue for its one actor.
struct Actor {
    mailbox: Mailbox<u8>,
    signals: Signals,
    is_queued: Mutex<bool>,
    enqueued: Condvar,
    listings: Mutex<u8>,
}

impl Actor {
    fn idle(capacity: usize) -> Arc<Self> {
        let signals = Signals::new();
        assert_eq!(signals.take(), CONTROL);
        Arc::new(Self {
            mailbox: Mailbox::new(capacity),
            signals,
            is_queued: Mutex::new(false),
            enqueued: Condvar::new(),
            listings: Mutex::new(0),
        })
    }

    fn signal(&self, signal: u8) {
        if self.signals.raise(signal) {
            let mut is_queued = self.is_queued.lock().unwrap();
            assert!(!std::mem::replace(&mut *is_queued, true), "queued twice");
            self.enqueued.notify_one();
        }
    }

    fn announce(&self, pushed: Pushed) {
        if pushed.list {
            *self.listings.lock().unwrap() += 1;
        }
        if pushed.signal {
            self.signal(MAIL);
        }
    }

    fn try_tell(&self, item: u8) -> Result<(), Refused> {
        let pushed = self.mailbox.try_push(item, 0, identity).map_err(|(_, refused)| refused)?;
        self.announce(pushed);
        Ok(())
    }

    fn poll_tell(&self, item: u8, ticket: &mut Ticket, waker: &Waker) -> Poll<Result<(), Refused>> {
        match self.mailbox.push_or_wait(item, ticket, waker, identity) {
            Ok(pushed) => {
                self.announce(pushed);
                Poll::Ready(Ok(()))
            }
            Err((_, Refused::Closed)) => Poll::Ready(Err(Refused::Closed)),
            Err((_, Refused::Full)) => {
                self.signal(MAIL);
                Poll::Pending
            }
        }
    }

    fn tell(&self, item: u8) -> Result<(), Refused> {
        let mut ticket = Ticket::default();
        block_on(poll_fn(|cx| self.poll_tell(item, &mut ticket, cx.waker())))
    }

    /// Takes turns of one message each, as an actor with a slow handler does.
    fn receive(&self, count: usize) -> Vec<u8> {
        let mut batch = VecDeque::new();
        let mut received = Vec::new();
        let mut has_mail = false;
        while received.len() < count {
            let mut is_queued = self.is_queued.lock().unwrap();
            while !std::mem::take(&mut *is_queued) {
                is_queued = self.enqueued.wait(is_queued).unwrap();
            }
            drop(is_queued);
            has_mail |= self.signals.take() & MAIL != 0;
            if batch.is_empty() && std::mem::take(&mut has_mail) {
                self.mailbox.refill(&mut batch);
            }
            received.extend(self.mailbox.next(&mut batch));
            self.mailbox.admit();
            if has_mail || !batch.is_empty() {
                self.signal(AGAIN);
            } else if !self.signals.is_raised(MAIL) {
                self.mailbox.trim(&mut batch);
            }
        }
        received
    }
}

/// A story must join the thread, because loom drops its statics when the story returns.
fn spawn<T: 'static>(actor: &Arc<Actor>, run: impl FnOnce(&Actor) -> T + 'static) -> JoinHandle<T> {
    let actor = Arc::clone(actor);
    thread::spawn(move || run(&actor))
}

#[test]
fn the_lock_has_one_holder_who_sees_what_the_last_one_wrote() {
    model(|| {
        let lock = Arc::new(SpinLock::new(0));
        let add = move || {
            let mut count = lock.lock();
            let seen = *count;
            thread::yield_now();
            *count = seen + 1;
            seen
        };
        let other = thread::spawn(add.clone());
        assert_eq!(add() + other.join().unwrap(), 1);
    });
}

#[test]
fn every_message_wakes_the_receiver_and_keeps_its_senders_order() {
    model(|| {
        let actor = Actor::idle(3);
        let first = spawn(&actor, |actor| [1, 2].map(|item| actor.try_tell(item).unwrap()));
        let second = spawn(&actor, |actor| {
            actor.signal(WOKEN);
            actor.try_tell(9).unwrap();
        });
        let mut received = actor.receive(3);
        received.retain(|&item| item != 9);
        assert_eq!(received, [1, 2]);
        first.join().unwrap();
        second.join().unwrap();
    });
}

#[test]
fn a_waiting_sender_gets_room_and_the_bound_holds() {
    model(|| {
        let actor = Actor::idle(1);
        let sender = spawn(&actor, |actor| {
            for item in 1..=3 {
                actor.tell(item).unwrap();
                assert!(actor.mailbox.depth() <= 1);
            }
        });
        assert_eq!(actor.receive(3), [1, 2, 3]);
        sender.join().unwrap();
    });
}

#[test]
fn room_that_a_sender_gives_up_goes_to_the_next() {
    model(|| {
        let actor = Actor::idle(1);
        actor.try_tell(1).unwrap();
        let mut ticket = Ticket::default();
        assert!(actor.poll_tell(9, &mut ticket, Waker::noop()).is_pending());
        let leaver = spawn(&actor, move |actor| actor.mailbox.leave(&mut ticket));
        let sender = spawn(&actor, |actor| actor.tell(2).unwrap());
        assert_eq!(actor.receive(2), [1, 2]);
        leaver.join().unwrap();
        sender.join().unwrap();
    });
}

#[test]
fn closing_wakes_those_who_wait_and_every_message_is_left_over_or_refused() {
    model(|| {
        let actor = Actor::idle(1);
        let senders =
            [1, 2].map(|item| spawn(&actor, move |actor| actor.tell(item).map(|()| item)));
        let mut left_over = VecDeque::new();
        actor.mailbox.close(&mut left_over);
        let accepted = senders.into_iter().filter_map(|sender| sender.join().unwrap().ok());
        assert_eq!(left_over, Vec::from_iter(accepted));
    });
}

#[test]
fn passivation_closes_no_mailbox_that_took_a_message() {
    model(|| {
        let actor = Actor::idle(1);
        let sender = spawn(&actor, |actor| actor.try_tell(1));
        let closed = actor.mailbox.close_if_empty();
        assert_eq!(sender.join().unwrap(), if closed { Err(Refused::Closed) } else { Ok(()) });
        assert_eq!(actor.mailbox.is_closed(), closed);
    });
}

#[test]
fn workers_that_share_a_mailbox_make_room_for_those_who_wait() {
    model(|| {
        let actor = Actor::idle(1);
        actor.try_tell(1).unwrap();
        let sender = spawn(&actor, |actor| actor.tell(2));
        assert_eq!(actor.mailbox.pop(), Some(1));
        sender.join().unwrap().unwrap();
        assert_eq!(actor.mailbox.pop(), Some(2));
    });
}

#[test]
fn a_backlog_is_on_the_list_exactly_once() {
    model(|| {
        let actor = Actor::idle(2);
        actor.try_tell(1).unwrap();
        let sender = spawn(&actor, |actor| actor.try_tell(2).unwrap());
        let by_receiver = u8::from(actor.mailbox.enlist());
        sender.join().unwrap();
        assert_eq!(by_receiver + *actor.listings.lock().unwrap(), 1);
        assert_eq!(actor.mailbox.listed_depth(), 2);
    });
}
