//! The life of one lease, as the layers above see it: open, serve, hand over, close.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use tokio::{sync::oneshot, time::timeout};

use super::{Lease, Shards, driver::Command};
use crate::{
    actor::{Failure, Reason},
    ids::{NodeName, ShardId},
};

/// A layer that keeps something on every shard. Tenants open in order, and hand over and close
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

pub(super) type Tenants = Arc<[Arc<dyn LeaseHooks>]>;

pub(super) struct Tenure {
    pub(super) lease: Lease,
    pub(super) handing_over: oneshot::Receiver<Option<NodeName>>,
}

impl Tenure {
    pub(super) async fn run(self, shards: Shards, tenants: Tenants) {
        let lease = self.lease.clone();
        let tenants = if lease.shard() == ShardId::CONTROL { &[] } else { &*tenants };
        let transfer = match lease.during(self.serve(&shards, tenants)).await {
            Some(Ok(())) => true,
            Some(Err(failure)) => {
                tracing::debug!(shard = %lease.shard(), ?failure, "a tenure was cut short");
                false
            }
            None => false,
        };
        lease.end();
        shards.0.leases.remove(&lease.shard());
        tenants.iter().rev().for_each(|tenant| tenant.close(&lease));
        lease.tell_driver(Command::Release { lease: lease.clone(), transfer });
    }

    async fn serve(self, shards: &Shards, tenants: &[Arc<dyn LeaseHooks>]) -> Result<(), Failure> {
        let lease = &self.lease;
        // It does not campaign then, but it may have been handed the lead.
        if !tenants.is_empty() && !shards.is_cleared() {
            return Err(Failure::NotDelivered(Reason::NoLeader));
        }
        lease.settled().await?;
        for tenant in tenants {
            tenant.open(lease).await?;
        }
        // Callers learn of the term only after this, so one that is refused may be sure that the
        // shard will never serve in that term again.
        shards.0.leases.insert(lease.shard(), lease.clone());
        lease.begin_serving();
        lease.tell_driver(Command::Opened(lease.clone()));

        let Ok(to) = self.handing_over.await else { return Ok(()) };
        lease.begin_hand_over();
        let handing_over = async {
            for tenant in tenants.iter().rev() {
                tenant.hand_over(lease, to.as_ref(), shards.0.config.hand_over_timeout).await?;
            }
            // What the successor must read is known only now.
            let suits = |to| tenants.iter().all(|it| it.suits(lease.shard(), to, false));
            lease.settled().await?;
            match shards.0.leaving.load(Relaxed) || to.as_ref().is_none_or(suits) {
                true => Ok(()),
                false => Err(Failure::NotDelivered(Reason::NoLeader)),
            }
        };
        let outcome = timeout(hand_over_limit(&shards.0.config), handing_over).await;
        outcome.unwrap_or(Err(Failure::OutcomeUnknown(Reason::Timeout)))
    }
}

/// Each tenant keeps its own limit. This one is for them all, and for a disk or peer that hangs.
pub(super) fn hand_over_limit(config: &super::Config) -> Duration {
    config.hand_over_timeout * 4
}
