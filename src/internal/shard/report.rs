//! What the driver publishes about this node's replicas: for readiness, metrics and the simulator.

use std::{sync::atomic::AtomicU64, time::Duration};

use crate::actor::LatencyCounts;
#[cfg(any(test, feature = "sim"))]
use crate::ids::{ReplicaId, ShardId};

/// Published at every probe.
#[derive(Clone, Copy)]
pub(super) struct DriverReport {
    /// How many shards this node leads.
    pub(super) leads: usize,
    pub(super) unreadiness: Option<Unreadiness>,
}

/// Why the other nodes cannot count on this one's replicas.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub(super) enum Unreadiness {
    #[error("it has waited {}s for its disk", .0.as_secs())]
    Disk(Duration),
    #[error("{0} of its replicas are catching up")]
    CatchingUp(usize),
    #[error("its replicas are up to {}s behind", .0.as_secs())]
    Behind(Duration),
}

/// What this node's replicas have done since it started.
pub(crate) struct ReplicaMetrics {
    pub(crate) proposals: AtomicU64,
    /// Those that were received and installed.
    pub(crate) snapshots: AtomicU64,
    /// Of each round's batch, from its submission until the store had it.
    pub(crate) writes: LatencyCounts,
}

/// What a replica holds. The simulator checks the cluster's own claims of health against these.
#[cfg(any(test, feature = "sim"))]
#[derive(Debug, Clone)]
pub(crate) struct ReplicaFacts {
    pub(crate) shard: ShardId,
    pub(crate) id: ReplicaId,
    /// As of `applied`.
    pub(crate) voters: std::collections::BTreeSet<ReplicaId>,
    /// The former voters, during a joint change.
    pub(crate) outgoing: std::collections::BTreeSet<ReplicaId>,
    pub(crate) applied: u64,
    /// The last entry on its disk.
    pub(crate) persisted: u64,
    #[cfg(test)]
    pub(crate) log_memory_bytes: usize,
}
