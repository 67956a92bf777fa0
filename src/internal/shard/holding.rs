//! What a replica holds, as bare facts from which the simulator judges the cluster's own verdicts.

use std::{collections::BTreeSet, sync::Arc};

use super::Shards;
use crate::ids::{ReplicaId, ShardId};

#[derive(Debug, Clone)]
pub(crate) struct Holding {
    pub(crate) shard: ShardId,
    pub(crate) id: ReplicaId,
    /// As of `applied`.
    pub(crate) voters: BTreeSet<ReplicaId>,
    /// The former voters, during a joint change.
    pub(crate) outgoing: BTreeSet<ReplicaId>,
    pub(crate) applied: u64,
    /// The last entry on its disk.
    pub(crate) persisted: u64,
}

impl Shards {
    /// This node's replicas at the last probe. Empty outside a simulation.
    pub(crate) fn holdings(&self) -> Arc<[Holding]> {
        self.0.holdings.lock().clone()
    }
}
