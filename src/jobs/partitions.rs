//! All partitions that one service keeps on one shard: the job queues', or the task queues'.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};

use super::{
    JobId, LostAttempt, Partition, QueueSettings,
    leases::Leases,
    lines::Backlog,
    wakeups::Wakeup,
    wire::{PollReply, WorkerNode, WorkerPoll},
    worker_nodes::WorkerNodes,
};
use crate::{actor::Failure, collections::VecMap, runtime::Transaction};

/// How long a partition whose data cannot be read is left alone, but for calls.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// What a service needs to keep the partitions of some queues.
#[derive(Clone)]
pub(crate) struct PartitionsFactory {
    pub(super) queues: Arc<[Arc<QueueSettings>]>,
    pub(super) leases: Arc<Leases>,
    pub(super) nodes: watch::Receiver<Arc<WorkerNodes>>,
    /// Each partition has at most one for each node under way, and one for each revoked attempt.
    pub(super) wakeups: mpsc::UnboundedSender<OutgoingWakeup>,
}

/// The nodes that a wakeup did not reach, each with its partition's name.
type Unreached = Arc<Mutex<Vec<(Arc<str>, WorkerNode)>>>;

pub(super) struct OutgoingWakeup {
    pub(super) wakeup: Wakeup,
    partition: Arc<str>,
    node: WorkerNode,
    unreached: Unreached,
}

impl OutgoingWakeup {
    /// Its partition sends another at its next tick.
    pub(super) fn report_failure(self) {
        self.unreached.lock().push((self.partition, self.node));
    }
}

/// Every method changes memory and the transaction together. After a rollback, load them again.
pub(crate) struct Partitions {
    factory: PartitionsFactory,
    /// As the partitions last saw them.
    nodes: Arc<WorkerNodes>,
    /// By [partition name](QueueSettings::partition_name).
    by_name: VecMap<Arc<str>, LazyPartition>,
    last_loaded: Option<Arc<str>>,
    unreached: Unreached,
}

struct LazyPartition {
    settings: Arc<QueueSettings>,
    leases: Arc<Leases>,
    /// When its service started. Reading it again after a rollback prolongs no lease.
    opened: Instant,
    /// `None` until it is read, and again after a rollback.
    partition: Option<Partition>,
    rests_until: Option<Instant>,
}

impl LazyPartition {
    fn load(&mut self, transaction: &Transaction) -> Result<&mut Partition, Failure> {
        Ok(match &mut self.partition {
            Some(partition) => partition,
            unread => {
                let settings = self.settings.clone();
                let expiries =
                    self.leases.expiries((transaction.lease().shard(), settings.name.clone()));
                unread.insert(Partition::load(transaction, settings, expiries, self.opened)?)
            }
        })
    }
}

impl Partitions {
    pub(crate) fn new(factory: &PartitionsFactory) -> Self {
        let lazy = |it: &Arc<QueueSettings>| {
            let lazy = LazyPartition {
                settings: it.clone(),
                leases: factory.leases.clone(),
                opened: Instant::now(),
                partition: None,
                rests_until: None,
            };
            (it.partition_name().clone(), lazy)
        };
        Self {
            factory: factory.clone(),
            nodes: factory.nodes.borrow().clone(),
            by_name: factory.queues.iter().map(lazy).collect(),
            last_loaded: None,
            unreached: Unreached::default(),
        }
    }

    /// `None` if this node has no such queue.
    pub(super) fn load(
        &mut self,
        name: &Arc<str>,
        transaction: &Transaction,
    ) -> Option<Result<&mut Partition, Failure>> {
        self.last_loaded = Some(name.clone());
        Some(self.by_name.get_mut(name)?.load(transaction))
    }

    /// For a service whose steps each change one partition, so that a failure costs no other its leases.
    pub(super) fn unload_last(&mut self) {
        if let Some(lazy) = self.last_loaded.take().and_then(|name| self.by_name.get_mut(&name)) {
            lazy.partition = None;
        }
    }

