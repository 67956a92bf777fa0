//! loom runs the mailbox's real source through the interleavings of a few threads. A lost wake-up
//! shows as a deadlock.

#[path = "../../src/actor/mailbox.rs"]
#[expect(dead_code, reason = "the model does not survey a mailbox")]
mod mailbox;
#[path = "../../src/actor/signals.rs"]
#[expect(dead_code, reason = "the model raises only some of the signals")]
mod signals;

mod sync {
    pub(super) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};

    /// loom's mutex, with parking_lot's signature.
    pub(super) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(super) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(super) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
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
    mailbox::{Mailbox, Place, Pushed, Refused},
    signals::{AGAIN, MAIL, ORDER, Signals, WOKEN},
};

/// Takes about a second. `LOOM_MAX_PREEMPTIONS` asks for a deeper search.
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
        let (mailbox, signals) = (Mailbox::new(capacity), Signals::new());
        assert_eq!(signals.take(), ORDER);
        let (is_queued, enqueued, listings) = (Mutex::new(false), Condvar::new(), Mutex::new(0));
        Arc::new(Self { mailbox, signals, is_queued, enqueued, listings })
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

    fn poll_tell(&self, item: u8, place: &mut Place, waker: &Waker) -> Poll<Result<(), Refused>> {
        match self.mailbox.push_in_line(item, place, waker, identity) {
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
        let mut place = Place::default();
        block_on(poll_fn(|cx| self.poll_tell(item, &mut place, cx.waker())))
    }

    /// Takes turns of one message each, as a host with a slow handler does.
    fn receive(&self, count: usize) -> Vec<u8> {
        let (mut batch, mut received, mut has_mail) = (VecDeque::new(), Vec::new(), false);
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

fn spawn<T: 'static>(actor: &Arc<Actor>, run: impl FnOnce(&Actor) -> T + 'static) -> JoinHandle<T> {
    let actor = Arc::clone(actor);
    thread::spawn(move || run(&actor))
}

#[test]
fn every_message_wakes_the_receiver_and_keeps_its_senders_order() {
    model(|| {
        let actor = Actor::idle(3);
        spawn(&actor, |actor| [1, 2].map(|item| actor.try_tell(item).unwrap()));
        spawn(&actor, |actor| {
            actor.signal(WOKEN);
            actor.try_tell(9).unwrap();
        });
        let mut received = actor.receive(3);
        received.retain(|&item| item != 9);
        assert_eq!(received, [1, 2]);
    });
}

#[test]
fn a_waiting_sender_gets_room_and_the_bound_holds() {
    model(|| {
        let actor = Actor::idle(1);
        spawn(&actor, |actor| {
            for item in 1..=3 {
                actor.tell(item).unwrap();
                assert!(actor.mailbox.depth() <= 1);
            }
        });
        assert_eq!(actor.receive(3), [1, 2, 3]);
    });
}

#[test]
fn room_that_a_sender_gives_up_goes_to_the_next() {
    model(|| {
        let actor = Actor::idle(1);
        actor.try_tell(1).unwrap();
        let mut place = Place::default();
        assert!(actor.poll_tell(9, &mut place, Waker::noop()).is_pending());
        spawn(&actor, move |actor| actor.mailbox.leave(&mut place));
        spawn(&actor, |actor| actor.tell(2).unwrap());
        assert_eq!(actor.receive(2), [1, 2]);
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
