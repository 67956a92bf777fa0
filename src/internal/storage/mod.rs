//! A node's durable keys and values: atomic batches in, point-in-time views out.
//!
//! [`open()`] gives the store of a data folder, on fjall. A client's is [`in_memory`], and the
//! simulation has its own.

mod batch;
mod checker;
mod cluster_file;
mod engine;
mod error;
mod failure;
mod folder;
mod inspect;
mod journal;
mod mark;
mod memory;
mod open;
mod salvage;
mod table;
#[cfg(test)]
mod tests;
mod writer;

use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;

#[cfg(any(test, feature = "sim"))]
pub(crate) use self::error::Cause;
pub(crate) use self::error::Error;
pub(crate) use self::{
    batch::Batch,
    failure::FirstFailure,
    folder::StoppedFolder,
    memory::in_memory,
    open::open,
    salvage::{Damage, salvage},
};
use crate::{
    env::Env,
    ids::{ClusterId, Generation, StoreId},
};

/// Well below fjall's 65,535, which must also hold our prefix. A longer key fails its write.
pub(crate) const KEY_BYTES_MAX: usize = 32 * 1024;

/// Separate sets of keys. The numbers are part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Space {
    Meta = 1,
    Log = 2,
    State = 3,
}

pub(crate) trait Store: Send + Sync + 'static {
    /// Writes all of `batch` or none of it, and never blocks the caller's thread.
    ///
    /// Batches are written, and survive a crash, in the order of these calls, whether or not the
    /// future is polled. A synced batch, even an empty one, makes all earlier ones durable. Views
    /// taken after the future resolves see the batch. A failed batch may still have been written,
    /// and every write after it fails.
    fn write(&self, batch: Batch) -> BoxFuture<'static, Result<(), Error>>;

    /// The store as it is now. Cheap to take, but while it lives, old values cannot be dropped.
    fn view(&self) -> Arc<dyn View>;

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

/// Reads may wait for the disk.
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
