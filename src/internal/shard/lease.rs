//! A node's right to serve one shard in one term, and its only way to that shard's data.
//!
//! Any thread may use a lease. The driver extends and ends it, and its task moves it through its
//! phases. It never goes back to an earlier phase, and once it is over it is never held again.

use std::{
    panic::AssertUnwindSafe,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    layout::Slot,
    state::{State, Writes},
    uncommitted::{BusyLeases, Uncommitted},
};
use crate::{
    actor::{Failure, Fence, LeaseInfo, Reason},
    env::{Moment, SharedEnv},
    ids::{NodeName, ShardId, Term},
    remote::AdmissionGate,
    storage::{Cause, Store},
};

/// A proposal must fit in one message to a replica, with room to spare.
const PROPOSAL_BYTES_MAX: usize = 8 * 1024 * 1024;

/// Counted for each proposal beside its bytes, so that empty ones are bounded too.
pub(super) const PROPOSAL_OVERHEAD: usize = 128;

#[derive(Clone)]
pub(crate) struct Lease(Arc<Inner>);

struct Inner {
    shard: ShardId,
    term: Term,
    slot: Slot,
    first_replicas: Vec<NodeName>,
    /// A [`Moment`], or 0 once anyone has seen the lease over, so that it cannot come back.
    until: AtomicU64,
    /// A [`Phase`]. It stays as it was when the lease ends.
    phase: AtomicU8,
    /// A [`Moment`]: the end of a backup's hold.
    held_until: AtomicU64,
    /// The weight of its proposals that have not committed.
    uncommitted: Uncommitted,
    ended: CancellationToken,
    context: LeaseContext,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Phase {
    Opening,
    Serving,
    HandingOver,
}

/// What all of a node's leases share.
#[derive(Clone)]
pub(super) struct LeaseContext {
    pub(super) env: SharedEnv,
    pub(super) store: Arc<dyn Store>,
    pub(super) driver: mpsc::UnboundedSender<LeaseRequest>,
    pub(super) busy_leases: BusyLeases,
}

/// From a lease to the driver, which heeds it only while it leads `shard` in `term`.
pub(super) struct LeaseRequest {
    pub(super) shard: ShardId,
    pub(super) term: Term,
    pub(super) action: LeaseAction,
}

impl LeaseRequest {
    pub(super) fn bytes(&self) -> usize {
        match &self.action {
            LeaseAction::Propose { writes, .. } => writes.bytes(),
            _ => 0,
        }
    }
}

pub(super) enum LeaseAction {
    Propose {
        writes: Writes,
        reply: ProposalReply,
    },
    /// Replies when all earlier proposals show in the store's views.
    Settle {
        reply: ProposalReply,
    },
    /// The layers above serve the shard.
    Opened,
    /// They have stopped. If `transfer`, the successor has all that they gave it.
    Release {
        transfer: bool,
    },
}

/// Hears what becomes of a lease's proposals, which it has numbered in their order. It is called on
/// the Raft thread, where that costs no wake-up.
pub(crate) trait CommitListener: Send + Sync {
    fn resolved(&self, number: u64, is_committed: bool);
}

/// Tells a proposer what became of its writes. If it is dropped, that is unknown.
pub(super) enum ProposalReply {
    Channel(oneshot::Sender<Result<(), Failure>>),
    Listener(ListenerCall),
}

pub(super) struct ListenerCall {
    listener: Arc<dyn CommitListener>,
    number: u64,
    is_committed: bool,
}

impl ProposalReply {
    pub(super) fn send(self, outcome: Result<(), Failure>) {
        match self {
            Self::Channel(proposer) => drop(proposer.send(outcome)),
            Self::Listener(mut call) => call.is_committed = outcome.is_ok(),
        }
    }
}

impl Drop for ListenerCall {
    fn drop(&mut self) {
        self.listener.resolved(self.number, self.is_committed);
    }
}

impl Lease {
    pub(super) fn new(
        context: LeaseContext,
        shard: ShardId,
        term: Term,
        slot: Slot,
        first_replicas: Vec<NodeName>,
        until: Moment,
    ) -> Self {
        Self(Arc::new(Inner {
            shard,
            term,
            slot,
            first_replicas,
            until: AtomicU64::new(until.0),
            phase: AtomicU8::new(Phase::Opening as u8),
            held_until: AtomicU64::new(0),
            uncommitted: Uncommitted::new(context.busy_leases.clone()),
            ended: CancellationToken::new(),
            context,
        }))
    }

