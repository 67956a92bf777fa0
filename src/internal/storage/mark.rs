//! The high-water mark: how far the log is known to be durable, kept outside it.
//!
//! Damage looks like the end of the log. The mark tells that from a torn tail. It is written only
//! after the sync that it describes, so it is never ahead. It is itself synced only at open and
//! close, so after a loss of power it may lag by the system's write-back delay, and damage to those
//! last frames would go unseen.

use std::{
    fs::{File, Metadata},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    error::Cause,
    folder::{LOCK, MARK, read_expected},
    folder_disk::write_at,
};
use crate::ids::{Generation, StoreId};

/// Three numbers and their checksum. That lies within one sector, so no write can tear it.
const FIELD_BYTES: usize = 24;
const BYTES: usize = FIELD_BYTES + 8;

#[derive(Debug, Clone, Copy)]
pub(super) struct Mark {
    pub(super) id: StoreId,
    pub(super) generation: Generation,
    /// The last frame that is durable. In format 1, the last commit.
    pub(super) synced: u64,
}

impl Mark {
    pub(super) fn read(path: &Path) -> Result<Self, Cause> {
        let bytes = read_expected(path)?;
        let mut rest = &bytes[..];
        (bytes.len() == BYTES)
            .then(|| Self {
                id: StoreId(rest.get_u64()),
                generation: Generation(rest.get_u64()),
                synced: rest.get_u64(),
            })
            .filter(|mark| mark.bytes()[..] == bytes)
            .ok_or_else(|| Cause::Damaged(format!("{MARK} fails its checksum")))
    }

    fn bytes(self) -> [u8; BYTES] {
        let mut bytes = [0; BYTES];
        let mut rest = &mut bytes[..];
        for number in [self.id.0, self.generation.0, self.synced] {
            rest.put_u64(number);
        }
        let checksum = xxh3_64(&bytes[..FIELD_BYTES]);
        bytes[FIELD_BYTES..].copy_from_slice(&checksum.to_be_bytes());
        bytes
    }
}

pub(super) struct MarkFile {
    path: PathBuf,
    file: File,
    mark: Mark,
    /// The folder's lock file, which is open for as long as this is, and never written.
    lock_path: PathBuf,
    lock_file: Metadata,
}

impl MarkFile {
    /// Makes `mark` durable.
    pub(super) fn open(path: &Path, mark: Mark) -> Result<Self, Cause> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        let lock_path = path.with_file_name(LOCK);
        let lock_file = lock_path.metadata()?;
        let mut this = Self { path: path.into(), file, mark, lock_path, lock_file };
        this.rewrite()?;
        this.sync()?;
        Ok(this)
    }

    /// Call only once the frames up to this one are durable.
    pub(super) fn raise(&mut self, frame: u64) -> Result<(), Cause> {
        self.mark.synced = frame;
        // Once a file's times have been read, Linux records those of its next write exactly, which
        // adds 40 µs to a sync. So the lock file tells whether the folder is still in its place.
        match self.lock_path.metadata().is_ok_and(|found| is_same_file(&found, &self.lock_file)) {
            true => self.write(),
            false => self.rewrite(),
        }
    }

    /// Mends whatever has happened to the file's bytes. Fails if it is no longer the file that a
    /// start would read: the system goes on taking writes to one that was deleted or moved.
    pub(super) fn rewrite(&mut self) -> Result<(), Cause> {
        let ours = self.file.metadata()?;
        let is_in_place = match self.path.metadata() {
            Ok(found) => is_same_file(&found, &ours),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                false
            }
            Err(error) => return Err(error.into()),
        };
        if !is_in_place {
            let how = format!("it, or its {MARK}, was deleted, moved or replaced while in use");
            return Err(Cause::Damaged(how));
        }
        if ours.len() > BYTES as u64 {
            self.file.set_len(BYTES as u64)?;
        }
        self.write()
    }

    fn write(&mut self) -> Result<(), Cause> {
        Ok(write_at(&self.file, 0, &self.mark.bytes())?)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}

#[cfg(unix)]
pub(super) fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

#[cfg(not(unix))]
pub(super) fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    one.created().ok() == other.created().ok()
}
