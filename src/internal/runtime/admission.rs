//! Decides whether a call may run on this node.
//!
//! A call names the term in which its caller expects the shard to be served. It is admitted only
//! while this node serves the shard in that very term. Otherwise it is redirected, and its caller
//! sends it to the next leader, in order.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use parking_lot::RwLock;

use crate::{
    collections::VecMap,
    ids::ShardId,
    remote::{AdmissionGate, CallTarget, Responder},
    shard::Lease,
};

/// What one service keeps for each shard that this node leads.
pub(crate) struct LedShards<T>(RwLock<VecMap<ShardId, Arc<Leased<T>>>>);

/// What a service keeps for one shard under one lease.
pub(crate) struct Leased<T> {
    pub(crate) lease: Arc<Lease>,
    own_actors: Arc<OwnActorsGate>,
    value: T,
}

/// Admits the calls that the shard's own actors make.
///
/// A hand-over waits for those actors to stop. A service that they may call while they do so keeps
/// this gate open after the shard has stopped serving everyone else.
struct OwnActorsGate {
    lease: Lease,
    is_open_in_hand_over: AtomicBool,
}

/// A call that may run. Its responder redirects it if `gate` shuts before it has begun.
pub(crate) struct Admitted<T> {
    pub(crate) shard: Arc<Leased<T>>,
    pub(crate) gate: Arc<dyn AdmissionGate>,
    pub(crate) responder: Responder,
}

impl<T> LedShards<T> {
    pub(crate) fn new() -> Self {
        Self(RwLock::default())
    }

    pub(crate) fn insert(&self, lease: &Lease, value: T) -> Arc<Leased<T>> {
        let gate = OwnActorsGate { lease: lease.clone(), is_open_in_hand_over: false.into() };
        let shard =
            Arc::new(Leased { lease: Arc::new(lease.clone()), own_actors: Arc::new(gate), value });
        let earlier = self.0.write().insert(lease.shard(), shard.clone());
        assert!(
            earlier.is_none_or(|it| it.lease.term() < lease.term() && !it.lease.is_held()),
            "shard {} has two leases on one node",
            lease.shard()
        );
        shard
    }

    pub(crate) fn remove(&self, shard: ShardId) -> Option<Arc<Leased<T>>> {
        self.0.write().remove(&shard)
    }

    pub(crate) fn get(&self, shard: ShardId) -> Option<Arc<Leased<T>>> {
        self.0.read().get(&shard).cloned()
    }

    /// In the order of the shards.
    pub(crate) fn all(&self) -> Vec<Arc<Leased<T>>> {
        self.0.read().values().cloned().collect()
    }

    /// Admits a call, or redirects it and gives `None`.
    pub(crate) fn admit(
        &self,
        to: CallTarget<'_>,
        mut responder: Responder,
    ) -> Option<Admitted<T>> {
        if let Some(shard) = self.get(to.shard).filter(|it| it.lease.term() == to.term) {
            let gate: Arc<dyn AdmissionGate> =
                if to.from_within { shard.own_actors.clone() } else { shard.lease.clone() };
            if gate.admits() {
                responder.guard(gate.clone());
                return Some(Admitted { shard, gate, responder });
            }
        }
        responder.redirect();
        None
    }
}

impl<T> Leased<T> {
    /// Whether the shard's own actors are still served during a hand-over. At first they are not.
    pub(crate) fn serve_own_actors_in_hand_over(&self, serves: bool) {
        self.own_actors.is_open_in_hand_over.store(serves, SeqCst);
    }
}

impl<T> Deref for Leased<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl AdmissionGate for OwnActorsGate {
    fn admits(&self) -> bool {
        match self.is_open_in_hand_over.load(SeqCst) {
            true => self.lease.is_held(),
            false => self.lease.is_serving(),
        }
    }
}
