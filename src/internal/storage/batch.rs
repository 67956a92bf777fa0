//! Changes that are written together.

use std::ops::Range;

use bytes::Bytes;

use super::Cause;

/// Well below fjall's 65,535, which must also hold our prefix. A longer key fails its write.
pub(crate) const KEY_BYTES_MAX: usize = 32 * 1024;

/// Separate sets of keys. The numbers are part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Space {
    Meta = 1,
    Log = 2,
    State = 3,
}

/// Far above any message or snapshot chunk, and below the 4 GiB at which fjall panics.
const VALUE_BYTES_MAX: usize = 512 * 1024 * 1024;

/// Room for a round under load, which would otherwise grow the buffers ten times.
const FIRST_BYTES: usize = 8 * 1024;
const FIRST_CHANGES: usize = 64;

/// Puts and deletes that are written atomically. The last operation on a key wins.
#[derive(Debug, Clone, Default)]
pub(crate) struct Batch {
    /// The space's number, the key and the value of one change after another. In one buffer, since
    /// they are made on one thread and freed on another, which is the allocator's slowest case.
    data: Vec<u8>,
    spans: Vec<Span>,
    sync: bool,
}

/// Where a change is in the data.
#[derive(Debug, Clone, Copy)]
struct Span {
    space: Space,
    deletes: bool,
    start: usize,
    value_start: usize,
    end: usize,
}

impl Span {
    fn prefixed_key(self) -> Range<usize> {
        self.start..self.value_start
    }

    fn key(self) -> Range<usize> {
        self.start + 1..self.value_start
    }

    fn value(self) -> Option<Range<usize>> {
        (!self.deletes).then_some(self.value_start..self.end)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Change {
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
        if self.is_empty() {
            self.data.reserve(FIRST_BYTES);
            self.spans.reserve(FIRST_CHANGES);
        }
        let start = self.data.len();
        let data = &mut self.data;
        data.push(space as u8);
        key.iter().for_each(|part| data.extend_from_slice(part));
        let value_start = data.len();
        value.unwrap_or_default().iter().for_each(|part| data.extend_from_slice(part));
        self.spans.push(Span {
            space,
            deletes: value.is_none(),
            start,
            value_start,
            end: data.len(),
        });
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
        self.spans.is_empty()
    }

    /// The size of all keys and values given.
    pub(crate) fn bytes(&self) -> usize {
        self.data.len() - self.spans.len()
    }

    pub(crate) fn append(&mut self, later: Self) {
        self.sync |= later.sync;
        if self.is_empty() {
            self.data = later.data;
            self.spans = later.spans;
            return;
        }
        let by = self.data.len();
        self.data.extend_from_slice(&later.data);
        self.spans.extend(later.spans.iter().map(|it| Span {
            start: it.start + by,
            value_start: it.value_start + by,
            end: it.end + by,
            ..*it
        }));
    }

    pub(crate) fn check(&self) -> Result<(), Cause> {
        self.spans.iter().try_for_each(|span| {
            match (span.key().len(), span.end - span.value_start) {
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
    pub(crate) fn into_last_changes(mut self) -> Vec<Change> {
        self.keep_last();
        let copy = |range| Bytes::copy_from_slice(&self.data[range]);
        let change = |it: &Span| Change {
            space: it.space,
            key: copy(it.key()),
            value: it.value().map(copy),
        };
        self.spans.iter().map(change).collect()
    }

    /// The same without a copy, and with the space's number in front of each key. fjall gives a
    /// whole batch one sequence number, and promises nothing about which of two changes to a key
    /// then counts.
    pub(super) fn last_prefixed(
        &mut self,
    ) -> impl ExactSizeIterator<Item = (&[u8], Option<&[u8]>)> {
        self.keep_last();
        let data = &self.data;
        self.spans.iter().map(|it| (&data[it.prefixed_key()], it.value().map(|at| &data[at])))
    }

    fn keep_last(&mut self) {
        let key = |span: &Span| &self.data[span.prefixed_key()];
        self.spans.sort_by(|a, b| key(a).cmp(key(b)));
        self.spans.dedup_by(|later, kept| {
            let is_same = key(later) == key(kept);
            if is_same {
                *kept = *later;
            }
            is_same
        });
    }
}
