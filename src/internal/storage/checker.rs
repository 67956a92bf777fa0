//! The background check: a thread that finds damage in what nobody reads.
//!
//! Every second a quick check looks at the small files, and at the names, sizes and times of the others, which
//! shows what a program has done to the folder. In between it slowly reads everything, which shows
//! what the disk has done.

use std::{
    fs::File,
    io,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    FirstFailure,
    engine::Tree,
    error::Cause,
    folder::{FormatMarker, MARKER, STORE, damaged, missing_is_damage},
    inspect::{check_catalogue, last_change},
    journal::{self, Journals},
    mark::{MarkFile, is_same_file},
    table::{self, KEYSPACE},
};
use crate::collections::VecMap;

const QUICK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Under 2 % of a slow cloud disk. A store of 35 GB is read in five hours.
const BYTES_A_SECOND: f64 = 2.0 * 1024.0 * 1024.0;

/// Keeps small tables and journals from being read without end.
const PAUSE_BETWEEN_PASSES: Duration = Duration::from_secs(5);

/// The check runs until this is dropped.
pub(super) struct CheckerThread {
    stop: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

pub(super) struct CheckedStore {
    pub(super) folder: PathBuf,
    pub(super) marker: FormatMarker,
    pub(super) mark: Arc<Mutex<MarkFile>>,
    pub(super) tree: Tree,
}

struct Checker {
    checked: CheckedStore,
    failure: Arc<FirstFailure>,
    stop: mpsc::Receiver<()>,
    next_quick_check: Instant,
    /// When each table's file was last known to have changed. fjall never changes one.
    changes: VecMap<PathBuf, i128>,
    journal: Option<NewestJournal>,
    /// The journals have their own time, since a pass over the tables can take hours.
    journals_due: Instant,
    /// Differs from start to start, so that a node which often restarts still reads every table.
    first_table: u64,
}

struct NewestJournal {
    number: u64,
    /// fjall never shrinks it.
    bytes: u64,
    file: File,
}

/// The store has closed or failed.
struct Ended;

pub(super) fn start(
    checked: CheckedStore,
    first_table: u64,
    failure: Arc<FirstFailure>,
) -> io::Result<CheckerThread> {
    let (sender, stop) = mpsc::channel();
    let mut checker = Checker {
        checked,
        failure,
        stop,
        next_quick_check: Instant::now() + QUICK_CHECK_INTERVAL,
        changes: VecMap::new(),
        journal: None,
        journals_due: Instant::now() + PAUSE_BETWEEN_PASSES,
        first_table,
    };
    // What later quick checks compare with. A failure shows again at the first of them.
    let _ = checker.check_table_times().and_then(|()| checker.check_newest_journal());
    let thread = std::thread::Builder::new().name("greenroom-check".into());
    let thread = thread.spawn(move || while checker.pass().is_ok() {})?;
    Ok(CheckerThread { stop: Some(sender), thread: Some(thread) })
}

impl Drop for CheckerThread {
    fn drop(&mut self) {
        self.stop = None;
        // It holds fjall's files open.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn time_for(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / BYTES_A_SECOND)
}

impl Checker {
    /// Reads every table once.
    fn pass(&mut self) -> Result<(), Ended> {
        self.rest(PAUSE_BETWEEN_PASSES)?;
        self.read_slowly(|this| check_catalogue(&this.store()).map(|()| 0))?;
        let mut paths: Vec<_> = self.changes.keys().cloned().collect();
        let first = self.first_table.checked_rem(paths.len() as u64).unwrap_or(0);
        paths.rotate_left(first as usize);
        for path in paths {
            self.read_slowly(|this| {
                // A compaction may have replaced it meanwhile.
                let (tables, _guard) = this.checked.tree.tables();
                tables.iter().find(|table| table.path == path).map_or(Ok(0), |it| it.check())
            })?;
        }
        Ok(())
    }

    /// Rests after `check` for as long as the bytes that it has read may take.
    fn read_slowly(
        &mut self,
        check: impl Fn(&mut Self) -> Result<u64, Cause>,
    ) -> Result<(), Ended> {
        let bytes = self.check_twice(check)?;
        self.rest(time_for(bytes))
    }

