//! A record that keeps a node from starting on its data folder.

use futures_util::future::BoxFuture;
use raft::{
    RaftLog, Storage,
    eraftpb::{Message, MessageType},
};
use serde::{Deserialize, Serialize};

use super::{
    Error,
    layout::{self, BAR, Position},
};
use crate::{
    codec::cbor::Record,
    ids::ShardId,
    storage::{self, Store},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Bar {
    #[error(
        "this node was drained and removed from its cluster; to join again, start it on an empty \
         data folder"
    )]
    Removed,
    #[error(
        "the data folder holds a restore that was cut short; delete the folder, and restore again"
    )]
    Restoring,
    #[error(
        "the data folder has lost writes to shard {0} that this node acknowledged: it was put back \
         from an old copy, or its disk does not honour syncs; move the folder away and start the \
         node on an empty one, which the other nodes will fill"
    )]
    Forgot(ShardId),
    #[error(
        "the data folder is an old copy: a peer has seen a start of this node that it lacks; move \
         the folder away and start the node on an empty one, which the other nodes will fill"
    )]
    OldCopy,
    #[error(
        "the leader of shard {0} lacks writes that this node knows were committed, so other nodes \
         have lost data; this folder still has them: to keep them, stop all nodes and run \
         `greenroom recover` on its dump alone; to give them up, start this node on an empty folder"
    )]
    Contradicted(ShardId),
}

impl Record for Bar {}

impl Bar {
    pub(super) fn check(store: &dyn Store) -> Result<(), Error> {
        layout::read::<Self>(&*store.view(), BAR)?.map_or(Ok(()), |bar| Err(bar.into()))
    }

    /// The write goes on if the future is dropped.
    pub(super) fn raise(self, store: &dyn Store) -> BoxFuture<'static, Result<(), storage::Error>> {
        layout::write_synced(store, BAR, &self)
    }
}

/// Whether `message`, from a leader of the present or a later term, shows a log that lacks what is
/// committed in `log`.
pub(super) fn append_contradicts(message: &Message, log: &RaftLog<impl Storage>) -> bool {
    let previous = Position { index: message.index, term: message.log_term };
    // After the first entry beyond the commit index, no other can tell more.
    let entries = message.entries.iter().take_while(|entry| entry.index <= log.committed + 1);
    let entries = entries.map(|entry| Position { index: entry.index, term: entry.term });
    message.msg_type == MessageType::MsgAppend
        && contradicts([previous].into_iter().chain(entries), log)
}

/// Whether a log with entries at these `places` lacks what is committed in `log`. raft-rs takes
/// that for impossible, and would drop the writes or go on with two histories.
pub(super) fn contradicts(
    mut places: impl Iterator<Item = Position>,
    log: &RaftLog<impl Storage>,
) -> bool {
    // It would stop the cluster before the checkers had seen the loss.
    #[cfg(test)]
    if crate::env::sabotage::is_off(crate::env::sabotage::Guard::Sync) {
        return false;
    }
    let compacted = log.first_index() - 1;
    // Terms never fall along a log, which judges the entries that this one does not hold.
    places.any(|Position { index, term }| match log.term(index.min(log.committed).max(compacted)) {
        Ok(0) | Err(_) => false,
        Ok(_) if term == 0 => false,
        Ok(own) if index < compacted => term > own,
        Ok(own) if index > log.committed => term < own,
        Ok(own) => term != own,
    })
}
