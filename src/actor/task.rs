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
    dev::{
        ContextFut,
        channel::{AddressReceiver, channel},
    },
};
use futures_util::StreamExt;
use smallbox::smallbox;
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::{
    Backoff, Exit, MoveHandle, Reason, RestartOutcome, SchedulerUsage, StopRequest, catch_panic,
    cell::{Cell, count_types},
    context,
    control::{Control, Phase},
    current::Current,
    drop_catching_panic,
    message::QueuedMessage,
    profile::Profile,
    pump::{ActixQueue, Forever, LocalCell, Pump, PumpState, Role, Stage},
    restarts::{Intensity, RestartHistory},
    scheduler::{Task, Turn},
    schedulers::Location,
    signals,
};
use crate::env::DeferredFlush;

/// An activation that cannot start gives up after about two seconds, so that its callers hear why
/// before their own deadlines pass.
const ACTIVATION_INTENSITY: Intensity =
    Intensity { max_restarts: 8, window: Duration::from_secs(10) };

/// For activations and workers, which have no supervisor to pace them. The manual gives its values.
const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

/// The manual shows it, and operators filter on it.
const LOG_TARGET: &str = "greenroom::actor::host";

/// actix's own bound on a plain `Addr`'s queue.
const ACTIX_CAPACITY: usize = 16;

/// actix's queue cannot be closed first, so a sender that never rests could keep it from emptying.
const ACTIX_LEFTOVERS_MAX: usize = 1_000_000;

/// Hands an actor to the scheduler that its `control` names.
pub(super) fn launch<A: Actor<Context = Context<A>>>(
    cell: Arc<Cell>,
    control: &Arc<Control>,
    role: Role,
    factory: Box<dyn FnMut() -> A + Send>,
) {
    let index = location_of(control).index();
    let control = Arc::clone(control);
    let actor = InTransit { cell, control, role, batch: VecDeque::new(), failures: None };
    actor.send_to(index, factory, None);
}

fn location_of(control: &Control) -> &Location {
    control.location.as_ref().expect("an actor has a scheduler")
}

/// An actor on its way to a scheduler, without what depends on its type.
struct InTransit {
    cell: Arc<Cell>,
    control: Arc<Control>,
    role: Role,
    batch: VecDeque<QueuedMessage>,
    failures: Option<Box<RestartHistory>>,
}

impl InTransit {
    /// Its signals must be raised, so that nobody queues it before it has a slot. A new actor has
    /// no `actix_queue`, since it is cheaper to allocate that on the scheduler.
    fn send_to<A: Actor<Context = Context<A>>>(
        self,
        index: usize,
        factory: Box<dyn FnMut() -> A + Send>,
        actix_queue: Option<AddressReceiver<A>>,
    ) {
        let control = Arc::clone(&self.control);
        location_of(&control).scheduler_at(index).adopt(Box::new(move |slot| {
            let Self { cell, control, role, batch, failures } = self;
            location_of(&control).set(index, slot);
            let actix_queue = actix_queue.unwrap_or_else(|| channel(ACTIX_CAPACITY).1);
            let local = Rc::new(LocalCell {
                waker: Arc::clone(&control).into(),
                cell,
                control,
                role,
                work: PumpState { batch, has_actix_mail: true, ..PumpState::default() }.into(),
                actix_queue: smallbox!(ActixQueue::new(Some(actix_queue))),
            });
            let instance = TypedInstance { factory, running: None };
            let task = ActorTask {
                local,
                deadline: None,
                failures,
                request: None,
                ended: false,
                instance,
            };
            Box::new(TypedTask(task))
        }));
    }
}

/// The running instance of an actor, if there is one, and the factory of the next. Only this part
/// of a task depends on the actor's type, so all types share the code of the rest.
trait Instance {
    fn is_running(&self) -> bool;

    /// Runs the factory.
    fn create(&mut self, local: &Rc<LocalCell>) -> Result<(), Exit>;

