//! What a replica does only while it leads: probes, the lease, proposals and snapshots.

mod steering;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use raft::ReadState;
use tokio::sync::oneshot;

pub(in crate::shard) use self::steering::Surroundings;
use super::{CatchUp, Replica, lag::Lag};
use crate::{
    actor::{Failure, Reason},
    env::Moment,
    ids::{NodeName, ReplicaId, Term},
    shard::{
        directory::{Claim, ClaimedReplica},
        effects::Effects,
        layout::Descriptor,
        lease::{Lease, LeaseContext, Outcome, PROPOSAL_OVERHEAD},
        state::Writes,
        tenure::Tenure,
    },
};

/// Proposals of one round share an entry until it is this large.
const ENTRY_BYTES: usize = 128 * 1024;

/// A leader that commits nothing for this long steps down, unless a follower is catching up: its
/// followers' disks have stalled.
const COMMIT_STALL: Duration = Duration::from_secs(15);

pub(super) struct Leading {
    pub(super) term: Term,
    elected: Moment,
    stage: Stage,
    followers: BTreeMap<ReplicaId, Follower>,
    /// The commit index one probe ago. A replica that has this much keeps up.
    pace: u64,
    /// The commit index, and since when entries have waited beyond it.
    stuck: (u64, Moment),
    /// Since when its node has been stopping.
    leaving_since: Option<Moment>,
    /// The entry being filled in this round.
    entry: Vec<u8>,
    /// By log index: who waits for a commit, with the weight of the proposal.
    proposals: VecDeque<(u64, usize, Outcome)>,
    /// By log index: who waits to read.
    settling: VecDeque<(u64, Outcome)>,
    lease: Option<Lease>,
}

enum Stage {
    /// No entry of this term is committed, so raft-rs takes no probe.
    Elected,
    Probing,
    Opening(oneshot::Sender<Option<NodeName>>),
    Serving(oneshot::Sender<Option<NodeName>>),
    HandingOver(Option<ReplicaId>),
    Released,
}

#[derive(Default)]
struct Follower {
    heard: Option<Moment>,
    /// Of what it has on disk.
    lag: Lag,
    next_snapshot: Moment,
}

impl Leading {
    pub(super) fn new(term: u64, now: Moment) -> Self {
        Self {
            term: Term(term),
            elected: now,
            stage: Stage::Elected,
            followers: BTreeMap::new(),
            pace: u64::MAX,
            stuck: (0, now),
            leaving_since: None,
            entry: Vec::new(),
            proposals: VecDeque::new(),
            settling: VecDeque::new(),
            lease: None,
        }
    }

    pub(super) fn heard(&mut self, from: ReplicaId, now: Moment) {
        self.followers.entry(from).or_default().heard = Some(now);
    }

    pub(super) fn visible(&mut self, index: u64) {
        while let Some((_, outcome)) = self.settling.pop_front_if(|(at, _)| *at <= index) {
            let _ = outcome.send(Ok(()));
        }
    }

    pub(super) fn has_readers(&self) -> bool {
        !self.settling.is_empty()
    }

    pub(super) fn may_send_snapshot(&self, to: ReplicaId, now: Moment) -> bool {
        self.followers.get(&to).is_none_or(|follower| now >= follower.next_snapshot)
    }

    pub(super) fn delay_snapshot(&mut self, to: ReplicaId, until: Moment) {
        self.followers.entry(to).or_default().next_snapshot = until;
    }

    fn silence(&self, id: ReplicaId, now: Moment) -> Duration {
        let heard = self.followers.get(&id).and_then(|follower| follower.heard);
        heard.map_or(Duration::MAX, |heard| now.since(heard))
    }
}

impl Drop for Leading {
    fn drop(&mut self) {
        // The lease ends before anyone learns that a proposal's outcome is unknown.
        if let Some(lease) = &self.lease {
            lease.end();
        }
    }
}

