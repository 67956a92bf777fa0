//! Changes that are written together.

use bytes::Bytes;

use super::{KEY_BYTES_MAX, Space, error::Cause};

/// Far above any message or snapshot chunk, and below the 4 GiB at which fjall panics.
const VALUE_BYTES_MAX: usize = 512 * 1024 * 1024;

/// Puts and deletes that are written atomically. The last operation on a key wins.
#[derive(Debug, Clone, Default)]
pub(crate) struct Batch {
    changes: Vec<Change>,
    bytes: usize,
    sync: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Change {
    pub(crate) space: Space,
    pub(crate) key: Bytes,
    /// `None` deletes the key.
    pub(crate) value: Option<Bytes>,
}

impl Batch {
    pub(crate) fn put(&mut self, space: Space, key: impl Into<Bytes>, value: Bytes) {
        self.push(Change { space, key: key.into(), value: Some(value) });
    }

    pub(crate) fn delete(&mut self, space: Space, key: impl Into<Bytes>) {
        self.push(Change { space, key: key.into(), value: None });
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
        self.changes.is_empty()
    }

    /// The size of all keys and values given.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn append(&mut self, mut later: Self) {
        self.changes.append(&mut later.changes);
        self.bytes += later.bytes;
        self.sync |= later.sync;
    }

    pub(crate) fn check(&self) -> Result<(), Cause> {
        self.changes.iter().try_for_each(|Change { key, value, .. }| {
            match (key.len(), value.as_ref().map_or(0, Bytes::len)) {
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

    /// Each key once. fjall gives a whole batch one sequence number, and promises nothing about
    /// which of two changes to a key then counts.
    pub(crate) fn into_last_changes(self) -> Vec<Change> {
        let mut changes = self.changes;
        changes.reverse();
        changes.sort_by(|a, b| (a.space, &a.key).cmp(&(b.space, &b.key)));
        changes.dedup_by(|a, b| (a.space, &a.key) == (b.space, &b.key));
        changes
    }

    fn push(&mut self, change: Change) {
        self.bytes += change.key.len() + change.value.as_ref().map_or(0, Bytes::len);
        self.changes.push(change);
    }
}
