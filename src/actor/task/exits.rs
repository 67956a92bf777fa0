//! Decides what follows an instance that has gone: another one, at once or later, or the actor's end.

use std::{mem, rc::Rc, sync::atomic::Ordering, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{ActorTask, deadlines::DeadlineKind, location_of};
use crate::{
    actor::{
        Backoff, Exit, Reason, RestartOutcome, StopRequest,
        cell::Cell,
        pump::{LocalCell, Role, Stage},
        restarts::Intensity,
        signals,
    },
    env::DeferredFlush,
};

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

impl ActorTask {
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

    pub(super) fn instance_gone(&mut self, exit: Exit) {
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
    pub(super) fn conclude(&mut self, exit: Exit, may_loop: bool) {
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
    pub(super) fn end(&mut self, exit: Exit, reason: &Reason) {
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
