//! Runs one actor's instances, one after another: starts them, survives their panics, holds them
//! to deadlines, and decides what follows each.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    rc::Rc,
    sync::{Arc, atomic::Ordering},
    task::{self, Poll},
    time::Duration,
};

use actix::{Actor, ActorContext, AsyncContext, Context, dev::ContextFut};
use futures_util::StreamExt;
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::{
    Backoff, Exit, Fate, Mover, Order, Reason, Usage,
    backoff::{Failures, Intensity},
    cell::Cell,
    context,
    control::{Control, Phase},
    current::Current,
    profile::Profile,
    pump::{Desk, Forever, Mail, Pump, Role, Stage},
    scheduler::{Task, Turn},
    seating::Seat,
    signals,
    status::count_types,
};
use crate::env::Cork;

/// An activation that cannot start gives up after about two seconds, so that its callers hear why
/// before their own deadlines pass.
const ACTIVATION_INTENSITY: Intensity =
    Intensity { max_restarts: 8, window: Duration::from_secs(10) };

/// For activations and workers, which have no supervisor to pace them.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

/// actix's queue cannot be closed first, so a sender that never rests could keep it from emptying.
const PLAIN_LEFTOVERS_MAX: usize = 1_000_000;

/// Runs code that may panic. The state that it touched is dropped afterwards, never used.
#[inline]
pub(super) fn shielded<T>(run: impl FnOnce() -> T) -> Result<T, Exit> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|payload| Exit::from_panic(&*payload))
}

/// Hands an actor to the scheduler that its `control` names.
pub(super) fn launch<A: Actor<Context = Context<A>>>(
    cell: Arc<Cell<A>>,
    control: &Arc<Control>,
    role: Role,
    factory: Box<dyn FnMut() -> A + Send>,
) {
    let index = seat_of(control).index();
    let control = Arc::clone(control);
    Traveller { cell, control, role, factory, mail: Mail::none(), failures: None }.send_to(index);
}

fn seat_of(control: &Control) -> &Seat {
    control.scheduler.as_ref().expect("an actor has a scheduler")
}

/// An actor between schedulers: all of it that is `Send`.
struct Traveller<A: Actor> {
    cell: Arc<Cell<A>>,
    control: Arc<Control>,
    role: Role,
    factory: Box<dyn FnMut() -> A + Send>,
    mail: Mail<A>,
    failures: Option<Box<Failures>>,
}

impl<A: Actor<Context = Context<A>>> Traveller<A> {
    /// Its signals must be raised, so that nobody queues it before it has a slot.
    fn send_to(self, index: usize) {
        let Self { cell, control, role, factory, mail, failures } = self;
        let own = Arc::clone(&control);
        seat_of(&control).scheduler_at(index).adopt(Box::new(move |slot| {
            seat_of(&own).take(index, slot);
            let desk = Rc::new(Desk::new(cell, own, role, mail));
            let instance = None;
            let alarm = None;
            let order = None;
            Box::new(Host { desk, factory, instance, alarm, failures, order, ended: false })
        }));
    }
}

struct Host<A: Actor<Context = Context<A>>> {
    desk: Rc<Desk<A>>,
    factory: Box<dyn FnMut() -> A + Send>,
    instance: Option<ContextFut<A, Context<A>>>,
    alarm: Option<Box<(Alarm, Pin<Box<Sleep>>)>>,
    failures: Option<Box<Failures>>,
    /// What the running instance is stopping for.
    order: Option<Order>,
    ended: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Alarm {
    BackoffOver,
    StartTooSlow,
    /// Half of the time to stop is over. The other half is for the hooks.
    Hurry,
    StopTooSlow,
}

impl<A: Actor<Context = Context<A>>> Task for Host<A> {
    fn run(&mut self) -> Turn {
        let desk = Rc::clone(&self.desk);
        let cx = &mut task::Context::from_waker(&desk.waker);
        let _current = Current::enter(Rc::<Desk<A>>::clone(&desk));
        let raised = desk.control.signals.take();
        let deferred = self.begin_turn(raised, cx);
        if desk.is_fenced() {
            self.end(Exit::Killed, &Reason::Moved);
        } else {
            if raised & signals::ORDER != 0 {
                self.read_orders();
            }
            self.poll_alarm(cx);
            self.poll_instance(cx);
        }
        self.end_turn(deferred, cx)
    }

