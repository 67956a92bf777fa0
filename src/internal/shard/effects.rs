//! What replicas ask of the driver. They do no I/O themselves.

use std::ops::Range;

use super::{
    layout::Slot,
    lease_task::LeaseTask,
    snapshot::OutgoingSnapshot,
    wire::{Packet, RaftMessage},
};
use crate::{
    collections::{VecMap, VecSet},
    ids::{NodeName, ReplicaId, ShardId},
    storage::Batch,
};

#[derive(Default)]
pub(super) struct Effects {
    /// Replicas that may have something ready.
    pub(super) touched: VecSet<ShardId>,
    /// Fills while the round before it is written.
    pub(super) round: WriteRound,
    pub(super) outgoing: VecMap<NodeName, Packet>,
    /// Where messages came from lately, so that they can be answered.
    pub(super) senders: VecMap<(ShardId, ReplicaId), NodeName>,
    pub(super) new_leases: Vec<LeaseTask>,
    pub(super) snapshots: Vec<OutgoingSnapshot>,
    pub(super) log_reads: Vec<LogRead>,
}

/// One write for all of a node's replicas, and what follows it.
#[derive(Default)]
pub(super) struct WriteRound {
    pub(super) batch: Batch,
    pub(super) receipts: Vec<WriteReceipt>,
    /// Slots that no replica uses once the batch is written.
    pub(super) freed: Vec<Slot>,
}

/// Given back to a replica once its part of a round is written.
pub(super) struct WriteReceipt {
    pub(super) shard: ShardId,
    pub(super) replica: ReplicaId,
    /// The last entry whose effect then shows in the store's views.
    pub(super) applied: u64,
    pub(super) unsynced: Option<UnsyncedReady>,
}

/// One of raft-rs's readies that has to wait for the disk.
pub(super) struct UnsyncedReady {
    pub(super) number: u64,
    /// The end of the log with its entries.
    pub(super) last_index: u64,
    /// The acknowledgements and votes that may not leave before it is durable.
    pub(super) messages: Vec<RaftMessage>,
}

/// Asks for entries that a follower needs, and that are only on disk.
pub(super) struct LogRead {
    pub(super) shard: ShardId,
    pub(super) replica: ReplicaId,
    pub(super) indexes: Range<u64>,
}
