//! Numbers a shard's submissions, and releases replies in that order as the submissions commit.
//!
//! This is the one part of the runtime that runs on the Raft thread, where the driver calls it. It
//! touches no disk. On another thread, each write would cost two more wake-ups.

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
    sync::{Notify, oneshot},
};

use super::WriteStamp;
use crate::{
    actor::{Failure, Reason},
    remote::Responder,
    shard::{CommitListener, Lease, Writes},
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

/// Replies need no second turn of their actor, and outlive it.
#[derive(Default)]
struct Waiters(Mutex<WaiterQueue>);

#[derive(Default)]
struct WaiterQueue {
    /// Each with the submission that it rests on. Bounded by the lease's bound on proposals, and by
    /// callers' windows.
    waiting: VecDeque<(u64, Waiter)>,
    committed: u64,
    /// This submission and all later ones have an unknown outcome.
    first_failed: Option<u64>,
}

impl WaiterQueue {
    /// Whether the submission has committed, if that is decided.
    fn outcome(&self, number: u64) -> Option<bool> {
        match self.first_failed {
            Some(failed) if number >= failed => Some(false),
            _ => (number <= self.committed).then_some(true),
        }
    }

    fn release_in_order(&mut self) {
        while let Some(is_committed) = self.waiting.front().and_then(|it| self.outcome(it.0)) {
            self.waiting.pop_front().expect("it has a front").1.release(is_committed);
        }
    }
}

impl CommitListener for Waiters {
    fn resolved(&self, number: u64, is_committed: bool) {
        let mut queue = self.0.lock();
        match is_committed {
            true => queue.committed = queue.committed.max(number),
            false => {
                queue.first_failed = Some(queue.first_failed.map_or(number, |it| it.min(number)))
            }
        }
        queue.release_in_order();
    }
}

#[derive(Default)]
struct Submitted {
    count: u64,
    /// Whether the task that follows their visibility has yet to read `count`, and knows that.
    is_announced: bool,
    /// The numbers of those that may not show in the store yet, each with a hash of its one owner.
    owners: VecDeque<(u64, u64)>,
}

pub(super) struct ReplyQueue {
    lease: Lease,
    /// Held while one is proposed, so that stamps follow the log's order.
    submitted: Mutex<Submitted>,
    waiters: Arc<Waiters>,
    visible: AtomicU64,
    has_submitted: Notify,
}

impl ReplyQueue {
    pub(super) fn start(lease: Lease, raft_thread: &Handle) -> Arc<Self> {
        let this = Arc::new(Self {
            lease,
            submitted: Mutex::default(),
            waiters: Arc::default(),
            visible: AtomicU64::new(0),
            has_submitted: Notify::new(),
        });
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
        match writes
            .and_then(|writes| self.lease.propose_numbered(writes, number, self.waiters.clone()))
        {
            Ok(()) => {
                submitted.count = number;
                submitted.owners.extend(owner.map(|owner| (number, owner)));
                self.release_after(number, waiter);
                if !std::mem::replace(&mut submitted.is_announced, true) {
                    self.has_submitted.notify_one();
                }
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
        if matches!(waiter, Waiter::Nobody) {
            return;
        }
        let mut queue = self.waiters.0.lock();
        // Those that rest on earlier submissions may be of the same writer, and leave first.
        let place = match queue.waiting.back() {
            Some((last, _)) if *last > number => queue.waiting.partition_point(|it| it.0 <= number),
            _ => queue.waiting.len(),
        };
        match queue.outcome(number).filter(|_| place == 0) {
            Some(is_committed) => {
                drop(queue);
                waiter.release(is_committed);
            }
            None => queue.waiting.insert(place, (number, waiter)),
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
            let submitted = {
                let mut submitted = self.submitted.lock();
                submitted.is_announced = false;
                submitted.count
            };
            if self.lease.settled().await.is_ok() {
                self.visible.store(submitted, SeqCst);
                let owners = &mut self.submitted.lock().owners;
                owners.drain(..owners.partition_point(|(number, _)| *number <= submitted));
            }
        }
    }
}
