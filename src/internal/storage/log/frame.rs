//! The bytes of the log. A segment is a row of frames, each of which is one write.
//!
//! | A frame's bytes | Hold |
//! |---|---|
//! | 8 | A checksum of all that follows, seeded with the segment's number, so that what a recycled file still holds fails it |
//! | 8 | The store's id |
//! | 8 | The frame's number, which rises by one |
//! | 4 | The size of its records |
//!
//! | A record's first byte | Is followed by |
//! |---|---|
//! | 1, a put | The sizes of key (2) and value (4), and those |
//! | 2, a deletion | The size of the key (2), and that |
//! | 3, an entry | Its shard (2), index (8) and size (4), and its bytes |
//! | 4, the clearing of a shard's log | The shard (2) |
//!
//! Numbers are little-endian.

use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    ids::{ShardId, StoreId},
    storage::{Cause, Change, SegmentNumber},
};

pub(super) const HEADER_BYTES: usize = 28;
const CHECKSUM_BYTES: usize = 8;

const PUT: u8 = 1;
const DELETE: u8 = 2;
const ENTRY: u8 = 3;
const CLEAR: u8 = 4;

pub(in crate::storage) enum Record<'a> {
    Change(Change<'a>),
    /// With its index, and the offset of its bytes in the segment.
    Entry {
        shard: ShardId,
        index: u64,
        bytes: &'a [u8],
        offset: usize,
    },
    Clear(ShardId),
}

pub(super) fn push_change(records: &mut Vec<u8>, (key, value): Change<'_>) {
    records.push(if value.is_some() { PUT } else { DELETE });
    records.put_u16_le(key.len() as u16);
    if let Some(value) = value {
        records.put_u32_le(value.len() as u32);
    }
    records.extend_from_slice(key);
    records.extend_from_slice(value.unwrap_or_default());
}

#[inline]
pub(in crate::storage) fn push_entry(
    records: &mut Vec<u8>,
    shard: ShardId,
    index: u64,
    parts: &[&[u8]],
) {
    let bytes: usize = parts.iter().map(|part| part.len()).sum();
    records.push(ENTRY);
    records.extend_from_slice(&shard.0.to_le_bytes());
    records.extend_from_slice(&index.to_le_bytes());
    records.extend_from_slice(&(bytes as u32).to_le_bytes());
    parts.iter().for_each(|part| records.extend_from_slice(part));
}

pub(in crate::storage) fn push_clear(records: &mut Vec<u8>, shard: ShardId) {
    records.push(CLEAR);
    records.put_u16_le(shard.0);
}

pub(in crate::storage) fn cleared_shards(records: &[u8]) -> impl Iterator<Item = ShardId> {
    let frame = Frame { number: 0, records, end: records.len() };
    frame.records().filter_map(|record| match record {
        Ok(Record::Clear(shard)) => Some(shard),
        _ => None,
    })
}

/// Fills in the header, for which `frame` begins with room.
pub(super) fn seal(frame: &mut [u8], id: StoreId, segment: SegmentNumber, number: u64) {
    let record_bytes = u32::try_from(frame.len() - HEADER_BYTES).expect("batches are bounded");
    let (checksum, rest) = frame.split_at_mut(CHECKSUM_BYTES);
    let mut header = &mut *rest;
    header.put_u64_le(id.0);
    header.put_u64_le(number);
    header.put_u32_le(record_bytes);
    checksum.copy_from_slice(&xxh3_64_with_seed(rest, segment.into()).to_le_bytes());
}

#[derive(Clone, Copy)]
pub(in crate::storage) struct Frame<'a> {
    pub(in crate::storage) number: u64,
    pub(super) records: &'a [u8],
    /// The offset in its segment at which it ends.
    pub(super) end: usize,
}

impl<'a> Frame<'a> {
    /// The frame at `offset` of a segment's bytes, if there is an intact one of this store.
    pub(super) fn read(
        bytes: &'a [u8],
        offset: usize,
        id: StoreId,
        segment: SegmentNumber,
    ) -> Option<Self> {
        let mut header = bytes.get(offset..)?.get(..HEADER_BYTES)?;
        let checksum = header.get_u64_le();
        if header.get_u64_le() != id.0 {
            return None;
        }
        let number = header.get_u64_le();
        let end = (offset + HEADER_BYTES).checked_add(header.get_u32_le() as usize)?;
        let checked = bytes.get(offset + CHECKSUM_BYTES..end)?;
        let records = &bytes[offset + HEADER_BYTES..end];
        let is_intact = xxh3_64_with_seed(checked, segment.into()) == checksum;
        is_intact.then_some(Self { number, records, end })
    }

    pub(in crate::storage) fn begins_segment(&self) -> bool {
        self.end == HEADER_BYTES + self.records.len()
    }

    pub(in crate::storage) fn records(self) -> impl Iterator<Item = Result<Record<'a>, Cause>> {
        let mut rest = self.records;
        std::iter::from_fn(move || {
            let kind = rest.try_get_u8().ok()?;
            Some(read_record(kind, &mut rest, self.end).ok_or_else(|| {
                rest = &[];
                Cause::Damaged(format!("frame {} of the log has an unknown record", self.number))
            }))
        })
    }
}

#[inline]
fn read_record<'a>(kind: u8, rest: &mut &'a [u8], end: usize) -> Option<Record<'a>> {
    let first = rest.try_get_u16_le().ok()?;
    match kind {
        PUT => {
            let value_bytes = rest.try_get_u32_le().ok()? as usize;
            let key = rest.split_off(..usize::from(first))?;
            Some(Record::Change((key, Some(rest.split_off(..value_bytes)?))))
        }
        DELETE => Some(Record::Change((rest.split_off(..usize::from(first))?, None))),
        ENTRY => {
            let index = rest.try_get_u64_le().ok()?;
            let size = rest.try_get_u32_le().ok()? as usize;
            let offset = end - rest.len();
            let bytes = rest.split_off(..size)?;
            Some(Record::Entry { shard: ShardId(first), index, bytes, offset })
        }
        CLEAR => Some(Record::Clear(ShardId(first))),
        _ => None,
    }
}
