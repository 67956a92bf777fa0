//! What all services of one shard share under one lease.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use super::{
    OwnerId, Timeline, backlog::Backlog, call_records::CallRecords, millis, pressure::SLOWED_MAX,
    read_record, records::ShardClock, replies::ReplyQueue, request_keys::RecentReplies,
    timers::Timers, work_queue::WorkQueue,
};
use crate::{
    actor::{Failure, Reason},
    env::{Env, Moment},
    ids::ShardId,
    placement,
    remote::Remotes,
    shard::{Lease, Releases, Shards, Table},
};

pub(crate) struct ShardRuntime {
    pub(crate) lease: Lease,
    pub(crate) remotes: Remotes,
    pub(crate) releases: Releases,
    pub(super) replies: Arc<ReplyQueue>,
    /// Locked before a submission that has a record, and until that is noted.
    pub(super) call_records: Mutex<CallRecords>,
    pub(super) recent_replies: Mutex<RecentReplies>,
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
    pub(super) backlog: Mutex<Backlog>,
    /// The last submission that has added, removed or parked a message.
    pub(super) messages_moved: AtomicU64,
    /// Cancelled once `backlog` has all that earlier terms left in the inbox.
    pub(super) inbox_counted: CancellationToken,
    pub(super) stalls_changed: Notify,
    /// Shards whose reports of pressure are in use, and so are renewed.
    pub(super) to_ask: WorkQueue<ShardId>,
    pub(super) pressure_eased: Notify,
    pub(super) slowed: Semaphore,
}

impl ShardRuntime {
    pub(super) fn open(
        lease: Lease,
        remotes: Remotes,
        shards: &Shards,
    ) -> Result<Arc<Self>, Failure> {
        let raft_thread = shards.raft_thread().ok_or(Failure::NotDelivered(Reason::Stopped))?;
        let clock: ShardClock = read_record(&lease.state(), Table::Clock, &[])?.unwrap_or_default();
        let call_records = CallRecords::load(&lease.state())?;
        Ok(Arc::new(Self {
            clock_origin: Mutex::new((remotes.actors().env().now(), clock.elapsed)),
            replies: ReplyQueue::start(lease.clone(), &raft_thread),
            lease,
            remotes,
            releases: shards.releases().clone(),
            call_records: Mutex::new(call_records),
            recent_replies: Mutex::default(),
            clock: Mutex::new(clock),
            to_send: WorkQueue::new(),
            to_wake: WorkQueue::new(),
            timers: Default::default(),
            backlog: Mutex::default(),
            messages_moved: AtomicU64::new(0),
            inbox_counted: CancellationToken::new(),
            stalls_changed: Notify::new(),
            to_ask: WorkQueue::new(),
            pressure_eased: Notify::new(),
            slowed: Semaphore::new(SLOWED_MAX),
        }))
    }

    pub(crate) fn env(&self) -> &dyn Env {
        &**self.remotes.actors().env()
    }

    pub(crate) fn shard_count(&self) -> u16 {
        self.remotes.shard_count().expect("a node with a lease has a cluster")
    }

    pub(super) fn shard_of(&self, owner: &OwnerId) -> ShardId {
        placement::shard_of(owner.key.as_bytes(), self.shard_count())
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

    /// Resolves when the store shows all that has been done to messages. A burst of timers need not wait.
    pub(super) async fn settle_messages(&self) -> Result<(), Failure> {
        match self.messages_moved.load(SeqCst) <= self.replies.visible() {
            true => Ok(()),
            false => self.lease.settled().await,
        }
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
