//! Numbers a shard's submissions, and releases replies in that order as the submissions commit.
//!
//! This is the one part of the runtime that runs on the Raft thread. It only waits for that thread,
//! and touches no disk. On another thread, each write would cost two more wake-ups.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc, oneshot},
};

use super::WriteStamp;
use crate::{
    actor::{Failure, Reason},
    remote::Responder,
    shard::{Lease, Proposal, Writes},
};

/// How often, while it is written to, a shard finds out what shows in its store by now.
const VISIBILITY_INTERVAL: Duration = Duration::from_millis(50);

/// Waits for a submission, and for all before it, to commit.
pub(crate) enum Waiter {
    Nobody,
    Caller(Responder, Result<Bytes, Reason>),
    Task(oneshot::Sender<()>),
}

impl Waiter {
    fn release(self, is_committed: bool) {
        match (self, is_committed) {
            (Self::Caller(caller, Ok(reply)), true) => caller.reply(reply),
            (Self::Caller(caller, Err(reason)), true) => caller.fail(Failure::NotDelivered(reason)),
            (Self::Caller(caller, _), false) => caller.ask_again(),
            (Self::Task(task), true) => _ = task.send(()),
            (Self::Task(_), false) | (Self::Nobody, _) => {}
        }
    }
}

struct Queued {
    /// A submission's number and outcome; `None` to wait only for earlier ones.
    submission: Option<(u64, Proposal)>,
    waiter: Waiter,
}

#[derive(Default)]
struct Submitted {
    count: u64,
    /// The numbers of those that may not show in the store yet, each with a hash of its one owner.
    owners: VecDeque<(u64, u64)>,
}

pub(super) struct ReplyQueue {
    lease: Lease,
    /// Held while one is proposed, so that stamps follow the log's order.
    submitted: Mutex<Submitted>,
    /// Bounded by the lease's bound on proposals, and by callers' windows.
    queue: mpsc::UnboundedSender<Queued>,
    /// The last submission whose waiter has been released.
    released: Arc<AtomicU64>,
    visible: AtomicU64,
    has_submitted: Notify,
}

impl ReplyQueue {
    pub(super) fn start(lease: Lease, raft_thread: &Handle) -> Arc<Self> {
        let (queue, queued) = mpsc::unbounded_channel();
        let this = Arc::new(Self {
            lease,
            submitted: Mutex::default(),
            queue,
            released: Arc::default(),
            visible: AtomicU64::new(0),
            has_submitted: Notify::new(),
        });
        raft_thread.spawn(release_in_order(queued, this.released.clone()));
        let replies = this.clone();
        raft_thread.spawn(async move { replies.lease.during(replies.follow_visibility()).await });
        this
    }

    /// Proposes what `writes` gives for its stamp, and returns the submission's number. If that
    /// is refused, a waiting caller is told so.
    pub(super) fn submit(
        &self,
        owner: Option<u64>,
        writes: impl FnOnce(WriteStamp) -> Result<Writes, Reason>,
        waiter: Waiter,
    ) -> Result<u64, Reason> {
        let mut submitted = self.submitted.lock();
        let number = submitted.count + 1;
        let writes = writes(WriteStamp(self.lease.term().0, number, 0));
        match writes.and_then(|writes| self.lease.propose(writes)) {
            Ok(proposal) => {
                submitted.count = number;
                submitted.owners.extend(owner.map(|owner| (number, owner)));
                let _ = self.queue.send(Queued { submission: Some((number, proposal)), waiter });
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
            let _ = self.queue.send(Queued { submission: None, waiter });
        }
    }

    /// The last submission that is known to show in [`Lease::state`].
    pub(super) fn visible(&self) -> u64 {
        self.visible.load(SeqCst)
    }

    pub(super) fn next_submission(&self) -> u64 {
        self.submitted.lock().count + 1
    }

    /// Whether [`Lease::state`] shows all that was submitted for the owner with this hash.
    pub(super) fn is_settled_for(&self, owner: u64) -> bool {
        !self.submitted.lock().owners.iter().any(|(_, unsettled)| *unsettled == owner)
    }

    async fn follow_visibility(&self) -> Infallible {
        loop {
            self.has_submitted.notified().await;
            tokio::time::sleep(VISIBILITY_INTERVAL).await;
            let submitted = self.submitted.lock().count;
            if self.lease.settled().await.is_ok() {
                self.visible.store(submitted, SeqCst);
                let owners = &mut self.submitted.lock().owners;
                owners.drain(..owners.partition_point(|(number, _)| *number <= submitted));
            }
        }
    }
}

/// Runs apart from the services, so a reply needs no second turn of its actor, and outlives it.
async fn release_in_order(mut queued: mpsc::UnboundedReceiver<Queued>, released: Arc<AtomicU64>) {
    let mut all_committed = true;
    let mut last = 0;
    while let Some(Queued { submission, waiter }) = queued.recv().await {
        if let Some((number, proposal)) = submission {
            assert_eq!(number, last + 1, "submissions are queued in the log's order");
            last = number;
            all_committed &= proposal.await.is_ok();
        }
        waiter.release(all_committed);
        if all_committed {
            released.store(last, SeqCst);
        }
    }
}