impl Replica {
    /// The term fence: a process can pause after checking its lease, and wake when this replica
    /// leads again, with other nodes' writes in between.
    fn leading_under(&mut self, lease: &Lease) -> Option<&mut Leading> {
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::TermFence) {
            return self.leading.as_mut().filter(|it| !matches!(it.stage, Stage::Released));
        }
        let fits = |l: &&mut Leading| l.term == lease.term() && !matches!(l.stage, Stage::Released);
        self.leading.as_mut().filter(fits)
    }

    pub(in crate::shard) fn propose(&mut self, lease: &Lease, writes: &Writes, outcome: Outcome) {
        let index = self.raft.raft.raft_log.last_index() + 1;
        let Some(leading) = self.leading_under(lease) else {
            let _ = outcome.send(Err(Failure::NotDelivered(Reason::Moved)));
            return;
        };
        writes.append_to(&mut leading.entry);
        leading.proposals.push_back((index, writes.bytes() + PROPOSAL_OVERHEAD, outcome));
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
        }
    }

    pub(in crate::shard) fn settle(&mut self, lease: &Lease, outcome: Outcome) {
        self.flush_proposals();
        let index = self.raft.raft.raft_log.last_index();
        let visible = self.visible;
        if let Some(leading) = self.leading_under(lease) {
            leading.settling.push_back((index, outcome));
            leading.visible(visible);
        }
    }

    pub(super) fn holds_lease(&self) -> bool {
        self.leading.as_ref().and_then(|leading| leading.lease.as_ref()).is_some_and(Lease::is_held)
    }

    /// Slow disks must not undo an election, and dead ones must not keep a leader.
    pub(super) fn watch_commits(&mut self, now: Moment, effects: &mut Effects) {
        let (Some(leading), raft) = (&mut self.leading, &self.raft.raft) else { return };
        let committed = raft.raft_log.committed;
        let is_catching_up = self.catch_ups.iter().any(|(&id, catch_up)| {
            matches!(catch_up, CatchUp::Snapshot { .. }) && self.descriptor.members.votes(id)
        });
        if committed != leading.stuck.0 || committed == raft.raft_log.last_index() || is_catching_up
        {
            leading.stuck = (committed, now);
        }
        if now.since(leading.stuck.1) > COMMIT_STALL {
            return self.step_down(now, effects);
        }
        if matches!(leading.stage, Stage::Elected) {
            let answers = |id: &&ReplicaId| {
                **id == self.descriptor.id || leading.silence(**id, now) <= self.timing.transfer()
            };
            if raft.prs().has_quorum(
                &self.descriptor.members.peers.keys().filter(answers).map(|id| id.0).collect(),
            ) {
                self.timers.elected(now);
            }
        }
    }

    pub(in crate::shard) fn probe(&mut self, now: Moment, effects: &mut Effects) {
        self.must_store = true;
        if self.holds_lease() {
            self.heard_commit(self.raft.raft.raft_log.committed, now);
        }
        self.measure_followers(now);
        match self.leading.as_ref().map(|leading| &leading.stage) {
            None => return,
            Some(Stage::Elected) => self.raft.ping(),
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
        let (Some(leading), raft) = (&mut self.leading, &self.raft.raft) else { return };
        for (id, follower) in &mut leading.followers {
            if let Some(progress) = raft.prs().get(id.0) {
                follower.lag.heard(raft.raft_log.committed, progress.matched, now);
            }
        }
    }

    /// Follows up on a ready: answers proposers, and takes or renews the lease.
    pub(super) fn lead_on(
        &mut self,
        confirmed: &[ReadState],
        now: Moment,
        leases: &LeaseContext,
        effects: &mut Effects,
    ) {
        let Some(leading) = &mut self.leading else { return };
        let applied = self.progress.applied;
        while let Some((_, weight, outcome)) =
            leading.proposals.pop_front_if(|(index, ..)| *index <= applied.index)
        {
            leading.lease.iter().for_each(|lease| lease.committed(weight));
            let _ = outcome.send(Ok(()));
        }
        if matches!(leading.stage, Stage::Elected) && applied.term == leading.term.0 {
            leading.stage = Stage::Probing;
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
            Some(lease) if lease.extend(until) => {}
            Some(_) => self.step_down(now, effects),
            None => {
                let Descriptor { id, slot, members } = &self.descriptor;
                let others = members.peers.iter().filter(|(other, _)| *other != id);
                let others = others.map(|(_, peer)| peer.node.clone()).collect();
                let lease =
                    Lease::new(leases.clone(), self.shard, leading.term, *slot, others, until);
                let (hand_over, handing_over) = oneshot::channel();
                effects.tenures.push(Tenure { lease: lease.clone(), handing_over });
                leading.stage = Stage::Opening(hand_over);
                leading.lease = Some(lease);
            }
        }
    }

    /// The layers above have opened the shard.
    pub(in crate::shard) fn opened(&mut self, lease: &Lease) {
        if let Some(leading) = self.leading_under(lease) {
            leading.stage = match std::mem::replace(&mut leading.stage, Stage::Probing) {
                Stage::Opening(hand_over) => Stage::Serving(hand_over),
                other => other,
            };
        }
    }

    /// The layers above have stopped. If `transfer`, the successor has all that they gave it.
    pub(in crate::shard) fn release(
        &mut self,
        lease: &Lease,
        transfer: bool,
        now: Moment,
        effects: &mut Effects,
    ) {
        self.flush_proposals();
        let Some(leading) = self.leading_under(lease) else { return };
        lease.end();
        match std::mem::replace(&mut leading.stage, Stage::Released) {
            Stage::HandingOver(Some(to)) => {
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
        matches!(stage, Some(Stage::HandingOver(_) | Stage::Released))
    }

    /// The last entry that may be compacted without leaving a live follower behind.
    pub(super) fn oldest_needed(&self, now: Moment) -> Option<u64> {
        let leading = self.leading.as_ref()?;
        let is_live = |id: &ReplicaId| leading.silence(*id, now) < self.timing.0;
        let by_log = |id: &ReplicaId| is_live(id) && !self.is_sending_snapshot(*id);
        leading.followers.keys().copied().filter(by_log).map(|id| self.matched(id)).min()
    }

    /// Whether a replica has on its disk all that was committed a short while ago.
    fn keeps_up(&self, leading: &Leading, id: ReplicaId, now: Moment) -> bool {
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
        let leading = self.leading.as_ref().filter(|it| matches!(it.stage, Stage::Serving(_)))?;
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
