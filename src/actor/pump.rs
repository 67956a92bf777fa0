//! Feeds our mailbox to an unchanged actix actor.
//!
//! The pump is a future spawned in the actor's own context, which is the only way to reach its
//! state. actix does not poll it while the context waits, so deadlines and kills are left to the
//! actor's task.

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
use smallbox::{SmallBox, space::S1};

use super::{
    Dispatch, Fence, JobEnd, StopRequest,
    any_actor::AnyActor,
    cell::Cell,
    control::Control,
    message::{InFlight, QueuedMessage},
    scheduler::turn_is_over,
    signals,
    supervisor_state::Child,
};

/// Holds the queue behind actix's `Addr` and `Recipient`, except while that is in use.
pub(super) type ActixQueue<A> = std::cell::Cell<Option<AddressReceiver<A>>>;

/// Who decides what follows an instance.
#[derive(Clone)]
pub(super) enum Role {
    Child(Arc<Child>),
    Activation(Arc<dyn Fence>),
    /// One that `must_start` ends if its first start fails. Others keep trying.
    Worker {
        must_start: bool,
    },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Serving,
    /// Takes no more messages, and waits for the work in progress.
    Finishing,
    /// As `Finishing`, but no longer waits for deferred replies.
    Hurrying,
    /// The context was told to stop.
    Stopping,
}

/// The part of an actor that stays on its scheduler's thread, and that its task and its pump share.
/// It outlives the actor's instances.
pub(super) struct LocalCell {
    pub(super) cell: Arc<Cell>,
    /// The cell's own, except for a worker.
    pub(super) control: Arc<Control>,
    pub(super) role: Role,
    pub(super) waker: Waker,
    pub(super) work: RefCell<PumpState>,
    /// An [`ActixQueue`]. Keeping it here lets actix's addresses survive restarts.
    pub(super) actix_queue: SmallBox<dyn Any, S1>,
}

#[derive(Default)]
pub(super) struct PumpState {
    pub(super) batch: VecDeque<QueuedMessage>,
    pub(super) in_flight: InFlight,
    pub(super) stage: Stage,
    /// Messages taken in this turn.
    pub(super) taken: u32,
    /// The mailbox is owed a refill.
    pub(super) has_mail: bool,
    /// `actix_queue` may have a message, or has used up its waker.
    pub(super) has_actix_mail: bool,
    /// Whether this instance has started, waits included.
    pub(super) is_up: bool,
    /// Whether this instance has taken a message.
    pub(super) has_served: bool,
    pub(super) has_pump: bool,
    /// The turn ended with work left.
    pub(super) cut_short: bool,
    /// Which of `PASSIVATE` and `EARLY` were raised for this turn.
    pub(super) passivation: u8,
    /// A worker has a job.
    pub(super) is_busy: bool,
    /// A worker found no job in this turn, so its pool may wake it for one.
    pub(super) is_waiting_for_job: bool,
    /// It is to restart on another scheduler, once it has no work in hand.
    pub(super) must_move: bool,
}

impl LocalCell {
    /// The actor must be an `A`.
    pub(super) fn with_actix_queue<A: Actor, T>(
        &self,
        with: impl FnOnce(&mut AddressReceiver<A>) -> T,
    ) -> T {
        let slot = self.actix_queue::<A>();
        let mut queue = slot.take().expect("no use of the queue runs inside another");
        let outcome = with(&mut queue);
        slot.set(Some(queue));
        outcome
    }

    pub(super) fn actix_queue<A: Actor>(&self) -> &ActixQueue<A> {
        self.actix_queue.downcast_ref().expect("an actor keeps its type")
    }

    #[inline]
    pub(super) fn is_fenced(&self) -> bool {
        matches!(&self.role, Role::Activation(fence) if !fence.is_open())
    }

    /// Tells the pool that a worker's job is over, unless it has yet to reply.
    #[inline]
    pub(super) fn finish_job(&self, work: &mut PumpState, panicked: bool) {
        if work.is_busy
            && work.in_flight.replies.len() == 0
            && let Some(dispatcher) = &self.cell.dispatcher
        {
            work.is_busy = false;
            let failed = work.in_flight.replies.take_loss() || panicked;
            let end = if failed { JobEnd::Failed } else { JobEnd::Completed };
            dispatcher.job_ended(self.control.id, end);
        }
    }

