//! What a leader keeps beside raft-rs's own state: its lease, its waiters and its followers.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use tokio::sync::oneshot;
use tokio_util::sync::DropGuard;

use super::lag::Lag;
use crate::{
    collections::VecMap,
    env::Moment,
    ids::{NodeName, ReplicaId, Term},
    shard::lease::{Lease, ProposalReply},
};

/// Lives for one term. Dropping it ends the lease, and fails all who wait.
pub(super) struct LeaderState {
    pub(super) term: Term,
    pub(super) elected: Moment,
    pub(super) stage: LeaderStage,
    pub(super) followers: VecMap<ReplicaId, Follower>,
    /// A follower that has this much of the log keeps up.
    pub(super) commit_at_last_probe: u64,
    /// The commit index at the last tick.
    pub(super) last_commit: u64,
    /// Since when entries have waited beyond `last_commit`.
    pub(super) uncommitted_since: Moment,
    /// Since when its node has been stopping.
    pub(super) leaving_since: Option<Moment>,
    /// The entry being filled in this round.
    pub(super) entry: Vec<u8>,
    /// In the order of the log.
    pub(super) proposals: VecDeque<PendingProposal>,
    /// The index and weight of committed proposals that still take room, since a voter lacks them.
    pub(super) unreplicated: VecDeque<(u64, usize)>,
    /// Who waits to read, each with the index that must first be visible.
    pub(super) settling: VecDeque<(u64, ProposalReply)>,
    pub(super) lease: Option<Lease>,
}

pub(super) struct PendingProposal {
    pub(super) index: u64,
    /// What it takes of its shard's share of uncommitted bytes.
    pub(super) weight: usize,
    pub(super) reply: ProposalReply,
}

/// A leader goes through these in order. The senders tell the lease's task to hand over, and to
/// which node.
pub(super) enum LeaderStage {
    /// No entry of this term is committed, so raft-rs takes no probe.
    Elected,
    /// It gets its lease when a quorum confirms a probe.
    Probing,
    Opening(oneshot::Sender<Option<NodeName>>),
    Serving(oneshot::Sender<Option<NodeName>>),
    HandingOver(Option<ReplicaId>),
    /// The lease is given up, and the successor may be campaigning.
    Released,
}

#[derive(Default)]
pub(super) struct Follower {
    pub(super) heard: Option<Moment>,
    /// Of what it has on disk.
    pub(super) lag: Lag,
    /// No snapshot is begun before this.
    pub(super) next_snapshot: Moment,
    /// Its last snapshot did not get through.
    pub(super) has_snapshot_failed: bool,
}

/// A follower that is too far behind for a short log. This outlives the leader's term.
pub(super) enum CatchUp {
    Snapshot {
        log_needed_after: Arc<AtomicU64>,
        is_moving: Arc<AtomicBool>,
        _cancel: DropGuard,
    },
    /// It has the snapshot, and reads the log after it.
    Log {
        after: u64,
        /// If the log outgrows this, the follower is slower than the writes, and is given up.
        bytes_max: usize,
    },
}

impl LeaderState {
    pub(super) fn new(term: u64, now: Moment) -> Self {
        Self {
            term: Term(term),
            elected: now,
            stage: LeaderStage::Elected,
            followers: VecMap::new(),
            commit_at_last_probe: u64::MAX,
            last_commit: 0,
            uncommitted_since: now,
            leaving_since: None,
            entry: Vec::new(),
            proposals: VecDeque::new(),
            unreplicated: VecDeque::new(),
            settling: VecDeque::new(),
            lease: None,
        }
    }

    /// Tells those who wait to read that the store's views show the log up to `visible`.
    pub(super) fn wake_readers(&mut self, visible: u64) {
        while let Some((_, reply)) = self.settling.pop_front_if(|(index, _)| *index <= visible) {
            reply.send(Ok(()));
        }
    }

    /// For how long a follower has not answered.
    pub(super) fn silence(&self, id: ReplicaId, now: Moment) -> Duration {
        let heard = self.followers.get(&id).and_then(|follower| follower.heard);
        heard.map_or(Duration::MAX, |heard| now.since(heard))
    }
}

impl Drop for LeaderState {
    fn drop(&mut self) {
        // The lease ends before anyone learns that a proposal's outcome is unknown.
        if let Some(lease) = &self.lease {
            lease.end();
        }
    }
}
