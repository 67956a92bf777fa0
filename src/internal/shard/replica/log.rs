//! A replica's log, as raft-rs reads it. Every change also goes into a store batch.
//!
//! The log is in memory. Only while it is kept for a snapshot can it outgrow that, and then its
//! oldest entries are evicted, and read from the store when a follower needs them.

use std::{
    cell::RefCell,
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use raft::{
    GetEntriesContext, RaftState, StorageError,
    eraftpb::{Entry, HardState, Snapshot},
};

use crate::{
    ids::{ReplicaId, ShardId},
    shard::{
        Error,
        layout::{self, Position, Progress},
        members::Members,
    },
    storage::{Batch, Space, Store},
};

/// Counted for each entry beside its data: about what it takes in memory.
const ENTRY_OVERHEAD: usize = 256;

/// Of one shard's log. A follower that needs more than this gets a snapshot.
pub(super) const MEMORY_BYTES_MAX: usize = 16 * 1024 * 1024;

/// Entries are evicted, and then deleted, in runs of about this size.
const RUN_BYTES: usize = 256 * 1024;

/// Bounds the deletions in one write to about 16,000.
const RUNS_DELETED_AT_ONCE: usize = 16;

/// Evicted entries of one term.
struct Run {
    last: Position,
    bytes: usize,
}

pub(super) struct Log {
    shard: ShardId,
    store: Arc<dyn Store>,
    initial: RaftState,
    compacted: Position,
    /// What follows `compacted`. All of it is applied, and in the store.
    evicted: VecDeque<Run>,
    evicted_bytes: usize,
    /// What follows `evicted`.
    entries: VecDeque<Entry>,
    entries_bytes: usize,
    /// Replicas for which raft-rs asked for a snapshot. Those are streamed beside it.
    pub(super) snapshots_wanted: RefCell<BTreeSet<ReplicaId>>,
}

fn weight(entry: &Entry) -> usize {
    entry.data.len() + ENTRY_OVERHEAD
}

impl Log {
    pub(super) fn load(
        store: Arc<dyn Store>,
        shard: ShardId,
        members: &Members,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let view = store.view();
        let mut log = Self::empty(store, shard, members, progress);
        loop {
            let page = layout::read_log(&*view, shard, log.last() + 1..u64::MAX, RUN_BYTES)?;
            if page.is_empty() {
                return Ok(log);
            }
            page.into_iter().for_each(|entry| log.push(entry));
            log.evict(progress.applied.index);
        }
    }

    pub(super) fn empty(
        store: Arc<dyn Store>,
        shard: ShardId,
        members: &Members,
        progress: &Progress,
    ) -> Self {
        let Progress { term, vote, commit, compacted, .. } = *progress;
        let hard_state = HardState { term, vote, commit, ..HardState::default() };
        Self {
            shard,
            store,
            initial: RaftState::new(hard_state, members.to_conf_state()),
            compacted,
            evicted: VecDeque::new(),
            evicted_bytes: 0,
            entries: VecDeque::new(),
            entries_bytes: 0,
            snapshots_wanted: RefCell::default(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.evicted_bytes + self.entries_bytes
    }

    pub(super) fn is_in_memory(&self) -> bool {
        self.bytes() < MEMORY_BYTES_MAX && self.evicted.is_empty()
    }

    pub(super) fn compacted(&self) -> Position {
        self.compacted
    }

    /// The last entry that is not in memory.
    fn before_memory(&self) -> Position {
        self.evicted.back().map_or(self.compacted, |run| run.last)
    }

    fn last(&self) -> u64 {
        self.before_memory().index + self.entries.len() as u64
    }

    fn offset(&self, index: u64) -> usize {
        (index - self.before_memory().index - 1) as usize
    }

    fn push(&mut self, entry: Entry) {
        self.entries_bytes += weight(&entry);
        self.entries.push_back(entry);
    }

    /// Replaces whatever the log holds from the first of `entries` on.
    pub(super) fn append(&mut self, entries: Vec<Entry>, batch: &mut Batch) {
        let Some(first) = entries.first() else { return };
        self.truncate(self.offset(first.index), batch);
        for entry in entries {
            layout::write_entry(self.shard, &entry, batch);
            self.push(entry);
        }
    }

    /// Empties the log, which then goes on after `position`.
    pub(super) fn reset(&mut self, position: Position, batch: &mut Batch) {
        self.truncate(0, batch);
        self.drop_through(self.before_memory(), batch);
        self.evicted.clear();
        self.evicted_bytes = 0;
        self.compacted = position;
    }

    /// Drops the oldest entries, none after `index`, until `bytes` are left.
    pub(super) fn compact(&mut self, index: u64, bytes: usize, batch: &mut Batch) {
        for _ in 0..RUNS_DELETED_AT_ONCE {
            let Some(run) = self.evicted.pop_front_if(|run| run.last.index <= index) else { break };
            self.evicted_bytes -= run.bytes;
            self.drop_through(run.last, batch);
        }
        while self.evicted.is_empty()
            && self.entries_bytes > bytes
            && let Some(entry) = self.entries.pop_front_if(|entry| entry.index <= index)
        {
            self.entries_bytes -= weight(&entry);
            self.drop_through(Position { index: entry.index, term: entry.term }, batch);
        }
    }

    /// Brings the log's memory within its bound. `applied` must be in the store.
    pub(super) fn evict(&mut self, applied: u64) {
        while self.entries_bytes > MEMORY_BYTES_MAX
            && let Some(entry) = self.entries.pop_front_if(|entry| entry.index <= applied)
        {
            let last = Position { index: entry.index, term: entry.term };
            let bytes = weight(&entry);
            self.entries_bytes -= bytes;
            self.evicted_bytes += bytes;
            let open =
                self.evicted.pop_back_if(|it| it.last.term == last.term && it.bytes < RUN_BYTES);
            self.evicted.push_back(Run { last, bytes: bytes + open.map_or(0, |run| run.bytes) });
        }
    }

    fn drop_through(&mut self, last: Position, batch: &mut Batch) {
        for index in self.compacted.index + 1..=last.index {
            batch.delete(Space::Log, layout::log_key(self.shard, index));
        }
        self.compacted = last;
    }

    fn truncate(&mut self, keep: usize, batch: &mut Batch) {
        for entry in self.entries.drain(keep..) {
            batch.delete(Space::Log, layout::log_key(self.shard, entry.index));
            self.entries_bytes -= weight(&entry);
        }
    }

    /// Only appends ask for these. If they cannot be read, raft-rs turns to a snapshot.
    fn read_evicted(&self, low: u64, high: u64) -> raft::Result<Vec<Entry>> {
        let indexes = low..high.min(self.before_memory().index + 1);
        let read = layout::read_log(&*self.store.view(), self.shard, indexes, RUN_BYTES);
        read.ok().filter(|entries| !entries.is_empty()).ok_or(StorageError::Compacted.into())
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
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.compacted.index {
            return Err(StorageError::Compacted.into());
        }
        if low <= self.before_memory().index {
            return self.read_evicted(low, high);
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
            _ if index > self.last() => Err(StorageError::Unavailable.into()),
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
        Ok(self.last())
    }

    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        self.snapshots_wanted.borrow_mut().insert(ReplicaId(to));
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
