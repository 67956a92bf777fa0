//! Notices that this replica, or its leader, has lost writes that were acknowledged.
//!
//! That takes a disk that does not honour syncs, or a data folder that was put back from a copy.
//! raft-rs takes it for impossible, and would drop the writes or go on with two histories.

use raft::eraftpb::{Message, MessageType};

use super::Replica;
use crate::shard::{StartRefusal, layout::Position, snapshot::SnapshotHead};

impl Replica {
    /// Call it before raft-rs sees `message`.
    pub(in crate::shard) fn check_history(&self, message: &Message) -> Result<(), StartRefusal> {
        let term = self.raft.raft.term;
        let log = &self.raft.raft.raft_log;
        let &Message { index, commit, log_term, .. } = message;
        match message.msg_type {
            _ if message.term < term => Ok(()),
            // It commits only what its receiver has acknowledged to that leader, after a sync.
            MessageType::MsgHeartbeat if commit > 0 => {
                let differs =
                    log_term != 0 && commit > log.committed && !log.match_term(commit, log_term);
                let has_forgotten = message.term > term || commit > log.last_index() || differs;
                if has_forgotten { Err(StartRefusal::Forgot(self.shard)) } else { Ok(()) }
            }
            MessageType::MsgAppend => {
                self.check_position(Position { index, term: log_term })?;
                // After the first entry beyond the commit index, no other can tell more.
                let entries = message.entries.iter().take_while(|it| it.index <= log.committed + 1);
                entries.map(Position::of).try_for_each(|it| self.check_position(it))
            }
            _ => Ok(()),
        }
    }

    /// The same for a snapshot, as far as its head tells.
    pub(in crate::shard) fn check_snapshot_history(
        &self,
        head: &SnapshotHead,
    ) -> Result<(), StartRefusal> {
        let mut positions = head.term_starts.0.iter().chain([&head.position]);
        positions.try_for_each(|it| self.check_position(*it))
    }

    /// Fails if a log with an entry at this position lacks what this replica knows to be committed.
    fn check_position(&self, Position { index, term }: Position) -> Result<(), StartRefusal> {
        // It would stop the cluster before the checkers had seen the loss.
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::Sync) {
            return Ok(());
        }
        let log = &self.raft.raft.raft_log;
        let compacted = log.first_index() - 1;
        // Terms never fall along a log, which judges the entries that this one does not hold.
        let contradicts = match log.term(index.min(log.committed).max(compacted)) {
            Ok(0) | Err(_) => false,
            Ok(_) if term == 0 => false,
            Ok(own) if index < compacted => term > own,
            Ok(own) if index > log.committed => term < own,
            Ok(own) => term != own,
        };
        if contradicts { Err(StartRefusal::Contradicted(self.shard)) } else { Ok(()) }
    }
}
