//! Feeds our mailbox to an unchanged actix actor.
//!
//! The pump is a future spawned in the actor's own context, which is the only way to reach its
//! state. actix does not poll it while the context waits, so deadlines and kills are the host's.

use std::{
    any::Any,
    cell::RefCell,
    collections::VecDeque,
    pin::Pin,
    rc::Rc,
    sync::{Arc, atomic::Ordering},
    task::{self, Poll, Waker},
};

use actix::{
    Actor, ActorContext, ActorFuture, AsyncContext, Context,
    dev::{EnvelopeProxy, channel::AddressReceiver},
};
use futures_util::StreamExt;

use super::{
    Crew, Fence, JobEnd,
    cell::Cell,
    control::Control,
    family::Child,
    letter::{Hand, Letter},
    scheduler::turn_is_over,
    signals,
};

/// actix's own bound on a plain `Addr`'s queue.
const PLAIN_CAPACITY: usize = 16;

pub(super) type Parting<A> = Box<dyn FnOnce(&mut A) + Send>;

/// Who decides what follows an instance.
#[derive(Clone)]
pub(super) enum Role {
    Child(Arc<Child>),
    Activation(Arc<dyn Fence>),
    /// One that is `on_trial` ends if its first start fails. Others keep trying.
    Worker {
        on_trial: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Serving,
    /// Takes no more messages, and waits for the work in progress.
    Finishing,
    /// As `Finishing`, but no longer waits for deferred replies.
    Hurrying,
    /// The context was told to stop.
    Stopping,
}

/// What the host and its pump share. It outlives the actor's instances.
pub(super) struct Desk<A: Actor> {
    pub(super) cell: Arc<Cell<A>>,
    /// The cell's own, except for a worker.
    pub(super) control: Arc<Control>,
    pub(super) role: Role,
    pub(super) waker: Waker,
    pub(super) work: RefCell<Work<A>>,
    /// Whether this instance has reported a size.
    pub(super) has_reported: std::cell::Cell<bool>,
}

pub(super) struct Work<A: Actor> {
    pub(super) batch: VecDeque<Letter<A>>,
    /// The queue behind actix's `Addr` and `Recipient`. Keeping it here lets them survive restarts.
    pub(super) plain: AddressReceiver<A>,
    pub(super) hand: Hand,
    pub(super) stage: Stage,
    /// Messages taken in this turn.
    pub(super) taken: u32,
    /// The mailbox is owed a refill.
    pub(super) has_mail: bool,
    /// `plain` may have a message, or has used up its waker.
    pub(super) has_plain: bool,
    /// Whether this instance has started, waits included.
    pub(super) is_up: bool,
    /// Whether this instance has taken a message.
    pub(super) has_served: bool,
    pub(super) has_pump: bool,
    /// The turn ended with work left.
    pub(super) cut_short: bool,
    pub(super) may_passivate: bool,
    /// A worker has a job.
    pub(super) is_busy: bool,
    /// A worker found no job in this turn, so its crew may call on it.
    pub(super) is_on_call: bool,
    /// It is to restart on another scheduler, once it has no work in hand.
    pub(super) must_move: bool,
}

/// The messages that an actor takes along to another scheduler.
pub(super) struct Mail<A: Actor> {
    batch: VecDeque<Letter<A>>,
    plain: Option<AddressReceiver<A>>,
}

impl<A: Actor> Mail<A> {
    pub(super) fn none() -> Self {
        Self { batch: VecDeque::new(), plain: None }
    }

    pub(super) fn take(work: &mut Work<A>) -> Self {
        let plain = std::mem::replace(&mut work.plain, plain_queue());
        Self { batch: std::mem::take(&mut work.batch), plain: Some(plain) }
    }
}

fn plain_queue<A: Actor>() -> AddressReceiver<A> {
    actix::dev::channel::channel(PLAIN_CAPACITY).1
}

impl<A: Actor> Desk<A> {
    pub(super) fn new(
        cell: Arc<Cell<A>>,
        control: Arc<Control>,
        role: Role,
        mail: Mail<A>,
    ) -> Self {
        let work = Work {
            batch: mail.batch,
            plain: mail.plain.unwrap_or_else(plain_queue),
            hand: Hand::default(),
            stage: Stage::Serving,
            taken: 0,
            has_mail: false,
            has_plain: true,
            is_up: false,
            has_served: false,
            has_pump: false,
            cut_short: false,
            may_passivate: false,
            is_busy: false,
            is_on_call: false,
            must_move: false,
        };
        let waker = Waker::from(Arc::clone(&control));
        Self { cell, control, role, waker, work: RefCell::new(work), has_reported: false.into() }
    }

    #[inline]
    pub(super) fn is_fenced(&self) -> bool {
        matches!(&self.role, Role::Activation(fence) if !fence.is_open())
    }

