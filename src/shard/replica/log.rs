//! A replica's log in memory, as raft-rs reads it. Every change also goes into a store batch.

use std::{
    cell::RefCell,
    collections::{BTreeSet, VecDeque},
};

use raft::{
    GetEntriesContext, RaftState, StorageError,
    eraftpb::{Entry, HardState, Snapshot},
};

use crate::{
    ids::{ReplicaId, ShardId},
    shard::{
        layout::{self, Position, Progress},
        members::Members,
    },
    storage::{Batch, Space},
};

/// Counted for each entry beside its data: about what it takes in memory.
const ENTRY_OVERHEAD: usize = 256;

pub(super) struct Log {
    shard: ShardId,
    initial: RaftState,
    compacted: Position,
    entries: VecDeque<Entry>,
    bytes: usize,
    /// Replicas for which raft-rs asked for a snapshot. Those are streamed beside it.
    pub(super) snapshots_wanted: RefCell<BTreeSet<ReplicaId>>,
}

fn weight(entry: &Entry) -> usize {
    entry.data.len() + ENTRY_OVERHEAD
}

impl Log {
    pub(super) fn new(
        shard: ShardId,
        members: &Members,
        progress: &Progress,
        entries: Vec<Entry>,
    ) -> Self {
        let Progress { term, vote, commit, compacted, .. } = *progress;
        let hard_state = HardState { term, vote, commit, ..HardState::default() };
        Self {
            shard,
            initial: RaftState::new(hard_state, members.to_conf_state()),
            compacted,
            bytes: entries.iter().map(weight).sum(),
            entries: entries.into(),
            snapshots_wanted: RefCell::default(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn compacted(&self) -> Position {
        self.compacted
    }

    fn last(&self) -> u64 {
        self.compacted.index + self.entries.len() as u64
    }

    fn offset(&self, index: u64) -> usize {
        (index - self.compacted.index - 1) as usize
    }

    /// Replaces whatever the log holds from the first of `entries` on.
    pub(super) fn append(&mut self, entries: Vec<Entry>, batch: &mut Batch) {
        let Some(first) = entries.first() else { return };
        self.truncate(self.offset(first.index), batch);
        for entry in entries {
            layout::write_entry(self.shard, &entry, batch);
            self.bytes += weight(&entry);
            self.entries.push_back(entry);
        }
    }

    /// Empties the log, which then goes on after `position`.
    pub(super) fn reset(&mut self, position: Position, batch: &mut Batch) {
        self.truncate(0, batch);
        self.compacted = position;
    }

    /// Drops the oldest entries, none after `index`, until `bytes` are left.
    pub(super) fn compact(&mut self, index: u64, bytes: usize, batch: &mut Batch) {
        while self.bytes > bytes
            && let Some(entry) = self.entries.pop_front_if(|entry| entry.index <= index)
        {
            batch.delete(Space::Log, layout::log_key(self.shard, entry.index));
            self.bytes -= weight(&entry);
            self.compacted = Position { index: entry.index, term: entry.term };
        }
    }

    fn truncate(&mut self, keep: usize, batch: &mut Batch) {
        for entry in self.entries.drain(keep..) {
            batch.delete(Space::Log, layout::log_key(self.shard, entry.index));
            self.bytes -= weight(&entry);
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
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.compacted.index {
            return Err(StorageError::Compacted.into());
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