    /// Ready when the instance has ended. Pending if none runs.
    fn poll(&mut self, local: &Rc<LocalCell>, cx: &mut task::Context<'_>) -> Poll<Exit>;

    /// Tells the context to stop, with its hooks.
    fn stop(&mut self);

    /// Drops the instance without hooks.
    fn kill(&mut self);

    /// Drops the next message that was sent to a plain `Addr`. Says whether there was one.
    fn drop_actix_message(&self, local: &LocalCell) -> bool;

    /// Sends the factory and actix's queue along with `actor`.
    fn move_to(&mut self, index: usize, actor: InTransit, local: &LocalCell);
}

struct TypedInstance<A: Actor<Context = Context<A>>> {
    factory: Box<dyn FnMut() -> A + Send>,
    running: Option<ContextFut<A, Context<A>>>,
}

impl<A: Actor<Context = Context<A>>> Instance for TypedInstance<A> {
    fn is_running(&self) -> bool {
        self.running.is_some()
    }

    fn create(&mut self, local: &Rc<LocalCell>) -> Result<(), Exit> {
        let actor = catch_panic(&mut self.factory)?;
        let mut ctx = local.with_actix_queue(|queue| context::with_address(queue));
        // First, so that messages come before what `started` spawns, as they do in actix.
        ctx.spawn(Pump::new(local));
        ctx.spawn(Forever);
        self.running = Some(ctx.into_future(actor));
        Ok(())
    }

    #[inline]
    fn poll(&mut self, local: &Rc<LocalCell>, cx: &mut task::Context<'_>) -> Poll<Exit> {
        let Some(running) = &mut self.running else { return Poll::Pending };
        match catch_panic(|| Pin::new(&mut *running).poll(cx)) {
            Ok(Poll::Ready(())) => return Poll::Ready(Exit::Normal),
            Err(exit) => return Poll::Ready(exit),
            Ok(Poll::Pending) => {}
        }
        if !local.work.borrow().has_pump {
            running.ctx().spawn(Pump::new(local));
            local.control.signal(signals::AGAIN);
        }
        Poll::Pending
    }

    fn stop(&mut self) {
        if let Some(running) = &mut self.running {
            running.ctx().stop();
        }
    }

    fn kill(&mut self) {
        if let Some(mut running) = self.running.take() {
            // Dropping a live context would poll it, and run hooks on what may be broken state.
            running.ctx().terminate();
            drop_catching_panic(running);
        }
    }

    fn drop_actix_message(&self, local: &LocalCell) -> bool {
        let cx = &mut task::Context::from_waker(task::Waker::noop());
        let next = local.with_actix_queue::<A, _>(|queue| queue.poll_next_unpin(cx));
        let Poll::Ready(Some(envelope)) = next else { return false };
        drop_catching_panic(envelope);
        true
    }

    fn move_to(&mut self, index: usize, actor: InTransit, local: &LocalCell) {
        let gone = Box::new(|| unreachable!("a task that has ended makes no instance"));
        actor.send_to(index, mem::replace(&mut self.factory, gone), local.actix_queue().take());
    }
}

struct TypedTask<A: Actor<Context = Context<A>>>(ActorTask<TypedInstance<A>>);

impl<A: Actor<Context = Context<A>>> Task for TypedTask<A> {
    fn run(&mut self) -> Turn {
        ActorTask::run(&mut self.0)
    }

