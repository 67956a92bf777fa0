//! Where shards keep what in the store. Numbers in keys are big-endian.
//!
//! | Space | Key | Value |
//! |---|---|---|
//! | Meta | `charter`, `promise` | the cluster's first roster, decided or proposed |
//! | Meta | `bar` | why no node may start on this store |
//! | Meta | `pledge` | the formats that this node has told others it reads |
//! | Meta | `starts` | this folder's starts, and the latest of each peer's |
//! | Meta | `load/`, day | the node's load history, which `capacity` writes |
//! | Meta | `decision/`, number | a decision, which `architect` writes |
//! | Meta | `r`, shard | [`Descriptor`] |
//! | Meta | `p`, shard | [`Progress`] |
//! | Meta | `h`, shard | [`HardState`] |
//! | Meta | `e`, shard | [`TermStarts`] |
//! | Meta | `t`, shard | [`Tombstone`] |
//! | State | [`Slot`], table, key | the shard's data |
//! | State | eight bytes 0xFF, `r`, shard | a spare copy of the [`Descriptor`] |
//!
//! An entry is its version, kind and term, the length of its context, that, and its data.

use std::{collections::VecDeque, ops::Range};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use raft::eraftpb::{Entry, EntryType};
use serde::{Deserialize, Serialize};

use super::{Error, members::Members};
use crate::{
    codec::{self, cbor::Record},
    env::Env,
    ids::{ReplicaId, ShardId},
    storage::{self, Batch, Space, Store, View},
};

pub(super) const START_REFUSAL: &[u8] = b"bar";
pub(super) const FIRST_ROSTER: &[u8] = b"charter";
/// Never stored: deleting it gives an idle disk something to sync.
pub(super) const DISK_TRIAL: &[u8] = b"trial";
pub(super) const ADVERTISED_FORMATS: &[u8] = b"pledge";
pub(super) const PROMISE: &[u8] = b"promise";
pub(super) const STARTS: &[u8] = b"starts";

const LOG_VERSION: u8 = 1;

/// The prefix under which one replica keeps its data. A snapshot is received into a new slot, and
/// takes effect by one small write that points the replica at it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Slot(pub(super) u64);

impl Slot {
    pub(super) const BYTES: usize = 8;

    pub(super) fn fresh(env: &dyn Env) -> Self {
        // The top bit stays clear, so that every slot has a next.
        Self(env.random() >> 1)
    }

    pub(super) fn key(self, key: &[u8]) -> Vec<u8> {
        [&self.0.to_be_bytes(), key].concat()
    }

    /// Puts `pairs` into this slot.
    pub(super) fn batch_of(self, pairs: Vec<(Bytes, Bytes)>) -> Batch {
        let mut batch = Batch::default();
        pairs.into_iter().for_each(|(key, value)| batch.put(Space::State, self.key(&key), value));
        batch
    }

    pub(super) fn end(self) -> Vec<u8> {
        Self(self.0 + 1).key(&[])
    }
}

/// The part of a replica's record that seldom changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Descriptor {
    pub(super) id: ReplicaId,
    pub(super) slot: Slot,
    /// As of the last entry applied.
    pub(super) members: Members,
}

/// A place in a shard's log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) index: u64,
    pub(super) term: u64,
}

impl Position {
    pub(super) fn of(entry: &Entry) -> Self {
        Self { index: entry.index, term: entry.term }
    }
}

/// The part of a replica's record that changes with every entry. Like the data that it describes, it
/// is not logged: after a crash it is as of the store's last checkpoint.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) term: u64,
    pub(super) vote: u64,
    pub(super) commit: u64,
    pub(super) applied: Position,
    /// The last entry that is no longer in the log.
    pub(super) compacted: Position,
}

impl Progress {
    /// Of a founder's replica. Its log starts after the first position, so any later replica
    /// begins with a snapshot.
    pub(super) fn founding(term: u64) -> Self {
        let first = Position { index: 1, term };
        Self { term, vote: 0, commit: 1, applied: first, compacted: first }
    }
}

/// What of its [`Progress`] a replica must not forget in a crash. It is logged, and overrides that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct HardState {
    pub(super) term: u64,
    pub(super) vote: u64,
    pub(super) commit: u64,
}

impl From<Progress> for HardState {
    fn from(Progress { term, vote, commit, .. }: Progress) -> Self {
        Self { term, vote, commit }
    }
}

/// The first committed entry of each of a shard's latest terms. They outlast the log, so that even
/// a snapshot shows whether it has the history that its receiver knows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct TermStarts(pub(super) VecDeque<Position>);

impl TermStarts {
    /// Far more elections than a shard has while one node is away and not yet replaced.
    const MAX: usize = 32;

    pub(super) fn push(&mut self, start: Position) {
        self.0.push_back(start);
        if self.0.len() > Self::MAX {
            self.0.pop_front();
        }
    }
}

/// The highest id of a replica that was removed from this node. None up to it may be made again:
/// blank, it would vote against what it once acknowledged.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Tombstone(pub(super) ReplicaId);

/// A record that a node keeps for each shard.
pub(super) trait ShardRecord: Record {
    const TAG: u8;

    fn read(view: &dyn View, shard: ShardId) -> Result<Option<Self>, Error> {
        read(view, &Self::key(shard))
    }

    fn key(shard: ShardId) -> Vec<u8> {
        [&[Self::TAG][..], &shard.0.to_be_bytes()].concat()
    }

    fn write(&self, shard: ShardId, batch: &mut Batch) {
        batch.put(Space::Meta, Self::key(shard), self.to_record());
    }