    fn account(&self, time: Duration, profile: &Profile) {
        let Desk { cell, control, role, .. } = &*self.desk;
        let id = cell.control.id;
        let seat = seat_of(control);
        profile.add(id, time, || Usage {
            id,
            label: cell.owned_label(),
            shard: match role {
                Role::Activation(fence) => fence.tenancy().map(|tenancy| tenancy.shard),
                _ => None,
            },
            mover: seat.is_movable.then(|| Mover(Arc::downgrade(control))),
            scheduler: seat.index(),
            time: Duration::ZERO,
        });
    }
}

impl<A: Actor<Context = Context<A>>> Host<A> {
    /// Returns the number of deferred replies.
    #[inline]
    fn begin_turn(&self, raised: u8, cx: &mut task::Context<'_>) -> usize {
        let work = &mut *self.desk.work.borrow_mut();
        let deferred = work.hand.replies.len();
        work.taken = 0;
        work.is_on_call = false;
        work.may_passivate = raised & signals::PASSIVATE != 0;
        work.has_mail |= raised & signals::MAIL != 0;
        if raised & signals::WOKEN != 0 {
            work.has_plain = true;
            work.hand.replies.poll(cx);
        }
        deferred
    }

    #[inline]
    fn end_turn(&mut self, deferred_before: usize, cx: &mut task::Context<'_>) -> Turn {
        let Desk { cell, control, work, .. } = &*self.desk;
        let work = &mut *work.borrow_mut();
        let awaited = work.hand.replies.len();
        work.hand.replies.poll(cx);
        let deferred = work.hand.replies.len();
        if !self.ended {
            let is_freed = awaited > 0 && deferred == 0 && (work.is_busy || self.order.is_some());
            if mem::take(&mut work.cut_short) || is_freed {
                control.signal(signals::AGAIN);
            }
            if let Some(crew) = &cell.crew {
                if !work.is_busy && !work.is_on_call {
                    crew.absent(control.id);
                }
            } else {
                cell.mailbox.admit();
                if work.has_mail || !work.batch.is_empty() {
                    cell.note_backlog();
                } else if !control.signals.is_raised(signals::MAIL) {
                    cell.mailbox.trim(&mut work.batch);
                }
            }
        }
        let deferred = deferred.cast_signed() - deferred_before.cast_signed();
        Turn { handled: work.taken, deferred, ended: self.ended }
    }

    fn read_orders(&mut self) {
        let (phase, order) = self.desk.control.read();
        if order == Some(Order::Kill) {
            return self.end(Exit::Killed, &Reason::Moved);
        }
        if self.instance.is_some() {
            self.read_errands();
        } else {
            match phase {
                Phase::Starting if self.alarm.is_none() => match self.next_scheduler(order) {
                    Some(index) => return self.move_to(index),
                    None => self.create(),
                },
                Phase::Down(exit) if order.is_some() => self.conclude(*exit, false),
                _ if order.is_some() => self.conclude(Exit::Normal, false),
                _ => {}
            }
        }
        if self.instance.is_some() && order.is_some() && self.order.is_none() {
            self.desk.work.borrow_mut().stage = Stage::Finishing;
            self.alarm = None;
        }
        self.order = order.filter(|_| self.instance.is_some());
    }

    fn read_errands(&self) {
        let Desk { cell, control, work, .. } = &*self.desk;
        let work = &mut *work.borrow_mut();
        work.must_move = control.is_moving();
        if control.take_survey() {
            cell.actors.core.backlog.report_batch(control.id, count_types(&work.batch));
        }
    }

    /// Where the next instance starts, if not here. Detached futures keep it here until they reply.
    fn next_scheduler(&self, order: Option<Order>) -> Option<usize> {
        let control = &self.desk.control;
        let next = seat_of(control).next_index(control.take_destination());
        next.filter(|_| order.is_none() && self.desk.work.borrow().hand.replies.len() == 0)
    }

    /// Ends this host, but not the actor.
    fn move_to(&mut self, index: usize) {
        let Desk { cell, control, role, work, .. } = &*self.desk;
        let gone = Box::new(|| unreachable!("a host that has ended makes no instance"));
        let traveller = Traveller {
            cell: Arc::clone(cell),
            control: Arc::clone(control),
            role: role.clone(),
            factory: mem::replace(&mut self.factory, gone),
            mail: Mail::take(&mut work.borrow_mut()),
            failures: self.failures.take(),
        };
        self.ended = true;
        seat_of(control).scheduler().actors.fetch_sub(1, Ordering::Relaxed);
        // Whoever raised one before this queues a needless turn, here or there.
        control.signals.raise(signals::ORDER | signals::MAIL);
        traveller.send_to(index);
    }

    fn create(&mut self) {
        let actor = match shielded(&mut self.factory) {
            Ok(actor) => actor,
            Err(exit) => return self.instance_gone(exit),
        };
        let mut ctx = context::feeding(&self.desk.work.borrow().plain);
        // First, so that messages come before what `started` spawns, as they do in actix.
        ctx.spawn(Pump::new(&self.desk));
        ctx.spawn(Forever);
        self.instance = Some(ctx.into_future(actor));
    }

