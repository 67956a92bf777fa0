//! One suite for both stores, then what only a real folder or only a simulated disk can show.

mod conformance;
mod damage;
mod folders;
mod running;
mod salvage;
mod simulated;

use bytes::Bytes;

use super::{Batch, Space, Store};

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