    /// Tells the crew that a worker's job is over, unless it has yet to reply.
    #[inline]
    pub(super) fn finish_job(&self, work: &mut Work<A>, panicked: bool) {
        if work.is_busy
            && work.hand.replies.len() == 0
            && let Some(crew) = &self.cell.crew
        {
            work.is_busy = false;
            let failed = work.hand.replies.take_loss() || panicked;
            crew.finished(self.control.id, if failed { JobEnd::Failed } else { JobEnd::Completed });
        }
    }
}

impl<A: Actor<Context = Context<A>>> Desk<A> {
    fn pump(&self, actor: &mut A, ctx: &mut Context<A>, cx: &mut task::Context<'_>) {
        let work = &mut *self.work.borrow_mut();
        work.hand.replies.check_newest();
        if ctx.waiting() {
            return;
        }
        if !work.is_up {
            work.is_up = true;
            self.control.set_up();
        }
        self.finish_job(work, false);
        match work.stage {
            Stage::Serving if work.must_move && work.hand.replies.len() == 0 => {
                work.stage = Stage::Stopping;
                self.control.order(super::Order::Restart);
                self.cell.packer.iter().for_each(|pack| pack(actor));
                ctx.stop();
            }
            Stage::Serving => {
                self.serve(work, actor, ctx, cx);
                let is_idle = work.taken == 0 && !work.cut_short && work.hand.replies.len() == 0;
                if std::mem::take(&mut work.may_passivate) && is_idle {
                    self.control.order(super::Order::Restart);
                }
            }
            Stage::Finishing if work.hand.replies.len() > 0 => {}
            Stage::Finishing | Stage::Hurrying => {
                work.stage = Stage::Stopping;
                let parting = self.control.take_parting();
                if let Some(Ok(parting)) =
                    parting.map(<Box<dyn Any + Send>>::downcast::<Parting<A>>)
                {
                    parting(actor);
                }
                ctx.stop();
            }
            Stage::Stopping => {}
        }
    }

    fn serve(
        &self,
        work: &mut Work<A>,
        actor: &mut A,
        ctx: &mut Context<A>,
        cx: &mut task::Context<'_>,
    ) {
        // Read once: senders keep taking the cell's cache line.
        let crew = self.cell.crew.as_deref();
        // Checking `waiting` before every message is what makes an `AtomicResponse` atomic.
        while !ctx.waiting() {
            self.finish_job(work, false);
            if let Some(timing) = work.hand.timing.take_if(|_| !work.is_busy) {
                self.cell.actors.core.latencies.record(timing.sent.elapsed(), timing.weight);
            }
            let may_take = match crew {
                Some(_) => !work.is_busy && !work.is_on_call,
                None => work.has_mail || !work.batch.is_empty(),
            };
            if !may_take && !work.has_plain {
                return;
            }
            if self.control.signals.is_raised(signals::ORDER) || turn_is_over(work.taken) {
                work.cut_short = true;
                return;
            }
            if self.is_fenced() {
                // Holds off the actor's timers too, until the host drops it.
                ctx.wait(Forever);
                work.cut_short = true;
                return;
            }
            // The two queues take turns, so that neither can starve the other.
            if work.has_plain && (!may_take || work.taken % 2 == 1) {
                match work.plain.poll_next_unpin(cx) {
                    Poll::Ready(Some(mut envelope)) => {
                        self.count(work);
                        envelope.handle(actor, ctx);
                    }
                    _ => work.has_plain = false,
                }
            } else if let Some(crew) = crew {
                self.take_job(crew, work, actor, ctx);
            } else {
                if work.batch.is_empty() {
                    work.has_mail = false;
                    self.cell.mailbox.refill(&mut work.batch);
                }
                if let Some(mut letter) = self.cell.mailbox.next(&mut work.batch) {
                    self.count(work);
                    letter.open(actor, ctx, &mut work.hand);
                }
            }
        }
    }

    fn take_job(&self, crew: &dyn Crew, work: &mut Work<A>, actor: &mut A, ctx: &mut Context<A>) {
        if !crew.claim(self.control.id) {
            work.is_on_call = true;
            return;
        }
        work.is_busy = true;
        self.count(work);
        self.cell.control.handled.fetch_add(1, Ordering::Relaxed);
        let letter = self.cell.mailbox.pop();
        if !letter.is_some_and(|mut letter| letter.open(actor, ctx, &mut work.hand)) {
            work.is_busy = false;
            crew.finished(self.control.id, JobEnd::Withdrawn);
        }
    }

    #[inline]
    fn count(&self, work: &mut Work<A>) {
        work.taken += 1;
        work.has_served = true;
        let handled = &self.control.handled;
        handled.store(handled.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }
}

pub(super) struct Pump<A: Actor>(Rc<Desk<A>>);

impl<A: Actor> Pump<A> {
    pub(super) fn new(desk: &Rc<Desk<A>>) -> Self {
        desk.work.borrow_mut().has_pump = true;
        Self(Rc::clone(desk))
    }
}

impl<A: Actor<Context = Context<A>>> ActorFuture<A> for Pump<A> {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut A,
        ctx: &mut Context<A>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        self.0.pump(actor, ctx, cx);
        Poll::Pending
    }
}

/// A handler's `ctx.cancel_future(ctx.handle())` cancels the pump. The host then spawns another.
impl<A: Actor> Drop for Pump<A> {
    fn drop(&mut self) {
        self.0.work.borrow_mut().has_pump = false;
    }
}

/// Never ends. Spawned, it keeps actix from stopping a context that has lost its pump.
pub(super) struct Forever;

impl<A: Actor> ActorFuture<A> for Forever {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        _: &mut A,
        _: &mut A::Context,
        _: &mut task::Context<'_>,
    ) -> Poll<()> {
        Poll::Pending
    }
}
