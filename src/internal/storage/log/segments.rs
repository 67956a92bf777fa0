//! Which files the log has: those that hold frames, and spares.
//!
//! A spare has been written all through, with zeros or in an earlier life. A sync of an append then
//! has no metadata to write, and takes less than half the time.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::scan::{AtDamage, frames_of};
use crate::{
    ids::StoreId,
    storage::{Cause, Disk, SegmentNumber},
};

/// As many as one checkpoint frees.
const SPARES_MAX: usize = 8;

/// So many segments' worth of frames stay behind the one that is written, although a checkpoint has
/// all that they did. After a restart, they let a follower that is a little behind catch up.
const KEPT_SEGMENTS: usize = 2;

#[derive(Debug, Clone, Copy)]
pub(in crate::storage) struct Segment {
    pub(in crate::storage) number: SegmentNumber,
    pub(in crate::storage) first_frame: u64,
    /// Where its last frame ends. One large frame can take it past the usual size.
    pub(in crate::storage) end: usize,
}

pub(in crate::storage) struct Segments {
    usual_bytes: usize,
    /// Oldest first. The last is being written.
    pub(in crate::storage) live: VecDeque<Segment>,
    /// Their names are durable, and above those of `live`.
    spares: VecDeque<SegmentNumber>,
    /// The writer's latest.
    last_taken: SegmentNumber,
    next_number: SegmentNumber,
}

impl Segments {
    pub(super) fn new(usual_bytes: usize, highest: Option<SegmentNumber>) -> Self {
        let next_number = highest.map_or(0, |it| it + 1);
        let (live, spares) = Default::default();
        Self { usual_bytes, live, spares, last_taken: 0, next_number }
    }

    /// The writer's next segment, and whether its file has yet to be made.
    pub(super) fn take_next(&mut self) -> (SegmentNumber, bool) {
        let spare = self.spares.pop_front();
        self.last_taken = spare.unwrap_or_else(|| self.new_number());
        (self.last_taken, spare.is_none())
    }

    pub(super) fn has_spare(&self) -> bool {
        !self.spares.is_empty()
    }

    fn new_number(&mut self) -> SegmentNumber {
        self.next_number += 1;
        self.next_number - 1
    }

    fn room(&self, segment: &Segment) -> usize {
        segment.end.max(self.usual_bytes)
    }

    /// Those that a checkpoint would free.
    pub(in crate::storage) fn old(&self) -> impl Iterator<Item = &Segment> {
        let mut room = 0;
        let kept = self.live.iter().rev().skip(1).take_while(|segment| {
            room += self.room(segment);
            room <= KEPT_SEGMENTS * self.usual_bytes
        });
        self.live.iter().take(self.live.len().saturating_sub(1 + kept.count()))
    }

    pub(in crate::storage) fn old_bytes(&self) -> usize {
        self.old().map(|segment| self.room(segment)).sum()
    }

    pub(in crate::storage) fn is_live(&self, number: SegmentNumber) -> bool {
        self.live.iter().any(|segment| segment.number == number)
    }

    pub(in crate::storage) fn lacks_spare(&self) -> bool {
        !self.has_spare() && self.live.back().is_some_and(|it| it.end > self.usual_bytes / 2)
    }
}

/// Makes a spare of zeros.
pub(in crate::storage) fn add_spare(
    disk: &dyn Disk,
    segments: &Mutex<Segments>,
) -> Result<(), Cause> {
    /// With larger writes the system may cache a file in larger pieces, and then writes a whole one
    /// at every sync.
    const WRITE_BYTES: usize = 4096;
    let number = segments.lock().new_number();
    let file = disk.write_segment(number, true)?;
    for offset in (0..disk.segment_bytes()).step_by(WRITE_BYTES) {
        file.write_at(offset, &[0; WRITE_BYTES])?;
    }
    file.sync()?;
    recycle(disk, segments, vec![number])
}

/// Makes spares of files that hold nothing of use, or deletes them. A new name voids their frames.
pub(in crate::storage) fn recycle(
    disk: &dyn Disk,
    segments: &Mutex<Segments>,
    mut files: Vec<SegmentNumber>,
) -> Result<(), Cause> {
    while !files.is_empty() {
        let mut renamed = Vec::new();
        for number in files {
            let is_wanted = segments.lock().spares.len() + renamed.len() < SPARES_MAX;
            if is_wanted && disk.read_segment(number)?.bytes()? <= disk.segment_bytes() {
                let name = segments.lock().new_number();
                disk.rename_segment(number, name)?;
                renamed.push(name);
            } else {
                disk.remove_segment(number)?;
            }
        }
        disk.sync_names()?;
        // The writer may have found no spare meanwhile, and have begun a file with a higher number.
        let mut segments = segments.lock();
        let passed = renamed.partition_point(|it| *it < segments.last_taken);
        segments.spares.extend(renamed.drain(passed..));
        files = renamed;
    }
    Ok(())
}

/// Fails unless a start would find all frames that `segment` had.
pub(in crate::storage) fn check(
    disk: &dyn Disk,
    id: StoreId,
    Segment { number, end, .. }: Segment,
) -> Result<(), Cause> {
    let mut bytes = vec![0; end];
    disk.read_segment(number)?.read_at(0, &mut bytes)?;
    let found = frames_of(&bytes, id, number, AtDamage::EndSegment).last().map_or(0, |it| it.end);
    match found >= end {
        true => Ok(()),
        false => Err(Cause::Damaged(format!("segment {number} is unreadable from byte {found}"))),
    }
}
