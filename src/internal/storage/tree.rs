//! The tables of a data folder: an LSM tree, by `lsm-tree`. Checkpoints add whole tables to it, so
//! it needs neither a journal nor a memtable.
//!
//! A view holds the tables that it reads. So a compaction keeps no old version of any key.

use std::{
    cmp::Reverse,
    path::Path,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use lsm_tree::{
    AbstractTree, AnyTree, Cache, Config, DescriptorTable, InternalValue, SeqNo,
    SequenceNumberCounter, Slice, Table, ValueType,
    compaction::Leveled,
    config::{CompressionPolicy, PinningPolicy},
    table::filter::standard_bloom,
};
use parking_lot::{Mutex, RwLock};

use super::{Cause, Change, FirstFailure, Pairs, Tables, table_file::TableFile};

/// The system's page cache stands behind this one, and does not count against the node.
const CACHE_BYTES: u64 = 8 * 1024 * 1024;

/// Small tables keep each compaction short.
const TABLE_BYTES: u64 = 16 * 1024 * 1024;

/// A checkpoint waits while so many before it have not been compacted, since a read may ask each.
const LEVEL_0_RUNS_MAX: usize = 19;

pub(super) struct Tree {
    tree: AnyTree,
    /// So that none keeps a file open, or deletes one, after a close.
    views: Mutex<Vec<Weak<TreeView>>>,
}

/// What there is to gain by [`Tree::compact_all`].
pub(super) struct Usage {
    pub(super) bytes: u64,
    pub(super) deletions: u64,
}

impl Tree {
    /// Opens or makes it.
    pub(super) fn open(path: &Path) -> Result<Self, Cause> {
        // `lsm-tree` panics without one, even if the path is absolute.
        std::env::current_dir().map_err(|error| {
            Cause::Io(format!("the process has no working directory ({error}); change to another"))
        })?;
        let descriptors = DescriptorTable::new(crate::env::files::tables_max());
        let versions = SequenceNumberCounter::default();
        let tree = Config::new(path, versions, SequenceNumberCounter::default())
            .use_cache(Arc::new(Cache::with_capacity_bytes(CACHE_BYTES)))
            .use_descriptor_table(Some(Arc::new(descriptors)))
            // The default changes if the host turns on a feature of the crate's.
            .data_block_compression_policy(CompressionPolicy::disabled())
            .filter_block_pinning_policy(PinningPolicy::new([true, true, false]))
            .open()?;
        Ok(Self { tree, views: Mutex::default() })
    }

    pub(super) fn highest_sequence(&self) -> Option<u64> {
        self.tree.get_highest_persisted_seqno()
    }

    pub(super) fn view(&self) -> Arc<dyn Tables> {
        let version = self.tree.current_version();
        let runs = version.iter_levels().flat_map(|level| level.iter());
        let runs = runs.map(|run| run.iter().cloned().collect()).collect();
        let view = Arc::new(TreeView(RwLock::new(Some(runs))));
        let mut views = self.views.lock();
        views.retain(|view| view.strong_count() > 0);
        views.push(Arc::downgrade(&view));
        view
    }

    /// See [`Disk::write_tables`](super::Disk::write_tables).
    pub(super) fn write(
        &self,
        sequence: u64,
        changes: &mut dyn Iterator<Item = Change<'_>>,
    ) -> Result<(), Cause> {
        let records = changes.map(|(key, value)| {
            Ok(match value {
                Some(it) => InternalValue::from_components(key, it, sequence, ValueType::Value),
                None => InternalValue::new_tombstone(key, sequence),
            })
        });
        let (tables, _) = self.tree.flush_to_tables(records)?.expect("there is always a stamp");
        Ok(self.tree.register_tables(&tables, None, None, &[], SeqNo::MAX)?)
    }

    /// Only while something compacts.
    pub(super) fn wait_for_compaction(&self, failure: &FirstFailure) -> Result<(), Cause> {
        while self.tree.l0_run_count() > LEVEL_0_RUNS_MAX {
            failure.check()?;
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Takes one step, and says whether there was one to take.
    pub(super) fn compact(&self) -> Result<bool, Cause> {
        let before = self.tree.current_version().id();
        let leveled = Arc::new(Leveled::default().with_table_target_size(TABLE_BYTES));
        self.tree.compact(leveled, SeqNo::MAX).map_err(Cause::of_table)?;
        Ok(self.tree.current_version().id() != before)
    }

    /// Rewrites all tables, without what has been deleted or overwritten.
    pub(super) fn compact_all(&self) -> Result<(), Cause> {
        self.tree.major_compact(TABLE_BYTES, SeqNo::MAX).map_err(Cause::of_table)
    }

    pub(super) fn usage(&self) -> Usage {
        Usage { bytes: self.tree.disk_space(), deletions: self.tree.tombstone_count() }
    }

    /// The present tables, and a guard. None of their files is deleted while that lives.
    pub(super) fn files(&self) -> (Vec<TableFile>, impl Sized + use<>) {
        let version = self.tree.current_version();
        let list = version.iter_tables().map(|table| TableFile {
            path: table.path.to_path_buf(),
            checksum: table.checksum().into_u128(),
        });
        (list.collect(), version)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        for view in self.views.get_mut().iter().filter_map(Weak::upgrade) {
            view.0.write().take();
        }
    }
}

/// Runs of tables, the latest first. Those of one run are in the order of their keys.
struct TreeView(RwLock<Option<Vec<Vec<Table>>>>);

/// The tables of `run` that have keys from `key` on.
fn from_key<'a>(run: &'a [Table], key: &[u8]) -> &'a [Table] {
    &run[run.partition_point(|table| &table.metadata.key_range.max()[..] < key)..]
}

// What is returned is copied: a slice of a table's would keep its whole block in memory.
impl Tables for TreeView {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Cause> {
        let hash = standard_bloom::Builder::get_hash(key);
        for run in self.0.read().as_ref().ok_or(Cause::Closed)? {
            if let Some(table) = from_key(run, key).first()
                && let Some(found) = table.get(key, SeqNo::MAX, hash).map_err(Cause::of_table)?
            {
                return Ok((!found.is_tombstone()).then(|| Bytes::copy_from_slice(&found.value)));
            }
        }
        Ok(None)
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Pairs<'_> {
        let guard = self.0.read();
        let Some(runs) = &*guard else { return Box::new([Err(Cause::Closed)].into_iter()) };
        let keys = Slice::from(from)..Slice::from(to);
        let records_of = |run: &Vec<Table>| {
            let tables = from_key(run, from).iter();
            let tables = tables.take_while(|table| &table.metadata.key_range.min()[..] < to);
            let keys = keys.clone();
            let records = Vec::from_iter(tables.cloned()).into_iter();
            records.flat_map(move |table| table.range(keys.clone())).peekable()
        };
        let mut sources = Vec::from_iter(runs.iter().map(records_of));
        Box::new(std::iter::from_fn(move || {
            let _open = &guard;
            loop {
                // An error comes first, and then the lowest key in its latest version.
                let heads = sources.iter_mut().enumerate().filter_map(|(at, source)| {
                    let head = source.peek()?.as_ref().ok();
                    Some((head.map(|it| (&it.key.user_key, Reverse(it.key.seqno))), at))
                });
                let (_, first) = heads.min()?;
                let record = match sources[first].next()? {
                    Ok(record) => record,
                    Err(error) => return Some(Err(Cause::of_table(error))),
                };
                let key = &record.key.user_key;
                for source in &mut sources {
                    let is_older = |it: &lsm_tree::Result<InternalValue>| {
                        it.as_ref().is_ok_and(|it| it.key.user_key == *key)
                    };
                    while source.next_if(is_older).is_some() {}
                }
                if !record.is_tombstone() {
                    let pair = Bytes::from([&key[..], &record.value].concat());
                    return Some(Ok((pair.slice(..key.len()), pair.slice(key.len()..))));
                }
            }
        }))
    }
}
