//! What a replica does only while it leads: proposals, probes, the lease and its claim.
//!
//! A probe is one of raft-rs's requests for a read index. When a quorum has answered its heartbeat,
//! the lease runs from the time at which it was sent.

use std::time::Duration;

use raft::ReadState;
use tokio::sync::oneshot;

use super::{
    Replica,
    lag::Lag,
    leader_state::{LeaderStage, LeaderState, PendingProposal},
};
use crate::{
    actor::{Failure, Reason},
    env::Moment,
    ids::{NodeName, ReplicaId, Term},
    shard::{
        directory::{Claim, ClaimedReplica},
        effects::Effects,
        layout::Descriptor,
        lease::{Lease, LeaseContext, PROPOSAL_OVERHEAD, ProposalReply},
        lease_task::LeaseTask,
        state::Writes,
    },
};

/// Proposals of one round share an entry until it is this large.
const ENTRY_BYTES: usize = 128 * 1024;

/// A leader that commits nothing for this long steps down, unless a follower is catching up: its
/// followers' disks have stalled, or its entries do not reach them.
const COMMIT_STALL: Duration = Duration::from_secs(15);

impl Replica {
    /// The term fence: a process can pause after checking its lease, and wake when this replica
    /// leads again, with other nodes' writes in between.
    fn leading_in(&mut self, term: Term) -> Option<&mut LeaderState> {
        let leading =
            self.leading.as_mut().filter(|it| !matches!(it.stage, LeaderStage::Released))?;
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::TermFence) {
            return Some(leading);
        }
        (leading.term == term).then_some(leading)
    }

    pub(in crate::shard) fn propose(&mut self, term: Term, writes: Writes, reply: ProposalReply) {
        let index = self.raft.raft.raft_log.last_index() + 1;
        // Reads fail once a lease is over, and what was concluded from that must not commit.
        let lasts = |it: &&mut LeaderState| !it.lease.as_ref().is_some_and(Lease::is_known_over);
        let Some(leading) = self.leading_in(term).filter(lasts) else {
            return reply.send(Err(Failure::NotDelivered(Reason::Moved)));
        };
        let weight = writes.bytes() + PROPOSAL_OVERHEAD;
        writes.append_to(&mut leading.entry);
        leading.proposals.push_back(PendingProposal { index, weight, reply });
        if leading.entry.len() >= ENTRY_BYTES {
            self.flush_proposals();
        }
    }

    /// Must run before anything else is appended, since proposals have been told their index.
    pub(super) fn flush_proposals(&mut self) {
        if let Some(leading) = self.leading.as_mut().filter(|leading| !leading.entry.is_empty()) {
            self.raft
                .propose(Vec::new(), std::mem::take(&mut leading.entry))
                .expect("a leader that is not transferring takes every proposal");
            let appended = self.raft.raft.raft_log.last_index();
            let promised = leading.proposals.back().map(|proposal| proposal.index);
            assert_eq!(promised, Some(appended), "an entry came between proposals and their index");
        }
    }

    pub(in crate::shard) fn settle(&mut self, term: Term, reply: ProposalReply) {
        self.flush_proposals();
        let index = self.raft.raft.raft_log.last_index();
        let visible = self.visible;
        if let Some(leading) = self.leading_in(term) {
            leading.settling.push_back((index, reply));
            leading.wake_readers(visible);
        }
    }

    pub(super) fn holds_lease(&self) -> bool {
        self.leading.as_ref().and_then(|leading| leading.lease.as_ref()).is_some_and(Lease::is_held)
    }

    /// Whether it leads, and has committed nothing for so long that it should step down.
    pub(in crate::shard) fn is_stalled(&self, now: Moment) -> bool {
        self.leading.as_ref().is_some_and(|it| now.since(it.uncommitted_since) > COMMIT_STALL)
    }

    /// Whether the replicas on the nodes that `count` are a quorum.
    pub(in crate::shard) fn has_quorum_on(&self, count: impl Fn(&NodeName) -> bool) -> bool {
        let peers = self.descriptor.members.peers.iter().filter(|(_, peer)| count(&peer.node));
        self.raft.raft.prs().has_quorum(&peers.map(|(id, _)| id.0).collect())
    }

    /// Notes whether anything commits. Gives a new leader more time for its first entry while a
    /// quorum answers, so that slow disks do not undo an election.
    pub(super) fn watch_commits(&mut self, now: Moment) {
        let members = &self.descriptor.members;
        let is_voter_catching_up =
            self.catch_ups.keys().any(|&id| self.is_snapshot_promising(id) && members.votes(id));
        let Some(leading) = &mut self.leading else { return };
        let raft = &self.raft.raft;
        let committed = raft.raft_log.committed;
        let has_advanced = std::mem::replace(&mut leading.last_commit, committed) != committed;
        if has_advanced || committed == raft.raft_log.last_index() || is_voter_catching_up {
            leading.uncommitted_since = now;
        }
        if matches!(leading.stage, LeaderStage::Elected) {
            let answers = |id: &&ReplicaId| {
                **id == self.descriptor.id || leading.silence(**id, now) <= self.timing.transfer()
            };
            if raft.prs().has_quorum(&members.peers.keys().filter(answers).map(|id| id.0).collect())
            {
                self.timers.elected(now);
            }
        }
    }

    pub(in crate::shard) fn probe(&mut self, now: Moment, effects: &mut Effects) {
        self.must_store = true;
        if self.holds_lease() {
            self.lag.heard(self.raft.raft.raft_log.committed, self.visible, now);
        }
        self.measure_followers(now);
        match self.leading.as_ref().map(|leading| &leading.stage) {
            None => return,
            Some(LeaderStage::Elected) => self.raft.ping(),
            // raft-rs forgets its probes when the term ends, so the send time identifies one.
            Some(_) => {
                self.raft.read_index([self.raft.raft.term, now.0].map(u64::to_be_bytes).concat())
            }
        }
        // A lone voter confirms its own probe, and raft-rs then tells its learners nothing.
        if self.raft.raft.prs().is_singleton() {
            self.raft.ping();
        }
        effects.touched.insert(self.shard);
    }

    fn measure_followers(&mut self, now: Moment) {
        let Some(leading) = &mut self.leading else { return };
        let raft = &self.raft.raft;
        self.replicated = raft.prs().iter().map(|(_, it)| it.matched).min().unwrap_or(0);
        for (id, follower) in &mut leading.followers {
            if let Some(progress) = raft.prs().get(id.0) {
                follower.lag.heard(raft.raft_log.committed, progress.matched, now);
            }
        }
    }

    /// Gives the lease back the room of the proposals that every voter which keeps up has.
    ///
    /// Under a flood a majority alone would leave the slowest voter ever further behind. One that
    /// is silent or lags all the same holds nothing back, so no peer stops a shard for long.
    pub(super) fn release_room(&mut self, now: Moment) {
        let Some(leading) = self.leading.as_ref().filter(|it| !it.unreplicated.is_empty()) else {
            return;
        };
        // Opening and handing over count on having room once their writes have committed.
        let is_serving = matches!(leading.stage, LeaderStage::Serving(_));
        let sets_pace = |&id: &ReplicaId| {
            is_serving
                && self.descriptor.members.votes(id)
                && leading.silence(id, now) <= self.timing.transfer()
                && self.keeps_up(leading, id, now)
        };
        let slowest =
            leading.followers.keys().copied().filter(sets_pace).map(|id| self.matched(id));
        let replicated = slowest.min().unwrap_or(u64::MAX);
        let Some(LeaderState { unreplicated, lease: Some(lease), .. }) = &mut self.leading else {
            return;
        };
        while let Some((_, weight)) = unreplicated.pop_front_if(|(index, _)| *index <= replicated) {
            lease.release_room(weight);
        }
    }

    /// Follows up on a ready: answers proposers, and takes or renews the lease.
    pub(super) fn follow_up_as_leader(
        &mut self,
        confirmed: &[ReadState],
        now: Moment,
        leases: &LeaseContext,
        effects: &mut Effects,
    ) {
        let Some(leading) = &mut self.leading else { return };
        let applied = self.progress.applied;
        while let Some(proposal) = leading.proposals.pop_front_if(|it| it.index <= applied.index) {
            assert_eq!(applied.term, leading.term.0, "a proposal was replaced by another term's");
            leading.unreplicated.push_back((proposal.index, proposal.weight));
            proposal.reply.send(Ok(()));
        }
        if matches!(leading.stage, LeaderStage::Elected) && applied.term == leading.term.0 {
            leading.stage = LeaderStage::Probing;
            return self.probe(now, effects);
        }
        let sent = confirmed.iter().filter_map(|read| {
            let sent = read.request_ctx.strip_prefix(&leading.term.0.to_be_bytes())?;
            Some(Moment(u64::from_be_bytes(sent.try_into().ok()?)))
        });
        let Some(until) = sent.max().and_then(|sent| self.timers.confirmed(sent, now)) else {
            return;
        };
        match &leading.lease {
            Some(lease) if lease.extend(until, now) => {}
            Some(_) => self.step_down(now, effects),
            None => {
                assert_eq!(applied.term, leading.term.0, "a lease began before its term's entry");
                let Descriptor { id, slot, members } = &self.descriptor;
                let others = members.peers.iter().filter(|(other, _)| *other != id);
                let others = others.map(|(_, peer)| peer.node.clone()).collect();
                let lease =
                    Lease::new(leases.clone(), self.shard, leading.term, *slot, others, until);
                let (hand_over, handing_over) = oneshot::channel();
                effects.new_leases.push(LeaseTask { lease: lease.clone(), handing_over });
                leading.stage = LeaderStage::Opening(hand_over);
                leading.lease = Some(lease);
            }
        }
    }

    /// The layers above have opened the shard.
    pub(in crate::shard) fn opened(&mut self, term: Term) {
        if let Some(leading) = self.leading_in(term) {
            leading.stage = match std::mem::replace(&mut leading.stage, LeaderStage::Probing) {
                LeaderStage::Opening(hand_over) => LeaderStage::Serving(hand_over),
                other => other,
            };
        }
    }

    /// The lease has ended, and the layers above have stopped. If `transfer`, the successor has all
    /// that they gave it.
    pub(in crate::shard) fn release(
        &mut self,
        term: Term,
        transfer: bool,
        now: Moment,
        effects: &mut Effects,
    ) {
        self.flush_proposals();
        let Some(leading) = self.leading_in(term) else { return };
        let is_held = leading.lease.as_ref().is_some_and(|it| it.term() == term && it.is_held());
        assert!(!is_held, "a lead would be transferred while its lease is held");
        match std::mem::replace(&mut leading.stage, LeaderStage::Released) {
            LeaderStage::HandingOver(Some(to)) => {
                self.timers.released(now);
                if transfer {
                    self.raft.transfer_leader(to.0);
                }
                effects.touched.insert(self.shard);
            }
            _ => self.step_down(now, effects),
        }
    }

    pub(in crate::shard) fn is_handing_over(&self) -> bool {
        let stage = self.leading.as_ref().map(|leading| &leading.stage);
        matches!(stage, Some(LeaderStage::HandingOver(_) | LeaderStage::Released))
    }

    /// The last entry that may be compacted without leaving a live follower behind.
    pub(super) fn oldest_needed(&self, now: Moment) -> Option<u64> {
        let leading = self.leading.as_ref()?;
        let is_live = |id: &ReplicaId| leading.silence(*id, now) < self.timing.0;
        let by_log = |id: &ReplicaId| is_live(id) && !self.is_sending_snapshot(*id);
        leading.followers.keys().copied().filter(by_log).map(|id| self.matched(id)).min()
    }

    /// Whether a replica has on its disk all that was committed a short while ago.
    fn keeps_up(&self, leading: &LeaderState, id: ReplicaId, now: Moment) -> bool {
        let lag_max = self.timing.lag_max();
        if id == self.id() {
            return self.lag(now) <= lag_max;
        }
        let is_near = |lag: &Lag| lag.as_of().is_some() && lag.at(now) <= lag_max;
        self.matched(id) >= self.raft.raft.raft_log.committed
            || !self.is_sending_snapshot(id)
                && leading.followers.get(&id).is_some_and(|follower| is_near(&follower.lag))
    }

    /// What this replica can say of the shard, if it serves it.
    pub(in crate::shard) fn claim(
        &self,
        now: Moment,
        disk_answers: impl Fn(&NodeName) -> bool,
    ) -> Option<Claim> {
        let leading =
            self.leading.as_ref().filter(|it| matches!(it.stage, LeaderStage::Serving(_)))?;
        let members = &self.descriptor.members;
        let replicas = members.peers.iter().map(|(&id, peer)| {
            let answers = id == self.id() || leading.silence(id, now) < self.timing.0;
            ClaimedReplica {
                id,
                node: peer.node.clone(),
                store: peer.store,
                votes: members.votes(id),
                answers,
                keeps_up: answers && disk_answers(&peer.node) && self.keeps_up(leading, id, now),
            }
        });
        Some(Claim {
            term: leading.term,
            revision: 0,
            leader: members.peers[&self.id()].node.clone(),
            serving: true,
            replicas: replicas.collect(),
            last_id: members.last_id,
        })
    }
}