    pub(crate) fn shard(&self) -> ShardId {
        self.0.shard
    }

    pub(crate) fn term(&self) -> Term {
        self.0.term
    }

    /// The other nodes that had a replica when the lease began.
    pub(crate) fn first_replicas(&self) -> &[NodeName] {
        &self.0.first_replicas
    }

    /// Whether, at this instant, no other node can hold the shard's lease, and the store is sound.
    /// So a call whose read has failed is sent on to the next leader, whichever layer it is in.
    pub(crate) fn is_held(&self) -> bool {
        let now = self.0.context.env.now().0;
        let lapse = |until| (now >= until || self.has_store_failed()).then_some(0);
        self.0.until.fetch_update(SeqCst, SeqCst, lapse).is_err()
    }

    /// Whether the shard takes callers' messages.
    pub(crate) fn is_serving(&self) -> bool {
        self.is_in(Phase::Serving) && self.is_held()
    }

    /// Whether a backup is taking its cut. Meanwhile no message may be sent to another shard or
    /// trimmed from the outbox, so that the cut loses and repeats none.
    pub(crate) fn is_on_hold(&self) -> bool {
        self.0.context.env.now().0 < self.0.held_until.load(SeqCst)
    }

    pub(crate) async fn ended(&self) {
        self.0.ended.cancelled().await;
    }

