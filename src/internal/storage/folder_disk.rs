//! The [`Disk`] of a data folder.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};

use super::{
    Cause, Change, Disk, File, FirstFailure, SegmentFile, SegmentNumber, Tables,
    checker::CheckerThread,
    cluster_file,
    compactor::Compactor,
    folder::{Folder, LOG, damaged, free_bytes, missing_is_damage, sync_folder},
    mark::{MarkFile, is_same_file},
    tree::Tree,
};
use crate::ids::ClusterId;

/// At 100,000 small writes a second, a node begins about four a second.
pub(super) const SEGMENT_BYTES: usize = 4 * 1024 * 1024;

pub(super) struct FolderDisk {
    pub(super) path: PathBuf,
    segment_bytes: usize,
    failure: Arc<FirstFailure>,
    /// The segments that were opened for writing last: the writer's, and maybe a spare.
    written: Mutex<Vec<(SegmentNumber, fs::Metadata)>>,
    pub(super) checker: Mutex<Option<CheckerThread>>,
    /// `None` once it is closed.
    open: RwLock<Option<OpenFiles>>,
}

/// The fields drop in this order, so the folder is released last.
pub(super) struct OpenFiles {
    compactor: Compactor,
    pub(super) tree: Arc<Tree>,
    pub(super) mark: Mutex<MarkFile>,
    _folder: Arc<Folder>,
}

fn segment_path(folder: &Path, number: SegmentNumber) -> PathBuf {
    folder.join(LOG).join(format!("{number:010}"))
}

/// In rising order, with their paths.
pub(super) fn list_segments(folder: &Path) -> Result<Vec<(SegmentNumber, PathBuf)>, Cause> {
    let log = folder.join(LOG);
    let mut segments = Vec::new();
    for entry in fs::read_dir(&log).map_err(|error| missing_is_damage(&log, error))? {
        let path = entry?.path();
        let number = || path.file_name()?.to_str()?.parse().ok();
        let number = number().filter(|&number| path == segment_path(folder, number));
        segments.extend(number.map(|number| (number, path)));
    }
    crate::collections::sort_by_key(&mut segments, |(number, _)| *number);
    Ok(segments)
}

impl FolderDisk {
    pub(super) fn new(
        folder: Arc<Folder>,
        tree: Tree,
        mark: MarkFile,
        segment_bytes: usize,
        failure: Arc<FirstFailure>,
    ) -> Result<Self, Cause> {
        let (path, tree) = (folder.path().to_owned(), Arc::new(tree));
        let place = path.clone();
        let compactor =
            Compactor::start(tree.clone(), failure.clone(), move || free_bytes(&place))?;
        let open = Some(OpenFiles { compactor, tree, mark: mark.into(), _folder: folder }).into();
        let (written, checker) = Default::default();
        Ok(Self { path, segment_bytes, failure, written, checker, open })
    }

    pub(super) fn with<T>(
        &self,
        act: impl FnOnce(&OpenFiles) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        act(self.open.read().as_ref().ok_or(Cause::Closed)?)
    }

    /// Fails unless the segment has `bytes`, and is the file that is being written if any is.
    pub(super) fn check_segment_file(
        &self,
        number: SegmentNumber,
        bytes: usize,
    ) -> Result<(), Cause> {
        let path = segment_path(&self.path, number);
        let found = path.metadata().map_err(|error| missing_is_damage(&path, error))?;
        let is_another = |(it, ours): &(_, _)| *it == number && !is_same_file(ours, &found);
        match self.written.lock().iter().any(is_another) {
            true => Err(damaged(&path, "was replaced")),
            false if found.len() < bytes as u64 => Err(damaged(&path, "is cut short")),
            false => Ok(()),
        }
    }

    fn open_segment(
        &self,
        number: SegmentNumber,
        how: &fs::OpenOptions,
    ) -> Result<RealFile, Cause> {
        let path = segment_path(&self.path, number);
        let file = how.open(&path).map_err(|error| missing_is_damage(&path, error))?;
        Ok(RealFile { file, path })
    }
}

impl Disk for FolderDisk {
    fn segment_bytes(&self) -> usize {
        self.segment_bytes
    }

