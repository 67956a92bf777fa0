//! An archive on its way to a file. It gets its name only when it is whole, verified and synced.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use super::Archive;
use crate::shard::ArchiveError;

/// Deletes what it has written if it is dropped.
pub(crate) struct PartialArchive {
    file: NamedTempFile,
    path: PathBuf,
    overwrite: bool,
}

/// The folder that `file` is in.
pub(super) fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn taken(path: &Path) -> ArchiveError {
    ArchiveError::Refused(format!("{path:?} exists already; choose another name"))
}

fn unwritable(path: &Path, error: io::Error) -> ArchiveError {
    ArchiveError::Io(format!("cannot write {path:?}: {error}"))
}

impl PartialArchive {
    pub(crate) fn new(path: &Path, overwrite: bool) -> Result<Self, ArchiveError> {
        match path.symlink_metadata() {
            Ok(found) if !found.is_file() => {
                return Err(ArchiveError::Refused(format!("{path:?} is no plain file; name one")));
            }
            Ok(_) if !overwrite => return Err(taken(path)),
            _ => {}
        }
        let mut builder = tempfile::Builder::new();
        let file = builder.prefix(".greenroom-").suffix(".partial").tempfile_in(folder_of(path));
        let file = file.map_err(|error| unwritable(path, error.kind().into()))?;
        Ok(Self { file, path: path.into(), overwrite })
    }

    pub(crate) fn unwritable(&self, error: io::Error) -> ArchiveError {
        unwritable(&self.path, error)
    }

    pub(crate) fn finish(self) -> Result<Archive, ArchiveError> {
        let Self { file, path, overwrite } = self;
        let failed = |error| unwritable(&path, error);
        file.as_file().sync_all().map_err(failed)?;
        let archive = Archive::read(&path, file.reopen().map_err(failed)?)?;
        let named = if overwrite { file.persist(&path) } else { file.persist_noclobber(&path) };
        named.map_err(|it| match it.error.kind() {
            ErrorKind::AlreadyExists => taken(&path),
            _ => failed(it.error),
        })?;
        // Windows has no such call, and needs none.
        if !cfg!(windows) {
            File::open(folder_of(&path)).and_then(|folder| folder.sync_all()).map_err(failed)?;
        }
        Ok(archive)
    }
}

impl Write for PartialArchive {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.as_file_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
