//! One suite for both disks, then what only a real folder or only a simulated disk can show.

mod conformance;
mod crashes;
mod damage;
mod folders;
mod format_1;
mod image;
mod running;
mod salvage;
mod simulated;

use bytes::Bytes;

use super::{Batch, DurableStore, Space, Store};

/// With segments that are quick to copy.
fn open(folder: &std::path::Path) -> DurableStore {
    super::open::open_with_segments_of(SEGMENT_BYTES, &crate::env::Real::new(), folder).unwrap()
}

const SEGMENT_BYTES: usize = 64 * 1024;

/// Does something to a data folder.
type Harm = fn(&std::path::Path);

fn put(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Batch {
    let mut batch = Batch::default();
    batch.put(Space::State, key, value.as_ref().to_vec().into());
    batch
}

fn synced(mut batch: Batch) -> Batch {
    batch.require_sync();
    batch
}

fn get(store: &dyn Store, key: impl AsRef<[u8]>) -> Option<Bytes> {
    store.view().get(Space::State, key.as_ref()).unwrap()
}

fn everything(store: &dyn Store) -> Vec<(Bytes, Bytes)> {
    store.view().scan(Space::State, b"", &[0xff; 9], usize::MAX).unwrap()
}

fn entries(store: &dyn Store, shard: crate::ids::ShardId) -> Vec<(u64, Bytes)> {
    let mut all: Vec<(u64, Bytes)> = Vec::new();
    loop {
        let from = all.last().map_or(0, |(index, _)| index + 1);
        match store.entries(shard, from..u64::MAX, 20_000).unwrap() {
            page if page.is_empty() => return all,
            page => all.extend(page),
        }
    }
}
