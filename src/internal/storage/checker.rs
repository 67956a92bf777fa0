//! The background check: a thread that finds damage in what nobody reads.
//!
//! Every second a quick check looks at the small files, and at the names, sizes and times of the others, which
//! shows what a program has done to the folder. In between it slowly reads everything, which shows
//! what the disk has done.

use std::{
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
    durable::Shared,
    error::Cause,
    folder::{FormatMarker, MARKER, TREE, damaged, missing_is_damage},
    folder_disk::FolderDisk,
    inspect::last_change,
    log::segments::{self, Segment, Segments},
    table_file::{self, TableFile},
};
use crate::{collections::VecMap, storage::SegmentNumber};

const QUICK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Under 2 % of a slow cloud disk. A store of 35 GB is read in five hours.
const BYTES_A_SECOND: f64 = 2.0 * 1024.0 * 1024.0;

/// Keeps small tables and logs from being read without end.
const PAUSE_BETWEEN_PASSES: Duration = Duration::from_secs(5);

/// The check runs until this is dropped.
pub(super) struct CheckerThread {
    stop: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

struct Checker {
    disk: Arc<FolderDisk>,
    marker: FormatMarker,
    segments: Arc<Mutex<Segments>>,
    failure: Arc<FirstFailure>,
    stop: mpsc::Receiver<()>,
    next_quick_check: Instant,
    /// When each table's file was last known to have changed. No table is ever written again.
    changes: VecMap<PathBuf, i128>,
    /// The log has its own time, since a pass over the tables can take hours.
    segment_due: Instant,
    /// The least number of the segment that is read next.
    next_segment: SegmentNumber,
    /// Differs from start to start, so that a node which often restarts still reads every table.
    first_table: u64,
}

/// The store has closed or failed.
struct Ended;

pub(super) fn start(
    disk: Arc<FolderDisk>,
    store: &Shared,
    marker: FormatMarker,
    first_table: u64,
) -> io::Result<CheckerThread> {
    let (sender, stop) = mpsc::channel();
    let mut checker = Checker {
        disk,
        marker,
        segments: store.segments.clone(),
        failure: store.gate.failure.clone(),
        stop,
        next_quick_check: Instant::now() + QUICK_CHECK_INTERVAL,
        changes: VecMap::new(),
        segment_due: Instant::now() + PAUSE_BETWEEN_PASSES,
        next_segment: 0,
        first_table,
    };
    // What later quick checks compare with. A failure shows again at the first of them.
    let _ = checker.check_table_times();
    let thread = std::thread::Builder::new().name("greenroom-check".into());
    let thread = thread.spawn(move || while checker.pass().is_ok() {})?;
    Ok(CheckerThread { stop: Some(sender), thread: Some(thread) })
}

impl Drop for CheckerThread {
    fn drop(&mut self) {
        self.stop = None;
        // It holds tables open.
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
        let mut paths: Vec<_> = self.changes.keys().cloned().collect();
        let first = self.first_table.checked_rem(paths.len() as u64).unwrap_or(0);
        paths.rotate_left(first as usize);
        for path in paths {
            self.read_slowly(|this| {
                // A compaction may have replaced it meanwhile.
                let (tables, _guard) = this.table_files()?;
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
    /// being deleted, or of files that are being exchanged, does not.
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

    fn table_files(&self) -> Result<(Vec<TableFile>, impl Sized + use<>), Cause> {
        self.disk.with(|open| Ok(open.tree.files()))
    }

    fn quick_check(&mut self) -> Result<(), Cause> {
        self.disk.with(|open| open.mark.lock().rewrite())?;
        if FormatMarker::read(&self.disk.path)? != self.marker {
            return Err(damaged(&self.disk.path.join(MARKER), "was replaced"));
        }
        self.check_manifest()?;
        self.check_table_times()?;
        self.check_log()
    }

    fn check_manifest(&self) -> Result<(), Cause> {
        let tree = self.disk.path.join(TREE);
        let pointer = || std::fs::read(tree.join("current")).ok();
        let before = pointer();
        match table_file::listed_in(&tree) {
            // The next manifest has been written, and this one deleted.
            Err(_) if pointer() != before => Ok(()),
            listed => listed.map(drop),
        }
    }

    /// Hashes one table that has changed, so that touching them all costs no more than that a second.
    fn check_table_times(&mut self) -> Result<(), Cause> {
        let mut changes = VecMap::new();
        let mut has_hashed = false;
        let (tables, _guard) = self.table_files()?;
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

    /// Looks at the file of every segment, and reads one if that is due.
    fn check_log(&mut self) -> Result<(), Cause> {
        let live = self.segments.lock().live.clone();
        let unless_recycled = |segment: &Segment, checked: Result<(), Cause>| {
            if self.segments.lock().is_live(segment.number) { checked } else { Ok(()) }
        };
        for segment in &live {
            unless_recycled(segment, self.disk.check_segment_file(segment.number, segment.end))?;
        }
        if Instant::now() >= self.segment_due {
            let next = live.iter().find(|it| it.number >= self.next_segment).unwrap_or(&live[0]);
            unless_recycled(next, segments::check(&*self.disk, self.marker.id, *next))?;
            let is_last = live.back().is_some_and(|last| last.number == next.number);
            let pause = if is_last { PAUSE_BETWEEN_PASSES } else { Duration::ZERO };
            self.segment_due = Instant::now() + time_for(next.end as u64).max(pause);
            self.next_segment = next.number + 1;
        }
        Ok(())
    }
}
