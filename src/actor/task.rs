//! An actor's task on its scheduler. It runs the actor's instances, one after another: starts them,
//! survives their panics, holds them to deadlines, and decides what follows each.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    rc::Rc,
    sync::{Arc, atomic::Ordering},
    task::{self, Poll},
    time::Duration,
};

use actix::{
    Actor, ActorContext, AsyncContext, Context,
    dev::{ContextFut, channel::AddressReceiver},
};
use futures_util::StreamExt;
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::{
    Backoff, Exit, Fate, Mover, Reason, StopRequest, Usage, catch_panic,
    cell::{Cell, count_types},
    context,
    control::{Control, Phase},
    current::Current,
    drop_catching_panic,
    message::QueuedMessage,
    profile::Profile,
    pump::{Forever, LocalCell, Pump, Role, Stage, new_actix_queue},
    restarts::{Intensity, RestartHistory},
    scheduler::{Task, Turn},
    schedulers::Location,
    signals,
    system::System,
};
use crate::env::Cork;

/// An activation that cannot start gives up after about two seconds, so that its callers hear why
/// before their own deadlines pass.
const ACTIVATION_INTENSITY: Intensity =
    Intensity { max_restarts: 8, window: Duration::from_secs(10) };

/// For activations and workers, which have no supervisor to pace them. The manual gives its values.
const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

/// The manual shows it, and operators filter on it.
const LOG_TARGET: &str = "greenroom::actor::host";

/// actix's queue cannot be closed first, so a sender that never rests could keep it from emptying.
const ACTIX_LEFTOVERS_MAX: usize = 1_000_000;

/// Hands an actor to the scheduler that its `control` names.
pub(super) fn launch<A: Actor<Context = Context<A>>>(
    cell: Arc<Cell<A>>,
    control: &Arc<Control>,
    role: Role,
    factory: Box<dyn FnMut() -> A + Send>,
) {
    let index = location_of(control).index();
    let control = Arc::clone(control);
    let batch = VecDeque::new();
    InTransit { cell, control, role, factory, batch, actix_queue: None, failures: None }
        .send_to(index);
}

fn location_of(control: &Control) -> &Location {
    control.location.as_ref().expect("an actor has a scheduler")
}

/// An actor on its way to a scheduler: all of it that is `Send`.
struct InTransit<A: Actor> {
    cell: Arc<Cell<A>>,
    control: Arc<Control>,
    role: Role,
    factory: Box<dyn FnMut() -> A + Send>,
    batch: VecDeque<QueuedMessage<A>>,
    /// `None` for a new actor, whose scheduler allocates it.
    actix_queue: Option<AddressReceiver<A>>,
    failures: Option<Box<RestartHistory>>,
}

impl<A: Actor<Context = Context<A>>> InTransit<A> {
    /// Its signals must be raised, so that nobody queues it before it has a slot.
    fn send_to(self, index: usize) {
        let Self { cell, control, role, factory, batch, actix_queue, failures } = self;
        let own = Arc::clone(&control);
        location_of(&control).scheduler_at(index).adopt(Box::new(move |slot| {
            location_of(&own).set(index, slot);
            let actix_queue = actix_queue.unwrap_or_else(new_actix_queue);
            Box::new(ActorTask {
                local: Rc::new(LocalCell::new(cell, own, role, batch, actix_queue)),
                factory,
                instance: None,
                deadline: None,
                failures,
                request: None,
                ended: false,
            })
        }));
    }
}

struct ActorTask<A: Actor<Context = Context<A>>> {
    local: Rc<LocalCell<A>>,
    factory: Box<dyn FnMut() -> A + Send>,
    instance: Option<ContextFut<A, Context<A>>>,
    deadline: Option<Box<Deadline>>,
    failures: Option<Box<RestartHistory>>,
    /// What the running instance is stopping for.
    request: Option<StopRequest>,
    ended: bool,
}

struct Deadline {
    kind: DeadlineKind,
    timer: Pin<Box<Sleep>>,
}

enum DeadlineKind {
    BackoffOver,
    StartTooSlow,
    /// Half of the time to stop is over. The other half is for the hooks.
    Hurry,
    StopTooSlow,
}

impl<A: Actor<Context = Context<A>>> Task for ActorTask<A> {
    fn run(&mut self) -> Turn {
        let local = Rc::clone(&self.local);
        let cx = &mut task::Context::from_waker(&local.waker);
        let _current = Current::enter(Rc::<LocalCell<A>>::clone(&local));
        let raised = local.control.signals.take();
        let deferred = self.begin_turn(raised, cx);
        if local.is_fenced() {
            self.end(Exit::Killed, &Reason::Moved);
        } else {
            if raised & signals::CONTROL != 0 {
                self.read_control();
            }
            self.poll_deadline(cx);
            self.poll_instance(cx);
        }
        self.end_turn(deferred, cx)
    }

