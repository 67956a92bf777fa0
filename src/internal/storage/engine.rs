//! fjall, as we use it: one keyspace, one writer, and a stamp in every commit.
//!
//! The spaces share a keyspace under one-byte prefixes. With several keyspaces, a quiet one keeps
//! old journals alive, and each holds memtables of its own.

use std::{path::Path, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use fjall::{
    AbstractTree, Database, Keyspace, KeyspaceCreateOptions, OwnedWriteBatch, PersistMode,
    Readable, Slice, Snapshot, compaction::Leveled,
};
use parking_lot::RwLock;

use super::{
    Batch, Error, FirstFailure, KEY_BYTES_MAX, Space, View, error::Cause, page, table::TableFile,
};
use crate::ids::StoreId;

/// The system's page cache stands behind this one, and does not count against the node.
const CACHE_BYTES: u64 = 8 * 1024 * 1024;

/// An idle node keeps up to two: the open one, and the one flushed last.
const MEMTABLE_BYTES: u64 = 8 * 1024 * 1024;

/// Small tables keep each compaction short.
const TABLE_BYTES: u64 = 16 * 1024 * 1024;

/// The least that fjall allows. A start reads the journals twice.
const JOURNAL_BYTES: u64 = 64 * 1024 * 1024;

/// A lone worker cannot flush while it compacts. Of two, the first spins while the second compacts.
const WORKERS: usize = 3;

/// Just below where fjall makes a commit wait, which it does for ever if a flush fails meanwhile.
const SEALED_MEMTABLES_MAX: usize = 2;
const LEVEL_0_RUNS_MAX: usize = 19;

/// How often fjall's failed work is done again to find its cause. Another of its workers may hold
/// the tables in question for a moment, and our compaction then skips them.
const REPEATS: u32 = 10;
const REPEAT_INTERVAL: Duration = Duration::from_millis(20);

/// The first pair of every commit. It lets a start tell that no commit is missing.
#[derive(Debug, Clone, Copy)]
pub(super) struct CommitStamp {
    pub(super) id: StoreId,
    /// How many commits the store holds with this one.
    pub(super) commits: u64,
    /// At most this commit's sequence number in fjall, and above that of the one before.
    pub(super) sequence_min: u64,
    /// The same for the commit before.
    pub(super) previous_sequence_min: u64,
}

impl CommitStamp {
    /// No [`Space`] has this prefix.
    pub(super) const KEY: [u8; 1] = [0];
    pub(super) const BYTES: usize = 32;

    pub(super) fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        (bytes.len() == Self::BYTES).then(|| Self {
            id: StoreId(bytes.get_u64()),
            commits: bytes.get_u64(),
            sequence_min: bytes.get_u64(),
            previous_sequence_min: bytes.get_u64(),
        })
    }

    /// Whether tables with sequence numbers up to `flushed` hold every commit before this one.
    pub(super) fn follows(self, flushed: Option<u64>) -> bool {
        self.commits == 1 || flushed.is_some_and(|flushed| flushed >= self.previous_sequence_min)
    }

    fn bytes(self) -> Vec<u8> {
        let numbers = [self.id.0, self.commits, self.sequence_min, self.previous_sequence_min];
        numbers.map(u64::to_be_bytes).concat()
    }
}

pub(super) struct Engine {
    shared: Arc<Shared>,
    tree: Tree,
    stamp: CommitStamp,
}

/// What the writer and the background check both need of fjall. It keeps fjall's files open.
#[derive(Clone)]
pub(super) struct Tree {
    keyspace: Keyspace,
    database: Database,
}

/// What views reach the keyspace through, so that they do not keep its files open past a close.
struct Shared {
    failure: Arc<FirstFailure>,
    keyspace: RwLock<Option<Keyspace>>,
}

impl Engine {
    /// Opens or makes the database at `path`. `id` is for one that has no commit yet.
    pub(super) fn open(
        path: &Path,
        id: StoreId,
        failure: Arc<FirstFailure>,
    ) -> Result<Self, Cause> {
        let database = Database::builder(path)
            .cache_size(CACHE_BYTES)
            .max_journaling_size(JOURNAL_BYTES)
            .max_cached_files(Some(crate::env::files::tables_max()))
            .worker_threads(WORKERS)
            // The default changes if the host turns on a feature of fjall's.
            .journal_compression(fjall::CompressionType::None)
            .open()?;
        let keyspace = database.keyspace("greenroom", || {
            KeyspaceCreateOptions::default()
                .max_memtable_size(MEMTABLE_BYTES)
                .compaction_strategy(compaction())
                .data_block_compression_policy(fjall::config::CompressionPolicy::disabled())
        })?;
        let blank = CommitStamp { id, commits: 0, sequence_min: 0, previous_sequence_min: 0 };
        let shared = Arc::new(Shared { failure, keyspace: RwLock::new(Some(keyspace.clone())) });
        let tree = Tree { keyspace, database };
        Ok(Self { shared, stamp: tree.stamp()?.unwrap_or(blank), tree })
    }

    /// The stamp of the last commit.
    pub(super) fn stamp(&self) -> CommitStamp {
        self.stamp
    }