    pub(crate) fn reload_all(&mut self, transaction: &Transaction) -> Result<(), Failure> {
        self.by_name.values_mut().try_for_each(|lazy| {
            lazy.partition = None;
            lazy.load(transaction).map(drop)
        })
    }

    /// It must have been loaded.
    pub(crate) fn get(&mut self, name: &str) -> Option<&mut Partition> {
        self.by_name.get_mut(name)?.partition.as_mut()
    }

    /// Those that are loaded.
    pub(crate) fn all(&mut self) -> impl Iterator<Item = &mut Partition> {
        self.by_name.values_mut().flat_map(|lazy| &mut lazy.partition)
    }

    pub(crate) fn is_claimed(&self, name: &str, id: JobId) -> bool {
        let partition = self.by_name.get(name).and_then(|lazy| lazy.partition.as_ref());
        partition.is_some_and(|it| it.claim_of(id).is_some())
    }

    /// Call it before every submission.
    pub(crate) fn save(&mut self, transaction: &mut Transaction) {
        self.all().for_each(|partition| partition.save(transaction));
    }

    /// Follows [`Partition::begin_poll`], once the ended attempts have been recorded.
    pub(crate) fn finish_poll(
        &mut self,
        transaction: &mut Transaction,
        poll: WorkerPoll,
    ) -> Result<PollReply, Failure> {
        let nodes = self.factory.nodes.borrow().clone();
        let partition = self.get(&poll.queue).expect("the poll has begun");
        partition.finish_poll(transaction, &nodes, poll)
    }

    /// The service must end its claim.
    pub(crate) fn next_lost(&mut self) -> Option<LostAttempt> {
        let nodes = self.current_nodes();
        self.all().find_map(|partition| partition.next_lost(&nodes))
    }

    /// Releases delayed jobs and wakes up nodes, and says when to call it again. Each partition has
    /// an entry of its own, so one that cannot be read holds up no other.
    pub(crate) async fn tick(
        &mut self,
        transaction: &mut Transaction,
    ) -> Result<Option<Instant>, Failure> {
        let nodes = self.current_nodes();
        let unreached = std::mem::take(&mut *self.unreached.lock());
        for (name, node) in unreached {
            if let Some(partition) = self.get(&name) {
                partition.wakeups.told(&node, Backlog::new());
            }
        }
        self.save(transaction);
        transaction.submit().await?;
        let mut next = None;
        for (name, lazy) in &mut self.by_name {
            let now = Instant::now();
            if lazy.rests_until.is_some_and(|until| until > now) {
                next = next.into_iter().chain(lazy.rests_until).min();
                continue;
            }
            // Both stay as they are if this partition fails.
            self.last_loaded = Some(name.clone());
            lazy.rests_until = Some(now + REST_AFTER_FAILURE);
            let partition = lazy.load(transaction)?;
            let next_delayed = partition.release_due(transaction)?.map(|wait| now + wait);
            partition.save(transaction);
            transaction.submit().await?;
            for (node, backlog) in partition.due_wakeups(&nodes, now) {
                let queue = partition.settings.name.clone();
                let shard = transaction.lease().shard();
                let wakeup = Wakeup { to: node.name.clone(), queue, shard, backlog };
                let unreached = self.unreached.clone();
                let outgoing = OutgoingWakeup { wakeup, partition: name.clone(), node, unreached };
                let _ = self.factory.wakeups.send(outgoing);
            }
            let next_expiry = partition.first_expiry(&nodes, now).map(|(at, ..)| at);
            let times = [next, next_delayed, next_expiry, partition.wakeups.wake_at(now)];
            next = times.into_iter().flatten().min();
            lazy.rests_until = None;
        }
        Ok(next)
    }

    fn current_nodes(&mut self) -> Arc<WorkerNodes> {
        let nodes = self.factory.nodes.borrow().clone();
        if !Arc::ptr_eq(&nodes, &self.nodes) {
            self.nodes = nodes.clone();
            self.all().for_each(|partition| partition.forget_gone(&nodes));
        }
        nodes
    }
}
