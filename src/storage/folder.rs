//! The data folder: who holds it, what it contains, and the marker that gives its format.
//!
//! ```text
//! greenroom.format   the marker: format version and store id, as text
//! greenroom.lock     locked while a node runs
//! greenroom.mark     how much the store is known to hold
//! store/             fjall's files
//! damaged-1/         an earlier marker, mark and store, set aside
//! ```

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use xxhash_rust::xxh3::xxh3_64;

use super::error::Cause;
use crate::ids::StoreId;

/// Raised when an older release would misread anything in the folder.
const FORMAT: u32 = 1;

pub(super) const MARKER: &str = "greenroom.format";
pub(super) const MARK: &str = "greenroom.mark";
pub(super) const STORE: &str = "store";
const MARKER_DRAFT: &str = "greenroom.format.new";
const LOCK: &str = "greenroom.lock";
const SET_ASIDE: &str = "damaged-";

/// A node that was just killed or dropped needs a moment to let go: half a second in all.
const LOCK_TRIES: u32 = 25;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// A data folder that is ours until this is dropped.
pub(super) struct Folder {
    path: PathBuf,
    lock: File,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Marker {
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
        for _ in 0..LOCK_TRIES {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path, lock }),
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        Err(Cause::InUse)
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// `None` if the folder has never held a store.
    pub(super) fn marker(&self) -> Result<Option<Marker>, Cause> {
        if self.join(MARKER).try_exists()? || holds_data(&self.path)? {
            Marker::parse(&String::from_utf8_lossy(&read_expected(&self.join(MARKER))?)).map(Some)
        } else {
            Ok(None)
        }
    }

    /// Atomic and durable.
    pub(super) fn write_marker(&self, marker: Marker) -> io::Result<()> {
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
        for name in [STORE, MARK] {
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

impl Marker {
    fn text(self) -> String {
        let Self { id, replaces_lost_data, ready } = self;
        let fields = format!(
            "format = {FORMAT}\nstore = {id}\nreplaces_lost_data = {replaces_lost_data}\n\
             ready = {ready}\n"
        );
        format!("{fields}checksum = {:016x}\n", xxh3_64(fields.as_bytes()))
    }

    fn parse(text: &str) -> Result<Self, Cause> {
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name));
        // A later format may change anything but this one line.
        if let Some(found) = field("format = ").and_then(|number| number.parse().ok())
            && found > FORMAT
        {
            return Err(Cause::NewerFormat { found, known: FORMAT });
        }
        let read = || {
            Some(Self {
                id: StoreId(u64::from_str_radix(field("store = ")?, 16).ok()?),
                replaces_lost_data: field("replaces_lost_data = ")?.parse().ok()?,
                ready: field("ready = ")?.parse().ok()?,
            })
        };
        read()
            .filter(|marker| marker.text().lines().eq(text.lines()))
            .ok_or_else(|| Cause::Damaged(format!("{MARKER} fails its checksum")))
    }
}

fn holds_data(path: &Path) -> io::Result<bool> {
    let has = |name| path.join(name).try_exists();
    Ok(has(MARK)? || has(LOCK)? && has(STORE)?)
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
        [LOCK, MARKER_DRAFT, "lost+found"].contains(&name)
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

pub(super) fn missing_is_damage(path: &Path, error: io::Error) -> Cause {
    match error.kind() {
        ErrorKind::NotFound => Cause::Damaged(format!("{path:?} is missing")),
        _ => error.into(),
    }
}

pub(super) fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Makes the names in a folder durable. Windows has no such call, and needs none.
fn sync_folder(path: &Path) -> io::Result<()> {
    if cfg!(windows) { Ok(()) } else { File::open(path)?.sync_all() }
}
