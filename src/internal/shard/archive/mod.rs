//! Shards' data outside a cluster: backups, dumps of stopped nodes, and clusters founded on them.

mod backup;
mod cut;
mod dump;
mod format;
#[cfg(test)]
mod fuzz;
mod restore;

use bytes::Bytes;

pub(super) use self::cut::{Cuts, run};
pub(crate) use self::{
    backup::Backup,
    dump::{dump, has_replicas},
    format::{Contents, verify},
    restore::{Restoring, newest},
};
use super::{Table, after, layout::Slot};
use crate::storage::{self, Space, View};

/// Small enough that reading or writing one part does not delay a probe.
const PART_BYTES: usize = 256 * 1024;

/// Keys without their slot, and values.
type Pairs = Vec<(Bytes, Bytes)>;

/// Why a backup, a dump, a restore or a recovery failed. The text names the cause and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ArchiveError {
    /// The cluster could not give a backup, or not to its end. Another attempt may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// A file is no archive, is truncated or corrupt, or is from a newer release.
    #[error("{0}")]
    Unreadable(String),
    /// Nothing was done, because data could have been lost or mixed up.
    #[error("{0}")]
    Refused(String),
    /// A file or a data folder could not be read or written.
    #[error("{0}")]
    Io(String),
}

impl From<storage::Error> for ArchiveError {
    fn from(error: storage::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl From<super::Error> for ArchiveError {
    fn from(error: super::Error) -> Self {
        Self::Io(error.to_string())
    }
}

/// State that an actor handed over is for its very next activation, and stale for any other.
fn is_archived(key: &[u8]) -> bool {
    key.first() != Some(&(Table::HandedOver as u8))
}

/// A part of a replica's data from the key `from` on, and the key at which to go on, if any.
fn part(
    view: &dyn View,
    slot: Slot,
    from: &[u8],
) -> Result<(Pairs, Option<Bytes>), storage::Error> {
    let pairs = view.scan(Space::State, &slot.key(from), &slot.end(), PART_BYTES)?;
    let next = pairs.last().map(|(key, _)| after(&key[Slot::BYTES..]).into());
    let pairs = pairs.into_iter().map(|(key, value)| (key.slice(Slot::BYTES..), value));
    Ok((pairs.filter(|(key, _)| is_archived(key)).collect(), next))
}