    fn segments(&self) -> Result<Vec<SegmentNumber>, Cause> {
        Ok(list_segments(&self.path)?.into_iter().map(|(number, _)| number).collect())
    }

    fn write_segment(&self, number: SegmentNumber, is_new: bool) -> Result<SegmentFile, Cause> {
        let segment =
            self.open_segment(number, fs::File::options().write(true).create_new(is_new))?;
        let mut written = self.written.lock();
        if written.len() == 2 {
            written.remove(0);
        }
        written.push((number, segment.file.metadata()?));
        Ok(Box::new(segment))
    }

    fn read_segment(&self, number: SegmentNumber) -> Result<SegmentFile, Cause> {
        Ok(Box::new(self.open_segment(number, fs::File::options().read(true))?))
    }

    fn rename_segment(&self, from: SegmentNumber, to: SegmentNumber) -> Result<(), Cause> {
        let [from, to] = [from, to].map(|number| segment_path(&self.path, number));
        fs::rename(&from, to).map_err(|error| missing_is_damage(&from, error))
    }

    fn remove_segment(&self, number: SegmentNumber) -> Result<(), Cause> {
        let path = segment_path(&self.path, number);
        fs::remove_file(&path).map_err(|error| missing_is_damage(&path, error))
    }

    fn sync_names(&self) -> Result<(), Cause> {
        let log = self.path.join(LOG);
        sync_folder(&log).map_err(|error| missing_is_damage(&log, error))
    }

    fn raise_mark(&self, frame: u64) -> Result<(), Cause> {
        self.with(|open| open.mark.lock().raise(frame))
    }

    fn tables(&self) -> Arc<dyn Tables> {
        self.with(|open| Ok(open.tree.view())).expect("no store reads a disk that it has closed")
    }

    fn write_tables(
        &self,
        sequence: u64,
        changes: &mut dyn Iterator<Item = Change<'_>>,
    ) -> Result<(), Cause> {
        self.with(|OpenFiles { tree, compactor, .. }| {
            compactor.wake();
            tree.wait_for_compaction(&self.failure)?;
            tree.write(sequence, changes)?;
            compactor.wake();
            Ok(())
        })
    }

    fn spawn(&self, name: &str, task: BoxFuture<'static, ()>) -> Result<(), Cause> {
        let run = move || {
            // Without I/O, it opens no file and starts no thread.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            runtime.expect("such a runtime needs only memory").block_on(task);
        };
        std::thread::Builder::new().name(name.into()).spawn(run)?;
        Ok(())
    }

    fn remember_cluster(&self, cluster: ClusterId) {
        cluster_file::write(&self.path.join(cluster_file::NAME), cluster);
    }

    fn remembered_cluster(&self) -> Option<ClusterId> {
        cluster_file::read(&self.path.join(cluster_file::NAME))
    }

    fn close(&self) {
        let checker = self.checker.lock().take();
        drop(checker);
        let Some(open) = self.open.write().take() else { return };
        if !self.failure.is_set()
            && let Err(error) = open.mark.lock().sync()
        {
            tracing::error!("{}", self.failure.error(error.into()));
        }
        // Whoever was deleting the folder may have deleted the first record too.
        self.failure.record();
    }
}

struct RealFile {
    file: fs::File,
    path: PathBuf,
}

impl File for RealFile {
    fn bytes(&self) -> Result<usize, Cause> {
        Ok(self.file.metadata()?.len() as usize)
    }

    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), Cause> {
        read_at(&self.file, offset as u64, into).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => damaged(&self.path, "is cut short"),
            _ => error.into(),
        })
    }

    fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<(), Cause> {
        Ok(write_at(&self.file, offset as u64, bytes)?)
    }

    fn sync(&self) -> Result<(), Cause> {
        Ok(self.file.sync_data()?)
    }
}

#[cfg(unix)]
fn read_at(file: &fs::File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, into, offset)
}

#[cfg(unix)]
pub(super) fn write_at(file: &fs::File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

// No two threads use one handle at once.
#[cfg(not(unix))]
fn read_at(mut file: &fs::File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    io::Read::read_exact(&mut file, into)
}

#[cfg(not(unix))]
pub(super) fn write_at(mut file: &fs::File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    io::Write::write_all(&mut file, bytes)
}
