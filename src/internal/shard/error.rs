//! Why a node's shards stop, and why a node may not start on its data folder again.

use serde::{Deserialize, Serialize};

use crate::{
    codec::{self, cbor::Record},
    ids::{NodeName, ShardId},
    storage,
};

/// Why the shards cannot go on. Each stops the node: restarting them could break a promise.
#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Storage(#[from] storage::Error),
    #[error("the data folder holds something that this release cannot read: {0}")]
    Unreadable(#[from] codec::Error),
    #[error("an invariant of the shards is broken: {0}")]
    Broken(String),
    #[error(transparent)]
    StartRefused(#[from] StartRefusal),
    #[error(
        "this release is too old for the cluster, which has put to use {0}; start a release that \
         reads that or, if it was removed on purpose, name it in `Builder::dropped`"
    )]
    TooOld(String),
    #[error("the name {0:?} belongs to a member of the cluster; give the client another node.name")]
    NamedLikeMember(NodeName),
}

impl From<raft::Error> for Error {
    fn from(error: raft::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

/// Stored in a data folder, so that every later start on it fails with this cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum StartRefusal {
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

impl Record for StartRefusal {}
