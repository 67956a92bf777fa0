//! The snapshots that a replica sends, and the log that it keeps for their receivers.
//!
//! A snapshot holds only what is committed, so it outlives the term in which it was ordered. It is
//! cancelled when another replica leads, since that one would not keep the log for it.

use tokio_util::sync::{CancellationToken, DropGuard};

use super::Replica;
use crate::{
    env::Moment,
    ids::ReplicaId,
    shard::{
        effects::Effects,
        snapshot::{Order, Start},
    },
};

/// The most log that is kept on disk for a snapshot, which is then given up. With a majority
/// missing nothing is written, so this never stands in the way of a shard's recovery.
const KEPT_BYTES_MAX: usize = 2 * 1024 * 1024 * 1024;

/// A follower that is too far behind for the log in memory.
pub(super) enum CatchUp {
    Snapshot {
        start: Start,
        _cancel: DropGuard,
    },
    /// It has the snapshot, and reads the log after it.
    Log {
        after: u64,
        /// If the log outgrows this, the follower is slower than the writes, and is given up.
        bytes_max: usize,
    },
}

impl Replica {
    /// Starts a snapshot to a replica that lacks the start of our log, or does not exist yet.
    pub(in crate::shard) fn send_snapshot(
        &mut self,
        to: ReplicaId,
        now: Moment,
        effects: &mut Effects,
    ) {
        let Some(peer) = self.descriptor.members.peers.get(&to).cloned() else { return };
        let is_due = self.leading.as_ref().is_some_and(|it| it.may_send_snapshot(to, now));
        if !is_due || self.is_sending_snapshot(to) {
            return;
        }
        let order = Order {
            shard: self.shard,
            leader: self.id(),
            to,
            peer,
            has_answered: self.matched(to) > 0,
            start: Start::default(),
            cancelled: CancellationToken::new(),
        };
        let _cancel = order.cancelled.clone().drop_guard();
        self.catch_ups.insert(to, CatchUp::Snapshot { start: order.start.clone(), _cancel });
        effects.snapshots.push(order);
    }

    /// `is_whole` if its last part was sent.
    pub(in crate::shard) fn snapshot_ended(&mut self, order: &Order, is_whole: bool, now: Moment) {
        if order.cancelled.is_cancelled() {
            return;
        }
        self.catch_ups.remove(&order.to);
        if let Some(leading) = &mut self.leading {
            // Requests that crossed the snapshot must not start another.
            leading.delay_snapshot(order.to, now + self.timing.transfer());
        }
        let Some(&after) = order.start.get().filter(|_| is_whole) else { return };
        let bytes_max = self.raft.store().bytes().saturating_mul(2) + super::log::MEMORY_BYTES_MAX;
        self.catch_ups.insert(order.to, CatchUp::Log { after, bytes_max });
        // The follower's answer may be slow or lost, and raft-rs would ask for another snapshot.
        if self.is_leader()
            && let Some(progress) = self.raft.raft.mut_prs().get_mut(order.to.0)
            && progress.matched < after
        {
            progress.become_probe();
            progress.next_idx = after + 1;
        }
    }

    pub(super) fn is_sending_snapshot(&self, to: ReplicaId) -> bool {
        matches!(self.catch_ups.get(&to), Some(CatchUp::Snapshot { .. }))
    }

    /// The last entry that `follower` has told this leader that it has on disk.
    pub(super) fn matched(&self, follower: ReplicaId) -> u64 {
        self.raft.raft.prs().get(follower.0).map_or(0, |progress| progress.matched)
    }

    /// The last entry that may be compacted without wasting a snapshot.
    pub(super) fn oldest_needed_after_snapshots(&self) -> Option<u64> {
        let needs = self.catch_ups.iter().filter_map(|(&id, catch_up)| match catch_up {
            CatchUp::Snapshot { start, .. } => start.get().copied(),
            CatchUp::Log { after, .. } => Some(self.matched(id).max(*after)),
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
                    let is_near = progress.matched >= after && log.is_in_memory();
                    !is_near && log.bytes() <= bytes_max
                }
            }
        });
    }
}
