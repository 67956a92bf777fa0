//! What all durable entities of one shard share under one lease: the order of their writes, and
//! the release of replies in that order.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::{
    agenda::Agenda,
    alarms::Alarms,
    records::{Clock, EntityId, Stamp},
};
pub(super) use crate::entity::unreadable;
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    env::{Env, Moment},
    ids::ShardId,
    remote::{Remotes, Responder},
    shard::{Lease, Proposal, Releases, State, Table, Writes},
};

/// How long an entity remembers a request that has become readable in the store.
const VISIBILITY_LAG: Duration = Duration::from_millis(50);

/// Waits for a submission, and for all before it, to commit.
pub(super) enum Waiter {
    Nobody,
    Caller(Responder, Result<Bytes, Reason>),
    Task(oneshot::Sender<()>),
}

impl Waiter {
    fn release(self, is_committed: bool) {
        match (self, is_committed) {
            (Self::Caller(responder, Ok(reply)), true) => responder.reply(reply),
            (Self::Caller(responder, Err(reason)), true) => {
                responder.fail(Failure::NotDelivered(reason))
            }
            (Self::Caller(responder, _), false) => responder.ask_again(),
            (Self::Task(task), true) => _ = task.send(()),
            (Self::Task(_), false) | (Self::Nobody, _) => {}
        }
    }
}

struct Release {
    /// A submission's number and outcome; `None` to wait only for earlier ones.
    commit: Option<(u64, Proposal)>,
    waiter: Waiter,
}

pub(super) struct Ledger {
    pub(super) lease: Lease,
    pub(super) remotes: Remotes,
    pub(super) formats: Releases,
    /// Submissions so far. Held while one is proposed, so that stamps follow the log's order.
    submitted: Mutex<u64>,
    /// Bounded by the lease's bound on proposals, and by callers' windows.
    releases: mpsc::UnboundedSender<Release>,
    released: Arc<AtomicU64>,
    visible: AtomicU64,
    has_submitted: Notify,
    /// The repeats that were recorded under this lease are all in earlier generations than this.
    pub(super) repeats_before: AtomicU64,
    /// As last committed.
    pub(super) clock: Mutex<Clock>,
    /// A moment, and [`Clock::elapsed`] then.
    origin: Mutex<(Moment, u64)>,
    /// Shards for which the outbox has messages.
    pub(super) to_post: Agenda<ShardId>,
    /// Entities with messages in the inbox, or with reminders that are due.
    pub(super) to_wake: Agenda<EntityId>,
    pub(super) alarms: Alarms,
    /// The alarms that go by [`Ledger::elapsed`].
    pub(super) expiries: Alarms,
    /// Counts of messages. They start low, until those of earlier terms have been counted.
    pub(super) in_outbox: AtomicI64,
    pub(super) in_inbox: AtomicI64,
    /// What the `Marks` table has, or is about to have.
    pub(super) marks: Mutex<BTreeMap<ShardId, Stamp>>,
}

pub(super) fn read<R: Record>(
    state: &State,
    table: Table,
    key: &[u8],
) -> Result<Option<R>, Failure> {
    let bytes = state.get(table, key).map_err(unreadable)?;
    bytes.map(|bytes| R::from_record(&bytes)).transpose().map_err(unreadable)
}

impl Ledger {
    pub(super) fn open(lease: Lease, remotes: Remotes, formats: Releases) -> Result<Self, Failure> {
        let clock: Clock = read(&lease.state(), Table::Clock, &[])?.unwrap_or_default();
        let (releases, queue) = mpsc::unbounded_channel();
        let released = Arc::default();
        tokio::spawn(release_in_order(queue, Arc::clone(&released)));
        Ok(Self {
            origin: Mutex::new((remotes.actors().env().now(), clock.elapsed)),
            lease,
            remotes,
            formats,
            submitted: Mutex::new(0),
            releases,
            released,
            visible: AtomicU64::new(0),
            has_submitted: Notify::new(),
            repeats_before: AtomicU64::new(0),
            clock: Mutex::new(clock),
            to_post: Agenda::new(),
            to_wake: Agenda::new(),
            alarms: Alarms::default(),
            expiries: Alarms::default(),
            in_outbox: AtomicI64::new(0),
            in_inbox: AtomicI64::new(0),
            marks: Mutex::default(),
        })
    }

    pub(super) fn env(&self) -> &dyn Env {
        &**self.remotes.actors().env()
    }

    /// The shard's [`Clock::elapsed`] at this moment.
    pub(super) fn elapsed(&self) -> u64 {
        let (moment, elapsed) = *self.origin.lock();
        elapsed + self.env().now().since(moment).as_millis() as u64
    }

    /// Sets the clock back to what the log has, so that it is never far ahead of the next leader's.
    pub(super) fn forget_idle_time(&self) {
        let committed = self.clock.lock().elapsed;
        *self.origin.lock() = (self.env().now(), committed);
    }

    /// Proposes what `writes` gives for its stamp, and returns the submission's number. If that
    /// is refused, a waiting caller is told so.
    pub(super) fn submit(
        &self,
        writes: impl FnOnce(Stamp) -> Writes,
        waiter: Waiter,
    ) -> Result<u64, Reason> {
        let mut submitted = self.submitted.lock();
        let number = *submitted + 1;
        match self.lease.propose(writes(Stamp(self.lease.term().0, number, 0))) {
            Ok(commit) => {
                *submitted = number;
                let _ = self.releases.send(Release { commit: Some((number, commit)), waiter });
                self.has_submitted.notify_one();
                Ok(number)
            }
            Err(reason) => {
                if let Waiter::Caller(responder, _) = waiter {
                    responder.refuse(reason.clone());
                }
                Err(reason)
            }
        }
    }

    /// Releases `waiter`, whose answer rests on the submission `number`, once that has committed.
    pub(super) fn release_after(&self, number: u64, waiter: Waiter) {
        if self.released.load(SeqCst) >= number {
            waiter.release(true);
        } else {
            let _ = self.releases.send(Release { commit: None, waiter });
        }
    }

    /// The last submission that shows in [`Lease::state`].
    pub(super) fn visible(&self) -> u64 {
        self.visible.load(SeqCst)
    }

    pub(super) async fn follow_visibility(&self) -> Infallible {
        loop {
            self.has_submitted.notified().await;
            tokio::time::sleep(VISIBILITY_LAG).await;
            let submitted = *self.submitted.lock();
            if self.lease.settled().await.is_ok() {
                self.visible.store(submitted, SeqCst);
            }
        }
    }
}

/// Runs apart from the entities, so a reply needs no second turn of its entity, and outlives it.
async fn release_in_order(mut queue: mpsc::UnboundedReceiver<Release>, released: Arc<AtomicU64>) {
    let mut all_committed = true;
    while let Some(Release { commit, waiter }) = queue.recv().await {
        let mut last = None;
        if let Some((number, outcome)) = commit {
            all_committed &= outcome.await.is_ok();
            last = all_committed.then_some(number);
        }
        waiter.release(all_committed);
        if let Some(number) = last {
            released.store(number, SeqCst);
        }
    }
}