    fn account(&self, time: Duration, profile: &Profile) {
        let LocalCell { cell, control, role, .. } = &*self.local;
        let id = cell.control.id;
        let location = location_of(control);
        profile.add(id, time, || Usage {
            id,
            label: cell.owned_label(),
            shard: match role {
                Role::Activation(fence) => fence.tenancy().map(|tenancy| tenancy.shard),
                _ => None,
            },
            mover: location.is_movable.then(|| Mover(Arc::<Control>::downgrade(control))),
            scheduler: location.index(),
            time: Duration::ZERO,
        });
    }
}

impl<A: Actor<Context = Context<A>>> ActorTask<A> {
    /// Returns the number of deferred replies.
    #[inline]
    fn begin_turn(&self, raised: u8, cx: &mut task::Context<'_>) -> usize {
        let work = &mut *self.local.work.borrow_mut();
        let deferred = work.in_flight.replies.len();
        work.taken = 0;
        work.is_waiting_for_job = false;
        work.may_passivate = raised & signals::PASSIVATE != 0;
        work.has_mail |= raised & signals::MAIL != 0;
        if raised & signals::WOKEN != 0 {
            work.has_actix_mail = true;
            work.in_flight.replies.poll(cx);
        }
        deferred
    }

    #[inline]
    fn end_turn(&mut self, deferred_before: usize, cx: &mut task::Context<'_>) -> Turn {
        let LocalCell { cell, control, work, .. } = &*self.local;
        let work = &mut *work.borrow_mut();
        let awaited = work.in_flight.replies.len();
        work.in_flight.replies.poll(cx);
        let deferred = work.in_flight.replies.len();
        if !self.ended {
            let is_freed = awaited > 0 && deferred == 0 && (work.is_busy || self.request.is_some());
            if mem::take(&mut work.cut_short) || is_freed {
                control.signal(signals::AGAIN);
            }
            if let Some(dispatcher) = &cell.dispatcher {
                if !work.is_busy && !work.is_waiting_for_job {
                    dispatcher.worker_unavailable(control.id);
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

    fn read_control(&mut self) {
        let (phase, request) = self.local.control.read();
        if request == Some(StopRequest::Kill) {
            return self.end(Exit::Killed, &Reason::Moved);
        }
        if self.instance.is_some() {
            self.read_move_and_survey();
        } else {
            match phase {
                Phase::Starting if self.deadline.is_none() => match self.next_scheduler(request) {
                    Some(index) => return self.move_to(index),
                    None => self.create(),
                },
                Phase::Down(exit) if request.is_some() => self.conclude(*exit, false),
                _ if request.is_some() => self.conclude(Exit::Normal, false),
                _ => {}
            }
        }
        if self.instance.is_some() && request.is_some() && self.request.is_none() {
            self.local.work.borrow_mut().stage = Stage::Finishing;
            self.deadline = None;
        }
        self.request = request.filter(|_| self.instance.is_some());
    }

    fn read_move_and_survey(&self) {
        let LocalCell { cell, control, work, .. } = &*self.local;
        let work = &mut *work.borrow_mut();
        work.must_move = control.is_moving();
        if control.take_survey() {
            cell.system.backlog.report_batch(control.id, count_types(&work.batch));
        }
    }

    /// Where the next instance starts, if not here. Detached futures keep it here until they reply.
    fn next_scheduler(&self, request: Option<StopRequest>) -> Option<usize> {
        let control = &self.local.control;
        let next = location_of(control).next_index(control.take_destination());
        next.filter(|_| request.is_none() && self.local.work.borrow().in_flight.replies.len() == 0)
    }

    /// Ends this task, but not the actor.
    fn move_to(&mut self, index: usize) {
        let LocalCell { cell, control, role, work, .. } = &*self.local;
        let gone = Box::new(|| unreachable!("a task that has ended makes no instance"));
        let work = &mut *work.borrow_mut();
        let in_transit = InTransit {
            cell: Arc::clone(cell),
            control: Arc::clone(control),
            role: role.clone(),
            factory: mem::replace(&mut self.factory, gone),
            batch: mem::take(&mut work.batch),
            actix_queue: Some(mem::replace(&mut work.actix_queue, new_actix_queue())),
            failures: self.failures.take(),
        };
        self.ended = true;
        location_of(control).scheduler().actors.fetch_sub(1, Ordering::Relaxed);
        // Whoever raised one before this queues a needless turn, here or there.
        control.signals.raise(signals::CONTROL | signals::MAIL);
        in_transit.send_to(index);
    }

    fn create(&mut self) {
        let actor = match catch_panic(&mut self.factory) {
            Ok(actor) => actor,
            Err(exit) => return self.instance_gone(exit),
        };
        let mut ctx = context::with_address(&self.local.work.borrow().actix_queue);
        // First, so that messages come before what `started` spawns, as they do in actix.
        ctx.spawn(Pump::new(&self.local));
        ctx.spawn(Forever);
        self.instance = Some(ctx.into_future(actor));
    }

    #[inline]
    fn poll_instance(&mut self, cx: &mut task::Context<'_>) {
        let Some(instance) = &mut self.instance else { return };
        match catch_panic(|| Pin::new(&mut *instance).poll(cx)) {
            Ok(Poll::Ready(())) => return self.instance_gone(Exit::Normal),
            Err(exit) => return self.instance_gone(exit),
            Ok(Poll::Pending) => {}
        }
        let (has_pump, is_up, stage) = {
            let work = self.local.work.borrow();
            (work.has_pump, work.is_up, work.stage)
        };
        if !has_pump {
            instance.ctx().spawn(Pump::new(&self.local));
            self.local.control.signal(signals::AGAIN);
        }
        if is_up && stage == Stage::Serving {
            self.deadline = None;
        } else if self.deadline.is_none() {
            self.choose_deadline(stage);
        }
    }

    /// Only an actor that does not start or stop within one turn pays for a timer.
    fn choose_deadline(&mut self, stage: Stage) {
        let is_activation = matches!(self.local.role, Role::Activation(_));
        let is_busy = self.local.work.borrow().is_busy;
        match (stage, self.request) {
            // An activation's callers have deadlines, and its start may replay a long log.
            (Stage::Serving, _) if is_activation => {}
            (Stage::Serving, _) => {
                let timeout = self.local.cell.system.config.start_timeout;
                self.set_deadline(DeadlineKind::StartTooSlow, sleep(timeout));
            }
            (_, Some(StopRequest::Retire | StopRequest::Restart)) if is_busy => {}
            _ => self.set_deadline(DeadlineKind::Hurry, sleep(self.stop_timeout() / 2)),
        }
    }

    fn stop_timeout(&self) -> Duration {
        let own =
            if let Role::Child(child) = &self.local.role { child.stop_timeout() } else { None };
        own.unwrap_or(self.local.cell.system.config.stop_timeout)
    }

    fn set_deadline(&mut self, kind: DeadlineKind, timer: Sleep) {
        self.deadline = Some(Box::new(Deadline { kind, timer: Box::pin(timer) }));
        // The next turn polls it.
        self.local.control.signal(signals::AGAIN);
    }

    #[inline]
    fn poll_deadline(&mut self, cx: &mut task::Context<'_>) {
        let Some(passed) = self.deadline.take_if(|it| it.timer.as_mut().poll(cx).is_ready()) else {
            return;
        };
        match passed.kind {
            DeadlineKind::BackoffOver => self.local.control.signal(signals::CONTROL),
            DeadlineKind::StartTooSlow | DeadlineKind::StopTooSlow => {
                self.instance_gone(Exit::Killed)
            }
            DeadlineKind::Hurry => {
                self.hurry();
                self.set_deadline(DeadlineKind::StopTooSlow, sleep(self.stop_timeout() / 2));
            }
        }
    }

    /// Stops waiting for the work in progress.
    fn hurry(&mut self) {
        let work = &mut *self.local.work.borrow_mut();
        match (&mut self.instance, work.stage) {
            // State that a handler is still changing must not be handed over.
            (_, Stage::Finishing) if self.request == Some(StopRequest::HandOver) => {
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
            drop_catching_panic(instance);
        }
        self.deadline = None;
        self.request = None;
        let work = &mut *self.local.work.borrow_mut();
        let lost = if let Exit::Panicked(_) = exit { Reason::Panicked } else { Reason::Stopped };
        work.in_flight.replies.instance_gone(&lost);
        let had_job = work.is_busy;
        self.local.finish_job(work, *exit != Exit::Normal);
        work.stage = Stage::Serving;
        work.is_waiting_for_job = false;
        work.must_move = false;
        work.in_flight.timing = None;
        if self.local.has_reported.take() {
            self.local.cell.system.sizes.forget(self.local.control.id);
        }
        had_job
    }

    fn instance_gone(&mut self, exit: Exit) {
        let had_job = self.drop_instance(&exit);
        let was_up = mem::take(&mut self.local.work.borrow_mut().is_up);
        let has_served = mem::take(&mut self.local.work.borrow_mut().has_served);
        if exit != Exit::Normal {
            let LocalCell { cell, role, .. } = &*self.local;
            record_failure(&cell.system, role, cell.control.id, cell.label(), &exit);
        } else if !was_up {
            // It stopped itself in `started`, which is no failure to start.
            self.local.control.set_up();
        }
        // Whether an immediate restart could become a loop that uses up no message.
        let may_loop = match (&self.local.role, &exit) {
            (_, Exit::Normal) => !has_served,
            (Role::Worker { .. }, _) => !had_job,
            _ => true,
        };
        self.conclude(exit, may_loop);
    }

    /// Decides what follows, now that no instance runs.
    fn conclude(&mut self, exit: Exit, may_loop: bool) {
        let local = Rc::clone(&self.local);
        let LocalCell { cell, control, role, .. } = &*local;
        self.deadline = None;
        let must_start = matches!(role, Role::Child(_) | Role::Worker { must_start: true });
        if must_start && !control.has_been_up() {
            return self.end(exit, &Reason::Stopped);
        }
        let panicked = matches!(exit, Exit::Panicked(_));
        match (control.conclude(&exit, matches!(role, Role::Child(_))), role) {
            (Some(StopRequest::HandOver | StopRequest::Kill), _) => self.end(exit, &Reason::Moved),
            (Some(StopRequest::Stop | StopRequest::Retire), _) => self.end(exit, &Reason::Stopped),
            (Some(StopRequest::Halt), _) => {}
            (None, Role::Child(child)) => child.report_down(),
            (_, Role::Activation(_))
                if !panicked && !control.is_moving() && cell.mailbox.close_if_empty() =>
            {
                self.end(exit, &Reason::Stopped);
            }
            (None, _) if may_loop => self.back_off(exit),
            (Some(StopRequest::Restart) | None, _) => {
                self.report_restart(&exit);
                control.signal(signals::CONTROL);
            }
        }
    }

    fn report_restart(&self, exit: &Exit) {
        if *exit != Exit::Normal {
            self.local.cell.system.report_outcome(Fate::Restarted, self.local.cell.label(), exit);
        }
    }

    fn back_off(&mut self, exit: Exit) {
        let cell = &self.local.cell;
        let now = Instant::now();
        let failures = self.failures.get_or_insert_default();
        if matches!(self.local.role, Role::Activation(_))
            && !failures.budget.spend(ACTIVATION_INTENSITY, now)
        {
            let actor = cell.label();
            tracing::error!(target: LOG_TARGET, actor, "gave up on an actor that keeps failing");
            cell.system.report_outcome(Fate::GivenUp, cell.label(), &exit);
            let reason = if exit == Exit::Normal { Reason::Stopped } else { Reason::Panicked };
            return self.end(exit, &reason);
        }
        let due = failures.restart_at(RESTART_BACKOFF, now, cell.system.env.random());
        self.report_restart(&exit);
        self.set_deadline(DeadlineKind::BackoffOver, sleep_until(due));
    }

    /// Counts what is left in the queue behind a plain `Addr` as dead letters.
    fn refuse_actix_queue(&self, reason: &Reason) {
        let cx = &mut task::Context::from_waker(task::Waker::noop());
        for _ in 0..ACTIX_LEFTOVERS_MAX {
            let next = self.local.work.borrow_mut().actix_queue.poll_next_unpin(cx);
            let Poll::Ready(Some(envelope)) = next else { return };
            self.local.cell.dead_letter("a message to a plain Addr", reason);
            drop_catching_panic(envelope);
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
        let LocalCell { cell, control, role, work, .. } = &*self.local;
        let batch = mem::take(&mut work.borrow_mut().batch);
        let replies = mem::take(&mut work.borrow_mut().in_flight.replies);
        drop(replies);
        self.refuse_actix_queue(reason);
        match &cell.dispatcher {
            Some(dispatcher) => dispatcher.worker_ended(control.id),
            None => cell.close(batch, reason),
        }
        if let Role::Child(child) = role {
            child.leave();
        }
        location_of(control).scheduler().actors.fetch_sub(1, Ordering::Relaxed);
        control.end(exit);
        // Signals are never taken again, so nothing queues this slot any more.
        control.signals.raise(signals::AGAIN);
    }
}

/// An instance has panicked or was killed. A worker's failure counts as a restart of its pool.
#[cold]
fn record_failure(system: &System, role: &Role, cell_id: u64, actor: &str, exit: &Exit) {
    tracing::warn!(target: LOG_TARGET, actor, "the actor {exit}");
    if matches!(role, Role::Worker { .. })
        && let Some(pool) = system.root.child(cell_id)
    {
        pool.record_restart(exit);
    }
    system.failure_log.lock().record(actor, exit, system.env.now());
}

/// The scheduler has ended, or its simulated node has crashed.
impl<A: Actor<Context = Context<A>>> Drop for ActorTask<A> {
    fn drop(&mut self) {
        self.end(Exit::Killed, &Reason::Stopped);
    }
}
