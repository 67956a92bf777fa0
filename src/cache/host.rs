//! The cache on the shards that this node leads: it follows their leases, and passes each admitted
//! call to the actor that has its key.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::RwLock;

use super::{
    SettingError,
    copies::ShardCopies,
    leader::ShardLeader,
    part::{Compress, PartSet},
};
use crate::{
    actor::{Actors, Address, Failure, Reason},
    ids::{NodeName, ShardId},
    remote::{CallTarget, Envelope, Responder, ShardHost},
    runtime::{Admitted, Leased, LedShards},
    shard::{Lease, LeaseHooks},
};

/// The name of the protocol's one message.
pub(super) const MESSAGE: &str = "op";

pub(super) struct CacheHost {
    pub(super) copies: Arc<ShardCopies>,
    pub(super) actors: Actors,
    pub(super) shards: LedShards<CacheShard>,
}

/// The present actors of one shard under one lease.
type CacheShard = RwLock<Arc<PartSet>>;

impl CacheHost {
    pub(super) fn serving(&self) -> impl Iterator<Item = Arc<Leased<CacheShard>>> {
        self.shards.all().into_iter().filter(|shard| shard.lease.is_serving())
    }

    pub(super) fn set_parts(&self, id: ShardId, count: usize) -> Result<(), SettingError> {
        let shard = self.shards.get(id).filter(|shard| shard.lease.is_serving());
        let shard = shard.ok_or(SettingError::NotLed(id))?;
        let mut parts = shard.write();
        if parts.len() == count { Ok(()) } else { replace(&mut parts, count) }
    }

    /// Replaces actors that have stopped, and starts the compression of values that were stored
    /// without it. What fails here is tried again by the next sweep.
    pub(super) fn sweep(&self) {
        for shard in self.serving() {
            let parts = shard.read().clone();
            if parts.running().any(Address::is_closed) {
                let _ = replace(&mut shard.write(), parts.len());
            } else if self.copies.compresses() && parts.leader.table.bytes_to_compress() > 0 {
                let actor = parts.actor_for(0, &self.actors);
                if actor.mailbox_depth() < Some(self.actors.config().mailbox_capacity) {
                    let _ = actor.try_tell(Compress);
                }
            }
        }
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
        let parts = shard.read().clone();
        parts.deliver(responder, &self.actors);
    }
}

/// These hooks open before those of the shard's actors, and hand over after them. So the actors can
/// use the cache until they have stopped.
#[async_trait]
impl LeaseHooks for CacheHost {
    async fn open(&self, lease: &Lease) -> Result<(), Failure> {
        self.copies.take_lead(lease).await?;
        let leader = Arc::new(ShardLeader::new(lease.clone(), self.copies.clone()));
        let shard = self.shards.insert(lease, RwLock::new(PartSet::new(1, leader, Weak::new())));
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
            let actors = shard.read().all_running();
            actors.iter().for_each(Address::kill);
        }
        self.copies.get(lease.shard()).copy.lock().lead = None;
    }
}

/// One change at a time, so that a shard has two sets of parts at the most.
fn replace(parts: &mut Arc<PartSet>, count: usize) -> Result<(), SettingError> {
    if parts.previous.strong_count() > 0 {
        return Err(SettingError::Changing(parts.leader.lease.shard()));
    }
    *parts = PartSet::new(count, parts.leader.clone(), Arc::downgrade(parts));
    Ok(())
}
