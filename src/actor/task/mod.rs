//! An actor's task on its scheduler, and one turn of it. It runs the actor's instances, one after
//! another.

mod deadlines;
mod exits;
mod instance;
mod transit;

use std::{
    mem,
    rc::Rc,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use actix::{Actor, Context};

pub(super) use self::transit::launch;
use self::{
    deadlines::Deadline,
    instance::{Instance, TypedInstance},
};
use super::{
    Exit, MoveHandle, Reason, SchedulerUsage, StopRequest,
    cell::count_types,
    control::{Control, Phase},
    current::Current,
    profile::Profile,
    pump::{LocalCell, PumpState, Role, Stage},
    restarts::RestartHistory,
    scheduler::{Task, Turn},
    schedulers::Location,
    signals,
};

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
        work.passivation = raised & (signals::PASSIVATE | signals::EARLY);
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
                    None if let Err(reason) = self.admit() => {
                        return self.end(Exit::Normal, &reason);
                    }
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

    /// Only an activation's first instance can be refused.
    fn admit(&self) -> Result<(), Reason> {
        let is_first =
            || self.failures.is_none() && !self.local.control.lifecycle.lock().has_been_up;
        match &self.local.role {
            Role::Activation(fence) if is_first() => fence.admit(),
            _ => Ok(()),
        }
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
}

fn location_of(control: &Control) -> &Location {
    control.location.as_ref().expect("an actor has a scheduler")
}
