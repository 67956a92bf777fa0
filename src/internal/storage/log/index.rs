//! Where each shard's entries are: the latest in segments, and maybe earlier ones in the tables.
//!
//! An entry moves to the tables if it is still needed when its segment is recycled. So no shard
//! pins a segment, however idle it is or however long it keeps its log for a snapshot.

use std::{collections::VecDeque, ops::Range};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::frame::Record;
use crate::{
    collections::VecMap,
    ids::ShardId,
    storage::{Cause, Disk, SegmentFile, SegmentNumber, Space, changes::Changes, entry_key},
};

/// Of an entry's bytes.
#[derive(Clone, Copy)]
pub(in crate::storage) struct Place {
    pub(in crate::storage) segment: SegmentNumber,
    offset: u32,
    bytes: u32,
    /// That of its frame cannot be checked without reading all of that.
    checksum: u32,
}

#[derive(Default)]
struct ShardEntries {
    /// The index of the first of `places`.
    first: u64,
    places: VecDeque<Place>,
    /// Those up to this one are not needed.
    released: u64,
    /// The tables have none outside this range.
    in_tables: Range<u64>,
}

#[derive(Default)]
pub(in crate::storage) struct Index(VecMap<ShardId, ShardEntries>);

impl ShardEntries {
    fn delete_in_tables(shard: ShardId, indexes: Range<u64>, changes: &mut Changes) {
        for index in indexes {
            changes.push(Space::Log as u8, &[&entry_key(shard, index)], None);
        }
    }

    fn note_in_tables(&mut self, index: u64) {
        let start = if self.in_tables.is_empty() { index } else { self.in_tables.start };
        self.in_tables = start..index + 1;
    }

    /// Drops the entries from `index` on.
    fn cut(&mut self, shard: ShardId, index: u64, changes: &mut Changes) {
        if index < self.in_tables.end {
            let end = index.max(self.in_tables.start);
            Self::delete_in_tables(shard, end..self.in_tables.end, changes);
            self.in_tables.end = end;
        }
        match index.checked_sub(self.first).filter(|&kept| kept <= self.places.len() as u64) {
            Some(kept) => self.places.truncate(kept as usize),
            None => self.places.clear(),
        }
        self.first = index - self.places.len() as u64;
        self.released = self.released.min(index.saturating_sub(1));
    }
}

/// Its methods add to `changes` what must be done to the tables.
impl Index {
    /// For a start, which finds them in the order of their keys.
    pub(in crate::storage) fn note_in_tables(&mut self, shard: ShardId, index: u64) {
        self.0.entry(shard).or_default().note_in_tables(index);
    }

    #[inline]
    pub(in crate::storage) fn follow(
        &mut self,
        record: &Record<'_>,
        segment: SegmentNumber,
        changes: &mut Changes,
    ) {
        match *record {
            Record::Change(_) => {}
            Record::Clear(shard) => self.0.entry(shard).or_default().cut(shard, 0, changes),
            Record::Entry { shard, index, bytes, offset } => {
                let entries = self.0.entry(shard).or_default();
                entries.cut(shard, index, changes);
                let checksum = xxh3_64(bytes) as u32;
                let (offset, bytes) = (offset as u32, bytes.len() as u32);
                entries.places.push_back(Place { segment, offset, bytes, checksum });
            }
        }
    }

    pub(in crate::storage) fn release(&mut self, shard: ShardId, last: u64, changes: &mut Changes) {
        let Some(entries) = self.0.get_mut(&shard) else { return };
        entries.released = entries.released.max(last);
        let start = (last + 1).clamp(entries.in_tables.start, entries.in_tables.end);
        ShardEntries::delete_in_tables(shard, entries.in_tables.start..start, changes);
        entries.in_tables.start = start;
    }

    /// The first of `indexes` that segments hold, up to the one that passes `bytes_max`.
    pub(in crate::storage) fn places(
        &self,
        shard: ShardId,
        indexes: Range<u64>,
        bytes_max: usize,
    ) -> Vec<(u64, Place)> {
        let Some(ShardEntries { first, places, .. }) = self.0.get(&shard) else { return vec![] };
        let skipped = indexes.start.saturating_sub(*first).min(places.len() as u64);
        let mut bytes = 0;
        let fits = |(_, place): &(u64, Place)| {
            let had_room = bytes <= bytes_max;
            bytes += place.bytes as usize;
            had_room
        };
        let places = places.range(skipped as usize..).copied();
        (first + skipped..indexes.end).zip(places).take_while(fits).collect()
    }

    /// The entries in `segment` that are still needed.
    pub(in crate::storage) fn needed_in(&self, segment: SegmentNumber) -> Vec<NeededEntry> {
        let mut needed = Vec::new();
        for (&shard, ShardEntries { first, places, released, .. }) in self.0.iter() {
            let start = places.partition_point(|place| place.segment < segment);
            let within = places.range(start..).take_while(|place| place.segment == segment);
            let within = (first + start as u64..).zip(within).filter(|(it, _)| it > released);
            needed.extend(within.map(|(index, &place)| NeededEntry { shard, index, place }));
        }
        needed
    }

    /// Forgets the segments up to `last`. `moved` has all that was needed of them a moment ago.
    pub(in crate::storage) fn forget_through(
        &mut self,
        last: SegmentNumber,
        moved: Vec<(NeededEntry, Bytes)>,
        changes: &mut Changes,
    ) {
        for (NeededEntry { shard, index, .. }, bytes) in moved {
            let entries = self.0.entry(shard).or_default();
            let place = index.checked_sub(entries.first);
            let place = place.and_then(|at| entries.places.get(at as usize));
            if index > entries.released && place.is_some_and(|it| it.segment <= last) {
                changes.push(Space::Log as u8, &[&entry_key(shard, index)], Some(&[&bytes]));
                entries.note_in_tables(index);
            }
        }
        for entries in self.0.values_mut() {
            let forgotten = entries.places.partition_point(|place| place.segment <= last);
            entries.places.drain(..forgotten);
            entries.places.shrink_to(entries.places.len() * 4);
            entries.first += forgotten as u64;
        }
    }
}

pub(in crate::storage) struct NeededEntry {
    shard: ShardId,
    index: u64,
    pub(in crate::storage) place: Place,
}

/// Reads entries, and keeps the segment of the last one open.
pub(in crate::storage) struct EntryReader<'a> {
    disk: &'a dyn Disk,
    open: Option<(SegmentNumber, SegmentFile)>,
}

impl<'a> EntryReader<'a> {
    pub(in crate::storage) fn new(disk: &'a dyn Disk) -> Self {
        Self { disk, open: None }
    }

    pub(in crate::storage) fn read(&mut self, place: Place) -> Result<Bytes, Cause> {
        let Place { segment, offset, bytes, checksum } = place;
        let file = match self.open.take().filter(|(open, _)| *open == segment) {
            Some((_, file)) => file,
            None => self.disk.read_segment(segment)?,
        };
        let mut entry = vec![0; bytes as usize];
        file.read_at(offset as usize, &mut entry)?;
        self.open = Some((segment, file));
        match xxh3_64(&entry) as u32 == checksum {
            true => Ok(entry.into()),
            false => {
                Err(Cause::Damaged(format!("an entry in segment {segment} fails its checksum")))
            }
        }
    }
}
