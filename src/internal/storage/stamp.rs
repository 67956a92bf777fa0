//! The first pair of every checkpoint, which says where in the log a start goes on.

use bytes::Buf;

use super::{Cause, Disk, Tables};
use crate::ids::StoreId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
    pub(super) id: StoreId,
    /// The tables have the changes of the frames up to this one. It is also their sequence number.
    pub(super) frame: u64,
    /// Frames from this one on have entries that the tables lack.
    pub(super) first_kept_frame: u64,
}

impl Stamp {
    /// No [`Space`](super::Space) has this prefix.
    pub(super) const KEY: [u8; 1] = [0];
    const BYTES: usize = 24;

    /// For tables that have all, and a log that has yet to begin after `frame`.
    pub(super) fn before_log(id: StoreId, frame: u64) -> Self {
        Self { id, frame, first_kept_frame: frame + 1 }
    }

    pub(super) fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        (bytes.len() == Self::BYTES).then(|| Self {
            id: StoreId(bytes.get_u64()),
            frame: bytes.get_u64(),
            first_kept_frame: bytes.get_u64(),
        })
    }

    pub(super) fn bytes(self) -> Vec<u8> {
        [self.id.0, self.frame, self.first_kept_frame].map(u64::to_be_bytes).concat()
    }

    pub(super) fn read(tables: &dyn Tables, id: StoreId) -> Result<Self, Cause> {
        match tables.get(&Self::KEY)?.and_then(|bytes| Self::from_bytes(&bytes)) {
            Some(stamp) if stamp.id == id => Ok(stamp),
            Some(_) => Err(Cause::of_mixed_stores()),
            None => Err(Cause::Damaged("its tables hold no checkpoint".into())),
        }
    }
}

/// Makes a store on a disk that has nothing.
pub(crate) fn format(disk: &dyn Disk, id: StoreId) -> Result<(), Cause> {
    let stamp = Stamp::before_log(id, 0);
    let bytes = stamp.bytes();
    disk.write_tables(stamp.frame, &mut [(&Stamp::KEY[..], Some(&bytes[..]))].into_iter())
}
