//! What can go wrong with a data folder, and the line between damage and other trouble.

use std::{
    io::{self, ErrorKind},
    path::Path,
    sync::Arc,
};

/// A node's data folder could not be opened, read or written. The message names the folder, the
/// cause and what to do.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the data folder {folder:?} {cause}")]
pub(crate) struct Error {
    folder: Arc<Path>,
    pub(super) cause: Cause,
}

impl Error {
    pub(crate) fn new(folder: &Path, cause: impl Into<Cause>) -> Self {
        Self { folder: folder.into(), cause: cause.into() }
    }

    /// Whether the data is sound, and only the right to read it has ended.
    pub(crate) fn is_lease_over(&self) -> bool {
        self.cause == Cause::LeaseOver
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Cause {
    #[error(
        "is in use by another process, or by another node in this one: stop that node, or give \
         each node a folder of its own"
    )]
    InUse,
    #[error("is not writable ({0}): check its owner, its permissions and how it is mounted")]
    NotWritable(String),
    #[error("cannot be made, because {0:?} is a file: move that file, or choose another folder")]
    FileInPlace(Arc<Path>),
    #[error("holds something else than a node's data, such as {0:?}: choose an empty folder")]
    Foreign(String),
    #[error(
        "has format version {found}, and this release reads up to version {known}: run a newer \
         release"
    )]
    NewerFormat { found: u32, known: u32 },
    #[error(
        "has data of format 1 beside later data, as after a copy over it: to start on the former, \
         move `tree` and `log` out of it"
    )]
    TwoFormats,
    #[error("is on a full disk ({0}): free some space, then start the node again")]
    DiskFull(String),
    /// The only cause for which data is set aside. It needs evidence from what was read: an
    /// operation that merely failed proves nothing.
    #[error(
        "is damaged ({0}): start the node again, and it will set the data aside and be rebuilt \
         from its peers; if it has none, run `greenroom recover`"
    )]
    Damaged(String),
    #[error("cannot be used, because the process is at a limit ({0}): raise that limit")]
    Exhausted(String),
    #[error(
        "could not be read or written ({0}): if that recurs, start the node on an empty folder on \
         a sound disk, and its peers will rebuild it"
    )]
    Io(String),
    #[error("takes no {what} of {bytes} bytes: the limit is {max}")]
    TooLarge { what: &'static str, bytes: usize, max: usize },
    #[error("has fallen {0} bytes behind its writers: the disk is stalled or too slow")]
    Behind(usize),
    #[error("is not read under a lease that is over")]
    LeaseOver,
    #[error("is closed")]
    Closed,
}

impl Cause {
    /// For an error from tables that have been opened, and so are known to have been whole.
    pub(super) fn of_table(error: lsm_tree::Error) -> Self {
        match error {
            lsm_tree::Error::Io(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
            {
                Self::Damaged(format!("a table is missing or cut short: {error}"))
            }
            other => other.into(),
        }
    }

    pub(super) fn of_mixed_stores() -> Self {
        Self::Damaged("it mixes the files of different stores".into())
    }

    pub(super) fn of_panic() -> Self {
        Self::Io("a thread that writes it has panicked".into())
    }
}

/// `ENFILE` and `EMFILE`, for which the standard library has no kind.
fn lacks_descriptors(error: &io::Error) -> bool {
    cfg!(unix) && matches!(error.raw_os_error(), Some(23 | 24))
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        let text = error.to_string();
        match error.kind() {
            _ if lacks_descriptors(&error) => Self::Exhausted(text),
            ErrorKind::OutOfMemory | ErrorKind::FileTooLarge => Self::Exhausted(text),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::DiskFull(text),
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Self::NotWritable(text),
            _ => Self::Io(text),
        }
    }
}

impl From<lsm_tree::Error> for Cause {
    fn from(error: lsm_tree::Error) -> Self {
        use lsm_tree::Error::*;
        match error {
            Io(error) => error.into(),
            ChecksumMismatch { .. } => Self::Damaged("a table fails its checksum".into()),
            // These are read before their checksum is.
            InvalidHeader(_) | InvalidTag(_) => {
                Self::Damaged("a table has a block with a bad header".into())
            }
            other => Self::Io(other.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_failure_of_the_system_counts_as_damage() {
        for code in 1..134 {
            let error = || io::Error::from_raw_os_error(code);
            for cause in [error().into(), lsm_tree::Error::Io(error()).into()] {
                assert!(!matches!(cause, Cause::Damaged(_)), "{}", error());
            }
        }
    }

    #[test]
    fn a_full_disk_and_a_lack_of_permission_are_named() {
        let message = |kind| Error::new(Path::new("data/a"), io::Error::from(kind)).to_string();
        assert!(message(ErrorKind::StorageFull).contains(r#""data/a" is on a full disk"#));
        assert!(message(ErrorKind::PermissionDenied).contains(r#""data/a" is not writable"#));
    }
}
