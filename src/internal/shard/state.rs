//! A shard's data: an ordered map of bytes, changed only by log entries of puts and deletes.
//! Replicas run no other code to apply an entry, so they cannot come to differ.

use std::sync::Arc;

use bytes::Bytes;
use ciborium_ll::{Decoder, Encoder, Header, simple::NULL};

use super::layout::Slot;
use crate::{
    codec,
    storage::{self, Batch, Space, View},
};

/// The first byte of an entry. A CBOR sequence of `[key, value or null]` follows.
const ENTRY_VERSION: u8 = 1;

/// What a put adds to its key and value.
const HEADERS_BYTES_MAX: usize = 16;

/// Reserved with the first write, which is mostly followed by the record of its request.
const ROOM_BYTES: usize = 96;

/// Of a snapshot or an archive. Small enough that reading or sending one holds up nothing else.
pub(super) const PART_BYTES: usize = 256 * 1024;

/// Keys without their slot, and values.
pub(super) type Pairs = Vec<(Bytes, Bytes)>;

/// The first byte of a key says whose it is. Stored: never reuse or change a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Table {
    Roster = 1,
    HandedOver = 2,
    Remembered = 3,
    Clock = 4,
    Heads = 5,
    Events = 6,
    Requests = 7,
    Due = 8,
    Outbox = 9,
    Inbox = 10,
    Marks = 11,
    Feed = 12,
    FeedStart = 13,
    Jobs = 14,
    Expiring = 15,
    Stalls = 16,
    Parked = 17,
    Calls = 18,
}

impl Table {
    fn key(self, key: &[u8]) -> Vec<u8> {
        [&[self as u8], key].concat()
    }
}

/// Puts and deletes that commit together, as the bytes of an entry unless there are none.
#[derive(Debug, Clone, Default)]
pub(crate) struct Writes(Vec<u8>);

impl Writes {
    pub(crate) fn put(&mut self, table: Table, key: &[u8], value: Bytes) {
        self.change(table, &[key], Some(&[&value]));
    }

    pub(crate) fn delete(&mut self, table: Table, key: &[u8]) {
        self.change(table, &[key], None);
    }

    /// A put, or with `None` a delete, whose key and value are given in parts.
    pub(crate) fn change(&mut self, table: Table, key: &[&[u8]], value: Option<&[&[u8]]>) {
        let length = |parts: &[&[u8]]| parts.iter().map(|part| part.len()).sum::<usize>();
        let (key_bytes, value_bytes) = (length(key), value.map(length));
        // Found here, it fails one caller; found in the log, it would stop every replica.
        assert!(key_bytes < storage::KEY_BYTES_MAX / 2, "callers bound the keys that they write");
        let entry = &mut self.0;
        let bytes = HEADERS_BYTES_MAX + key_bytes + value_bytes.unwrap_or(0);
        entry.reserve(if entry.is_empty() { bytes + ROOM_BYTES } else { bytes });
        if entry.is_empty() {
            entry.push(ENTRY_VERSION);
        }
        let add = |entry: &mut Vec<u8>, header| {
            Encoder::from(entry).push(header).expect("writing to memory cannot fail");
        };
        add(entry, Header::Array(Some(2)));
        add(entry, Header::Bytes(Some(1 + key_bytes)));
        entry.push(table as u8);
        key.iter().for_each(|part| entry.extend_from_slice(part));
        add(entry, value_bytes.map_or(Header::Simple(NULL), |it| Header::Bytes(Some(it))));
        value.unwrap_or_default().iter().for_each(|part| entry.extend_from_slice(part));
    }

