//! The cache on the shards that this node leads: it follows their leases, and passes each admitted
//! call to the actor that has its key.

use std::{
    sync::{Arc, Weak, atomic::AtomicU64},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::RwLock;

use super::{
    SettingError, ShardLoad,
    copies::ShardCopies,
    leader::ShardLeader,
    meter::Meter,
    operation::CacheCall,
    part::{Compress, PartActor, PartSet, QueuedCall},
};
use crate::{
    actor::{Actors, Address, Failure, Reason, RemoteDelivery},
    ids::{NodeName, ShardId},
    remote::{CallTarget, Envelope, Protocol, Responder, ShardHost},
    runtime::{Admitted, Leased, LedShards},
    shard::{Lease, LeaseHooks},
};

pub(super) const PROTOCOL: &str = "greenroom.cache";
const MESSAGE: &str = "op";

pub(super) fn protocol() -> Arc<Protocol<PartActor>> {
    Arc::new(Protocol::new(PROTOCOL).frame::<CacheCall>(MESSAGE))
}

pub(super) struct CacheHost {
    copies: Arc<ShardCopies>,
    actors: Actors,
    shards: LedShards<CacheShard>,
    /// What an operation takes in a simulation, where no time passes within a handler.
    pub(super) simulated_nanos: Arc<AtomicU64>,
}

/// One shard under one lease.
struct CacheShard {
    leader: Arc<ShardLeader>,
    part_sets: RwLock<PartSets>,
}

#[derive(Clone)]
struct PartSets {
    current: Arc<PartSet>,
    /// The set from before the last split or merge, for as long as it has operations.
    draining: Weak<PartSet>,
}

impl CacheHost {
    pub(super) fn new(copies: Arc<ShardCopies>, actors: Actors) -> Self {
        Self { copies, actors, shards: LedShards::new(), simulated_nanos: Arc::default() }
    }

    pub(super) fn set_parts(&self, id: ShardId, parts: usize) -> Result<(), SettingError> {
        let shard = self.shards.get(id).filter(|shard| shard.lease.is_serving());
        let shard = shard.ok_or(SettingError::NotLed(id))?;
        if shard.parts().len() == parts { Ok(()) } else { shard.replace_parts(parts) }
    }

    pub(super) fn loads(&self) -> Vec<ShardLoad> {
        self.serving().map(|shard| shard.load()).collect()
    }

    pub(super) fn actor_counts(&self) -> Vec<(ShardId, usize)> {
        self.shards.all().iter().map(|it| (it.lease.shard(), it.running_actors().len())).collect()
    }

    pub(super) fn leaders(&self) -> Vec<Arc<ShardLeader>> {
        self.serving().map(|shard| shard.leader.clone()).collect()
    }

    /// Replaces actors that have stopped, and starts the compression of values that were stored
    /// without it. What fails here is tried again by the next sweep.
    pub(super) fn sweep(&self) {
        for shard in self.serving() {
            let parts = shard.parts();
            if parts.running().any(Address::is_closed) {
                let _ = shard.replace_parts(parts.len());
            } else if self.copies.compresses() && shard.leader.table.bytes_to_compress() > 0 {
                let actor = parts.actor_for(0, &self.actors);
                if actor.mailbox_depth() < Some(self.actors.config().mailbox_capacity) {
                    let _ = actor.try_tell(Compress);
                }
            }
        }
    }

    fn serving(&self) -> impl Iterator<Item = Arc<Leased<CacheShard>>> {
        self.shards.all().into_iter().filter(|shard| shard.lease.is_serving())
    }
}

impl ShardHost for CacheHost {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder) {
        let Some(Admitted { shard, responder, .. }) = self.shards.admit(to, responder) else {
            return;
        };
        if *envelope.name != *MESSAGE {
            let unknown = format!("the cache has no message {:?}", envelope.name);
            return responder.refuse(Reason::Unknown(unknown));
        }
        let parts = shard.parts();
        let stripe = CacheCall::stripe_in(&envelope.body);
        let call = QueuedCall::new(responder, parts.clone(), stripe);
        let actor = parts.actor_for(stripe, &self.actors);
        if let Err((call, reason)) = actor.deliver::<CacheCall, _>(call) {
            call.finish(Err(Failure::NotDelivered(reason)));
        }
    }
}

/// These hooks open before those of the shard's actors, and hand over after them. So the actors can
/// use the cache until they have stopped.
#[async_trait]
impl LeaseHooks for CacheHost {
    async fn open(&self, lease: &Lease) -> Result<(), Failure> {
        self.copies.take_lead(lease).await?;
        let meter = Meter::new(self.simulated_nanos.clone());
        let leader = Arc::new(ShardLeader::new(lease.clone(), self.copies.clone(), meter));
        let current = PartSet::new(1, leader.clone(), None);
        let part_sets = RwLock::new(PartSets { current, draining: Weak::new() });
        let shard = self.shards.insert(lease, CacheShard { leader, part_sets });
        shard.serve_own_actors_in_hand_over(true);
        Ok(())
    }

    fn is_ready(&self, shard: ShardId, node: &NodeName) -> bool {
        self.copies.get(shard).copy.lock().lag(node).is_some()
    }

    /// Queued operations need not be waited for: a write is in the copy before that is sealed, or
    /// it is redirected.
    async fn hand_over(
        &self,
        lease: &Lease,
        to: Option<&NodeName>,
        limit: Duration,
    ) -> Result<(), Failure> {
        if let Some(shard) = self.shards.get(lease.shard()) {
            shard.serve_own_actors_in_hand_over(false);
        }
        self.copies.hand_over(lease, to, limit).await
    }

    fn close(&self, lease: &Lease) {
        if let Some(shard) = self.shards.remove(lease.shard()) {
            shard.running_actors().iter().for_each(Address::kill);
        }
        self.copies.get(lease.shard()).copy.lock().lead = None;
    }
}

impl CacheShard {
    fn parts(&self) -> Arc<PartSet> {
        self.part_sets.read().current.clone()
    }

    fn running_actors(&self) -> Vec<Address<PartActor>> {
        let PartSets { current, draining } = self.part_sets.read().clone();
        let sets = [Some(current), draining.upgrade()];
        sets.iter().flatten().flat_map(|set| set.running()).cloned().collect()
    }

    /// One change at a time, so that a shard has two sets of parts at the most.
    fn replace_parts(&self, count: usize) -> Result<(), SettingError> {
        let mut sets = self.part_sets.write();
        if sets.draining.strong_count() > 0 {
            return Err(SettingError::Changing(self.leader.lease.shard()));
        }
        let next = PartSet::new(count, self.leader.clone(), Some(&sets.current));
        *sets = PartSets { current: next, draining: Arc::downgrade(&sets.current) };
        Ok(())
    }

    fn load(&self) -> ShardLoad {
        let operations_by_stripe = self.leader.meter.operations();
        ShardLoad {
            shard: self.leader.lease.shard(),
            parts: self.parts().len(),
            operations: operations_by_stripe.iter().sum(),
            operations_by_stripe,
            mailbox_depth: self.running_actors().iter().filter_map(Address::mailbox_depth).sum(),
            busy: self.leader.meter.busy(),
        }
    }
}
