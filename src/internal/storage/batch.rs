//! What is written together: changes of keys, and entries of the shards' logs.

use bytes::Bytes;

use super::{Cause, changes::Changes, log::frame};
use crate::ids::ShardId;

/// Well below the tables' 65,535, which must also hold our prefix. A longer key fails its write.
pub(crate) const KEY_BYTES_MAX: usize = 32 * 1024;

/// Separate sets of keys. The numbers are part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Space {
    Meta = 1,
    /// Entries that are still needed when their segment is recycled, by [`entry_key`].
    Log = 2,
    State = 3,
}

impl Space {
    /// The space of a key that has its number in front, and the rest of the key.
    pub(super) fn split(key: &[u8]) -> Option<(Self, &[u8])> {
        let (&number, key) = key.split_first()?;
        let spaces = [Self::Meta, Self::Log, Self::State];
        Some((spaces.into_iter().find(|space| *space as u8 == number)?, key))
    }
}

pub(crate) fn entry_key(shard: ShardId, index: u64) -> [u8; 10] {
    let mut key = [0; 10];
    key[..2].copy_from_slice(&shard.0.to_be_bytes());
    key[2..].copy_from_slice(&index.to_be_bytes());
    key
}

pub(super) fn parse_entry_key(key: &[u8]) -> Option<(ShardId, u64)> {
    let (shard, index) = key.split_first_chunk()?;
    Some((ShardId(u16::from_be_bytes(*shard)), u64::from_be_bytes(index.try_into().ok()?)))
}

/// Far above any message or snapshot chunk, and far below the 4 GiB that a frame can hold.
const VALUE_BYTES_MAX: usize = 512 * 1024 * 1024;

/// Room for a round under load, which would otherwise grow the buffers ten times.
const FIRST_BYTES: usize = 8 * 1024;
const FIRST_CHANGES: usize = 64;

/// It is written atomically. The last change of a key wins.
#[derive(Debug, Clone, Default)]
pub(crate) struct Batch {
    pub(super) changes: Changes,
    /// What is done to the shards' logs, as the records of a [`frame`].
    pub(super) entries: Vec<u8>,
    pub(super) releases: Vec<(ShardId, u64)>,
    sync: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct OwnedChange {
    pub(crate) space: Space,
    pub(crate) key: Bytes,
    /// `None` deletes the key.
    pub(crate) value: Option<Bytes>,
}

impl Batch {
    pub(crate) fn put(&mut self, space: Space, key: impl AsRef<[u8]>, value: Bytes) {
        self.change(space, &[key.as_ref()], Some(&[&value]));
    }

    pub(crate) fn delete(&mut self, space: Space, key: impl AsRef<[u8]>) {
        self.change(space, &[key.as_ref()], None);
    }

    /// A put, or with `None` a delete, whose key and value are given in parts.
    #[inline]
    pub(crate) fn change(&mut self, space: Space, key: &[&[u8]], value: Option<&[&[u8]]>) {
        if self.changes.is_empty() {
            self.changes = Changes::with_room(FIRST_BYTES, FIRST_CHANGES);
        }
        self.changes.push(space as u8, key, value);
    }

    /// Keeps the changes so far out of the log, because its writer can make them again. They last
    /// only from the next checkpoint on; a crash before that loses them, and keeps later writes.
    pub(crate) fn unlogged(mut self) -> Self {
        self.changes.unlog();
        self
    }

    /// Replaces whatever the shard's log holds from `index` on by one entry, given in parts.
    #[inline]
    pub(crate) fn put_entry(&mut self, shard: ShardId, index: u64, entry: &[&[u8]]) {
        if self.entries.is_empty() {
            self.entries.reserve(FIRST_BYTES);
        }
        frame::push_entry(&mut self.entries, shard, index, entry);
    }

    pub(crate) fn clear_entries(&mut self, shard: ShardId) {
        frame::push_clear(&mut self.entries, shard);
        self.releases.retain(|(released, _)| *released != shard);
    }

    /// The entries up to `index` are no longer needed, once all that was written up to this batch is
    /// in a checkpoint. Until their room is reused, they can still be read.
    pub(crate) fn release_entries(&mut self, shard: ShardId, index: u64) {
        self.releases.push((shard, index));
    }

    /// The write resolves only once this batch, and all before it, would survive a loss of power.
    pub(crate) fn require_sync(&mut self) {
        self.sync = true;
    }

    pub(crate) fn needs_sync(&self) -> bool {
        self.sync
    }

    /// Whether it changes nothing. It may still need a sync.
    pub(crate) fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.entries.is_empty() && self.releases.is_empty()
    }

    /// About the size of all keys, values and entries.
    pub(crate) fn bytes(&self) -> usize {
        self.changes.bytes() + self.entries.len()
    }

    pub(crate) fn append(&mut self, mut later: Self) {
        self.sync |= later.sync;
        self.changes.append(later.changes);
        if !self.releases.is_empty() {
            for shard in frame::cleared_shards(&later.entries) {
                self.releases.retain(|(released, _)| *released != shard);
            }
        }
        self.releases.append(&mut later.releases);
        match self.entries.is_empty() {
            true => self.entries = later.entries,
            false => self.entries.append(&mut later.entries),
        }
    }

    pub(super) fn check(&self) -> Result<(), Cause> {
        self.changes.iter().try_for_each(|(key, value)| {
            match (key.len() - 1, value.map_or(0, <[u8]>::len)) {
                (bytes, _) if bytes > KEY_BYTES_MAX => {
                    Err(Cause::TooLarge { what: "key", bytes, max: KEY_BYTES_MAX })
                }
                (_, bytes) if bytes > VALUE_BYTES_MAX => {
                    Err(Cause::TooLarge { what: "value", bytes, max: VALUE_BYTES_MAX })
                }
                _ => Ok(()),
            }
        })
    }

    /// Each key once, in order.
    pub(crate) fn into_last_changes(self) -> Vec<OwnedChange> {
        let sorted = self.changes.sorted();
        let owned = sorted.iter().map(|(key, value)| {
            let (space, key) = Space::split(key).expect("it was put into one");
            let value = value.map(Bytes::copy_from_slice);
            OwnedChange { space, key: Bytes::copy_from_slice(key), value }
        });
        owned.collect()
    }
}
