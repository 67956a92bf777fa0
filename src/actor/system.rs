//! What all actors of a node share. [`Actors`](super::Actors) is the public handle to it.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering},
};

use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc::UnboundedSender},
};

use super::{
    Config, CountedBroadcast, DeadLetter, Exit, Failure, LatencyCounts, RestartOutcome, SpawnError,
    WeakRegistry,
    backlog::Backlog,
    control::Control,
    restarts::{FailureLog, Intensity},
    schedulers::{Affinity, Schedulers},
    sizes::ReportedSizes,
    supervisor_state::SupervisorState,
};
use crate::env::SharedEnv;

/// Each with the actor's label and its exit.
pub(crate) type RestartOutcomes = CountedBroadcast<RestartOutcome, (RestartOutcome, String, Exit)>;

pub(super) struct System {
    pub(super) env: SharedEnv,
    pub(super) config: Config,
    pub(super) host_runtime: Handle,
    pub(super) schedulers: Arc<Schedulers>,
    pub(super) root: Arc<SupervisorState>,
    /// The partitioned supervisors of the whole tree.
    pub(super) partitioned: WeakRegistry<SupervisorState>,
    pub(super) next_id: AtomicU64,
    /// Counted by [`Reason::code`](super::Reason::code).
    pub(super) dead_letters: CountedBroadcast<&'static str, DeadLetter>,
    pub(super) restart_outcomes: RestartOutcomes,
    pub(super) failure_log: Mutex<FailureLog>,
    pub(super) backlog: Backlog,
    pub(super) latencies: LatencyCounts,
    pub(super) sizes: ReportedSizes,
    /// Tasks for the supervisors' thread, which drops them at shutdown.
    pub(super) background: UnboundedSender<BoxFuture<'static, ()>>,
    /// Tells that thread to stop everything.
    pub(super) shutdown: Notify,
    /// Resolves when it has ended.
    pub(super) stopped: OnceLock<Shared<BoxFuture<'static, ()>>>,
}

impl System {
    /// A pool or a supervisor has no `affinity`, since it runs on no scheduler.
    pub(super) fn new_control(&self, affinity: Option<Affinity>) -> Arc<Control> {
        let location = affinity.map(|affinity| self.schedulers.location(affinity));
        Control::new(self.next_id.fetch_add(1, Ordering::Relaxed), location)
    }

    pub(super) fn mailbox_capacity(&self, wanted: Option<usize>) -> Result<usize, SpawnError> {
        match wanted {
            Some(0) => Err(SpawnError::Invalid("a mailbox must hold at least one message".into())),
            _ => Ok(wanted.unwrap_or(self.config.mailbox_capacity)),
        }
    }

    pub(super) fn default_intensity(&self) -> Intensity {
        Intensity { max_restarts: self.config.max_restarts, window: self.config.restart_window }
    }

    pub(super) fn dead_letter(&self, target: &str, message_type: &str, failure: Failure) {
        let may_have_run = matches!(failure, Failure::OutcomeUnknown(_));
        let reason = failure.into_reason();
        tracing::debug!(actor = target, message_type, ?reason, "dead letter");
        self.dead_letters.post(reason.code(), || DeadLetter {
            target: target.to_owned(),
            message_type: message_type.to_owned(),
            reason,
            may_have_run,
        });
    }

    pub(super) fn report_outcome(&self, outcome: RestartOutcome, actor: &str, exit: &Exit) {
        self.restart_outcomes.post(outcome, || (outcome, actor.to_owned(), exit.clone()));
    }
}
