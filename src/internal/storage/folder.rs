//! The data folder: who holds it, what it contains, and the marker that gives its format.
//!
//! ```text
//! greenroom.format   the marker: format version and store id, as text
//! greenroom.lock     locked while a node runs
//! greenroom.mark     how far the log is known to be durable
//! greenroom.damaged  what a running node found, so that the next start sets the data aside
//! greenroom.cluster  the cluster's id, which stays when the data is set aside
//! log/               the log's segments
//! tree/              the tables, and their manifest
//! damaged-1/         an earlier marker, mark, log and tree, set aside
//! ```

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use xxhash_rust::xxh3::xxh3_64;

use super::{Error, error::Cause, format_1::STORE};
use crate::{actor::Backoff, collections::sort_by_key, ids::StoreId};

/// Raised when an older release would misread anything in the folder.
pub(super) const FORMAT: u32 = 2;

pub(super) const MARKER: &str = "greenroom.format";
pub(super) const MARK: &str = "greenroom.mark";
pub(super) const DAMAGE_REPORT: &str = "greenroom.damaged";
pub(super) const LOG: &str = "log";
pub(super) const TREE: &str = "tree";
const MARKER_DRAFT: &str = "greenroom.format.new";
pub(super) const LOCK: &str = "greenroom.lock";
const SET_ASIDE: &str = "damaged-";

/// A node that was just killed or dropped needs a moment to let go.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// A data folder that is ours until this is dropped.
pub(super) struct Folder {
    path: PathBuf,
    lock: File,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct FormatMarker {
    pub(super) format: u32,
    pub(super) id: StoreId,
    pub(super) replaces_lost_data: bool,
    /// False while the store is being made. Such a store was never used, so it can be made again.
    pub(super) ready: bool,
}

impl Folder {
    /// Makes the folder if need be, and locks it. Writes nothing into one that is not a node's.
    pub(super) fn claim(path: &Path) -> Result<Self, Cause> {
        let path = std::path::absolute(path)?;
        if let Some(file) = path.ancestors().find(|place| place.is_file()) {
            return Err(Cause::FileInPlace(file.into()));
        }
        let missing = path.ancestors().take_while(|place| !place.exists()).count();
        fs::create_dir_all(&path)?;
        path.ancestors().skip(1).take(missing).try_for_each(sync_folder)?;
        refuse_foreign(&path)?;

        let lock = File::options().create(true).append(true).read(true).open(path.join(LOCK))?;
        take_lock(|| lock.try_lock())?;
        Ok(Self { path, lock })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// `None` if the folder has never held a store.
    pub(super) fn marker(&self) -> Result<Option<FormatMarker>, Cause> {
        let has_held_one = self.join(MARKER).try_exists()? || holds_data(&self.path)?;
        let marker = has_held_one.then(|| FormatMarker::read(&self.path)).transpose();
        match unless_missing(fs::read(self.join(DAMAGE_REPORT)).map(Some))? {
            Some(finding) if !matches!(marker, Err(Cause::NewerFormat { .. })) => {
                Err(Cause::Damaged(String::from_utf8_lossy(&finding).into()))
            }
            _ => marker,
        }
    }

    /// Atomic and durable.
    pub(super) fn write_marker(&self, marker: FormatMarker) -> io::Result<()> {
        let mut draft = File::create(self.join(MARKER_DRAFT))?;
        draft.write_all(marker.text().as_bytes())?;
        draft.sync_all()?;
        sync_folder(&self.path)?;
        fs::rename(self.join(MARKER_DRAFT), self.join(MARKER))?;
        sync_folder(&self.path)
    }

    /// Moves the store into a new subfolder, and returns that. The marker stays until a new one
    /// replaces it, so that a crash in between cannot make the folder look unused.
    pub(super) fn set_aside(&self) -> io::Result<PathBuf> {
        if !self.join(MARKER).try_exists()? {
            File::create(self.join(MARKER))?;
            sync_folder(&self.path)?;
        }
        let mut number = 1;
        while self.join(&format!("{SET_ASIDE}{number}")).try_exists()? {
            number += 1;
        }
        let aside = self.join(&format!("{SET_ASIDE}{number}"));
        fs::create_dir(&aside)?;
        fs::copy(self.join(MARKER), aside.join(MARKER))?;
        for name in [STORE, TREE, LOG, MARK, DAMAGE_REPORT] {
            unless_missing(fs::rename(self.join(name), aside.join(name)))?;
        }
        sync_folder(&aside)?;
        sync_folder(&self.path)?;
        Ok(aside)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing is not enough while a child that the host is forking shares the descriptor.
        let _ = self.lock.unlock();
    }
}

/// A data folder that is only read, and on which no node can start until this is dropped.
pub(crate) struct StoppedFolder {
    /// The folder, and then those with data that it has set aside, the latest first.
    pub(crate) stores: Vec<PathBuf>,
    _lock: Option<Folder>,
}

impl StoppedFolder {
    /// `None` if `path` is no data folder. It may be on a read-only disk.
    pub(crate) fn open(path: &Path) -> Result<Option<Self>, Error> {
        Self::try_open(path).map_err(|cause| Error::new(path, cause))
    }

