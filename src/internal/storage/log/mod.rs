//! One append-only log for all of a node's shards, in segments that are recycled.
//!
//! It holds the shards' entries, and every change of a key that cannot be made again from those.
//! A write is one frame, and one sync makes it durable.

pub(super) mod frame;
pub(super) mod index;
pub(super) mod scan;
pub(super) mod segments;

use std::sync::Arc;

use parking_lot::Mutex;

use self::{
    frame::{Frame, HEADER_BYTES},
    scan::AtDamage,
    segments::{Segment, Segments},
};
use super::{Batch, Cause, Disk, SegmentFile, SegmentNumber, stamp::Stamp};
use crate::ids::StoreId;

/// The buffer for frames is given back after one that is larger.
const BUFFER_BYTES_MAX: usize = 1024 * 1024;

/// The end of the log, for its one writer.
pub(super) struct Log {
    disk: Arc<dyn Disk>,
    id: StoreId,
    pub(super) segments: Arc<Mutex<Segments>>,
    file: SegmentFile,
    segment: Segment,
    last_frame: u64,
    synced_frame: u64,
    buffer: Vec<u8>,
}

impl Log {
    /// Shows `replay` the frames that `stamp` says to keep, cuts a torn tail, and goes on in a new
    /// segment. The frames up to `mark` were synced, so it is damage if one of those is lost.
    pub(super) fn recover(
        disk: Arc<dyn Disk>,
        stamp: Stamp,
        mark: u64,
        replay: &mut dyn FnMut(SegmentNumber, Frame<'_>) -> Result<(), Cause>,
    ) -> Result<Self, Cause> {
        let mut files = disk.segments()?;
        let mut segments = Segments::new(disk.segment_bytes(), files.last().copied());
        let mut last_frame = stamp.first_kept_frame - 1;
        let read = &mut |segment| scan::read_whole(&*disk, segment);
        scan::scan(&files, read, stamp.id, AtDamage::EndSegment, &mut |number, frame| {
            if frame.number <= last_frame {
                return Ok(());
            } else if frame.number > last_frame + 1 {
                // Each segment is synced before the next is begun, so only the last can be torn.
                return Err(Cause::Damaged(format!("frame {} of the log is lost", last_frame + 1)));
            }
            last_frame = frame.number;
            let open = segments.live.pop_back_if(|it| it.number == number);
            let first_frame = open.map_or(frame.number, |it| it.first_frame);
            segments.live.push_back(Segment { number, first_frame, end: frame.end });
            replay(number, frame)
        })?;
        let synced = mark.max(stamp.frame);
        if last_frame < synced {
            let lost = format!("the log can be read up to frame {last_frame} of {synced}");
            return Err(Cause::Damaged(lost));
        }
        // What a killed process left unsynced is about to be taken for fact.
        if let Some(last) = segments.live.back() {
            disk.write_segment(last.number, false)?.sync()?;
        }
        files.retain(|&number| !segments.is_live(number));
        let segments = Arc::new(Mutex::new(segments));
        segments::recycle(&*disk, &segments, files)?;
        if !segments.lock().has_spare() {
            segments::add_spare(&*disk, &segments)?;
        }
        let (file, segment) = begin_segment(&*disk, &segments, last_frame + 1)?;
        let (id, synced_frame) = (stamp.id, last_frame);
        let mut log =
            Self { disk, id, segments, file, segment, last_frame, synced_frame, buffer: vec![] };
        log.append_empty()?;
        log.sync()?;
        Ok(log)
    }

    pub(super) fn last_frame(&self) -> u64 {
        self.last_frame
    }

    pub(super) fn is_synced(&self) -> bool {
        self.synced_frame == self.last_frame
    }

    /// Writes what `batch` has for the log, if anything. Returns the frame and its segment.
    pub(super) fn append(
        &mut self,
        batch: &Batch,
    ) -> Result<Option<(SegmentNumber, Frame<'_>)>, Cause> {
        self.begin_frame();
        self.buffer.extend_from_slice(&batch.entries);
        batch.changes.logged().for_each(|change| frame::push_change(&mut self.buffer, change));
        if self.buffer.len() == HEADER_BYTES {
            return Ok(None);
        }
        self.write_frame()?;
        let records = &self.buffer[HEADER_BYTES..];
        let frame = Frame { number: self.last_frame, records, end: self.segment.end };
        Ok(Some((self.segment.number, frame)))
    }

    pub(super) fn append_empty(&mut self) -> Result<(), Cause> {
        self.begin_frame();
        self.write_frame()
    }

    fn begin_frame(&mut self) {
        self.buffer.clear();
        self.buffer.shrink_to(BUFFER_BYTES_MAX);
        self.buffer.resize(HEADER_BYTES, 0);
    }

    fn write_frame(&mut self) -> Result<(), Cause> {
        let end = self.segment.end;
        if end > 0 && end + self.buffer.len() > self.disk.segment_bytes() {
            self.sync()?;
            (self.file, self.segment) =
                begin_segment(&*self.disk, &self.segments, self.last_frame + 1)?;
        }
        frame::seal(&mut self.buffer, self.id, self.segment.number, self.last_frame + 1);
        self.file.write_at(self.segment.end, &self.buffer)?;
        self.last_frame += 1;
        self.segment.end += self.buffer.len();
        let live = &mut self.segments.lock().live;
        live.pop_back_if(|it| it.number == self.segment.number);
        live.push_back(self.segment);
        Ok(())
    }

    #[track_caller]
    pub(super) fn sync(&mut self) -> Result<(), Cause> {
        if !self.is_synced() {
            self.file.sync()?;
            self.synced_frame = self.last_frame;
        }
        self.disk.raise_mark(self.synced_frame)
    }
}

fn begin_segment(
    disk: &dyn Disk,
    segments: &Mutex<Segments>,
    first_frame: u64,
) -> Result<(SegmentFile, Segment), Cause> {
    let (number, is_new) = segments.lock().take_next();
    let file = disk.write_segment(number, is_new)?;
    if is_new {
        disk.sync_names()?;
    }
    Ok((file, Segment { number, first_frame, end: 0 }))
}
