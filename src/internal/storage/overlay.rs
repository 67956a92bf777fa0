//! The changes since the last checkpoint, in memory. A key that is overwritten here never reaches
//! the tables.
//!
//! They are kept in sorted runs that never change, so a view is a list of those. Each write adds a
//! run, and runs of like size are merged: small ones by the writer, large ones in the background.

use std::{cmp::Ordering, collections::BinaryHeap, sync::Arc};

use super::{
    Space,
    changes::{Change, Changes, SortedChanges},
};

/// The writer merges up to this size, which takes it about as long as a sync.
const RECENT_RUN_BYTES_MAX: usize = 256 * 1024;

/// Bounds the memory that a merge takes beside its inputs.
const RUN_BYTES_MAX: usize = 4 * 1024 * 1024;

pub(super) struct Run {
    changes: SortedChanges,
    /// A Bloom filter, with the bits of each key in one word.
    filter: Box<[u64]>,
}

impl Run {
    fn new(changes: SortedChanges) -> Arc<Self> {
        let mut filter: Box<[u64]> = vec![0; changes.len() / 4 + 1].into();
        for hash in changes.key_hashes() {
            let (word, bits) = filter_bits(hash, filter.len());
            filter[word] |= bits;
        }
        Arc::new(Self { changes, filter })
    }

    fn bytes(&self) -> usize {
        self.changes.memory_bytes() + size_of_val(&*self.filter)
    }

    /// `None` if it does not change `key`.
    #[inline]
    pub(super) fn get(&self, key: &[u8], hash: u32) -> Option<Option<&[u8]>> {
        let (word, bits) = filter_bits(hash, self.filter.len());
        if self.filter[word] & bits != bits {
            return None;
        }
        self.changes.from(key).next().filter(|(found, _)| *found == key).map(|(_, value)| value)
    }

    pub(super) fn merge(&self, later: &Self) -> Arc<Self> {
        Self::new(self.changes.merge(&later.changes))
    }

    /// Runs double in size, so a change is copied about ten times, and there are about as many runs.
    fn should_merge(&self, later: &Self, bytes_max: usize) -> bool {
        let [bytes, later_bytes] = [self, later].map(|run| run.changes.bytes());
        bytes < 2 * later_bytes && bytes + later_bytes <= bytes_max
    }
}

fn filter_bits(hash: u32, words: usize) -> (usize, u64) {
    let word = (u64::from(hash) * words as u64) >> u32::BITS;
    (word as usize, 1 << (hash % 64) | 1 << (hash / 64 % 64) | 1 << (hash / 4096 % 64))
}

/// Its runs are in the order of their writing.
#[derive(Default)]
pub(super) struct Overlay {
    /// The writer only adds to these.
    older: Vec<Arc<Run>>,
    recent: Vec<Arc<Run>>,
}

impl Overlay {
    pub(super) fn runs(&self) -> impl DoubleEndedIterator<Item = &Arc<Run>> {
        self.older.iter().chain(&self.recent)
    }

    /// What it takes of memory.
    pub(super) fn bytes(&self) -> usize {
        self.runs().map(|run| run.bytes()).sum()
    }

    /// Whether a checkpoint would let the tables give back room.
    pub(super) fn deletes_data(&self) -> bool {
        let mut changes = self.runs().flat_map(|run| run.changes.from(&[Space::Log as u8]));
        changes.any(|(_, value)| value.is_none())
    }

    pub(super) fn push(&mut self, changes: Changes) {
        if !changes.is_empty() {
            self.recent.push(Run::new(changes.sorted()));
        }
    }

    /// Says whether that has added to the older runs.
    pub(super) fn merge_recent(&mut self) -> bool {
        while let [.., earlier, later] = &self.recent[..]
            && earlier.should_merge(later, RECENT_RUN_BYTES_MAX)
        {
            let merged = earlier.merge(later);
            self.recent.truncate(self.recent.len() - 2);
            self.recent.push(merged);
        }
        let is_full = |run: &Arc<Run>| run.changes.bytes() > RECENT_RUN_BYTES_MAX / 2;
        let full = self.recent.iter().rposition(is_full);
        self.older.extend(self.recent.drain(..full.map_or(0, |last| last + 1)));
        full.is_some()
    }

    /// Two older runs that should be merged, and the place of the first.
    pub(super) fn next_merge(&self) -> Option<(usize, [Arc<Run>; 2])> {
        let should_merge = |pair: &[Arc<Run>]| pair[0].should_merge(&pair[1], RUN_BYTES_MAX);
        let at = self.older.windows(2).position(should_merge)?;
        Some((at, [self.older[at].clone(), self.older[at + 1].clone()]))
    }

    pub(super) fn finish_merge(&mut self, at: usize, merged: Arc<Run>) {
        self.older.splice(at..at + 2, [merged]);
    }

    /// All runs. They stay as they are, and first, until [`Self::remove_first`] takes them.
    pub(super) fn freeze(&mut self) -> Vec<Arc<Run>> {
        self.older.append(&mut self.recent);
        self.older.clone()
    }

    pub(super) fn remove_first(&mut self, runs: usize) {
        self.older.drain(..runs);
    }
}

/// The last change of each key from `from` on, in order.
pub(super) fn merged<'a>(
    runs: &'a [Arc<Run>],
    from: &[u8],
) -> impl Iterator<Item = Change<'a>> + use<'a> {
    let mut sources = Vec::from_iter(runs.iter().map(|run| run.changes.from(from)));
    let first =
        |(run, source): (usize, &mut _)| Some(Head { change: Iterator::next(source)?, run });
    let mut heads: BinaryHeap<_> = sources.iter_mut().enumerate().filter_map(first).collect();
    let mut last_key = None;
    std::iter::from_fn(move || {
        loop {
            let mut head = heads.peek_mut()?;
            let change = head.change;
            match sources[head.run].next() {
                Some(next) => head.change = next,
                None => drop(std::collections::binary_heap::PeekMut::pop(head)),
            }
            if last_key.replace(change.0) != Some(change.0) {
                return Some(change);
            }
        }
    })
}

/// The greatest has the lowest key, from the latest run.
#[derive(PartialEq, Eq)]
struct Head<'a> {
    change: Change<'a>,
    run: usize,
}

impl Ord for Head<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.change.0.cmp(self.change.0).then(self.run.cmp(&other.run))
    }
}

impl PartialOrd for Head<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
