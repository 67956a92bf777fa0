//! Why a backup or a restore failed.

use crate::{shard, storage};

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

impl From<shard::Error> for ArchiveError {
    fn from(error: shard::Error) -> Self {
        Self::Io(error.to_string())
    }
}
