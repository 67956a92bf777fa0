//! A leader's steps towards its shard's target: changes of members, and handing over the lead.

use raft::eraftpb::{ConfChangeTransition, ConfChangeType, ConfChangeV2};

use super::{Replica, leader_state::LeaderStage};
use crate::{
    codec::cbor::Record,
    env::Moment,
    ids::{NodeName, ReplicaId, ShardId},
    shard::{
        effects::Effects,
        members::Target,
        moves::{self, Fitness, MemberChange, MoveStep},
    },
};

/// What a leader must know of its node to take a step.
pub(in crate::shard) struct SteeringInput<'a> {
    /// `None` while the roster is known to be stale.
    pub(in crate::shard) target: Option<&'a Target>,
    pub(in crate::shard) leaving: bool,
    /// Whether the node has room for one more hand-over.
    pub(in crate::shard) may_hand_over: bool,
    /// How fit a node is, apart from its log.
    pub(in crate::shard) fitness: &'a dyn Fn(ShardId, &NodeName) -> Fitness,
}

impl Replica {
    /// Takes the next step towards the target. Runs once a probe.
    pub(in crate::shard) fn steer(
        &mut self,
        input: &SteeringInput<'_>,
        now: Moment,
        effects: &mut Effects,
    ) {
        self.flush_proposals();
        for id in self.raft.store().snapshots_wanted.take() {
            self.send_snapshot(id, now, effects);
        }
        let me = self.id();
        let members = &self.descriptor.members;
        let Some(leading) = &mut self.leading else { return };
        leading.followers.retain(|id, _| members.peers.contains_key(id));
        let committed = self.raft.raft.raft_log.committed;
        let needed = std::mem::replace(&mut leading.commit_at_last_probe, committed);
        leading.leaving_since = input.leaving.then(|| leading.leaving_since.unwrap_or(now));
        if !matches!(leading.stage, LeaderStage::Serving(_)) || self.raft.raft.has_pending_conf() {
            return;
        }
        let fitness = |id: ReplicaId| {
            let keeps_up = self.raft.raft.prs().get(id.0).is_some_and(|it| it.matched >= needed);
            if leading.silence(id, now) > self.timing.transfer() {
                return Fitness::Silent;
            }
            let by_log = if keeps_up { Fitness::Fit } else { Fitness::Behind };
            by_log.min((input.fitness)(self.shard, &members.peers[&id].node))
        };
        if input.leaving {
            let successor = moves::successor(members, me, input.target, fitness);
            // One that is behind catches up once the shard is closed, but callers wait meanwhile.
            let behind = members
                .voters
                .iter()
                .copied()
                .find(|&id| id != me && fitness(id) == Fitness::Behind);
            let has_waited =
                leading.leaving_since.is_some_and(|since| now.since(since) >= self.timing.0);
            if successor.is_some() || behind.is_none() || has_waited {
                let is_unsuited = |&id: &ReplicaId| id != me && fitness(id) == Fitness::Unsuited;
                let unsuited = members.voters.iter().copied().find(is_unsuited);
                self.begin_hand_over(successor.or(unsuited).or(behind));
            }
            return;
        }
        // Waiting a period after an election keeps a failing hand-over from being tried in a loop.
        let is_settled = now.since(leading.elected) >= self.timing.0;
        match moves::next_step(members, me, input.target, fitness) {
            Some(MoveStep::Change(change)) => {
                self.change_members(change);
                effects.touched.insert(self.shard);
            }
            Some(MoveStep::HandLead(to)) if input.may_hand_over && is_settled => {
                self.begin_hand_over(Some(to));
            }
            Some(MoveStep::HandLead(_)) | None => {}
        }
    }

    fn begin_hand_over(&mut self, to: Option<ReplicaId>) {
        if let Some(leading) = &mut self.leading
            && let LeaderStage::Serving(hand_over) =
                std::mem::replace(&mut leading.stage, LeaderStage::HandingOver(to))
        {
            let _ = hand_over.send(to.map(|id| self.descriptor.members.peers[&id].node.clone()));
        }
    }

    fn change_members(&mut self, change: MemberChange) {
        use ConfChangeType::{AddLearnerNode, AddNode, RemoveNode};
        let members = &self.descriptor.members;
        let single = |kind, id: u64| raft_proto::new_conf_change_single(id, kind);
        let mut proposal = ConfChangeV2::default();
        let mut context = Vec::new();
        match change {
            MemberChange::AddLearner(peer) => {
                proposal.changes.push(single(AddLearnerNode, members.last_id + 1));
                context = peer.to_record().into();
            }
            MemberChange::RemoveLearner(id) => proposal.changes.push(single(RemoveNode, id.0)),
            MemberChange::EnterJoint { voters } => {
                proposal.transition = ConfChangeTransition::Explicit;
                for id in members
                    .peers
                    .keys()
                    .filter(|id| voters.contains(*id) != members.voters.contains(*id))
                {
                    let kind = if voters.contains(id) { AddNode } else { AddLearnerNode };
                    proposal.changes.push(single(kind, id.0));
                }
            }
            MemberChange::LeaveJoint => {}
        }
        self.raft.propose_conf_change(context, proposal).expect("a serving leader takes changes");
    }
}