    /// Where both write one key, `later` wins.
    pub(crate) fn extend(&mut self, later: Self) {
        match (self.0.is_empty(), later.0.get(1..)) {
            (true, _) => *self = later,
            (false, writes) => self.0.extend_from_slice(writes.unwrap_or_default()),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.len()
    }

    pub(super) fn append_to(self, entry: &mut Vec<u8>) {
        let mut all = Self(std::mem::take(entry));
        all.extend(self);
        // An entry is never empty, but for those that Raft makes itself.
        *entry = if all.0.is_empty() { vec![ENTRY_VERSION] } else { all.0 };
    }
}

/// Turns a committed entry into writes to the store.
pub(super) fn apply(entry: &[u8], slot: Slot, batch: &mut Batch) -> Result<(), codec::Error> {
    #[cfg(test)]
    codec::fuzz::observe::<Writes>("writes", entry, |it| {
        apply(it, Slot(1), &mut Batch::default()).is_ok()
    });
    let mut rest = match entry.split_first() {
        // Raft appends an empty entry at the start of each term.
        None => return Ok(()),
        Some((&ENTRY_VERSION, rest)) => rest,
        Some((version, _)) => return Err(codec::Error::new(format!("entry version {version}"))),
    };
    let malformed = || codec::Error::new("an entry is no sequence of keys and values");
    while !rest.is_empty() {
        let (key, value) = next_write(&mut rest).ok_or_else(malformed)?;
        let value = value.as_ref().map(std::slice::from_ref);
        batch.change(Space::State, &[&slot.0.to_be_bytes(), key], value);
    }
    Ok(())
}

/// Decoded by hand, since every replica reads every write, and serde would copy each twice.
fn next_write<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    let header = |rest: &mut &[u8]| Decoder::from(rest).pull().ok();
    let (Header::Array(Some(2)), Header::Bytes(Some(length))) = (header(rest)?, header(rest)?)
    else {
        return None;
    };
    let key = rest.split_off(..length)?;
    match header(rest)? {
        Header::Bytes(Some(length)) => Some((key, Some(rest.split_off(..length)?))),
        Header::Simple(NULL) => Some((key, None)),
        _ => None,
    }
}

/// One replica's data at a point in time.
#[derive(Clone)]
pub(crate) struct State {
    view: Arc<dyn View>,
    slot: Slot,
}

impl State {
    pub(super) fn new(view: Arc<dyn View>, slot: Slot) -> Self {
        Self { view, slot }
    }

    pub(crate) fn get(&self, table: Table, key: &[u8]) -> Result<Option<Bytes>, storage::Error> {
        self.view.get(Space::State, &self.slot.key(&table.key(key)))
    }

    /// The pairs of `table` from key `from` on, in order, until `bytes_max` is passed.
    pub(crate) fn scan(
        &self,
        table: Table,
        from: &[u8],
        bytes_max: usize,
    ) -> Result<Pairs, storage::Error> {
        self.between(&table.key(from), &[table as u8 + 1], bytes_max)
    }

    /// Like [`State::scan`], up to but not including the key `to`.
    pub(crate) fn range(
        &self,
        table: Table,
        from: &[u8],
        to: &[u8],
        bytes_max: usize,
    ) -> Result<Pairs, storage::Error> {
        self.between(&table.key(from), &table.key(to), bytes_max)
    }

    fn between(&self, from: &[u8], to: &[u8], bytes_max: usize) -> Result<Pairs, storage::Error> {
        let pairs =
            self.view.scan(Space::State, &self.slot.key(from), &self.slot.key(to), bytes_max)?;
        Ok(pairs.into_iter().map(|(key, value)| (key.slice(Slot::BYTES + 1..), value)).collect())
    }
}

/// A part of a replica's data from the key `from` on, and the key at which to go on, if any.
pub(super) fn read_part(
    view: &dyn View,
    slot: Slot,
    from: &[u8],
) -> Result<(Pairs, Option<Bytes>), storage::Error> {
    let mut pairs = view.scan(Space::State, &slot.key(from), &slot.end(), PART_BYTES)?;
    pairs.iter_mut().for_each(|(key, _)| *key = key.slice(Slot::BYTES..));
    let next = pairs.last().map(|(key, _)| after(key).into());
    Ok((pairs, next))
}

/// The first key after all that begin with `prefix`, which must not be all 0xFF.
pub(crate) fn prefix_end(prefix: &[u8]) -> Vec<u8> {
    let last = prefix
        .iter()
        .rposition(|&byte| byte < u8::MAX)
        .expect("prefixes hold names or small numbers");
    [&prefix[..last], &[prefix[last] + 1]].concat()
}

/// The first key after `key`, from which a scan goes on.
pub(crate) fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}
