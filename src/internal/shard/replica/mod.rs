//! One replica of one shard: a raft-rs node under the lease's rules. It does no I/O; what it wants
//! read, written, sent or started goes into [`Effects`].
//!
//! Along its log, compacted <= visible <= applied <= committed <= last.

mod catch_up;
mod history;
mod lag;
mod leader_state;
mod leading;
mod log;
mod ready;
mod steering;
#[cfg(test)]
mod tests;

use std::time::Duration;

use raft::{
    RawNode, StateRole,
    eraftpb::{Message, MessageType},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::{
    lag::Lag,
    leader_state::{CatchUp, LeaderState},
    log::Log,
};
pub(super) use self::{lag::Pauses, log::RUN_BYTES, steering::SteeringInput};
use super::{
    Error,
    effects::Effects,
    layout::{Descriptor, HardState, Progress, ShardRecord, Slot, TermStarts, Tombstone},
    lease_rules::{LeaseTimers, TimerAction, Timing},
    members::Members,
};
use crate::{
    codec,
    collections::VecMap,
    env::Moment,
    ids::{NodeName, ReplicaId, ShardId},
    storage::{Batch, Store},
};

/// Keeps one catch-up message from delaying the entries of other shards.
const APPEND_BYTES_MAX: u64 = 256 * 1024;

/// Unanswered appends to one replica: enough to fill a distant link with small ones.
const APPENDS_IN_FLIGHT_MAX: usize = 64;

/// Keeps one shard's backlog from holding up the others' round.
const APPLY_BYTES_MAX: u64 = 1024 * 1024;

/// After a split vote each candidate draws one of these ranks. Two draw the same one time in eight,
/// and wait at most 350 ms longer by default.
const RANDOM_RANKS: u32 = 8;

pub(super) struct Replica {
    shard: ShardId,
    descriptor: Descriptor,
    raft: RawNode<Log>,
    timing: Timing,
    timers: LeaseTimers,
    progress: Progress,
    term_starts: TermStarts,
    /// As last handed to the store.
    stored: Progress,
    logged: HardState,
    /// The effects of the entries applied since. The log has those, so they can wait for a probe or
    /// a reader, and share one record of the progress.
    unstored: Batch,
    /// Whether `unstored` and `progress` go into the next round, however small they are.
    must_store: bool,
    /// The last entry whose effect shows in the store's views.
    visible: u64,
    /// Every replica has the log up to here on its disk, as of a leader's last probe.
    replicated: u64,
    /// How many readies wait for the disk.
    unsynced: usize,
    /// The end of the log at the last sync. No later entry may be acknowledged.
    synced: u64,
    leading: Option<LeaderState>,
    /// A snapshot that raft-rs has accepted and is about to hand back.
    staged: Option<(Slot, Members)>,
    catch_ups: VecMap<ReplicaId, CatchUp>,
    /// Of what is visible here, behind leaders that held their lease.
    lag: Lag,
}

impl Replica {
    pub(super) fn load(
        store: &dyn Store,
        shard: ShardId,
        timing: Timing,
        now: Moment,
        effects: &mut Effects,
    ) -> Result<Option<Self>, Error> {
        let view = &*store.view();
        let Some(descriptor) = Descriptor::read(view, shard)? else { return Ok(None) };
        let progress = Progress::read(view, shard)?
            .ok_or_else(|| codec::Error::new(format!("shard {shard} lacks its progress")))?;
        let log = Log::load(store, shard, &descriptor.members, &progress)?;
        let progress = Progress { compacted: log.compacted(), ..progress };
        log.release(&mut effects.round.batch);
        // It applies again what was committed after the store's last checkpoint.
        effects.touched.insert(shard);
        let term_starts = TermStarts::read(view, shard)?.unwrap_or_default();
        Ok(Some(Self { term_starts, ..Self::new(shard, descriptor, progress, log, timing, now)? }))
    }

    /// A replica that exists only to take a snapshot. Nothing of it is stored until it has.
    pub(super) fn blank(
        shard: ShardId,
        id: ReplicaId,
        slot: Slot,
        timing: Timing,
        now: Moment,
    ) -> Result<Self, Error> {
        let descriptor = Descriptor { id, slot, members: Members::default() };
        let log = Log::empty(shard, &descriptor.members, &Progress::default());
        Self::new(shard, descriptor, Progress::default(), log, timing, now)
    }

    fn new(
        shard: ShardId,
        descriptor: Descriptor,
        progress: Progress,
        log: Log,
        timing: Timing,
        now: Moment,
    ) -> Result<Self, Error> {
        let config = raft::Config {
            id: descriptor.id.0,
            applied: progress.applied.index,
            pre_vote: true,
            max_size_per_msg: APPEND_BYTES_MAX,
            max_inflight_msgs: APPENDS_IN_FLIGHT_MAX,
            max_committed_size_per_ready: APPLY_BYTES_MAX,
            // Followers learn the commit index from the next append or probe.
            skip_bcast_commit: shard != ShardId::CONTROL,
            ..raft::Config::default()
        };
        let synced = log.last().index;
        // The members are as of the last checkpoint, and may have changed long before the crash.
        let has_later_members = log.changes_members_after(progress.applied.index);
        let raft = RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!()))?;
        let is_alone =
            raft.raft.prs().is_singleton() && raft.raft.promotable() && !has_later_members;
        Ok(Self {
            shard,
            descriptor,
            raft,
            timing,
            timers: if is_alone {
                LeaseTimers::alone(timing, now)
            } else {
                LeaseTimers::new(timing, now)
            },
            progress,
            term_starts: TermStarts::default(),
            stored: progress,
            logged: progress.into(),
            unstored: Batch::default(),
            must_store: false,
            visible: progress.applied.index,
            replicated: 0,
            unsynced: 0,
            synced,
            leading: None,
            staged: None,
            catch_ups: VecMap::new(),
            lag: Lag::default(),
        })
    }

    pub(super) fn id(&self) -> ReplicaId {
        self.descriptor.id
    }

    pub(super) fn slot(&self) -> Slot {
        self.descriptor.slot
    }

    pub(super) fn is_leader(&self) -> bool {
        self.leading.is_some()
    }

    /// Like [`Replica::caught_up_at`], and `None` while a snapshot is replacing its data.
    pub(super) fn fresh_as_of(&self) -> Option<Moment> {
        self.lag.as_of().filter(|_| self.visible >= self.progress.compacted.index)
    }

    /// It has all that was committed at this moment. `None` until it has reached a commit index
    /// that a leader with a lease has named since the start.
    pub(super) fn caught_up_at(&self) -> Option<Moment> {
        self.lag.as_of()
    }

    pub(super) fn lag(&self, now: Moment) -> Duration {
        self.lag.at(now)
    }

    pub(super) fn share_memory_among(&mut self, replicas: usize) {
        self.raft.mut_store().share_memory_among(replicas);
    }

    pub(super) fn votes(&self) -> bool {
        self.descriptor.members.votes(self.id())
    }

    /// Whether it votes, and no change of voters is under way.
    pub(super) fn is_settled_voter(&self) -> bool {
        self.votes() && !self.descriptor.members.is_joint()
    }

    #[cfg(any(test, feature = "sim"))]
    pub(super) fn facts(&self) -> super::ReplicaFacts {
        let members = &self.descriptor.members;
        super::ReplicaFacts {
            shard: self.shard,
            id: self.id(),
            voters: members.voters.iter().copied().collect(),
            outgoing: members.outgoing.iter().copied().collect(),
            applied: self.progress.applied.index,
            persisted: self.raft.raft.raft_log.persisted,
            #[cfg(test)]
            log_memory_bytes: self.raft.store().memory_bytes(),
        }
    }

    /// Ends the lease for good, and has the voter with the longest log campaign at once. Unlike a
    /// hand-over, it needs nothing of the store.
    pub(super) fn resign(&mut self, now: Moment, effects: &mut Effects) {
        let raft = &self.raft.raft;
        let others = self.descriptor.members.voters.iter().filter(|id| **id != self.id());
        let successor = others.max_by_key(|id| raft.prs().get(id.0).map(|it| it.matched));
        let message = successor.map(|&to| self.timeout_now(to));
        self.step_down(now, effects);
        self.send(message, effects);
    }

    /// Makes `to` campaign at once, and exempts that campaign from the rule that protects leases.
    fn timeout_now(&self, to: ReplicaId) -> Message {
        let msg_type = MessageType::MsgTimeoutNow;
        let term = self.raft.raft.term;
        Message { msg_type, to: to.0, from: self.id().0, term, ..Message::default() }
    }

    /// Takes a message from another replica, on the node `sender`.
    pub(super) fn receive(
        &mut self,
        message: Message,
        sender: &NodeName,
        now: Moment,
        effects: &mut Effects,
    ) {
        use MessageType::*;
        let from = ReplicaId(message.from);
        let is_current = message.term >= self.raft.raft.term;
        match message.msg_type {
            MsgRequestVote | MsgRequestPreVote => {
                let is_transfer = message.context == raft::CAMPAIGN_TRANSFER;
                if !is_transfer && !self.timers.may_vote(now) {
                    return;
                }
            }
            MsgAppend | MsgHeartbeat | MsgSnapshot if is_current => {
                self.timers.acknowledged_leader(now);
                if message.msg_type == MsgHeartbeat {
                    self.must_store = true;
                    self.replicated = message.reject_hint;
                    // `send` has put the leader's commit index there, and marked it as current.
                    if message.commit_term == message.term {
                        self.lag.heard(message.index, self.visible, now);
                    }
                }
            }
            MsgAppendResponse | MsgHeartbeatResponse => {
                if let Some(leading) = &mut self.leading {
                    leading.followers.entry(from).or_default().heard = Some(now);
                }
            }
            // raft-rs cannot campaign between accepting a snapshot and applying it.
            MsgTimeoutNow if self.raft.raft.raft_log.applied < self.progress.compacted.index => {
                return;
            }
            MsgAppend | MsgHeartbeat | MsgSnapshot | MsgTimeoutNow => {}
            MsgRequestVoteResponse | MsgRequestPreVoteResponse => {}
            // Above all no forwarded proposal: an entry's term is always its proposer's.
            _ => return,
        }
        // A replica that lags may not yet know the leader that it must answer.
        if !self.descriptor.members.peers.contains_key(&from) {
            effects.senders.insert((self.shard, from), sender.clone());
        }
        // The only error is an answer from a replica that has been removed.
        self.drive(now, effects, |raft| drop(raft.step(message)));
    }

    /// Acts on the time. `rank` is `None` while this node should not seek the lead.
    pub(super) fn tick(&mut self, now: Moment, rank: Option<u32>, effects: &mut Effects) {
        self.tidy_catch_ups();
        self.watch_commits(now);
        match self.timers.poll(now, self.campaign_rank(rank.unwrap_or_default())) {
            // raft-rs insists that a new leader's log is on disk.
            Some(TimerAction::Campaign)
                if rank.is_some() && self.unsynced == 0 && self.raft.raft.promotable() =>
            {
                self.drive(now, effects, |raft| drop(raft.campaign()));
            }
            Some(TimerAction::StepDown) => {
                tracing::debug!(shard = %self.shard, "no quorum confirmed the lease; stepping down");
                self.step_down(now, effects);
            }
            Some(TimerAction::Reclaim) => {
                self.step_down(now, effects);
                let message = self.timeout_now(self.id());
                self.drive(now, effects, |raft| drop(raft.step(message)));
            }
            Some(TimerAction::Campaign) | None => {}
        }
    }

    /// Two replicas can have one rank: both are about to be replaced, or their rosters differ. They
    /// would split the vote for ever, so a candidate draws its next rank at random.
    fn campaign_rank(&self, rank: u32) -> u32 {
        let raft = &self.raft.raft;
        match raft.state {
            StateRole::Candidate => {
                xxh3_64_with_seed(&raft.id.to_be_bytes(), raft.term) as u32 % RANDOM_RANKS
            }
            _ => rank,
        }
    }

    pub(super) fn step_down(&mut self, now: Moment, effects: &mut Effects) {
        self.drive(now, effects, |raft| {
            let term = raft.raft.term;
            raft.raft.become_follower(term, raft::INVALID_ID);
        });
    }

    /// Every call that can change the role or the vote goes through here, so the lease and the
    /// timers never lag behind raft-rs.
    fn drive(&mut self, now: Moment, effects: &mut Effects, call: impl FnOnce(&mut RawNode<Log>)) {
        let ballot = (self.raft.raft.term, self.raft.raft.vote);
        call(&mut self.raft);
        let term = self.raft.raft.term;
        let vote = self.raft.raft.vote;
        if vote != raft::INVALID_ID && (term, vote) != ballot {
            self.timers.voted(now);
        }
        let leads = self.raft.raft.state == StateRole::Leader;
        if self.leading.take_if(|leading| !leads || leading.term.0 != term).is_some() {
            self.timers.deposed();
        }
        if leads && self.leading.is_none() {
            self.timers.elected(now);
            self.leading = Some(LeaderState::new(term, now));
        }
        effects.touched.insert(self.shard);
    }

    /// Deletes the replica for good.
    pub(super) fn destroy(mut self, effects: &mut Effects) {
        self.leading = None;
        self.free_slot(effects);
        let round = &mut effects.round;
        self.raft.mut_store().reset(Default::default(), &mut round.batch);
        Descriptor::erase(self.shard, &mut round.batch);
        Progress::erase(self.shard, &mut round.batch);
        HardState::erase(self.shard, &mut round.batch);
        Tombstone(self.id()).write(self.shard, &mut round.batch);
        round.batch.require_sync();
    }

    /// Has the slot swept after this round.
    fn free_slot(&self, effects: &mut Effects) {
        assert!(!self.is_leader(), "a lease could read a slot that is being swept");
        effects.round.freed.push(self.slot());
    }
}
