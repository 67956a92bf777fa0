//! What all services of one shard share under one lease.

use std::sync::{
    Arc,
    atomic::{AtomicI64, AtomicU64},
};

use parking_lot::Mutex;

use super::{
    OwnerId, Timeline, millis, read_record, records::ShardClock, replies::ReplyQueue,
    timers::Timers, work_queue::WorkQueue,
};
use crate::{
    actor::{Failure, Reason},
    env::{Env, Moment},
    ids::ShardId,
    remote::Remotes,
    shard::{Lease, Releases, Shards, Table},
};

/// Messages that may wait in a shard's outbox before callers' commands that send are refused, and
/// in its inbox before other shards must keep theirs.
pub(crate) const BACKLOG_MAX: i64 = 100_000;

/// Messages and timers may fill the outbox further than callers may. With the same bound, two full
/// shards that write to each other would both wait for ever.
pub(crate) const BACKGROUND_BACKLOG_MAX: i64 = 10 * BACKLOG_MAX;

pub(crate) struct ShardRuntime {
    pub(crate) lease: Lease,
    pub(crate) remotes: Remotes,
    pub(crate) releases: Releases,
    pub(super) replies: Arc<ReplyQueue>,
    /// The repeats that were recorded under this lease are all in earlier generations than this.
    pub(super) repeats_before: AtomicU64,
    /// As last committed.
    pub(super) clock: Mutex<ShardClock>,
    /// A moment, and [`ShardClock::elapsed`] then.
    clock_origin: Mutex<(Moment, u64)>,
    /// Shards for which the outbox has messages.
    pub(super) to_send: WorkQueue<ShardId>,
    /// Owners with messages in the inbox, or with timers that are due.
    pub(super) to_wake: WorkQueue<OwnerId>,
    /// By [`Timeline`].
    timers: [Timers; 2],
    /// Counts of messages. They start low, until those of earlier terms have been counted.
    pub(super) in_outbox: AtomicI64,
    pub(super) in_inbox: AtomicI64,
}

impl ShardRuntime {
    pub(super) fn open(
        lease: Lease,
        remotes: Remotes,
        shards: &Shards,
    ) -> Result<Arc<Self>, Failure> {
        let raft_thread = shards.raft_thread().ok_or(Failure::NotDelivered(Reason::Stopped))?;
        let clock: ShardClock = read_record(&lease.state(), Table::Clock, &[])?.unwrap_or_default();
        Ok(Arc::new(Self {
            clock_origin: Mutex::new((remotes.actors().env().now(), clock.elapsed)),
            replies: ReplyQueue::start(lease.clone(), &raft_thread),
            lease,
            remotes,
            releases: shards.releases().clone(),
            repeats_before: AtomicU64::new(0),
            clock: Mutex::new(clock),
            to_send: WorkQueue::new(),
            to_wake: WorkQueue::new(),
            timers: Default::default(),
            in_outbox: AtomicI64::new(0),
            in_inbox: AtomicI64::new(0),
        }))
    }

    pub(crate) fn env(&self) -> &dyn Env {
        &**self.remotes.actors().env()
    }

    pub(crate) fn shard_count(&self) -> u16 {
        self.remotes.shard_count().expect("a node with a lease has a cluster")
    }

    /// In milliseconds.
    pub(crate) fn now(&self, timeline: Timeline) -> u64 {
        match timeline {
            Timeline::Date => millis(self.env().cluster_time()),
            Timeline::Elapsed => {
                let (moment, elapsed) = *self.clock_origin.lock();
                elapsed + self.env().now().since(moment).as_millis() as u64
            }
        }
    }

    /// Sets the clock back to what the log has, so that it is never far ahead of the next leader's.
    pub(super) fn forget_idle_time(&self) {
        let committed = self.clock.lock().elapsed;
        *self.clock_origin.lock() = (self.env().now(), committed);
    }

    /// Has the owner woken soon, as if one of its timers were due.
    pub(crate) fn wake(&self, owner: OwnerId) {
        self.to_wake.push(owner);
    }

    pub(super) fn timers(&self, timeline: Timeline) -> &Timers {
        &self.timers[timeline as usize]
    }

    pub(super) async fn fire_timers(&self, timeline: Timeline) -> Result<(), Failure> {
        let now = || self.now(timeline);
        self.timers(timeline).fire(&self.lease, timeline.table(), now, &self.to_wake).await
    }
}
