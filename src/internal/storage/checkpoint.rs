//! The store's background task. It moves the overlay into the tables in bulk, recycles the segments
//! behind that, merges the overlay's large runs, and keeps a spare segment ready.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Cause, SegmentNumber,
    changes::Changes,
    durable::{Contents, Shared},
    log::{
        index::{EntryReader, NeededEntry},
        segments,
    },
    overlay::{Run, merged},
    stamp::Stamp,
};

/// A checkpoint is due when the overlay takes as much memory as this many segments have bytes…
const DUE_OVERLAY_SEGMENTS: usize = 2;

/// …or when it would free this many. That bounds what a start replays.
const DUE_OLD_SEGMENTS: usize = 7;

/// Writes wait for a checkpoint while the overlay takes this much…
const OVERLAY_BYTES_MAX: usize = 24 * 1024 * 1024;

/// …or while it would free this much of the log.
const OLD_BYTES_MAX: usize = 128 * 1024 * 1024;

/// About the most that one checkpoint moves of the entries that are still needed.
const MOVED_BYTES: usize = 8 * 1024 * 1024;

/// Deletions wait no longer for a checkpoint, so that their room comes back.
const DELETIONS_WAIT: Duration = Duration::from_secs(60);

/// How often views are given the present tables, so that those which a compaction has replaced go.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pressure {
    None,
    Due,
    Full,
}

pub(super) fn pressure(shared: &Shared) -> Pressure {
    let overlay = shared.contents.lock().overlay.bytes();
    let old = shared.segments.lock().old_bytes();
    let segment = shared.disk.segment_bytes();
    if overlay >= OVERLAY_BYTES_MAX || old >= OLD_BYTES_MAX {
        Pressure::Full
    } else if overlay >= DUE_OVERLAY_SEGMENTS * segment || old >= DUE_OLD_SEGMENTS * segment {
        Pressure::Due
    } else {
        Pressure::None
    }
}

/// Asks the writer to end a checkpoint's share of the writes.
pub(super) struct Freeze {
    /// The last segment that the checkpoint frees.
    through: Option<SegmentNumber>,
    moved: Vec<(NeededEntry, Bytes)>,
    reply: oneshot::Sender<Frozen>,
}

struct Frozen {
    runs: Vec<Arc<Run>>,
    stamp: Stamp,
    freed: Vec<SegmentNumber>,
}

impl Freeze {
    /// Between two writes. All frames up to `frame` are synced, and in the overlay.
    pub(super) fn carry_out(self, shared: &Shared, contents: &mut Contents, frame: u64) {
        let mut moved = Changes::default();
        if let Some(last) = self.through {
            contents.index.forget_through(last, self.moved, &mut moved);
        }
        contents.overlay.push(moved);
        let live = &mut shared.segments.lock().live;
        let freed = live.partition_point(|segment| Some(segment.number) <= self.through);
        let freed = live.drain(..freed).map(|segment| segment.number).collect();
        let stamp = Stamp { id: shared.id, frame, first_kept_frame: live[0].first_frame };
        let _ = self.reply.send(Frozen { runs: contents.overlay.freeze(), stamp, freed });
    }
}

pub(super) async fn run(shared: Arc<Shared>, mut stop: oneshot::Receiver<()>) -> Result<(), Cause> {
    let mut deletions_due = Instant::now() + DELETIONS_WAIT;
    loop {
        tokio::select! {
            biased;
            _ = &mut stop => return Ok(()),
            () = shared.wake_checkpoints.notified() => {}
            () = tokio::time::sleep(IDLE_INTERVAL) => show_tables(&shared, 0),
        }
        shared.gate.failure.check()?;
        if shared.segments.lock().lacks_spare() {
            segments::add_spare(&*shared.disk, &shared.segments)?;
        }
        let mut is_due = pressure(&shared) != Pressure::None;
        if is_due || Instant::now() >= deletions_due {
            deletions_due = Instant::now() + DELETIONS_WAIT;
            is_due = is_due || shared.contents.lock().overlay.deletes_data();
        }
        #[cfg(test)]
        let wanted = shared.checkpoint_wanted.lock().take().inspect(|_| is_due = true);
        match is_due {
            true => checkpoint(&shared).await?,
            false => merge_older_runs(&shared),
        }
        #[cfg(test)]
        drop(wanted);
    }
}

fn merge_older_runs(shared: &Shared) {
    while let Some((at, [earlier, later])) = { shared.contents.lock().overlay.next_merge() } {
        let merged = earlier.merge(&later);
        let mut contents = shared.contents.lock();
        contents.overlay.finish_merge(at, merged);
        let last_view = shared.publish(&contents);
        drop((contents, last_view));
        // That may have made room for writes.
        shared.queue.changed.notify_one();
    }
}

/// The present tables have what the overlay's first `runs` have.
fn show_tables(shared: &Shared, runs: usize) {
    let tables = shared.disk.tables();
    let mut contents = shared.contents.lock();
    contents.overlay.remove_first(runs);
    let last = (std::mem::replace(&mut contents.tables, tables), shared.publish(&contents));
    drop((contents, last));
}

async fn checkpoint(shared: &Shared) -> Result<(), Cause> {
    let (reply, frozen) = oneshot::channel();
    shared.queue.push_freeze(read_needed_entries(shared, reply)?);
    // Otherwise the store has closed or failed.
    let Ok(Frozen { runs, stamp, freed }) = frozen.await else { return Ok(()) };
    if let Some(delay) = shared.disk.delay(true) {
        delay.await?;
    }
    write_tables(shared, &runs, stamp)?;
    show_tables(shared, runs.len());
    shared.queue.changed.notify_one();
    segments::recycle(&*shared.disk, &shared.segments, freed)
}

fn read_needed_entries(shared: &Shared, reply: oneshot::Sender<Frozen>) -> Result<Freeze, Cause> {
    let mut freeze = Freeze { through: None, moved: Vec::new(), reply };
    let mut reader = EntryReader::new(&*shared.disk);
    let mut bytes = 0;
    let old = Vec::from_iter(shared.segments.lock().old().map(|segment| segment.number));
    for segment in old {
        if bytes >= MOVED_BYTES {
            break;
        }
        let needed = shared.contents.lock().index.needed_in(segment);
        for entry in needed {
            let read = reader.read(entry.place)?;
            bytes += read.len();
            freeze.moved.push((entry, read));
        }
        freeze.through = Some(segment);
    }
    Ok(freeze)
}

fn write_tables(shared: &Shared, runs: &[Arc<Run>], stamp: Stamp) -> Result<(), Cause> {
    let tables = shared.disk.tables();
    let stamp_bytes = stamp.bytes();
    // A key that was made and deleted since the last checkpoint leaves no trace. A read that fails
    // here shows again where the key is needed.
    let changes =
        merged(runs, &[]).filter(|(key, value)| value.is_some() || tables.get(key) != Ok(None));
    let mut changes = [(&Stamp::KEY[..], Some(&stamp_bytes[..]))].into_iter().chain(changes);
    shared.disk.write_tables(stamp.frame, &mut changes)
}