    #[inline]
    fn poll_instance(&mut self, cx: &mut task::Context<'_>) {
        let Some(instance) = &mut self.instance else { return };
        match shielded(|| Pin::new(&mut *instance).poll(cx)) {
            Ok(Poll::Ready(())) => return self.instance_gone(Exit::Normal),
            Err(exit) => return self.instance_gone(exit),
            Ok(Poll::Pending) => {}
        }
        let (has_pump, is_up, stage) = {
            let work = self.desk.work.borrow();
            (work.has_pump, work.is_up, work.stage)
        };
        if !has_pump {
            instance.ctx().spawn(Pump::new(&self.desk));
            self.desk.control.signal(signals::AGAIN);
        }
        if is_up && stage == Stage::Serving {
            self.alarm = None;
        } else if self.alarm.is_none() {
            self.set_deadline(stage);
        }
    }

    /// Only an actor that does not start or stop within one turn pays for a timer.
    fn set_deadline(&mut self, stage: Stage) {
        let is_activation = matches!(self.desk.role, Role::Activation(_));
        let is_busy = self.desk.work.borrow().is_busy;
        match (stage, self.order) {
            // An activation's callers have deadlines, and its start may replay a long log.
            (Stage::Serving, _) if is_activation => {}
            (Stage::Serving, _) => {
                let timeout = self.desk.cell.actors.config().start_timeout;
                self.set_alarm(Alarm::StartTooSlow, sleep(timeout));
            }
            (_, Some(Order::Retire | Order::Restart)) if is_busy => {}
            _ => self.set_alarm(Alarm::Hurry, sleep(self.stop_timeout() / 2)),
        }
    }

    fn stop_timeout(&self) -> Duration {
        let own =
            if let Role::Child(child) = &self.desk.role { child.stop_timeout() } else { None };
        own.unwrap_or(self.desk.cell.actors.config().stop_timeout)
    }

    fn set_alarm(&mut self, alarm: Alarm, timer: Sleep) {
        self.alarm = Some(Box::new((alarm, Box::pin(timer))));
        // The next turn polls it.
        self.desk.control.signal(signals::AGAIN);
    }

    #[inline]
    fn poll_alarm(&mut self, cx: &mut task::Context<'_>) {
        let Some(rung) = self.alarm.take_if(|alarm| alarm.1.as_mut().poll(cx).is_ready()) else {
            return;
        };
        match rung.0 {
            Alarm::BackoffOver => self.desk.control.signal(signals::ORDER),
            Alarm::StartTooSlow | Alarm::StopTooSlow => self.instance_gone(Exit::Killed),
            Alarm::Hurry => {
                self.hurry();
                self.set_alarm(Alarm::StopTooSlow, sleep(self.stop_timeout() / 2));
            }
        }
    }

    fn hurry(&mut self) {
        let work = &mut *self.desk.work.borrow_mut();
        match (&mut self.instance, work.stage) {
            // State that a handler is still changing must not be handed over.
            (_, Stage::Finishing) if self.order == Some(Order::HandOver) => {
                work.stage = Stage::Hurrying;
            }
            (Some(instance), Stage::Finishing) => {
                work.stage = Stage::Stopping;
                instance.ctx().stop();
            }
            _ => {}
        }
    }

    /// Says whether a worker had a job.
    fn drop_instance(&mut self, exit: &Exit) -> bool {
        if let Some(mut instance) = self.instance.take() {
            // Dropping a live context would poll it, and run hooks on what may be broken state.
            instance.ctx().terminate();
            let _ = shielded(move || drop(instance));
        }
        self.alarm = None;
        self.order = None;
        let work = &mut *self.desk.work.borrow_mut();
        let panicked = matches!(exit, Exit::Panicked(_));
        work.hand.replies.instance_gone(if panicked {
            &Reason::Panicked
        } else {
            &Reason::Stopped
        });
        let had_job = work.is_busy;
        self.desk.finish_job(work, *exit != Exit::Normal);
        work.stage = Stage::Serving;
        (work.is_on_call, work.must_move, work.hand.timing) = (false, false, None);
        if self.desk.has_reported.take() {
            self.desk.cell.actors.core.sizes.forget(self.desk.control.id);
        }
        had_job
    }