    pub(super) fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Blocks until the system has the batch, or, if it needs a sync, until the disk has.
    pub(super) fn commit(&mut self, mut batch: Batch) -> Result<(), Cause> {
        self.wait_for_room()?;
        let Tree { keyspace, database } = &self.tree;
        let stamp = CommitStamp {
            id: self.stamp.id,
            commits: self.stamp.commits + 1,
            sequence_min: database.seqno(),
            previous_sequence_min: self.stamp.sequence_min,
        };
        let mode = if batch.needs_sync() { PersistMode::SyncData } else { PersistMode::Buffer };
        let changes = batch.last_prefixed();
        let mut commit = OwnedWriteBatch::with_capacity(database.clone(), 1 + changes.len())
            .durability(Some(mode));
        commit.insert(keyspace, CommitStamp::KEY, stamp.bytes());
        for (key, value) in changes {
            match value {
                Some(value) => commit.insert(keyspace, key, value),
                None => commit.remove(keyspace, key),
            }
        }
        commit.commit().map_err(|error| self.tree.explain(error))?;
        self.stamp = stamp;
        Ok(())
    }

    pub(super) fn sync(&self) -> Result<(), Cause> {
        self.tree.database.persist(PersistMode::SyncData).map_err(|error| self.tree.explain(error))
    }

    /// Only the writer takes snapshots, between commits: a flush that ends during a commit raises
    /// fjall's visible sequence number, and a snapshot taken then sees a part of the batch.
    pub(super) fn view(&self) -> Arc<dyn View> {
        Arc::new(SnapshotView {
            shared: self.shared.clone(),
            snapshot: self.tree.database.snapshot(),
        })
    }

    fn wait_for_room(&self) -> Result<(), Cause> {
        let tree = &self.tree.keyspace.tree;
        while tree.sealed_memtable_count() > SEALED_MEMTABLES_MAX
            || tree.l0_run_count() > LEVEL_0_RUNS_MAX
        {
            self.tree.check_workers()?;
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Tree {
    /// The stamp of the last commit, if there is one.
    pub(super) fn stamp(&self) -> Result<Option<CommitStamp>, Cause> {
        let bytes = self.keyspace.get(CommitStamp::KEY).map_err(Cause::of_table)?;
        Ok(bytes.and_then(|bytes| CommitStamp::from_bytes(&bytes)))
    }

    /// Whether the tables hold every commit before the one with this stamp.
    pub(super) fn has_flushed_all_before(&self, stamp: CommitStamp) -> bool {
        stamp.follows(self.keyspace.tree.get_highest_persisted_seqno())
    }

    pub(super) fn has_flushed(&self, sequence: u64) -> bool {
        self.keyspace.tree.get_highest_persisted_seqno() >= Some(sequence)
    }

    /// The present tables, and a guard. fjall deletes none of their files while that lives.
    pub(super) fn tables(&self) -> (Vec<TableFile>, impl Sized + use<>) {
        let version = self.keyspace.tree.current_version();
        let list = version.iter_tables().map(|table| TableFile {
            path: table.path.to_path_buf(),
            checksum: table.checksum().into_u128(),
        });
        (list.collect(), version)
    }

    /// Fails once a flush or a compaction has.
    pub(super) fn check_workers(&self) -> Result<(), Cause> {
        self.database.persist(PersistMode::Buffer).map_err(|error| self.explain(error))
    }

    /// fjall says only that one of its workers has failed, so this does their work again to see why.
    fn explain(&self, error: fjall::Error) -> Cause {
        let tree = &self.keyspace.tree;
        let repeat = |_| {
            // With a threshold of zero no old version is dropped, which a view may need.
            tree.flush(&tree.get_flush_lock(), 0)?;
            tree.compact(compaction(), 0)?;
            std::thread::sleep(REPEAT_INTERVAL);
            Ok(())
        };
        match error {
            fjall::Error::Poisoned => {
                Cause::of_table((0..REPEATS).try_for_each(repeat).err().unwrap_or(error))
            }
            other => other.into(),
        }
    }
}

fn compaction() -> Arc<Leveled> {
    Arc::new(Leveled::default().with_table_target_size(TABLE_BYTES))
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shared.keyspace.write().take();
    }
}

/// A key that is too long to be stored is cut to one that still is, and so compares the same.
fn prefixed(space: Space, key: &[u8]) -> Slice {
    [&[space as u8], &key[..key.len().min(KEY_BYTES_MAX + 1)]].concat().into()
}

struct SnapshotView {
    shared: Arc<Shared>,
    snapshot: Snapshot,
}

impl SnapshotView {
    /// A read that fails, fails the store.
    fn read<T>(&self, read: impl FnOnce(&Keyspace) -> fjall::Result<T>) -> Result<T, Error> {
        super::raft_thread::assert_elsewhere();
        let Shared { failure, keyspace } = &*self.shared;
        let outcome = failure.check().and_then(|()| {
            let keyspace = keyspace.read();
            let keyspace = keyspace.as_ref().ok_or(Cause::Closed)?;
            read(keyspace).map_err(|error| failure.set(Cause::of_table(error)))
        });
        outcome.map_err(|cause| failure.error(cause))
    }
}

// What is returned is copied: a slice of fjall's would keep its whole block in memory.
impl View for SnapshotView {
    fn get(&self, space: Space, key: &[u8]) -> Result<Option<Bytes>, Error> {
        let value = self.read(|keyspace| self.snapshot.get(keyspace, prefixed(space, key)))?;
        Ok(value.map(|value| Bytes::copy_from_slice(&value)))
    }

    fn scan(
        &self,
        space: Space,
        from: &[u8],
        to: &[u8],
        bytes_max: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, Error> {
        self.read(|keyspace| {
            let range = prefixed(space, from)..prefixed(space, to);
            if range.is_empty() {
                return Ok(Vec::new());
            }
            let pairs = self.snapshot.range(keyspace, range).map(|pair| {
                let (key, value) = pair.into_inner()?;
                Ok((Bytes::copy_from_slice(&key[1..]), Bytes::copy_from_slice(&value)))
            });
            page(pairs, bytes_max)
        })
    }
}
