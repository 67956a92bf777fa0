//! How an attempt of an activity ended, and whether another follows.

use crate::{
    jobs::wire::AttemptOutcome,
    workflow::{ErrorKind, WorkflowError, activity::Task, payload::Payload},
};

/// How an attempt ended.
pub(super) enum AttemptEnd {
    Result(Payload),
    Failed(WorkflowError, Retry),
    /// An outside system will say.
    Deferred,
    /// Cut off or never begun, through no fault of its own.
    Released,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Retry {
    Never,
    AfterDelay,
    AtOnce,
}

impl AttemptEnd {
    pub(super) fn failed(error: String, is_final: bool) -> Self {
        Self::Failed(
            WorkflowError::new(error),
            if is_final { Retry::Never } else { Retry::AfterDelay },
        )
    }

    pub(super) fn timed_out(task: &Task, is_silent: bool) -> Self {
        let name = &task.name;
        let policy = &task.policy;
        let error = match policy.heartbeat.filter(|_| is_silent) {
            Some(limit) => {
                let cause = format!("activity {name:?} sent no heartbeat for {limit} ms");
                WorkflowError::of(ErrorKind::Heartbeat, cause)
            }
            None => {
                let limit = policy.attempt_limit();
                let cause = format!("an attempt of activity {name:?} took longer than {limit} ms");
                WorkflowError::of(ErrorKind::StartToClose, cause)
            }
        };
        Self::Failed(error, Retry::AfterDelay)
    }

    pub(super) fn reported(report: AttemptOutcome, task: &Task) -> Self {
        match report {
            AttemptOutcome::Returned(result) => Self::Result(Payload(result)),
            AttemptOutcome::Failed { error, is_final } => Self::failed(error, is_final),
            AttemptOutcome::Oversized(cause) => {
                Self::Failed(WorkflowError::of(ErrorKind::Limit, cause), Retry::Never)
            }
            AttemptOutcome::TimedOut { is_silent } => Self::timed_out(task, is_silent),
            AttemptOutcome::Deferred => Self::Deferred,
            AttemptOutcome::Released | AttemptOutcome::Done | AttemptOutcome::Unreadable(_) => {
                Self::Released
            }
        }
    }
}