    /// Runs `work` for as long as the lease lasts.
    pub(crate) async fn during<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.ended() => None,
            output = work => Some(output),
        }
    }

    /// Runs `work` in a task of the lease thread, for as long as the lease lasts. A panic in it ends
    /// the lease, since the shard would otherwise be served without that work.
    pub(crate) fn spawn(&self, work: LocalBoxFuture<'static, ()>) {
        let lease = self.clone();
        tokio::task::spawn_local(async move {
            if let Some(Err(_)) = lease.during(AssertUnwindSafe(work).catch_unwind()).await {
                lease.end();
            }
        });
    }

    /// The shard's data as it is on disk. Await [`Lease::settled`] first to see every proposal.
    ///
    /// After the lease has ended, this node's replica may be deleted, replaced, or have a successor's
    /// writes. So every read of a state that is taken after that fails.
    pub(crate) fn state(&self) -> State {
        let store = &self.0.context.store;
        let mut view = store.view();
        // Checked after the view was taken, so a view that passes is from the time of the lease.
        if !self.is_held() {
            view = Arc::new(store.failure().error(Cause::LeaseOver));
        }
        State::new(view, self.0.slot)
    }

    /// Appends `writes` to the shard's log, in the order of these calls. The future resolves when
    /// they are on a majority's disks. Once one such future fails, all later ones do.
    pub(crate) fn propose(&self, writes: Writes) -> Result<Proposal, Reason> {
        self.take_room(&writes)?;
        Ok(self.request(|reply| LeaseAction::Propose { writes, reply }))
    }

    /// Like [`Lease::propose`], but tells `listener`, maybe before it returns.
    pub(crate) fn propose_numbered(
        &self,
        writes: Writes,
        number: u64,
        listener: Arc<dyn CommitListener>,
    ) -> Result<(), Reason> {
        self.take_room(&writes)?;
        let reply = ProposalReply::Listener(ListenerCall { listener, number, is_committed: false });
        self.ask_driver(LeaseAction::Propose { writes, reply });
        Ok(())
    }

    fn take_room(&self, writes: &Writes) -> Result<(), Reason> {
        let weight = writes.bytes() + PROPOSAL_OVERHEAD;
        if weight > PROPOSAL_BYTES_MAX {
            return Err(Reason::TooLarge);
        }
        if self.0.uncommitted.try_add(weight) { Ok(()) } else { Err(Reason::MailboxFull) }
    }

    /// Proposes `writes` and waits for them.
    pub(crate) async fn commit(&self, writes: Writes) -> Result<(), Failure> {
        self.propose(writes).map_err(Failure::NotDelivered)?.await
    }

    /// Resolves when all that was proposed before this call shows in [`Lease::state`].
    pub(crate) fn settled(&self) -> impl Future<Output = Result<(), Failure>> + Send + use<> {
        self.request(|reply| LeaseAction::Settle { reply })
    }

    fn request(&self, action: impl FnOnce(ProposalReply) -> LeaseAction) -> Proposal {
        let (reply, answer) = oneshot::channel();
        self.ask_driver(action(ProposalReply::Channel(reply)));
        Proposal(answer)
    }

    fn ask_driver(&self, action: LeaseAction) {
        // What was concluded from a failed read must not reach the other replicas.
        if !self.has_store_failed() {
            self.tell_driver(action);
        }
    }

    fn has_store_failed(&self) -> bool {
        self.0.context.store.failure().is_set()
    }

    fn is_in(&self, phase: Phase) -> bool {
        self.0.phase.load(SeqCst) == phase as u8
    }

    pub(super) fn tell_driver(&self, action: LeaseAction) {
        let request = LeaseRequest { shard: self.0.shard, term: self.0.term, action };
        #[cfg(test)]
        if matches!(request.action, LeaseAction::Propose { .. } | LeaseAction::Settle { .. })
            && let Some(stall) = crate::env::sabotage::stall(self.shard(), self.term())
        {
            let driver = self.0.context.driver.clone();
            let over = tokio::time::sleep(stall);
            return drop(tokio::spawn(futures_util::FutureExt::map(over, move |()| {
                let _ = driver.send(request);
            })));
        }
        // A stopped driver drops the request, which fails whoever waits for it.
        let _ = self.0.context.driver.send(request);
    }

    pub(super) fn release_room(&self, weight: usize) {
        self.0.uncommitted.remove(weight);
    }

    /// Whether anyone has seen it over. Unlike [`Lease::is_held`], this reads no clock.
    pub(super) fn is_known_over(&self) -> bool {
        self.0.until.load(SeqCst) == 0
    }

    /// False if the lease is already over.
    pub(super) fn extend(&self, until: Moment, now: Moment) -> bool {
        let renew = |old| (old != 0).then_some(until.0);
        let Ok(old) = self.0.until.fetch_update(SeqCst, SeqCst, renew) else { return false };
        assert!(now.0 < old, "a lease was extended after it had lapsed");
        assert!(old <= until.0, "a lease was shortened");
        true
    }

    pub(super) fn hold(&self, until: Moment) {
        self.0.held_until.store(until.0, SeqCst);
    }

    pub(super) fn advance_to(&self, phase: Phase) {
        let before = self.0.phase.swap(phase as u8, SeqCst);
        assert_eq!(before + 1, phase as u8, "a lease entered {phase:?} out of order");
    }

    pub(super) fn end(&self) {
        self.0.until.store(0, SeqCst);
        self.0.uncommitted.end();
        self.0.ended.cancel();
    }
}

/// Resolves with what became of a request to the driver, which goes on if this is dropped.
pub(crate) struct Proposal(oneshot::Receiver<Result<(), Failure>>);

impl Future for Proposal {
    type Output = Result<(), Failure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = Pin::new(&mut self.0).poll(cx);
        answer.map(|it| it.unwrap_or(Err(Failure::OutcomeUnknown(Reason::NoLeader))))
    }
}

impl Fence for Lease {
    fn is_open(&self) -> bool {
        self.is_held()
    }

    fn lease_info(&self) -> Option<LeaseInfo> {
        Some(LeaseInfo {
            shard: self.0.shard,
            term: self.0.term,
            is_moving: self.is_in(Phase::HandingOver),
        })
    }
}

impl AdmissionGate for Lease {
    fn admits(&self) -> bool {
        self.is_serving()
    }
}