    fn rest(&mut self, span: Duration) -> Result<(), Ended> {
        let end = Instant::now() + span;
        loop {
            let wait = end.min(self.next_quick_check).saturating_duration_since(Instant::now());
            if self.stop.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
                return Err(Ended);
            }
            if Instant::now() >= self.next_quick_check {
                self.check_twice(Self::quick_check)?;
                self.next_quick_check = Instant::now() + QUICK_CHECK_INTERVAL;
            }
            if Instant::now() >= end {
                return Ok(());
            }
        }
    }

    /// Fails the store if `check` fails twice. Damage stays, while the sight of a folder that is
    /// being deleted, or of files that fjall is exchanging, does not.
    fn check_twice<T: Default>(
        &mut self,
        check: impl Fn(&mut Self) -> Result<T, Cause>,
    ) -> Result<T, Ended> {
        match check(self).or_else(|_| check(self)) {
            _ if self.failure.is_set() => Err(Ended),
            Ok(found) => Ok(found),
            // That says nothing of the disk, and the store may well have the descriptors it needs.
            Err(Cause::Exhausted(_)) => Ok(T::default()),
            Err(cause) => {
                self.failure.set(cause);
                Err(Ended)
            }
        }
    }

    fn quick_check(&mut self) -> Result<(), Cause> {
        let CheckedStore { folder, marker, mark, tree } = &self.checked;
        mark.lock().rewrite()?;
        if FormatMarker::read(folder)? != *marker {
            return Err(damaged(&folder.join(MARKER), "was replaced"));
        }
        tree.check_workers()?;
        self.check_manifest()?;
        self.check_table_times()?;
        self.check_newest_journal()
    }

    fn check_manifest(&self) -> Result<(), Cause> {
        let keyspace = self.store().join(KEYSPACE);
        let pointer = || std::fs::read(keyspace.join("current")).ok();
        let before = pointer();
        match table::listed_in(&keyspace) {
            // fjall has written the next manifest, and deleted this one.
            Err(_) if pointer() != before => Ok(()),
            listed => listed.map(drop),
        }
    }

    /// Hashes one table that has changed, so that touching them all costs no more than that a second.
    fn check_table_times(&mut self) -> Result<(), Cause> {
        let mut changes = VecMap::new();
        let mut has_hashed = false;
        let (tables, _guard) = self.checked.tree.tables();
        for table in tables {
            let file = table.path.metadata().map_err(|it| missing_is_damage(&table.path, it))?;
            let mut known = self.changes.get(&table.path).copied().unwrap_or(last_change(&file));
            if known != last_change(&file) && !has_hashed {
                table.check()?;
                has_hashed = true;
                known = last_change(&file);
            }
            changes.insert(table.path.clone(), known);
        }
        self.changes = changes;
        Ok(())
    }

    fn check_newest_journal(&mut self) -> Result<(), Cause> {
        let (number, path) = journal::list(&self.store())?.pop().expect("there is at least one");
        let file = File::open(&path).map_err(|error| missing_is_damage(&path, error))?;
        let found = file.metadata()?;
        let mut has_shrunk = false;
        if let Some(known) = &self.journal {
            // fjall would go on writing to the file that it has open.
            if known.number == number && !is_same_file(&known.file.metadata()?, &found) {
                return Err(damaged(&path, "was replaced"));
            }
            has_shrunk = (number, found.len()) < (known.number, known.bytes);
        }
        if has_shrunk || Instant::now() >= self.journals_due {
            let pause = time_for(self.check_journals()?).max(PAUSE_BETWEEN_PASSES);
            self.journals_due = Instant::now() + pause;
        }
        self.journal = Some(NewestJournal { number, bytes: found.len(), file });
        Ok(())
    }

    /// Whether a start would find every commit. Returns the bytes that were read.
    fn check_journals(&self) -> Result<u64, Cause> {
        let tree = &self.checked.tree;
        // Read first, so that the system has all commits up to it.
        let Some(latest) = tree.stamp()? else { return Ok(0) };
        let journals = Journals::read(&self.store())?;
        let is_whole = journals.first.is_some_and(|first| tree.has_flushed_all_before(first))
            && journals.last.is_some_and(|last| last.commits >= latest.commits);
        match is_whole || tree.has_flushed(latest.sequence_min) {
            true => Ok(journals.bytes()),
            false => Err(damaged(&self.store(), "has a journal that lacks commits")),
        }
    }

    fn store(&self) -> PathBuf {
        self.checked.folder.join(STORE)
    }
}
