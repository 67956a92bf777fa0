//! The copies of cache shards that a node holds, as leader or as replica, and their share of its
//! memory.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{
    Config,
    config::addressable,
    invalidations::Invalidations,
    shard_copy::ShardCopy,
    wire::{Append, QueryVersion, Refill, RequestRefill},
};
use crate::{
    collections::VecMap,
    ids::{NodeName, ShardId},
    shard::Shards,
    transport::Transport,
};

/// An eviction on demand lets go of a copy after this much: under a millisecond of work. The node's
/// thread may be waiting for it.
const EVICTION_STEP: usize = 64 * 1024;

/// A copy that has moved away is kept this long, in case the news of it is wrong.
const UNUSED_GRACE: Duration = Duration::from_secs(3);

/// A copy, as the shard's actors and its replication tasks share it.
#[derive(Default)]
pub(super) struct SharedCopy {
    pub(super) copy: Mutex<ShardCopy>,
    /// There is something to send to the replicas.
    pub(super) written: watch::Sender<()>,
    /// A replica has answered.
    pub(super) progressed: watch::Sender<()>,
}

pub(super) struct ShardCopies {
    pub(super) shards: Shards,
    pub(super) transport: Transport,
    pub(super) invalidations: Invalidations,
    pub(super) limit: AtomicUsize,
    /// What one shard may hold.
    budget: AtomicUsize,
    pub(super) compresses: AtomicBool,
    /// What an operation takes in a simulation, where no time passes within a handler.
    pub(super) simulated_nanos: AtomicU64,
    by_shard: Mutex<VecMap<ShardId, Arc<SharedCopy>>>,
}

impl ShardCopies {
    pub(super) fn serve(config: &Config, shards: Shards, transport: Transport) -> Arc<Self> {
        let limit = addressable(config.memory_limit);
        let this = Arc::new(Self {
            shards,
            transport,
            invalidations: Invalidations::default(),
            limit: limit.into(),
            budget: limit.into(),
            compresses: config.compression.into(),
            simulated_nanos: 0.into(),
            by_shard: Mutex::default(),
        });
        let copies = this.clone();
        this.transport.handle::<Append, _>(move |_, append| {
            std::future::ready(copies.as_replica(append.shard, |copy, now| {
                copy.append(append, now);
                copy.version
            }))
        });
        let copies = this.clone();
        this.transport.handle::<Refill, _>(move |_, batch| {
            std::future::ready(copies.as_replica(batch.shard, |copy, now| copy.refill(batch, now)))
        });
        let copies = this.clone();
        this.transport.handle::<QueryVersion, _>(move |_, QueryVersion { shard, term }| {
            std::future::ready(copies.as_replica(shard, |copy, now| {
                copy.promise(term, now);
                copy.version
            }))
        });
        let copies = this.clone();
        this.transport.handle::<RequestRefill, _>(
            move |leader, RequestRefill(QueryVersion { shard, term })| {
                let copies = copies.clone();
                async move { copies.refill(shard, term, &leader.name).await.is_some() }
            },
        );
        this
    }

    pub(super) fn get(&self, shard: ShardId) -> Arc<SharedCopy> {
        self.by_shard.lock().entry(shard).or_default().clone()
    }

    pub(super) fn budget(&self) -> usize {
        self.budget.load(Relaxed)
    }

    /// Evicts first, in steps, so that the next write or append need not do it all at once.
    pub(super) fn set_limit(&self, limit: usize) {
        let budget = limit / self.most_shards().unwrap_or(1);
        self.shrink(|_| budget);
        self.limit.store(limit, Relaxed);
        self.budget.store(budget, Relaxed);
    }

    /// Evicts until each copy holds no more than `target` makes of its present bytes.
    pub(super) fn shrink(&self, target: impl Fn(usize) -> usize) {
        for shared in self.all().into_values() {
            let mut bytes = shared.copy.lock().table.bytes();
            let target = target(bytes);
            while bytes > target {
                bytes = bytes.saturating_sub(EVICTION_STEP).max(target);
                self.change(&shared, |copy| copy.evict(bytes, Instant::now()));
            }
        }
    }

    pub(super) fn compresses(&self) -> bool {
        self.compresses.load(Relaxed)
    }

    /// Changes a copy, and if this node leads it, tells replicas and near caches.
    pub(super) fn change<T>(
        &self,
        shared: &SharedCopy,
        change: impl FnOnce(&mut ShardCopy) -> T,
    ) -> T {
        let mut copy = shared.copy.lock();
        let before = copy.version;
        let output = change(&mut copy);
        let is_written = copy.version != before;
        copy.trim_backlog();
        let Some(lead) = &mut copy.lead else { return output };
        let invalidations = std::mem::take(&mut lead.invalidations);
        drop(copy);
        self.invalidations.post(invalidations);
        if is_written {
            shared.written.send_replace(());
        }
        output
    }

    fn as_replica<T>(
        &self,
        shard: ShardId,
        change: impl FnOnce(&mut ShardCopy, Instant) -> T,
    ) -> T {
        let now = Instant::now();
        self.change(&self.get(shard), |copy| {
            let output = change(copy, now);
            self.enforce_budget(copy, now);
            output
        })
    }

    /// Replicas follow their leader's evictions, and evict by themselves only if their limit is
    /// the smaller. The slack is for entries that have expired on the leader and not yet here.
    fn enforce_budget(&self, copy: &mut ShardCopy, now: Instant) {
        let slack = if copy.lead.is_some() { 0 } else { self.budget() / 16 };
        copy.evict(self.budget().saturating_add(slack), now);
    }

    /// Divides the limit by the most shards that any node has, so that all agree on the budget.
    pub(super) fn share_memory(&self) {
        if let Some(shards) = self.most_shards() {
            self.budget.store(self.limit.load(Relaxed) / shards, Relaxed);
        }
    }

    fn most_shards(&self) -> Option<usize> {
        let roster = self.shards.roster()?;
        let mut hosted = VecMap::<&NodeName, usize>::new();
        for node in roster.assignment.iter().flatten() {
            *hosted.entry(node).or_default() += 1;
        }
        hosted.into_values().max()
    }

    /// Frees what has expired or moved away, and lets the budgets follow the placement.
    pub(super) fn maintain(&self) {
        let me = &self.transport.identity().name;
        self.share_memory();
        for (shard, shared) in self.all() {
            self.change(&shared, |copy| {
                let now = Instant::now();
                copy.table.drop_expired(now);
                if let Some(lead) = &mut copy.lead {
                    lead.claims.drop_lapsed(now);
                }
                self.enforce_budget(copy, now);
                let claim = self.shards.directory().claim(shard);
                if claim.is_some_and(|claim| claim.replicas.iter().all(|it| it.node != *me)) {
                    copy.drop_if_unused(UNUSED_GRACE, now);
                }
            });
        }
    }

    pub(super) fn all(&self) -> VecMap<ShardId, Arc<SharedCopy>> {
        self.by_shard.lock().clone()
    }
}
