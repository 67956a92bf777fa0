//! The snapshots that a replica sends, and the log that it keeps for their receivers.
//!
//! A snapshot holds only what is committed, so it outlives the term in which it was begun. It is
//! cancelled when another replica leads, since that one would not keep the log for it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use raft::eraftpb::Entry;
use tokio_util::sync::CancellationToken;

use super::{Replica, leader_state::CatchUp};
use crate::{
    env::Moment,
    ids::ReplicaId,
    shard::{effects::Effects, snapshot::OutgoingSnapshot},
};

/// The most log that is kept on disk for a snapshot, which is then given up. With a majority
/// missing nothing is written, so this never stands in the way of a shard's recovery.
const KEPT_BYTES_MAX: usize = 2 * 1024 * 1024 * 1024;

impl Replica {
    /// Starts a snapshot to a replica that lacks the start of our log, or does not exist yet.
    pub(in crate::shard) fn send_snapshot(
        &mut self,
        to: ReplicaId,
        now: Moment,
        effects: &mut Effects,
    ) {
        let Some(peer) = self.descriptor.members.peers.get(&to).cloned() else { return };
        let Some(leading) = &self.leading else { return };
        let is_due = leading.followers.get(&to).is_none_or(|it| now >= it.next_snapshot);
        if !is_due || self.is_sending_snapshot(to) {
            return;
        }
        let log_needed_after = Arc::new(AtomicU64::new(u64::MAX));
        let is_moving = Arc::new(AtomicBool::new(false));
        let cancelled = CancellationToken::new();
        effects.snapshots.push(OutgoingSnapshot {
            shard: self.shard,
            leader: self.id(),
            to,
            peer,
            has_answered: self.matched(to) > 0,
            log_needed_after: log_needed_after.clone(),
            is_moving: is_moving.clone(),
            cancelled: cancelled.clone(),
        });
        let _cancel = cancelled.drop_guard();
        self.catch_ups.insert(to, CatchUp::Snapshot { log_needed_after, is_moving, _cancel });
    }

    /// `index` is the snapshot's, if its last part was sent.
    pub(in crate::shard) fn snapshot_ended(
        &mut self,
        snapshot: &OutgoingSnapshot,
        index: Option<u64>,
        now: Moment,
    ) {
        if snapshot.cancelled.is_cancelled() {
            return;
        }
        self.catch_ups.remove(&snapshot.to);
        if let Some(leading) = &mut self.leading {
            let follower = leading.followers.entry(snapshot.to).or_default();
            // Requests that crossed the snapshot must not start another.
            follower.next_snapshot = now + self.timing.transfer();
            follower.has_snapshot_failed = index.is_none();
        }
        let Some(after) = index else { return };
        let bytes_max = self.raft.store().bytes().saturating_mul(2) + super::log::SHORT_BYTES_MAX;
        self.catch_ups.insert(snapshot.to, CatchUp::Log { after, bytes_max });
        // The follower's answer may be slow or lost, and raft-rs would ask for another snapshot.
        if self.is_leader()
            && let Some(progress) = self.raft.raft.mut_prs().get_mut(snapshot.to.0)
            && progress.matched < after
        {
            progress.become_probe();
            progress.next_idx = after + 1;
        }
    }

    /// Sends what was read of the log, from the index `first` on, to the followers that wait for it.
    pub(in crate::shard) fn send_evicted(&mut self, first: u64, entries: Vec<Entry>) {
        let is_read = !entries.is_empty();
        self.raft.mut_store().end_read(first, entries);
        let raft = &mut self.raft.raft;
        for id in self.descriptor.members.peers.keys().filter(|_| self.leading.is_some()) {
            if raft.prs().get(id.0).is_some_and(|progress| progress.next_idx == first) {
                raft.send_append(id.0);
                if is_read {
                    // Starts the next read, if the follower has room, without waiting for its answer.
                    raft.send_append(id.0);
                }
            }
        }
        self.raft.mut_store().lent = None;
    }

    pub(super) fn is_sending_snapshot(&self, to: ReplicaId) -> bool {
        matches!(self.catch_ups.get(&to), Some(CatchUp::Snapshot { .. }))
    }

    /// After a failure, a snapshot is progress only once a part of it has got through.
    pub(super) fn is_snapshot_promising(&self, to: ReplicaId) -> bool {
        let follower = self.leading.as_ref().and_then(|leading| leading.followers.get(&to));
        let Some(CatchUp::Snapshot { is_moving, .. }) = self.catch_ups.get(&to) else {
            return false;
        };
        is_moving.load(SeqCst) || !follower.is_some_and(|it| it.has_snapshot_failed)
    }

    /// The last entry that `follower` has told this leader that it has on disk.
    pub(super) fn matched(&self, follower: ReplicaId) -> u64 {
        self.raft.raft.prs().get(follower.0).map_or(0, |progress| progress.matched)
    }

    /// The last entry that may be compacted without wasting a snapshot.
    pub(super) fn oldest_needed_after_snapshots(&self) -> Option<u64> {
        let needs = self.catch_ups.iter().map(|(&id, catch_up)| match catch_up {
            CatchUp::Snapshot { log_needed_after, .. } => log_needed_after.load(SeqCst),
            CatchUp::Log { after, .. } => self.matched(id).max(*after),
        });
        needs.min()
    }

    /// Forgets the followers that have caught up, never will, or are no longer ours to serve.
    pub(super) fn tidy_catch_ups(&mut self) {
        let raft = &self.raft.raft;
        if ![raft::INVALID_ID, raft.id].contains(&raft.leader_id) {
            self.catch_ups.clear();
        }
        let log = self.raft.store();
        if log.bytes() > KEPT_BYTES_MAX {
            for (replica, _) in std::mem::take(&mut self.catch_ups) {
                tracing::warn!(
                    shard = %self.shard,
                    %replica,
                    "writes outrun a snapshot, which starts again; raise cluster.snapshot_rate"
                );
            }
        }
        self.catch_ups.retain(|id, catch_up| {
            let Some(progress) = raft.prs().get(id.0) else { return false };
            match *catch_up {
                CatchUp::Snapshot { .. } => true,
                CatchUp::Log { after, bytes_max } => {
                    let is_near = progress.matched >= after && log.is_short();
                    !is_near && log.bytes() <= bytes_max
                }
            }
        });
    }
}
