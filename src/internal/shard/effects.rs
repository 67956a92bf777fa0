//! What replicas ask of the driver.

use std::collections::{BTreeMap, BTreeSet};

use super::{layout::Slot, replica::Receipt, snapshot::Order, tenure::Tenure, wire::Packet};
use crate::{
    ids::{NodeName, ReplicaId, ShardId},
    storage::Batch,
};

#[derive(Default)]
pub(super) struct Effects {
    /// Replicas that may have something ready.
    pub(super) touched: BTreeSet<ShardId>,
    /// Fills while the round before it is written.
    pub(super) round: Round,
    pub(super) outgoing: BTreeMap<NodeName, Packet>,
    /// Where messages came from lately, so that they can be answered.
    pub(super) senders: BTreeMap<(ShardId, ReplicaId), NodeName>,
    pub(super) tenures: Vec<Tenure>,
    pub(super) snapshots: Vec<Order>,
}

/// One write for all of a node's replicas, and what follows it.
#[derive(Default)]
pub(super) struct Round {
    pub(super) batch: Batch,
    pub(super) receipts: Vec<Receipt>,
    /// Slots that no replica uses once the batch is written.
    pub(super) freed: Vec<Slot>,
}
