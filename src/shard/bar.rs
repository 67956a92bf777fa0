//! A record that keeps a node from starting on its data folder.

use serde::{Deserialize, Serialize};

use super::{
    Error,
    layout::{self, BAR},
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
}

impl Record for Bar {}

impl Bar {
    pub(super) fn check(store: &dyn Store) -> Result<(), Error> {
        layout::read::<Self>(&*store.view(), BAR)?.map_or(Ok(()), |bar| Err(bar.into()))
    }

    pub(super) async fn raise(self, store: &dyn Store) -> Result<(), storage::Error> {
        layout::write_synced(store, BAR, &self).await
    }
}
