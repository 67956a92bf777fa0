//! What one step of the workflows' service works on. The files beside this one add its methods.

use std::{collections::BTreeMap, rc::Rc, sync::Arc};

use tokio::time::Instant;

use super::{records::Head, waiters::Waiters};
use crate::{
    actor::Failure,
    jobs::Partitions,
    runtime::{Timeline, Transaction, millis},
    workflow::{
        Registry,
        machine::{Machine, Sandbox},
    },
};

/// Every method changes memory and the transaction together. After an error both are dropped.
pub(super) struct Engine<'a> {
    pub(super) transaction: &'a mut Transaction,
    pub(super) registry: &'a Arc<Registry>,
    pub(super) task_queues: &'a mut Partitions,
    /// The workflows whose code is in memory.
    pub(super) runs: &'a mut BTreeMap<Arc<str>, Box<Run>>,
    pub(super) waiters: &'a mut Waiters,
    pub(super) sandbox: &'a Rc<Sandbox>,
    /// Tells this instance of the service from the shard's earlier ones, which may have had other code.
    pub(super) instance: u64,
}

/// One workflow in memory.
pub(super) struct Run {
    pub(super) key: Arc<str>,
    pub(super) head: Head,
    /// The code, as it stands after the whole history.
    pub(super) machine: Option<Machine>,
    /// Whoever changes the head sets this.
    pub(super) is_changed: bool,
    pub(super) is_deleted: bool,
    /// As last saved.
    pub(super) was_blocked: bool,
    /// When its code was last needed. A client that merely waits for it keeps nothing in memory.
    pub(super) used: Instant,
}

impl Run {
    pub(super) fn new(key: Arc<str>, head: Head) -> Box<Self> {
        Box::new(Self {
            key,
            was_blocked: head.blocked.is_some(),
            head,
            machine: None,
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
            self.task_queues.save(self.transaction);
            self.transaction.submit().await?;
        }
        Ok(())
    }
}
