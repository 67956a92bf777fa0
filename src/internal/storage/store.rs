//! What every store does, be it on a disk, in memory or simulated.

use std::{ops::Range, sync::Arc, time::SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Batch, Error, FirstFailure, Space};
use crate::{
    env::Env,
    ids::{ClusterId, Generation, ShardId, StoreId},
};

pub(crate) trait Store: Send + Sync + 'static {
    /// Writes all of `batch` or none of it, and never blocks the caller's thread.
    ///
    /// Batches are written, and survive a crash, in the order of these calls, whether or not the
    /// future is polled. A synced batch, even an empty one, makes all earlier ones durable, but for
    /// their [unlogged](Batch::unlogged) changes. Views taken after the future resolves see the
    /// batch. A failed batch may still have been written, and every write after it fails.
    fn write(&self, batch: Batch) -> BoxFuture<'static, Result<(), Error>>;

    /// The store as it is now. Cheap to take, but while it lives, old values cannot be dropped.
    fn view(&self) -> Arc<dyn View>;

    /// The first of the shard's entries among `indexes`, each with its index: at most up to the one
    /// that passes `bytes_max`, and none only if there is none. It may wait for the disk.
    fn entries(
        &self,
        shard: ShardId,
        indexes: Range<u64>,
        bytes_max: usize,
    ) -> Result<Vec<(u64, Bytes)>, Error>;

    /// Set once a read or a write has failed, or the background check has found damage.
    fn failure(&self) -> &FirstFailure;

    /// Drawn when the store was made.
    fn id(&self) -> StoreId;

    /// Raised, durably, at every open.
    fn generation(&self) -> Generation;

    /// Whether this store was made because an earlier one in its place was damaged. It stays so.
    fn replaces_lost_data(&self) -> bool;

    /// Records the node's cluster where that outlasts damage to the store, if there is such a place.
    fn remember_cluster(&self, _cluster: ClusterId) {}

    /// What this store, or one that it replaces, was last told to remember.
    fn remembered_cluster(&self) -> Option<ClusterId> {
        None
    }

    /// Syncs what was written, ends the store's threads and releases its folder. Handles and views
    /// that remain give errors from then on.
    fn close(&self) -> BoxFuture<'static, ()>;
}

/// The store at one moment. Reads may wait for the disk, so they are not for the Raft thread.
pub(crate) trait View: Send + Sync {
    fn get(&self, space: Space, key: &[u8]) -> Result<Option<Bytes>, Error>;

    /// The pairs with keys in `from..to`, in order, up to and including the one with which keys and
    /// values together pass `bytes_max`.
    fn scan(
        &self,
        space: Space,
        from: &[u8],
        to: &[u8],
        bytes_max: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, Error>;
}

/// A view of which every read fails.
impl View for Error {
    fn get(&self, _: Space, _: &[u8]) -> Result<Option<Bytes>, Error> {
        Err(self.clone())
    }

    fn scan(&self, _: Space, _: &[u8], _: &[u8], _: usize) -> Result<Vec<(Bytes, Bytes)>, Error> {
        Err(self.clone())
    }
}

/// The clock keeps generations rising when a folder is wiped; the count, when the clock goes back.
pub(crate) fn next_generation(previous: Generation, env: &dyn Env) -> Generation {
    let since_epoch = env.wall_clock().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Generation((previous.0 + 1).max(since_epoch.as_millis() as u64))
}

/// Takes from `pairs` what [`View::scan`] promises.
pub(crate) fn page<E>(
    pairs: impl Iterator<Item = Result<(Bytes, Bytes), E>>,
    bytes_max: usize,
) -> Result<Vec<(Bytes, Bytes)>, E> {
    let mut page = Vec::new();
    let mut bytes = 0;
    for pair in pairs {
        let (key, value) = pair?;
        bytes += key.len() + value.len();
        page.push((key, value));
        if bytes > bytes_max {
            break;
        }
    }
    Ok(page)
}
