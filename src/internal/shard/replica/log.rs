//! A replica's log, as raft-rs reads it. Every new entry also goes into a store batch.
//!
//! The log is in memory, and mostly short: what every replica has is dropped. Only while it is kept for a slow follower or a snapshot can it outgrow its
//! share of that, and then its oldest entries are evicted. When a follower needs those, raft-rs is
//! told to wait, the driver has them read on another thread, and they are lent to the log while it
//! is asked again.
//!
//! Indexes are contiguous, and terms never fall.

use std::{cell::RefCell, collections::VecDeque, ops::Range};

use raft::{
    GetEntriesContext, RaftState, StorageError,
    eraftpb::{Entry, EntryType, HardState, Snapshot},
};

use crate::{
    codec,
    collections::VecSet,
    ids::{ReplicaId, ShardId},
    shard::{
        Error,
        layout::{self, Position, Progress},
        members::Members,
    },
    storage::{Batch, Store},
};

/// Counted for each entry beside its data: about what it takes in memory.
const ENTRY_OVERHEAD: usize = 256;

/// Of one shard's log. A follower that needs more than this gets a snapshot.
pub(super) const SHORT_BYTES_MAX: usize = 16 * 1024 * 1024;

/// Shared equally by a node's logs. One slow peer makes all those that the node leads grow at once.
const NODE_MEMORY_BYTES: usize = 256 * 1024 * 1024;

/// Twice what a log holds while its followers keep up.
const MEMORY_BYTES_MIN: usize = 1024 * 1024;

/// Entries are evicted, read back and released in runs of about this size.
pub(in crate::shard) const RUN_BYTES: usize = 256 * 1024;

/// The store may have to delete what is released. This bounds that to about 16,000 entries a write.
const RUNS_RELEASED_AT_ONCE: usize = 16;

/// Evicted entries of one term.
struct EvictedRun {
    last: Position,
    bytes: usize,
}

pub(super) struct Log {
    shard: ShardId,
    initial: RaftState,
    compacted: Position,
    /// What follows `compacted`. All of it is applied, and in the store.
    evicted: VecDeque<EvictedRun>,
    evicted_bytes: usize,
    /// What follows `evicted`.
    entries: VecDeque<Entry>,
    entries_bytes: usize,
    /// Past this, applied entries are evicted.
    memory_bytes_max: usize,
    /// Evicted entries for which raft-rs has asked, by the first one's index.
    reads_wanted: RefCell<VecSet<u64>>,
    reads_started: VecSet<u64>,
    /// The index at which a read began, and what it found. Only set while that is being sent.
    pub(super) lent: Option<(u64, Vec<Entry>)>,
    /// Replicas for which raft-rs asked for a snapshot. Those are streamed beside it.
    pub(super) snapshots_wanted: RefCell<VecSet<ReplicaId>>,
}

fn weight(entry: &Entry) -> usize {
    entry.data.len() + ENTRY_OVERHEAD
}

impl Log {
    pub(super) fn load(
        store: &dyn Store,
        shard: ShardId,
        members: &Members,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let unreadable = |how| codec::Error::new(format!("the log of shard {shard} {how}")).into();
        let mut log = Self::empty(shard, members, progress);
        let Progress { applied, commit, .. } = *progress;
        loop {
            let page = layout::read_log(store, shard, log.last().index + 1..u64::MAX, RUN_BYTES)?;
            if page.is_empty() {
                break;
            }
            for entry in page {
                // The store has recycled what came before. The term of the last of that is needed.
                if entry.index > log.last().index + 1 {
                    if entry.index > applied.index + 1 {
                        return Err(unreadable("lacks entries that were not applied"));
                    } else if entry.index <= applied.index {
                        log.start_after(Position::of(&entry));
                        continue;
                    }
                    log.start_after(applied);
                }
                if entry.term < log.last().term {
                    return Err(unreadable("has terms that fall"));
                }
                log.push(entry);
            }
            log.evict(applied.index);
        }
        if log.last().index < applied.index {
            log.start_after(applied);
        }
        let compacted = log.compacted;
        if ![compacted.index, applied.index, commit, log.last().index].is_sorted()
            || raft::Storage::term(&log, applied.index) != Ok(applied.term)
        {
            return Err(unreadable("does not fit the record of its progress"));
        }
        Ok(log)
    }

