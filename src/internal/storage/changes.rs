//! Puts and deletes in one buffer, since they are made on one thread and freed on another, which
//! is the allocator's slowest case. Each key has its space's number in front.

use std::cmp::Ordering;

use xxhash_rust::xxh3::xxh3_64;

/// A key, and its value or `None` for a deletion.
pub(crate) type Change<'a> = (&'a [u8], Option<&'a [u8]>);

#[derive(Debug, Clone, Default)]
pub(super) struct Changes {
    data: Vec<u8>,
    spans: Vec<Span>,
}

/// Where a change is in the data.
#[derive(Debug, Clone, Copy)]
struct Span {
    start: u32,
    value_start: u32,
    end: u32,
    key_hash: u32,
    deletes: bool,
    is_logged: bool,
}

pub(super) fn hash_key(key: &[u8]) -> u32 {
    xxh3_64(key) as u32
}

impl Changes {
    pub(super) fn with_room(bytes: usize, changes: usize) -> Self {
        Self { data: Vec::with_capacity(bytes), spans: Vec::with_capacity(changes) }
    }

    pub(super) fn len(&self) -> usize {
        self.spans.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Of the keys and values.
    pub(super) fn bytes(&self) -> usize {
        self.data.len()
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.data.capacity() + self.spans.capacity() * size_of::<Span>()
    }

    fn end(&self) -> u32 {
        self.data.len().try_into().expect("changes are written long before they reach 4 GiB")
    }

    /// The key and the value are given in parts.
    #[inline]
    pub(super) fn push(&mut self, space: u8, key: &[&[u8]], value: Option<&[&[u8]]>) {
        let start = self.end();
        self.data.push(space);
        key.iter().for_each(|part| self.data.extend_from_slice(part));
        let value_start = self.end();
        let key_hash = hash_key(&self.data[start as usize..]);
        value.unwrap_or_default().iter().for_each(|part| self.data.extend_from_slice(part));
        let (end, deletes) = (self.end(), value.is_none());
        self.spans.push(Span { start, value_start, end, key_hash, deletes, is_logged: true });
    }

    /// Keeps all changes so far out of the log.
    pub(super) fn unlog(&mut self) {
        self.spans.iter_mut().for_each(|span| span.is_logged = false);
    }

    pub(super) fn append(&mut self, later: Self) {
        if self.is_empty() {
            *self = later;
            return;
        }
        let by = self.end();
        self.data.extend_from_slice(&later.data);
        self.end();
        self.spans.extend(later.spans.iter().map(|it| Span {
            start: it.start + by,
            value_start: it.value_start + by,
            end: it.end + by,
            ..*it
        }));
    }

    #[inline]
    fn key(&self, span: &Span) -> &[u8] {
        &self.data[span.start as usize..span.value_start as usize]
    }

    #[inline]
    fn change(&self, span: &Span) -> Change<'_> {
        let value = &self.data[span.value_start as usize..span.end as usize];
        (self.key(span), (!span.deletes).then_some(value))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Change<'_>> {
        self.spans.iter().map(|span| self.change(span))
    }

    pub(super) fn logged(&self) -> impl Iterator<Item = Change<'_>> {
        self.spans.iter().filter(|span| span.is_logged).map(|span| self.change(span))
    }

    /// Each key once, in order, with its last change.
    pub(super) fn sorted(mut self) -> SortedChanges {
        let mut spans = std::mem::take(&mut self.spans);
        spans.sort_by(|a, b| self.key(a).cmp(self.key(b)));
        spans.dedup_by(|later, kept| {
            let is_same = later.key_hash == kept.key_hash && self.key(later) == self.key(kept);
            if is_same {
                *kept = *later;
            }
            is_same
        });
        SortedChanges(Self { data: self.data, spans })
    }
}

/// Changes in the order of their keys, with each key once.
#[derive(Default)]
pub(super) struct SortedChanges(Changes);

impl std::ops::Deref for SortedChanges {
    type Target = Changes;

    fn deref(&self) -> &Changes {
        &self.0
    }
}

impl SortedChanges {
    pub(super) fn key_hashes(&self) -> impl Iterator<Item = u32> {
        self.spans.iter().map(|span| span.key_hash)
    }

    /// The changes of `key` and of all later keys.
    pub(super) fn from<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = Change<'a>> + use<'a> {
        let first = self.spans.partition_point(|span| self.key(span) < key);
        self.spans[first..].iter().map(|span| self.change(span))
    }

    /// Where both change a key, `later` wins.
    pub(super) fn merge(&self, later: &Self) -> Self {
        let mut merged = Changes::with_room(self.bytes() + later.bytes(), self.len() + later.len());
        let mut take = |from: &Self, span: &Span| {
            let start = merged.end();
            merged.data.extend_from_slice(&from.data[span.start as usize..span.end as usize]);
            let value_start = start + (span.value_start - span.start);
            merged.spans.push(Span { start, value_start, end: merged.end(), ..*span });
        };
        let (mut old, mut new) = (&self.spans[..], &later.spans[..]);
        while let ([first_old, other_old @ ..], [first_new, other_new @ ..]) = (old, new) {
            let order = self.key(first_old).cmp(later.key(first_new));
            match order {
                Ordering::Less => take(self, first_old),
                Ordering::Equal | Ordering::Greater => take(later, first_new),
            }
            old = if order.is_le() { other_old } else { old };
            new = if order.is_ge() { other_new } else { new };
        }
        old.iter().for_each(|span| take(self, span));
        new.iter().for_each(|span| take(later, span));
        merged.data.shrink_to_fit();
        merged.spans.shrink_to_fit();
        Self(merged)
    }
}
