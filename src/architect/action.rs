//! What the architect can do.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What the architect can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Multiply a pool's workers.
    AddWorkers,
    /// Remove workers that a pool does not need.
    RemoveWorkers,
    /// Raise the concurrency of a pipeline's stage.
    GrowStage,
    /// Lower it.
    ShrinkStage,
    /// Let a resource pool lend more at once.
    GrowResources,
    /// Let it lend fewer.
    ShrinkResources,
    /// Split a hot shard of the cache over more actors.
    SplitTable,
    /// Merge it again.
    MergeTable,
    /// Give the near cache more memory.
    GrowNearCache,
    /// Take that back.
    ShrinkNearCache,
    /// Give a partitioned supervisor more partitions.
    SplitSupervisor,
    /// Give it fewer.
    MergeSupervisor,
    /// Add schedulers, within the host's budget of threads.
    AddSchedulers,
    /// Remove a scheduler.
    RemoveSchedulers,
    /// Move actors between a node's schedulers.
    RebalanceActors,
    /// Stop idle sharded actors early, to free memory.
    PassivateActors,
    /// Turn on the compression of cached values.
    CompressCache,
    /// Lower the cache's limit, to free memory.
    EvictCache,
    /// Raise it again.
    RestoreCache,
    /// Move a shard's lead off an overloaded node.
    MoveLead,
    /// Give a moved lead back to the ring's choice.
    ReturnLead,
    /// Keep the leads in the preferred region.
    PreferRegion,
    /// Place a replica without a vote on a node that reads a shard much.
    AddReadReplica,
    /// Remove it.
    RemoveReadReplica,
    /// Take all leads from a node whose schedulers are blocked.
    EvacuateNode,
    /// Give them back.
    ReadmitNode,
    /// Retire a lost node, and place its replicas on others.
    ReplaceNode,
    /// Ask for another node.
    AddNode,
    /// Drain a node, and give it back.
    RemoveNode,
    /// Name an actor whose mailbox is deep.
    NameMailbox,
    /// Name a key that is too hot for one actor.
    NameHotKey,
    /// Name a blocked scheduler.
    NameStall,
    /// Advise a replica of what is behind a resource pool that can grow no more.
    AdviseReplica,
    /// Say where memory goes.
    AdviseMemory,
}

impl Action {
    /// Whether a restart of the node that took it undoes it.
    pub(super) fn is_local(self) -> bool {
        self < Self::MoveLead
    }
}

/// As in JSON and in the configuration.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
