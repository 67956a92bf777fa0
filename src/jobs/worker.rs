//! The actor in a queue's pool, and what a handler is given and gives back.

use std::{
    fmt,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
};

use actix::Message;
use bytes::Bytes;
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::sync::oneshot;

use super::{
    Heartbeat, JobId,
    events::{DispatchEvent, EventSender},
    wire::{AttemptOutcome, Grant},
};
use crate::{
    actor::{AsyncActor, AsyncHandler, Ctx, Exit},
    codec::text::shorten,
    pool::explain,
};

/// An error's text travels with its report, and is stored with a dead letter.
const ERROR_BYTES_MAX: usize = 1024;

/// Tells a handler which run of which job this is.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Attempt {
    /// The same in every attempt, also after the job was sent again. Give it to other systems as
    /// the idempotency key.
    pub id: JobId,
    /// One more than the attempts that have failed since the job was enqueued or sent again.
    pub number: u32,
}

impl Attempt {
    /// For calling a handler from a test.
    pub fn new(id: JobId, number: u32) -> Self {
        Self { id, number }
    }
}

/// Why an attempt failed. With `?`, any error becomes one that is retried.
#[derive(Debug, Clone)]
pub struct JobError {
    text: String,
    is_final: bool,
}

impl JobError {
    /// The job is tried again after a delay, if it has attempts left.
    pub fn retryable(cause: impl fmt::Display) -> Self {
        Self { text: shorten(cause.to_string(), ERROR_BYTES_MAX), is_final: false }
    }

    /// Another attempt would not help, so the job becomes a dead letter, or the activity fails, at once.
    pub fn fatal(cause: impl fmt::Display) -> Self {
        Self { is_final: true, ..Self::retryable(cause) }
    }

    /// Its text, and whether it is final.
    pub(crate) fn into_parts(self) -> (String, bool) {
        (self.text, self.is_final)
    }

    pub(crate) fn into_outcome(self) -> AttemptOutcome {
        AttemptOutcome::Failed { error: self.text, is_final: self.is_final }
    }
}

impl AttemptOutcome {
    pub(crate) fn unreadable(cause: String) -> Self {
        Self::Unreadable(shorten(cause, ERROR_BYTES_MAX))
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for JobError {
    fn from(error: E) -> Self {
        Self::retryable(explain(&*error.into()))
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Decodes a job and runs the application's handler.
pub(super) type Run =
    Arc<dyn Fn(Bytes, Attempt, Option<Arc<Heartbeat>>) -> AttemptFuture + Send + Sync>;

/// The same for a task queue.
pub(crate) type RunTask = Arc<dyn Fn(Bytes, Arc<Heartbeat>) -> AttemptFuture + Send + Sync>;

type AttemptFuture = LocalBoxFuture<'static, AttemptOutcome>;

/// Has a worker ask for one job, and run it if there is one.
#[derive(Message)]
#[rtype("()")]
pub(super) struct TakeJob;

#[derive(Clone)]
pub(super) struct Worker {
    pub(super) queue: Arc<str>,
    pub(super) run: Run,
    pub(super) dispatcher: EventSender,
}

impl AsyncActor for Worker {}

impl AsyncHandler<TakeJob> for Worker {
    async fn handle(&mut self, _: TakeJob, _: &mut Ctx<Self>) {
        let (free, assigned) = oneshot::channel();
        let _ = self.dispatcher.send(DispatchEvent::Free(free));
        let Ok(mut assignment) = assigned.await else { return };
        let Grant { id, attempt, .. } = assignment.grant;
        let body = std::mem::take(&mut assignment.grant.body);
        let heartbeat = assignment.heartbeat.take();
        // Decoding runs the application's code too, so a panic in it must cost an attempt.
        let running = AssertUnwindSafe(async {
            (self.run)(body, Attempt::new(id, attempt), heartbeat).await
        });
        let ended = tokio::select! {
            biased;
            _ = &mut assignment.cancelled => return,
            ended = assignment.lease.during(running.catch_unwind()) => ended,
        };
        let Some(ended) = ended else {
            let queue = &*self.queue;
            tracing::warn!(queue, job = %id, "an attempt is dropped, as its claim was not renewed");
            return;
        };
        match ended {
            Ok(outcome) => {
                if let AttemptOutcome::Failed { error: cause, .. } = &outcome {
                    let queue = &*self.queue;
                    tracing::debug!(queue, job = %id, attempt, ?cause, "a job's attempt failed");
                }
                assignment.outcome = outcome;
            }
            Err(panic) => {
                let cause = format!("the handler {}", Exit::from_panic(&*panic));
                assignment.outcome = JobError::retryable(cause).into_outcome();
                drop(assignment);
                // The pool counts and logs it, as it does any job's panic.
                resume_unwind(panic);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;
    use crate::{
        actor::{Async, tests::simulate},
        jobs::{
            events::Assignment,
            leases::{ClaimLease, DEFAULT_LEASE},
            lines::LineId,
            wire::AttemptId,
        },
        pool::{PoolSpec, Pools},
    };

    #[tokio::test(start_paused = true)]
    async fn a_panic_while_the_job_is_decoded_costs_an_attempt() {
        simulate(async |actors| {
            let (dispatcher, mut events) = mpsc::unbounded_channel();
            let run: Run = Arc::new(|_, _, _| panic!("no such variant"));
            let worker = Worker { queue: "mail".into(), run, dispatcher: dispatcher.clone() };
            let spec = PoolSpec::new("mail", move || Async::new(worker.clone()));
            assert!(Pools::new(&actors).spawn(spec).await.unwrap().try_tell(TakeJob).is_ok());

            let Some(DispatchEvent::Free(free)) = events.recv().await else {
                panic!("it asks first")
            };
            let id = JobId::FIRST;
            let (_cancel_on_drop, cancelled) = oneshot::channel();
            let grant = Grant { id, attempt: 1, line: LineId::MAIN, body: Bytes::new() };
            let now = tokio::time::Instant::now();
            let assignment = Assignment {
                attempt: AttemptId(id, 1),
                grant,
                heartbeat: None,
                lease: ClaimLease::new((id.shard(), "mail".into()), DEFAULT_LEASE, now).into(),
                cancelled,
                outcome: AttemptOutcome::Released,
                dispatcher,
            };
            assert!(free.send(assignment).is_ok());
            let Some(DispatchEvent::Ended(_, outcome)) = events.recv().await else {
                panic!("it reports")
            };
            assert!(
                matches!(outcome, AttemptOutcome::Failed { is_final: false, .. }),
                "{outcome:?}"
            );
        })
        .await;
    }

    #[test]
    fn an_error_that_is_its_own_source_is_told_once() {
        #[derive(Debug)]
        struct Circular;

        impl fmt::Display for Circular {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("no route")
            }
        }

        impl std::error::Error for Circular {
            fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
                Some(self)
            }
        }

        assert_eq!(JobError::from(Circular).text, "no route");
    }

    #[test]
    fn an_error_keeps_its_causes_and_is_cut_between_characters() {
        #[derive(Debug, thiserror::Error)]
        #[error("cannot send")]
        struct Outer(#[source] std::io::Error);

        let error = JobError::from(Outer(std::io::Error::other("no route")));
        assert_eq!((&*error.text, error.is_final), ("cannot send: no route", false));
        assert_eq!(
            JobError::from(anyhow::anyhow!("no route").context("cannot send")).text,
            error.text
        );
        assert_eq!(JobError::fatal("€".repeat(1000)).text, "€".repeat(341) + "…");
    }
}
