//! What a queue's dispatcher is told by partitions, workers and its node.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{
    JobId,
    leases::ClaimLease,
    lines::Backlog,
    wire::{AttemptId, AttemptOutcome, Grant},
};
use crate::ids::ShardId;

pub(super) type EventSender = mpsc::UnboundedSender<DispatchEvent>;

/// Puts a prompt to take a job into the pool's mailbox, and returns whether there was room.
pub(super) type PromptWorker = Box<dyn Fn() -> bool + Send>;

/// The pool's size and one wakeup for each poll bound how many wait.
pub(super) enum DispatchEvent {
    /// With an empty backlog, the partition has revoked an attempt.
    WokenUp(ShardId, Backlog),
    /// With whether several types of job share its workers.
    PoolStarted(PromptWorker, bool),
    /// A worker asks for a job. Dropping the sender leaves it without one.
    Free(oneshot::Sender<Assignment>),
    /// An attempt's own timeout, and that of its silence.
    Limited(AttemptId, Duration, Option<Duration>),
    Beat(AttemptId),
    Ended(AttemptId, AttemptOutcome),
    /// The node is stopping, and goes on when the sender is dropped.
    Leave(oneshot::Sender<()>),
}

/// An attempt on its way to or with a worker. It reports its outcome when it is dropped, which
/// is after the application's code has been.
pub(super) struct Assignment {
    pub(super) attempt: AttemptId,
    pub(super) grant: Grant,
    pub(super) heartbeat: Option<Arc<Heartbeat>>,
    pub(super) lease: Arc<ClaimLease>,
    pub(super) cancelled: oneshot::Receiver<()>,
    pub(super) outcome: AttemptOutcome,
    pub(super) dispatcher: EventSender,
}

impl Drop for Assignment {
    fn drop(&mut self) {
        let outcome = std::mem::replace(&mut self.outcome, AttemptOutcome::Released);
        let _ = self.dispatcher.send(DispatchEvent::Ended(self.attempt, outcome));
    }
}

/// What an attempt of a task and its dispatcher share while it runs.
pub(crate) struct Heartbeat {
    attempt: AttemptId,
    dispatcher: EventSender,
    /// The last heartbeat, and its details until they are sent.
    last: Mutex<(Instant, Option<Bytes>)>,
    is_stopping: AtomicBool,
}

impl Heartbeat {
    pub(super) fn new(attempt: AttemptId, dispatcher: EventSender) -> Self {
        Self {
            attempt,
            dispatcher,
            last: Mutex::new((Instant::now(), None)),
            is_stopping: false.into(),
        }
    }

    pub(crate) fn job(&self) -> JobId {
        self.attempt.0
    }

    /// Gives the attempt a timeout of its own, and perhaps one for its silence. The dispatcher keeps
    /// them, so they hold while its workflow is out of memory or out of reach.
    pub(crate) fn limit(&self, timeout: Duration, silence: Option<Duration>) {
        self.last.lock().0 = Instant::now();
        let _ = self.dispatcher.send(DispatchEvent::Limited(self.attempt, timeout, silence));
    }

    /// The dispatcher hears of it only if it has sent the last, so no flood of these can fill anything.
    pub(crate) fn beat(&self, details: Bytes) {
        let before = std::mem::replace(&mut *self.last.lock(), (Instant::now(), Some(details)));
        if before.1.is_none() {
            let _ = self.dispatcher.send(DispatchEvent::Beat(self.attempt));
        }
    }

    /// Whether the workflow has answered a heartbeat by asking it to stop.
    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    pub(super) fn last_beat(&self) -> Instant {
        self.last.lock().0
    }

    pub(super) fn take_details(&self) -> Option<Bytes> {
        self.last.lock().1.take()
    }
}
