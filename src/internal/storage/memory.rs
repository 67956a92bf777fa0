//! The store of a client, which has no data folder. It holds a few small records.

use std::{future::ready, ops::Range, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;

use super::{Batch, Error, FirstFailure, Space, Store, View, page};
use crate::{
    collections::VecMap,
    ids::{Generation, ShardId, StoreId},
};

/// A write copies the map only while a view of it lives.
#[derive(Clone, Default)]
struct Pairs(VecMap<(Space, Bytes), Bytes>);

struct MemoryStore {
    id: StoreId,
    generation: Generation,
    pairs: Mutex<Arc<Pairs>>,
    /// Never set.
    failure: Arc<FirstFailure>,
}

pub(crate) fn in_memory(id: StoreId, generation: Generation) -> Arc<dyn Store> {
    let failure = FirstFailure::new("memory".as_ref());
    Arc::new(MemoryStore { id, generation, pairs: Mutex::default(), failure })
}

impl Store for MemoryStore {
    fn write(&self, batch: Batch) -> BoxFuture<'static, Result<(), Error>> {
        let mut pairs = self.pairs.lock();
        let Pairs(pairs) = Arc::make_mut(&mut pairs);
        for change in batch.into_last_changes() {
            match change.value {
                Some(value) => pairs.insert((change.space, change.key), value),
                None => pairs.remove(&(change.space, change.key)),
            };
        }
        ready(Ok(())).boxed()
    }

    fn view(&self) -> Arc<dyn View> {
        self.pairs.lock().clone()
    }

    /// A client has no replica.
    fn entries(&self, _: ShardId, _: Range<u64>, _: usize) -> Result<Vec<(u64, Bytes)>, Error> {
        Ok(Vec::new())
    }

    fn failure(&self) -> &FirstFailure {
        &self.failure
    }

    fn id(&self) -> StoreId {
        self.id
    }

    fn generation(&self) -> Generation {
        self.generation
    }

    fn replaces_lost_data(&self) -> bool {
        false
    }

    fn close(&self) -> BoxFuture<'static, ()> {
        ready(()).boxed()
    }
}

impl View for Pairs {
    fn get(&self, space: Space, key: &[u8]) -> Result<Option<Bytes>, Error> {
        Ok(self.0.get(&(space, Bytes::copy_from_slice(key))).cloned())
    }

    fn scan(
        &self,
        space: Space,
        from: &[u8],
        to: &[u8],
        bytes_max: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, Error> {
        let pairs = self.0.iter();
        let pairs =
            pairs.filter(|((within, key), _)| *within == space && (from..to).contains(&&key[..]));
        page(pairs.map(|((_, key), value)| Ok((key.clone(), value.clone()))), bytes_max)
    }
}