    fn account(&self, time: Duration, profile: &Profile) {
        ActorTask::account(&self.0, time, profile);
    }
}

/// The scheduler has ended, or its simulated node has crashed.
impl<A: Actor<Context = Context<A>>> Drop for TypedTask<A> {
    fn drop(&mut self) {
        ActorTask::end(&mut self.0, Exit::Killed, &Reason::Stopped);
    }
}

struct ActorTask<I: ?Sized = dyn Instance> {
    local: Rc<LocalCell>,
    deadline: Option<Box<Deadline>>,
    failures: Option<Box<RestartHistory>>,
    /// What the running instance is stopping for.
    request: Option<StopRequest>,
    ended: bool,
    instance: I,
}

struct Deadline {
    kind: DeadlineKind,
    timer: Pin<Box<Sleep>>,
}

enum DeadlineKind {
    BackoffOver,
    /// Half of the time to stop is over. The other half is for the hooks.
    Hurry,
    /// The time to start or to stop is over.
    TooSlow,
}

impl ActorTask {
    #[inline]
    fn run(&mut self) -> Turn {
        let local = Rc::clone(&self.local);
        let cx = &mut task::Context::from_waker(&local.waker);
        let _current = Current::enter(Rc::clone(&local));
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
        profile.add(id, time, || SchedulerUsage {
            id,
            label: cell.label.clone(),
            shard: match role {
                Role::Activation(fence) => fence.lease_info().map(|lease_info| lease_info.shard),
                _ => None,
            },
            mover: location.is_movable.then(|| MoveHandle(Arc::<Control>::downgrade(control))),
            scheduler: location.index(),
            time: Duration::ZERO,
        });
    }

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
        if self.instance.is_running() {
            self.read_move_and_survey();
        } else {
            match phase {
                Phase::Starting if self.deadline.is_none() => match self.next_scheduler(request) {
                    Some(index) => return self.move_to(index),
                    None if let Err(exit) = self.instance.create(&self.local) => {
                        self.instance_gone(exit);
                    }
                    None => {}
                },
                Phase::Down(exit) if request.is_some() => self.conclude(*exit, false),
                _ if request.is_some() => self.conclude(Exit::Normal, false),
                _ => {}
            }
        }
        if self.instance.is_running() && request.is_some() && self.request.is_none() {
            self.local.work.borrow_mut().stage = Stage::Finishing;
            self.deadline = None;
        }
        self.request = request.filter(|_| self.instance.is_running());
    }

    fn read_move_and_survey(&self) {
        let LocalCell { cell, control, work, .. } = &*self.local;
        let work = &mut *work.borrow_mut();
        work.must_move = control.is_moving();
        let is_surveyed = mem::take(&mut control.lifecycle.lock().is_surveyed);
        if is_surveyed {
            cell.system.backlog.report_batch(control.id, count_types(&work.batch));
        }
    }

    /// Where the next instance starts, if not here. Detached futures keep it here until they reply.
    fn next_scheduler(&self, request: Option<StopRequest>) -> Option<usize> {
        let control = &self.local.control;
        let wanted = control.lifecycle.lock().destination.take().map(usize::from);
        let next = location_of(control).next_index(wanted);
        next.filter(|_| request.is_none() && self.local.work.borrow().in_flight.replies.len() == 0)
    }

    /// Ends this task, but not the actor.
    fn move_to(&mut self, index: usize) {
        let LocalCell { cell, control, role, work, .. } = &*self.local;
        let actor = InTransit {
            cell: Arc::clone(cell),
            control: Arc::clone(control),
            role: role.clone(),
            batch: mem::take(&mut work.borrow_mut().batch),
            failures: self.failures.take(),
        };
        self.ended = true;
        location_of(control).scheduler().actors.fetch_sub(1, Ordering::Relaxed);
        // Whoever raised one before this queues a needless turn, here or there.
        control.signals.raise(signals::CONTROL | signals::MAIL);
        self.instance.move_to(index, actor, &self.local);
    }

    #[inline]
    fn poll_instance(&mut self, cx: &mut task::Context<'_>) {
        if let Poll::Ready(exit) = self.instance.poll(&self.local, cx) {
            return self.instance_gone(exit);
        }
        let PumpState { is_up, stage, .. } = *self.local.work.borrow();
        if is_up && stage == Stage::Serving {
            self.deadline = None;
        } else if self.deadline.is_none() && self.instance.is_running() {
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
                self.set_deadline(DeadlineKind::TooSlow, sleep(timeout));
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
            DeadlineKind::TooSlow => self.instance_gone(Exit::Killed),
            DeadlineKind::Hurry => {
                self.hurry();
                self.set_deadline(DeadlineKind::TooSlow, sleep(self.stop_timeout() / 2));
            }
        }
    }