    fn erase(shard: ShardId, batch: &mut Batch) {
        batch.delete(Space::Meta, Self::key(shard));
    }
}

impl Record for Descriptor {}
impl Record for Progress {}
impl Record for HardState {}
impl Record for TermStarts {}
impl Record for Tombstone {}

impl ShardRecord for Descriptor {
    const TAG: u8 = b'r';

    fn write(&self, shard: ShardId, batch: &mut Batch) {
        batch.put(Space::Meta, Self::key(shard), self.to_record());
        batch.put(Space::State, Self::spare_key(shard), self.to_record());
    }

    fn erase(shard: ShardId, batch: &mut Batch) {
        batch.delete(Space::Meta, Self::key(shard));
        batch.delete(Space::State, Self::spare_key(shard));
    }
}

impl Descriptor {
    /// Nothing else says whose data a slot holds, and one bad block can cost all descriptors. So
    /// each has a copy at the other end of the store, after every slot.
    pub(super) fn spare_key(shard: ShardId) -> Vec<u8> {
        Slot(u64::MAX).key(&Self::key(shard))
    }

    pub(super) fn read_spare(view: &dyn View, shard: ShardId) -> Result<Option<Self>, Error> {
        let spare = view.get(Space::State, &Self::spare_key(shard))?;
        Ok(spare.map(|bytes| Self::from_record(&bytes)).transpose()?)
    }

    /// Adds the copy that a folder of format 1 lacks.
    pub(super) fn add_spare(
        view: &dyn View,
        shard: ShardId,
        batch: &mut Batch,
    ) -> Result<(), Error> {
        if let (Some(descriptor), None) = (Self::read(view, shard)?, Self::read_spare(view, shard)?)
        {
            descriptor.write(shard, batch);
        }
        Ok(())
    }
}

impl ShardRecord for TermStarts {
    const TAG: u8 = b'e';
}

impl ShardRecord for Progress {
    const TAG: u8 = b'p';

    fn read(view: &dyn View, shard: ShardId) -> Result<Option<Self>, Error> {
        let Some(progress) = read::<Self>(view, &Self::key(shard))? else { return Ok(None) };
        let HardState { term, vote, commit } =
            HardState::read(view, shard)?.unwrap_or(progress.into());
        Ok(Some(Self { term, vote, commit: commit.max(progress.commit), ..progress }))
    }
}

impl ShardRecord for HardState {
    const TAG: u8 = b'h';
}

impl ShardRecord for Tombstone {
    const TAG: u8 = b't';
}

pub(super) fn read<R: Record>(view: &dyn View, key: &[u8]) -> Result<Option<R>, Error> {
    Ok(view.get(Space::Meta, key)?.map(|bytes| R::from_record(&bytes)).transpose()?)
}

/// Resolves once the record would survive a loss of power.
pub(super) fn write_synced(
    store: &dyn Store,
    key: &[u8],
    record: &impl Record,
) -> BoxFuture<'static, Result<(), storage::Error>> {
    let mut batch = Batch::default();
    batch.put(Space::Meta, key, record.to_record());
    batch.require_sync();
    store.write(batch)
}

pub(super) fn write_entry(shard: ShardId, entry: &Entry, batch: &mut Batch) {
    let value: [&[u8]; _] = [
        &[LOG_VERSION, (entry.entry_type == EntryType::EntryConfChangeV2).into()],
        &entry.term.to_be_bytes(),
        &(entry.context.len() as u32).to_be_bytes(),
        &entry.context,
        &entry.data,
    ];
    batch.put_entry(shard, entry.index, &value);
}

/// See [`Store::entries`]. The log may have been recycled up to any entry that was released.
pub(super) fn read_log(
    store: &dyn Store,
    shard: ShardId,
    indexes: Range<u64>,
    bytes_max: usize,
) -> Result<Vec<Entry>, Error> {
    let entries = store.entries(shard, indexes, bytes_max)?.into_iter().map(|(index, bytes)| {
        let unreadable = || codec::Error::new(format!("entry {index} of shard {shard}"));
        read_entry(index, bytes).ok_or_else(unreadable)
    });
    Ok(entries.collect::<Result<_, _>>()?)
}

fn read_entry(index: u64, mut value: Bytes) -> Option<Entry> {
    #[cfg(test)]
    codec::fuzz::observe::<Entry>("log entry", &value, |it| {
        read_entry(1, it.to_vec().into()).is_some()
    });
    let entry_type = match (value.try_get_u8().ok()?, value.try_get_u8().ok()?) {
        (LOG_VERSION, 0) => EntryType::EntryNormal,
        (LOG_VERSION, 1) => EntryType::EntryConfChangeV2,
        _ => return None,
    };
    let term = value.try_get_u64().ok()?;
    let context_bytes = value.try_get_u32().ok()? as usize;
    let context = (context_bytes <= value.len()).then(|| value.split_to(context_bytes))?;
    Some(Entry { entry_type, term, index, context, data: value, ..Entry::default() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        codec::fixtures::Samples,
        shard::{StartRefusal, members::Peer, roster::Roster},
    };

    #[test]
    fn records_match_their_fixtures() {
        Samples::default()
            .record::<Descriptor>("descriptor")
            .record::<Progress>("progress")
            .record::<HardState>("hard-state")
            .record::<TermStarts>("term-starts")
            .record::<Tombstone>("tombstone")
            .record::<StartRefusal>("bar")
            .record::<Roster>("roster")
            .record::<Peer>("peer")
            .check("records", "shards");
    }
}
