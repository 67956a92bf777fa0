//! All of a node's copies, and their share of its memory.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{
    Config, Status,
    copy::ShardCopy,
    wire::{Append, Fetch, Inquire, Refill},
};
use crate::{
    ids::{NodeName, ShardId},
    shard::Shards,
    transport::Transport,
};

/// How often expired entries are freed, and budgets follow the placement.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A copy that has moved away is kept this long, in case the news of it is wrong.
const UNUSED_GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Cell {
    pub(super) copy: Mutex<ShardCopy>,
    /// There is something to send to the replicas.
    pub(super) written: watch::Sender<()>,
    /// A replica has answered.
    pub(super) heard: watch::Sender<()>,
}

pub(crate) struct Copies {
    pub(super) shards: Shards,
    pub(super) transport: Transport,
    limit: usize,
    /// What one shard may hold.
    budget: AtomicUsize,
    cells: Mutex<BTreeMap<ShardId, Arc<Cell>>>,
}

impl Copies {
    pub(crate) fn serve(config: &Config, shards: Shards, transport: Transport) -> Arc<Self> {
        let limit = usize::try_from(config.memory_limit).unwrap_or(usize::MAX);
        let this = Arc::new(Self {
            shards,
            transport,
            limit,
            budget: limit.into(),
            cells: Mutex::default(),
        });
        let copies = this.clone();
        this.transport.handle::<Append, _>(move |_, append| {
            std::future::ready(copies.as_replica(append.shard, |copy, now| {
                copy.append(append, now);
                copy.version
            }))
        });
        let copies = this.clone();
        this.transport.handle::<Refill, _>(move |_, part| {
            std::future::ready(copies.as_replica(part.shard, |copy, now| copy.refill(part, now)))
        });
        let copies = this.clone();
        this.transport.handle::<Inquire, _>(move |_, Inquire { shard, term }| {
            std::future::ready(copies.as_replica(shard, |copy, now| {
                copy.promise(term, now);
                copy.version
            }))
        });
        let copies = this.clone();
        this.transport.handle::<Fetch, _>(move |leader, Fetch(Inquire { shard, term })| {
            let copies = copies.clone();
            async move { copies.refill(shard, term, &leader.name).await.is_some() }
        });
        this
    }

    pub(super) fn cell(&self, shard: ShardId) -> Arc<Cell> {
        self.cells.lock().entry(shard).or_default().clone()
    }

    pub(super) fn budget(&self) -> usize {
        self.budget.load(Relaxed)
    }

    fn as_replica<T>(
        &self,
        shard: ShardId,
        change: impl FnOnce(&mut ShardCopy, Instant) -> T,
    ) -> T {
        let (cell, now) = (self.cell(shard), Instant::now());
        let mut copy = cell.copy.lock();
        let output = change(&mut copy, now);
        self.enforce_budget(&mut copy, now);
        output
    }

    /// Replicas follow their leader's evictions, and evict by themselves only if their limit is
    /// the smaller. The slack is for entries that have expired on the leader and not yet here.
    fn enforce_budget(&self, copy: &mut ShardCopy, now: Instant) {
        let slack = if copy.lead.is_some() { 0 } else { self.budget() / 16 };
        copy.evict(self.budget().saturating_add(slack), now);
    }

    /// Divides the limit by the most shards that any node has, so that all agree on the budget.
    pub(super) fn share_memory(&self) {
        let mut hosted = BTreeMap::<&NodeName, usize>::new();
        let Some(roster) = self.shards.roster() else { return };
        for node in roster.assignment.iter().flatten() {
            *hosted.entry(node).or_default() += 1;
        }
        self.budget.store(self.limit / hosted.into_values().max().unwrap_or(1), Relaxed);
    }

    pub(crate) async fn run(&self) -> Infallible {
        let me = &self.transport.identity().name;
        loop {
            sleep(UPKEEP_INTERVAL).await;
            self.share_memory();
            for (shard, cell) in self.all() {
                let (mut copy, now) = (cell.copy.lock(), Instant::now());
                copy.table.drop_expired(now);
                self.enforce_budget(&mut copy, now);
                let claim = self.shards.directory().claim(shard);
                if claim.is_some_and(|claim| claim.replicas.iter().all(|it| it.node != *me)) {
                    copy.drop_if_unused(UNUSED_GRACE, now);
                }
            }
        }
    }

    fn all(&self) -> BTreeMap<ShardId, Arc<Cell>> {
        self.cells.lock().clone()
    }

    pub(crate) fn status(&self) -> Status {
        let mut status = Status::default();
        for cell in self.all().into_values() {
            let copy = cell.copy.lock();
            status.entries += copy.table.len();
            status.bytes += copy.table.bytes();
            status.evictions += copy.evictions;
        }
        status
    }
}