    /// Stops waiting for the work in progress.
    fn hurry(&mut self) {
        let work = &mut *self.local.work.borrow_mut();
        match work.stage {
            // State that a handler is still changing must not be handed over.
            Stage::Finishing if self.request == Some(StopRequest::HandOver) => {
                work.stage = Stage::Hurrying;
            }
            Stage::Finishing => {
                work.stage = Stage::Stopping;
                self.instance.stop();
            }
            _ => {}
        }
    }

    /// Says whether a worker had a job.
    fn drop_instance(&mut self, exit: &Exit) -> bool {
        self.instance.kill();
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
        if self.local.control.has_reported_size.swap(false, Ordering::Relaxed) {
            self.local.cell.system.sizes.forget(self.local.control.id);
        }
        had_job
    }

    fn instance_gone(&mut self, exit: Exit) {
        let had_job = self.drop_instance(&exit);
        let was_up = mem::take(&mut self.local.work.borrow_mut().is_up);
        let has_served = mem::take(&mut self.local.work.borrow_mut().has_served);
        if exit != Exit::Normal {
            self.record_failure(&exit);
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
        if must_start && !control.lifecycle.lock().has_been_up {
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
            let cell = &self.local.cell;
            cell.system.report_outcome(RestartOutcome::Restarted, cell.label.as_str(), exit);
        }
    }

    fn back_off(&mut self, exit: Exit) {
        let cell = &self.local.cell;
        let now = Instant::now();
        let failures = self.failures.get_or_insert_default();
        if matches!(self.local.role, Role::Activation(_))
            && !failures.budget.spend(ACTIVATION_INTENSITY, now)
        {
            let actor = cell.label.as_str();
            tracing::error!(target: LOG_TARGET, actor, "gave up on an actor that keeps failing");
            cell.system.report_outcome(RestartOutcome::GivenUp, actor, &exit);
            let reason = if exit == Exit::Normal { Reason::Stopped } else { Reason::Panicked };
            return self.end(exit, &reason);
        }
        let due = failures.restart_at(RESTART_BACKOFF, now, cell.system.env.random());
        self.report_restart(&exit);
        self.set_deadline(DeadlineKind::BackoffOver, sleep_until(due));
    }

    /// An instance has panicked or was killed. A worker's failure counts as a restart of its pool.
    fn record_failure(&self, exit: &Exit) {
        let Cell { system, control, label, .. } = &*self.local.cell;
        tracing::warn!(target: LOG_TARGET, actor = label.as_str(), "the actor {exit}");
        if matches!(self.local.role, Role::Worker { .. })
            && let Some(pool) = system.root.child(control.id)
        {
            pool.record_restart(exit);
        }
        system.failure_log.lock().record(label.as_str(), exit, system.env.now());
    }

    /// Watchers hear last, when the leftovers are refused and the name is free.
    fn end(&mut self, exit: Exit, reason: &Reason) {
        if mem::replace(&mut self.ended, true) {
            return;
        }
        self.drop_instance(&exit);
        // Its last calls must leave before a successor on another node makes its first.
        DeferredFlush::flush();
        let LocalCell { cell, control, role, work, .. } = &*self.local;
        let batch = mem::take(&mut work.borrow_mut().batch);
        let replies = mem::take(&mut work.borrow_mut().in_flight.replies);
        drop(replies);
        for _ in 0..ACTIX_LEFTOVERS_MAX {
            if !self.instance.drop_actix_message(&self.local) {
                break;
            }
            cell.dead_letter("a message to a plain Addr", reason);
        }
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
