//! The life of one lease, as the layers above see it: open, serve, hand over, close.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{sync::oneshot, time::timeout};

use super::{
    Lease, Shards,
    lease::{LeaseAction, Phase},
};
use crate::{
    actor::{Failure, Reason},
    ids::{NodeName, ShardId},
};

/// A layer that keeps something on every shard. Layers open in order, and hand over and close
/// in reverse order. A shard's `close` always comes before its next `open`.
///
/// `open`, `hand_over`, `close` and the tasks that they spawn run on the node's lease thread, beside
/// Raft: the lease can end at any instant, not only at an `await`. `is_ready` and `suits` are asked
/// on the Raft thread, so they must neither read the store nor wait for a lock held during a read.
#[async_trait]
pub(crate) trait LeaseHooks: Send + Sync + 'static {
    /// Prepares to serve. All earlier entries are in [`Lease::state`]. An error gives up the lead.
    async fn open(&self, lease: &Lease) -> Result<(), Failure>;

    /// Whether the replica on `node` has nearly all that it would need to take over.
    fn is_ready(&self, _shard: ShardId, _node: &NodeName) -> bool {
        true
    }

    /// Whether `node` could take over without a loss. A planned move waits for one that could, and
    /// a node that `is_leaving` prefers one.
    fn suits(&self, _shard: ShardId, _node: &NodeName, _is_leaving: bool) -> bool {
        true
    }

    /// Stops work, within about `limit`, and passes on what the successor needs; there is none if
    /// the last replica is stopping. The lease is still held. An error keeps the lead here.
    async fn hand_over(
        &self,
        lease: &Lease,
        to: Option<&NodeName>,
        limit: Duration,
    ) -> Result<(), Failure>;

    /// The lease is over, perhaps before or during `open`.
    fn close(&self, lease: &Lease);
}

pub(super) type AllHooks = Arc<[Arc<dyn LeaseHooks>]>;

/// Takes a lease through the hooks.
pub(super) struct LeaseTask {
    pub(super) lease: Lease,
    /// Resolves when the driver wants the lead moved, with the successor if there is one.
    pub(super) handing_over: oneshot::Receiver<Option<NodeName>>,
}

impl LeaseTask {
    pub(super) async fn run(self, shards: Shards, hooks: AllHooks) {
        let lease = self.lease.clone();
        assert!(!shards.0.leases.contains_key(&lease.shard()), "a shard has two leases at once");
        let hooks = if lease.shard() == ShardId::CONTROL { &[] } else { &*hooks };
        let transfer = match lease.during(self.serve(&shards, hooks)).await {
            Some(Ok(())) => true,
            Some(Err(failure)) => {
                tracing::debug!(shard = %lease.shard(), ?failure, "a lease was given up");
                false
            }
            None => false,
        };
        lease.end();
        shards.0.leases.remove(&lease.shard());
        hooks.iter().rev().for_each(|layer| layer.close(&lease));
        lease.tell_driver(LeaseAction::Release { transfer });
    }

    async fn serve(self, shards: &Shards, hooks: &[Arc<dyn LeaseHooks>]) -> Result<(), Failure> {
        let lease = &self.lease;
        // A node whose release is in doubt does not campaign, but it may be handed the lead.
        if !hooks.is_empty() && !shards.is_release_accepted() {
            return Err(Failure::NotDelivered(Reason::NoLeader));
        }
        lease.settled().await?;
        for layer in hooks {
            layer.open(lease).await?;
        }
        // Callers learn of the term only after this, so one that is refused may be sure that the
        // shard will never serve in that term again.
        shards.0.leases.insert(lease.shard(), lease.clone());
        lease.advance_to(Phase::Serving);
        lease.tell_driver(LeaseAction::Opened);

        let Ok(to) = self.handing_over.await else { return Ok(()) };
        lease.advance_to(Phase::HandingOver);
        let handing_over = async {
            for layer in hooks.iter().rev() {
                layer.hand_over(lease, to.as_ref(), shards.0.config.hand_over_timeout).await?;
            }
            // What the successor must read is known only now.
            let suits = |to| hooks.iter().all(|it| it.suits(lease.shard(), to, false));
            lease.settled().await?;
            match shards.is_leaving() || to.as_ref().is_none_or(suits) {
                true => Ok(()),
                false => Err(Failure::NotDelivered(Reason::NoLeader)),
            }
        };
        let outcome = timeout(shards.0.config.hand_over_limit(), handing_over).await;
        outcome.unwrap_or(Err(Failure::OutcomeUnknown(Reason::Timeout)))
    }
}