    pub(super) fn empty(shard: ShardId, members: &Members, progress: &Progress) -> Self {
        let Progress { term, vote, commit, compacted, .. } = *progress;
        let hard_state = HardState { term, vote, commit, ..HardState::default() };
        Self {
            shard,
            initial: RaftState::new(hard_state, members.to_conf_state()),
            compacted,
            evicted: VecDeque::new(),
            evicted_bytes: 0,
            entries: VecDeque::new(),
            entries_bytes: 0,
            memory_bytes_max: SHORT_BYTES_MAX,
            reads_wanted: RefCell::default(),
            reads_started: VecSet::new(),
            lent: None,
            snapshots_wanted: RefCell::default(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.evicted_bytes + self.entries_bytes
    }

    #[cfg(test)]
    pub(super) fn memory_bytes(&self) -> usize {
        self.entries_bytes
    }

    /// Whether it is worth keeping for a follower that has had no snapshot.
    pub(super) fn is_short(&self) -> bool {
        self.bytes() < SHORT_BYTES_MAX
    }

    pub(super) fn share_memory_among(&mut self, logs: usize) {
        self.memory_bytes_max = (NODE_MEMORY_BYTES / logs).clamp(MEMORY_BYTES_MIN, SHORT_BYTES_MAX);
    }

    pub(super) fn compacted(&self) -> Position {
        self.compacted
    }

    /// The last entry that is not in memory.
    fn before_memory(&self) -> Position {
        self.evicted.back().map_or(self.compacted, |run| run.last)
    }

    pub(super) fn last(&self) -> Position {
        self.entries.back().map_or_else(|| self.before_memory(), Position::of)
    }

    /// `index` is applied, so all later entries are in memory.
    pub(super) fn changes_members_after(&self, index: u64) -> bool {
        self.entries.iter().any(|it| it.index > index && it.entry_type != EntryType::EntryNormal)
    }

    fn offset(&self, index: u64) -> usize {
        (index - self.before_memory().index - 1) as usize
    }

    fn push(&mut self, entry: Entry) {
        let last = self.last();
        assert_eq!(entry.index, last.index + 1, "the log would have a gap");
        assert!(entry.term >= last.term, "the log's terms would fall");
        self.entries_bytes += weight(&entry);
        self.entries.push_back(entry);
    }

    /// Replaces whatever the log holds from the first of `entries` on.
    pub(super) fn append(&mut self, entries: Vec<Entry>, batch: &mut Batch) {
        let Some(first) = entries.first() else { return };
        for replaced in self.entries.drain(self.offset(first.index)..) {
            self.entries_bytes -= weight(&replaced);
        }
        for entry in entries {
            layout::write_entry(self.shard, &entry, batch);
            self.push(entry);
        }
    }

    /// Empties the log, which then goes on after `position`.
    pub(super) fn reset(&mut self, position: Position, batch: &mut Batch) {
        batch.clear_entries(self.shard);
        self.start_after(position);
    }

    fn start_after(&mut self, position: Position) {
        self.entries.clear();
        self.evicted.clear();
        (self.entries_bytes, self.evicted_bytes) = (0, 0);
        self.compacted = position;
    }

    /// Drops the oldest entries, none after `index`, until `bytes` are left. `index` must be applied
    /// in the store.
    pub(super) fn compact(&mut self, index: u64, bytes: usize, batch: &mut Batch) {
        let before = self.compacted;
        for _ in 0..RUNS_RELEASED_AT_ONCE {
            let Some(run) = self.evicted.pop_front_if(|run| run.last.index <= index) else { break };
            self.evicted_bytes -= run.bytes;
            self.compacted = run.last;
        }
        while self.evicted.is_empty()
            && self.entries_bytes > bytes
            && let Some(entry) = self.entries.pop_front_if(|entry| entry.index <= index)
        {
            self.entries_bytes -= weight(&entry);
            self.compacted = Position::of(&entry);
        }
        if self.compacted != before {
            self.release(batch);
        }
    }

    /// Tells the store that it need not keep what is compacted.
    pub(super) fn release(&self, batch: &mut Batch) {
        batch.release_entries(self.shard, self.compacted.index);
    }

    /// Brings the log's memory within its bound. `applied` must be in the store.
    pub(super) fn evict(&mut self, applied: u64) {
        while self.entries_bytes > self.memory_bytes_max
            && let Some(entry) = self.entries.pop_front_if(|entry| entry.index <= applied)
        {
            let last = Position::of(&entry);
            let bytes = weight(&entry);
            self.entries_bytes -= bytes;
            self.evicted_bytes += bytes;
            let open =
                self.evicted.pop_back_if(|it| it.last.term == last.term && it.bytes < RUN_BYTES);
            self.evicted
                .push_back(EvictedRun { last, bytes: bytes + open.map_or(0, |run| run.bytes) });
        }
    }

    /// The evicted entries that must now be read. Each range is to be ended by [`Log::end_read`].
    pub(super) fn start_reads(&mut self) -> Vec<Range<u64>> {
        let end = self.before_memory().index + 1;
        let wanted = self.reads_wanted.take().into_iter();
        wanted.filter(|&first| self.reads_started.insert(first)).map(|first| first..end).collect()
    }

    /// Lends the log what was read from the index `first` on.
    pub(super) fn end_read(&mut self, first: u64, entries: Vec<Entry>) {
        self.reads_started.remove(&first);
        self.reads_wanted.get_mut().remove(&first);
        // The log may have been compacted meanwhile.
        let is_whole = entries.iter().zip(first..).all(|(entry, index)| entry.index == index);
        self.lent = Some((first, if is_whole { entries } else { Vec::new() }));
    }

    /// Only appends ask for these. If they cannot be read, raft-rs turns to a snapshot.
    fn evicted_from(&self, low: u64, may_wait: bool) -> raft::Result<Vec<Entry>> {
        match self.lent.as_ref().filter(|(first, _)| *first == low) {
            Some((_, entries)) if !entries.is_empty() => Ok(entries.clone()),
            None if may_wait => {
                self.reads_wanted.borrow_mut().insert(low);
                Err(StorageError::LogTemporarilyUnavailable.into())
            }
            _ => Err(StorageError::Compacted.into()),
        }
    }
}

impl raft::Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.compacted.index {
            return Err(StorageError::Compacted.into());
        }
        if low <= self.before_memory().index {
            return self.evicted_from(low, context.can_async());
        }
        // raft-rs takes a short answer to mean that the limit was reached, so measure as it does.
        let limit = max_size.into().unwrap_or(u64::MAX);
        let mut size = 0;
        let fits = |entry: &&Entry| {
            let is_first = size == 0;
            size += u64::from(protobuf::Message::compute_size(*entry));
            is_first || size <= limit
        };
        Ok(self
            .entries
            .range(self.offset(low)..self.offset(high))
            .take_while(fits)
            .cloned()
            .collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index {
            _ if index < self.compacted.index => Err(StorageError::Compacted.into()),
            _ if index == self.compacted.index => Ok(self.compacted.term),
            _ if index > self.last().index => Err(StorageError::Unavailable.into()),
            _ if index <= self.before_memory().index => {
                let run = self.evicted.partition_point(|run| run.last.index < index);
                Ok(self.evicted[run].last.term)
            }
            _ => Ok(self.entries[self.offset(index)].term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.compacted.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last().index)
    }

    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        self.snapshots_wanted.borrow_mut().insert(ReplicaId(to));
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
