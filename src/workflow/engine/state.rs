//! What one step of the workflows' service works on. The files beside this one add its methods.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    census::Census, intake::Intake, kept_runs::KeptRuns, records::Head, turns::Turns,
    waiters::Waiters,
};
use crate::{
    actor::Failure,
    jobs::Partitions,
    runtime::{Timeline, Transaction, millis},
    workflow::{Registry, threads::MachineHandle},
};

/// Every method changes memory and the transaction together. After an error both are dropped.
pub(super) struct Engine<'a> {
    pub(super) transaction: &'a mut Transaction,
    pub(super) registry: &'a Arc<Registry>,
    pub(super) task_queues: &'a mut Partitions,
    /// The workflows whose code is in memory, but for those that are due.
    pub(super) runs: &'a mut KeptRuns,
    pub(super) waiters: &'a mut Waiters,
    pub(super) turns: &'a mut Turns,
    pub(super) intake: &'a mut Intake,
    pub(super) census: &'a mut Census,
    /// Tells this instance of the service from the shard's earlier ones, which may have had other code.
    pub(super) instance: u64,
}

/// One workflow in memory.
pub(super) struct Run {
    pub(super) key: Arc<str>,
    pub(super) head: Head,
    /// The code, as it stands after the whole history.
    pub(super) machine: Option<MachineHandle>,
    /// Its code is to run before this step ends.
    pub(super) is_due: bool,
    /// Its timer may have fired.
    pub(super) is_woken: bool,
    /// Whoever changes the head sets this.
    pub(super) is_changed: bool,
    pub(super) is_deleted: bool,
    /// As last saved.
    pub(super) was_blocked: bool,
    pub(super) had_failed_steps: bool,
    pub(super) open_tasks: Vec<String>,
    /// When its code was last needed. A client that merely waits for it keeps nothing in memory.
    pub(super) used: Instant,
}

impl Run {
    pub(super) fn new(key: Arc<str>, head: Head) -> Box<Self> {
        Box::new(Self {
            key,
            was_blocked: head.blocked.is_some(),
            had_failed_steps: head.has_failed_steps(),
            open_tasks: head.open_tasks(),
            head,
            machine: None,
            is_due: false,
            is_woken: false,
            is_changed: false,
            is_deleted: false,
            used: Instant::now(),
        })
    }
}

impl Engine<'_> {
    /// The cluster's time, in milliseconds.
    pub(super) fn now(&self) -> u64 {
        self.transaction.shard().now(Timeline::Date)
    }

    /// The same, for setting a timer or a deadline.
    pub(super) fn latest_now(&self) -> u64 {
        millis(self.transaction.shard().env().latest_cluster_time())
    }

    pub(super) fn random(&self) -> u64 {
        self.transaction.shard().env().random()
    }

    /// Call it only between two changes that may commit apart.
    pub(super) async fn submit_if_large(&mut self) -> Result<(), Failure> {
        if self.transaction.is_large() {
            self.save_due_runs();
            self.task_queues.save(self.transaction);
            self.transaction.submit().await?;
        }
        Ok(())
    }
}
