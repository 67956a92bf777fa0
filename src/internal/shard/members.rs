//! Which replicas a shard has, and on which nodes.

use raft::eraftpb::ConfState;
use serde::{Deserialize, Serialize};

use crate::{
    codec::cbor::Record,
    collections::{VecMap, VecSet},
    ids::{NodeName, ReplicaId, StoreId},
};

/// A place for a replica. A node that lost its data is another peer under the same name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Peer {
    pub(super) node: NodeName,
    pub(super) store: StoreId,
}

impl Record for Peer {}

/// Where a shard's replicas should be.
#[derive(Debug, Clone, Default)]
pub(super) struct Target {
    /// The preferred leader first.
    pub(super) voters: Vec<Peer>,
    pub(super) learners: Vec<Peer>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Members {
    /// Every replica; those in neither set below are learners.
    pub(super) peers: VecMap<ReplicaId, Peer>,
    pub(super) voters: VecSet<ReplicaId>,
    /// The former voters, during a joint change.
    pub(super) outgoing: VecSet<ReplicaId>,
    /// Every id up to this one has been used.
    pub(super) last_id: u64,
}

#[cfg(test)]
impl super::Shards {
    /// The voters, the former voters and all replicas of `shard`, counted on this node's disk.
    pub(crate) fn shape(&self, shard: crate::ids::ShardId) -> Option<(usize, usize, usize)> {
        use super::layout::{Descriptor, ShardRecord};
        let members = Descriptor::read(&*self.store().view(), shard).ok()??.members;
        Some((members.voters.len(), members.outgoing.len(), members.peers.len()))
    }
}

impl Members {
    pub(super) fn founding(target: Target) -> Self {
        let voters = (1..=target.voters.len() as u64).map(ReplicaId).collect();
        let peers: VecMap<_, _> =
            (1..).map(ReplicaId).zip(target.voters.into_iter().chain(target.learners)).collect();
        Self { last_id: peers.len() as u64, peers, voters, outgoing: VecSet::new() }
    }

    pub(super) fn id_of(&self, peer: &Peer) -> Option<ReplicaId> {
        self.peers.iter().find_map(|(&id, other)| (other == peer).then_some(id))
    }

    pub(super) fn is_joint(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub(super) fn votes(&self, id: ReplicaId) -> bool {
        self.voters.contains(&id) || self.outgoing.contains(&id)
    }

    pub(super) fn learners(&self) -> impl Iterator<Item = ReplicaId> {
        self.peers.keys().copied().filter(|&id| !self.votes(id))
    }

    /// A voter that leaves always becomes a learner first, which is what `learners_next` says.
    pub(super) fn to_conf_state(&self) -> ConfState {
        ConfState {
            voters: self.voters.iter().map(|id| id.0).collect(),
            voters_outgoing: self.outgoing.iter().map(|id| id.0).collect(),
            learners: self.learners().map(|id| id.0).collect(),
            learners_next: self.outgoing.difference(&self.voters).map(|id| id.0).collect(),
            ..ConfState::default()
        }
    }

    /// Takes over the outcome of a change, which may have added the learner `added`.
    pub(super) fn update(&mut self, state: &ConfState, added: Option<Peer>) {
        if let Some(peer) = added {
            self.last_id += 1;
            self.peers.insert(ReplicaId(self.last_id), peer);
        }
        self.voters = state.voters.iter().copied().map(ReplicaId).collect();
        self.outgoing = state.voters_outgoing.iter().copied().map(ReplicaId).collect();
        let sets = [&state.voters, &state.voters_outgoing, &state.learners];
        self.peers.retain(|id, _| sets.iter().any(|set| set.contains(&id.0)));
    }
}
