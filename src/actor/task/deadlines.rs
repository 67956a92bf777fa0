//! Holds an instance to its time to start and to stop, and ends the pause before a restart.

use std::{pin::Pin, task, time::Duration};

use tokio::time::{Sleep, sleep};

use super::ActorTask;
use crate::actor::{
    Exit, StopRequest,
    pump::{Role, Stage},
    signals,
};

pub(super) struct Deadline {
    kind: DeadlineKind,
    timer: Pin<Box<Sleep>>,
}

pub(super) enum DeadlineKind {
    BackoffOver,
    /// Half of the time to stop is over. The other half is for the hooks.
    Hurry,
    /// The time to start or to stop is over.
    TooSlow,
}

impl ActorTask {
    /// Only an actor that does not start or stop within one turn pays for a timer.
    pub(super) fn choose_deadline(&mut self, stage: Stage) {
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

    pub(super) fn set_deadline(&mut self, kind: DeadlineKind, timer: Sleep) {
        self.deadline = Some(Box::new(Deadline { kind, timer: Box::pin(timer) }));
        // The next turn polls it.
        self.local.control.signal(signals::AGAIN);
    }

    #[inline]
    pub(super) fn poll_deadline(&mut self, cx: &mut task::Context<'_>) {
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
}