    fn try_open(path: &Path) -> Result<Option<Self>, Cause> {
        let has_tree = || [path.join(TREE).join("tables"), path.join(STORE).join("keyspaces")];
        if !path.join(MARKER).is_file() && !has_tree().iter().any(|it| it.is_dir()) {
            return Ok(None);
        }
        let lock = unless_missing(File::open(path.join(LOCK)).map(Some))?;
        if let Some(lock) = &lock {
            take_lock(|| lock.try_lock_shared())?;
        }
        let mut set_aside = Vec::new();
        for entry in fs::read_dir(path)? {
            let name = entry?.file_name();
            let number = || name.to_str()?.strip_prefix(SET_ASIDE)?.parse::<u64>().ok();
            set_aside.extend(number().map(|number| (number, path.join(&name))));
        }
        sort_by_key(&mut set_aside, |(number, _)| *number);
        let set_aside = set_aside.into_iter().rev().map(|(_, path)| path);
        Ok(Some(Self {
            stores: [path.to_owned()].into_iter().chain(set_aside).collect(),
            _lock: lock.map(|lock| Folder { path: path.into(), lock }),
        }))
    }
}

fn take_lock(try_lock: impl Fn() -> Result<(), TryLockError>) -> Result<(), Cause> {
    let began = Instant::now();
    let mut retries = Backoff::BRIEF.retries(0);
    loop {
        match try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(_) if began.elapsed() >= LOCK_TIMEOUT => return Err(Cause::InUse),
            Err(_) => std::thread::sleep(retries.next_delay()),
        }
    }
}

impl FormatMarker {
    pub(super) fn read(folder: &Path) -> Result<Self, Cause> {
        Self::parse(&String::from_utf8_lossy(&read_expected(&folder.join(MARKER))?))
    }

    fn text(self) -> String {
        let Self { format, id, replaces_lost_data, ready } = self;
        let fields = format!(
            "format = {format}\nstore = {id}\nreplaces_lost_data = {replaces_lost_data}\n\
             ready = {ready}\n"
        );
        format!("{fields}checksum = {:016x}\n", xxh3_64(fields.as_bytes()))
    }

    fn parse(text: &str) -> Result<Self, Cause> {
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name));
        let read = |format| {
            Some(Self {
                format,
                id: StoreId(u64::from_str_radix(field("store = ")?, 16).ok()?),
                replaces_lost_data: field("replaces_lost_data = ")?.parse().ok()?,
                ready: field("ready = ")?.parse().ok()?,
            })
        };
        // The checksum covers the first line, so it tells a damaged number from a newer one.
        let has_rest = |marker: &Self| marker.text().lines().skip(1).eq(text.lines().skip(1));
        let known = (1..=FORMAT).filter_map(read).find(has_rest);
        // A later format may change anything but this one line.
        match (known, field("format = ").and_then(|number| number.parse().ok())) {
            (Some(marker), Some(found)) if found == marker.format => Ok(marker),
            (None, Some(found)) if found > FORMAT => {
                Err(Cause::NewerFormat { found, known: FORMAT })
            }
            _ => Err(Cause::Damaged(format!("{MARKER} fails its checksum"))),
        }
    }
}

/// Makes the next start set aside the store `id`. If the folder is gone it is made again, or a
/// cluster of one would start empty. Another store that was put in its place is left alone.
pub(super) fn record_damage(path: &Path, id: StoreId, finding: &str) -> io::Result<()> {
    if FormatMarker::read(path).is_ok_and(|marker| marker.id != id) {
        return Ok(());
    }
    if !path.try_exists()? {
        fs::create_dir(path)?;
    }
    let mut file = File::create(path.join(DAMAGE_REPORT))?;
    file.write_all(finding.as_bytes())?;
    file.sync_all()?;
    path.ancestors().take(2).try_for_each(sync_folder)
}

fn holds_data(path: &Path) -> io::Result<bool> {
    let has = |name| path.join(name).try_exists();
    Ok(has(MARK)? || has(DAMAGE_REPORT)? || has(LOCK)? && (has(TREE)? || has(STORE)?))
}

fn refuse_foreign(path: &Path) -> Result<(), Cause> {
    let mut names = Vec::new();
    for entry in fs::read_dir(path)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    // Asked after the listing, so that a node that is filling the folder now is seen as one.
    if path.join(MARKER).try_exists()? || holds_data(path)? {
        return Ok(());
    }
    // File systems and desktops put `lost+found` and hidden files into empty folders.
    let harmless = |name: &str| {
        [LOCK, MARKER_DRAFT, super::cluster_file::NAME, "lost+found"].contains(&name)
            || name.starts_with(SET_ASIDE)
            || name.starts_with('.')
    };
    let foreign = names.into_iter().filter(|name| !harmless(name)).min();
    foreign.map_or(Ok(()), |name| Err(Cause::Foreign(name)))
}

/// Reads a small file whose absence is damage.
pub(super) fn read_expected(path: &Path) -> Result<Vec<u8>, Cause> {
    fs::read(path).map_err(|error| missing_is_damage(path, error))
}

pub(super) fn damaged(path: &Path, how: &str) -> Cause {
    Cause::Damaged(format!("{path:?} {how}"))
}

pub(super) fn missing_is_damage(path: &Path, error: io::Error) -> Cause {
    match error.kind() {
        ErrorKind::NotFound => damaged(path, "is missing"),
        _ => match error.into() {
            Cause::Io(text) => Cause::Io(format!("{path:?}: {text}")),
            other => other,
        },
    }
}

pub(super) fn unless_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        result => result,
    }
}

/// What this process may still write to the disk of `path`. Without an answer, no end of room.
pub(super) fn free_bytes(path: &Path) -> u64 {
    #[cfg(unix)]
    if let Ok(disk) = rustix::fs::statvfs(path) {
        return disk.f_bavail.saturating_mul(disk.f_frsize);
    }
    let _ = path;
    u64::MAX
}

/// Makes the names in a folder durable. Windows has no such call, and needs none.
pub(super) fn sync_folder(path: &Path) -> io::Result<()> {
    if cfg!(windows) { Ok(()) } else { File::open(path)?.sync_all() }
}