    fn instance_gone(&mut self, exit: Exit) {
        let had_job = self.drop_instance(&exit);
        let (was_up, has_served) = {
            let work = &mut *self.desk.work.borrow_mut();
            (mem::take(&mut work.is_up), mem::take(&mut work.has_served))
        };
        if exit != Exit::Normal {
            tracing::warn!(actor = self.desk.cell.label(), "the actor {exit}");
            self.desk.note_failure(&exit);
        } else if !was_up {
            // It stopped itself in `started`, which is no failure to start.
            self.desk.control.set_up();
        }
        // Whether an immediate restart could become a loop that uses up no message.
        let is_futile = match (&self.desk.role, &exit) {
            (_, Exit::Normal) => !has_served,
            (Role::Worker { .. }, _) => !had_job,
            _ => true,
        };
        self.conclude(exit, is_futile);
    }

    /// Decides what follows, now that no instance runs.
    fn conclude(&mut self, exit: Exit, is_futile: bool) {
        let desk = Rc::clone(&self.desk);
        let Desk { cell, control, role, .. } = &*desk;
        self.alarm = None;
        let must_start = matches!(role, Role::Child(_) | Role::Worker { on_trial: true });
        if must_start && !control.has_been_up() {
            return self.end(exit, &Reason::Stopped);
        }
        let panicked = matches!(exit, Exit::Panicked(_));
        match (control.conclude(&exit, matches!(role, Role::Child(_))), role) {
            (Some(Order::HandOver | Order::Kill), _) => self.end(exit, &Reason::Moved),
            (Some(Order::Stop | Order::Retire), _) => self.end(exit, &Reason::Stopped),
            (Some(Order::Halt), _) => {}
            (None, Role::Child(child)) => child.report_down(),
            (_, Role::Activation(_))
                if !panicked && !control.is_moving() && cell.mailbox.close_if_empty() =>
            {
                self.end(exit, &Reason::Stopped);
            }
            (None, _) if is_futile => self.back_off(exit),
            (Some(Order::Restart) | None, _) => {
                self.post_restart(&exit);
                control.signal(signals::ORDER);
            }
        }
    }

    fn post_restart(&self, exit: &Exit) {
        if *exit != Exit::Normal {
            self.desk.cell.actors.post_fate(Fate::Restarted, self.desk.cell.label(), exit);
        }
    }

    fn back_off(&mut self, exit: Exit) {
        let now = Instant::now();
        let failures = self.failures.get_or_insert_default();
        if matches!(self.desk.role, Role::Activation(_))
            && !failures.budget.spend(ACTIVATION_INTENSITY, now)
        {
            tracing::error!(
                actor = self.desk.cell.label(),
                "gave up on an actor that keeps failing"
            );
            self.desk.cell.actors.post_fate(Fate::GivenUp, self.desk.cell.label(), &exit);
            let reason = if exit == Exit::Normal { Reason::Stopped } else { Reason::Panicked };
            return self.end(exit, &reason);
        }
        let due = failures.restart_at(BACKOFF, now, self.desk.cell.actors.core.env.random());
        self.post_restart(&exit);
        self.set_alarm(Alarm::BackoffOver, sleep_until(due));
    }

    /// Counts what is left in the queue behind a plain `Addr` as dead letters.
    fn refuse_plain(&self, reason: &Reason) {
        let cx = &mut task::Context::from_waker(task::Waker::noop());
        for _ in 0..PLAIN_LEFTOVERS_MAX {
            let next = self.desk.work.borrow_mut().plain.poll_next_unpin(cx);
            let Poll::Ready(Some(envelope)) = next else { return };
            self.desk.cell.dead_letter("a message to a plain Addr", reason);
            // A message's destructor is the user's code.
            let _ = shielded(move || drop(envelope));
        }
    }

    /// Watchers hear last, when the leftovers are refused and the name is free.
    fn end(&mut self, exit: Exit, reason: &Reason) {
        if mem::replace(&mut self.ended, true) {
            return;
        }
        self.drop_instance(&exit);
        // Its last calls must leave before a successor on another node makes its first.
        Cork::flush();
        let Desk { cell, control, role, work, .. } = &*self.desk;
        let (batch, replies) = {
            let work = &mut *work.borrow_mut();
            (mem::take(&mut work.batch), mem::take(&mut work.hand.replies))
        };
        drop(replies);
        self.refuse_plain(reason);
        match &cell.crew {
            Some(crew) => crew.left(control.id),
            None => cell.close(batch, reason),
        }
        if let Role::Child(child) = role {
            child.leave(&cell.actors);
        }
        seat_of(control).scheduler().actors.fetch_sub(1, Ordering::Relaxed);
        control.end(exit);
        // Never taken again, so nothing queues this slot any more.
        control.signals.raise(signals::AGAIN);
    }
}

/// The scheduler has ended, or its simulated node has crashed.
impl<A: Actor<Context = Context<A>>> Drop for Host<A> {
    fn drop(&mut self) {
        self.end(Exit::Killed, &Reason::Stopped);
    }
}
