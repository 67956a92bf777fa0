//! All that a durable store needs of a disk, so that the simulator runs the same store on its own.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Cause, Change};
use crate::ids::ClusterId;

/// The name of one of the log's files. A file's number only ever rises.
pub(crate) type SegmentNumber = u32;

pub(crate) trait Disk: Send + Sync + 'static {
    /// The usual size of a segment. The sizes at which a checkpoint is due follow from it.
    fn segment_bytes(&self) -> usize;

    /// In rising order.
    fn segments(&self) -> Result<Vec<SegmentNumber>, Cause>;

    /// Makes it if `is_new`. One that should be there and is not is damage.
    fn write_segment(&self, number: SegmentNumber, is_new: bool) -> Result<SegmentFile, Cause>;

    fn read_segment(&self, number: SegmentNumber) -> Result<SegmentFile, Cause>;

    fn rename_segment(&self, from: SegmentNumber, to: SegmentNumber) -> Result<(), Cause>;

    fn remove_segment(&self, number: SegmentNumber) -> Result<(), Cause>;

    /// Makes durable which segments there are.
    #[track_caller]
    fn sync_names(&self) -> Result<(), Cause>;

    /// Notes, outside the log, that its frames up to this one are durable.
    fn raise_mark(&self, frame: u64) -> Result<(), Cause>;

    /// What the checkpoints have written.
    fn tables(&self) -> Arc<dyn Tables>;

    /// Adds `changes`, which are in the order of their keys, to the tables: atomically and durably.
    /// `sequence` rises from one call to the next.
    fn write_tables(
        &self,
        sequence: u64,
        changes: &mut dyn Iterator<Item = Change<'_>>,
    ) -> Result<(), Cause>;

    /// A real disk takes its time inside its calls. A simulated one takes it here.
    fn delay(&self, _syncs: bool) -> Option<BoxFuture<'static, Result<(), Cause>>> {
        None
    }

    /// Runs one of the store's tasks, which block on the disk.
    fn spawn(&self, name: &str, task: BoxFuture<'static, ()>) -> Result<(), Cause>;

    /// See [`Store::remember_cluster`](super::Store::remember_cluster).
    fn remember_cluster(&self, cluster: ClusterId);

    fn remembered_cluster(&self) -> Option<ClusterId>;

    /// The store's last call.
    fn close(&self);
}

pub(crate) type SegmentFile = Box<dyn File>;

pub(crate) trait File: Send + Sync {
    fn bytes(&self) -> Result<usize, Cause>;

    /// A file that is too short is damaged.
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), Cause>;

    fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<(), Cause>;

    #[track_caller]
    fn sync(&self) -> Result<(), Cause>;
}

pub(crate) type Pairs<'a> = Box<dyn Iterator<Item = Result<(Bytes, Bytes), Cause>> + 'a>;

/// The tables at one moment. Each key has its space's number in front.
pub(crate) trait Tables: Send + Sync {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Cause>;

    /// The pairs with keys in `from..to`, which is not empty, in order.
    fn range(&self, from: &[u8], to: &[u8]) -> Pairs<'_>;
}