    fn pump<A>(&self, actor: &mut A, ctx: &mut Context<A>, cx: &mut task::Context<'_>)
    where
        A: Actor<Context = Context<A>>,
    {
        let work = &mut *self.work.borrow_mut();
        work.in_flight.replies.check_newest();
        if ctx.waiting() {
            return;
        }
        if !work.is_up {
            work.is_up = true;
            self.control.set_up();
        }
        self.finish_job(work, false);
        match work.stage {
            Stage::Serving if work.must_move && work.in_flight.replies.len() == 0 => {
                work.stage = Stage::Stopping;
                self.control.request(StopRequest::Restart);
                if let Some(save_state) = &self.cell.save_state {
                    save_state(AnyActor::new(actor, ctx));
                }
                ctx.stop();
            }
            Stage::Serving => {
                self.serve(work, actor, ctx, cx);
                let is_idle =
                    work.taken == 0 && !work.cut_short && work.in_flight.replies.len() == 0;
                let passivation = std::mem::take(&mut work.passivation);
                if passivation != 0 && is_idle {
                    self.passivate(passivation & signals::EARLY != 0);
                }
            }
            Stage::Finishing if work.in_flight.replies.len() > 0 => {}
            Stage::Finishing | Stage::Hurrying => {
                work.stage = Stage::Stopping;
                let hook = self.control.lifecycle.lock().hand_over_hook.take();
                if let Some(hook) = hook {
                    hook(AnyActor::new(actor, ctx));
                }
                ctx.stop();
            }
            Stage::Stopping => {}
        }
    }

    #[cold]
    fn passivate(&self, is_early: bool) {
        self.control.request(StopRequest::Restart);
        if is_early && let Role::Activation(fence) = &self.role {
            fence.count_shed();
        }
    }

    fn serve<A: Actor<Context = Context<A>>>(
        &self,
        work: &mut PumpState,
        actor: &mut A,
        ctx: &mut Context<A>,
        cx: &mut task::Context<'_>,
    ) {
        // Read once: senders keep taking the cell's cache line.
        let dispatcher = self.cell.dispatcher.as_deref();
        // Checking `waiting` before every message is what makes an `AtomicResponse` atomic.
        while !ctx.waiting() {
            self.finish_job(work, false);
            if let Some(timing) = work.in_flight.timing.take_if(|_| !work.is_busy) {
                self.cell.system.latencies.record(timing.sent.elapsed(), timing.weight);
            }
            let may_take = match dispatcher {
                Some(_) => !work.is_busy && !work.is_waiting_for_job,
                None => work.has_mail || !work.batch.is_empty(),
            };
            if !may_take && !work.has_actix_mail {
                return;
            }
            if self.control.signals.is_raised(signals::CONTROL) || turn_is_over(work.taken) {
                work.cut_short = true;
                return;
            }
            if self.is_fenced() {
                // Holds off the actor's timers too, until its task drops it.
                ctx.wait(Forever);
                work.cut_short = true;
                return;
            }
            // The two queues take turns, so that neither can starve the other.
            if work.has_actix_mail && (!may_take || work.taken % 2 == 1) {
                match self.with_actix_queue::<A, _>(|queue| queue.poll_next_unpin(cx)) {
                    Poll::Ready(Some(mut envelope)) => {
                        self.count(work);
                        envelope.handle(actor, ctx);
                    }
                    _ => work.has_actix_mail = false,
                }
            } else if let Some(dispatcher) = dispatcher {
                self.take_job(dispatcher, work, AnyActor::new(actor, ctx));
            } else {
                if work.batch.is_empty() {
                    work.has_mail = false;
                    self.cell.mailbox.refill(&mut work.batch);
                }
                if let Some(mut queued) = self.cell.mailbox.next(&mut work.batch) {
                    self.count(work);
                    queued.handle(AnyActor::new(actor, ctx), &mut work.in_flight);
                }
            }
        }
    }

    fn take_job(&self, dispatcher: &dyn Dispatch, work: &mut PumpState, actor: AnyActor<'_>) {
        if !dispatcher.claim_job(self.control.id) {
            work.is_waiting_for_job = true;
            return;
        }
        work.is_busy = true;
        self.count(work);
        self.cell.control.handled.fetch_add(1, Ordering::Relaxed);
        let queued = self.cell.mailbox.pop();
        if !queued.is_some_and(|mut queued| queued.handle(actor, &mut work.in_flight)) {
            work.is_busy = false;
            dispatcher.job_ended(self.control.id, JobEnd::Withdrawn);
        }
    }

    #[inline]
    fn count(&self, work: &mut PumpState) {
        work.taken += 1;
        work.has_served = true;
        let handled = &self.control.handled;
        handled.store(handled.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }
}

pub(super) struct Pump(Rc<LocalCell>);

impl Pump {
    pub(super) fn new(local: &Rc<LocalCell>) -> Self {
        local.work.borrow_mut().has_pump = true;
        Self(Rc::clone(local))
    }
}

impl<A: Actor<Context = Context<A>>> ActorFuture<A> for Pump {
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

/// A handler's `ctx.cancel_future(ctx.handle())` cancels the pump. The task then spawns another.
impl Drop for Pump {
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
