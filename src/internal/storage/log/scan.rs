//! Finds the log's frames in its segments, for a start, a salvage and the background check.

use super::frame::Frame;
use crate::{
    ids::StoreId,
    storage::{Cause, Disk, SegmentNumber},
};

/// What is done where a segment has no intact frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::storage) enum AtDamage {
    EndSegment,
    SearchOn,
}

pub(super) fn read_whole(disk: &dyn Disk, segment: SegmentNumber) -> Result<Vec<u8>, Cause> {
    let file = disk.read_segment(segment)?;
    let mut bytes = vec![0; file.bytes()?];
    file.read_at(0, &mut bytes)?;
    Ok(bytes)
}

pub(super) fn frames_of(
    bytes: &[u8],
    id: StoreId,
    segment: SegmentNumber,
    at_damage: AtDamage,
) -> impl Iterator<Item = Frame<'_>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let last = if at_damage == AtDamage::SearchOn { bytes.len() } else { offset };
        let frame = (offset..=last).find_map(|at| Frame::read(bytes, at, id, segment))?;
        offset = frame.end;
        Some(frame)
    })
}

/// Shows `visit` the intact frames in their order, which may have gaps.
///
/// Every start begins a new segment, whose first frame so records where the log was cut. What an
/// earlier segment has from that number on was never acknowledged, and is passed over.
pub(in crate::storage) fn scan(
    segments: &[SegmentNumber],
    read: &mut dyn FnMut(SegmentNumber) -> Result<Vec<u8>, Cause>,
    id: StoreId,
    at_damage: AtDamage,
    visit: &mut dyn FnMut(SegmentNumber, Frame<'_>) -> Result<(), Cause>,
) -> Result<(), Cause> {
    let mut cut = u64::MAX;
    let mut used = Vec::new();
    for &segment in segments.iter().rev() {
        let first = frames_of(&read(segment)?, id, segment, at_damage).next().map(|it| it.number);
        if let Some(first) = first.filter(|first| *first < cut) {
            used.push((segment, std::mem::replace(&mut cut, first)));
        }
    }
    for (segment, cut) in used.into_iter().rev() {
        let bytes = read(segment)?;
        let frames = frames_of(&bytes, id, segment, at_damage);
        frames.take_while(|it| it.number < cut).try_for_each(|frame| visit(segment, frame))?;
    }
    Ok(())
}
