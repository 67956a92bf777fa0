//! Makes the reads of a simulated node's store cost time, and meet damage.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{DiskState, session::Session};
use crate::{
    actor,
    ids::{ClusterId, Generation, ShardId, StoreId},
    storage::{Batch, Cause, DurableStore, Error, FirstFailure, Space, Store, View},
};

/// How long after an open, and then how often, the background check has read everything.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct SimStore {
    store: DurableStore,
    reads: Reads,
}

#[derive(Clone)]
struct Reads {
    session: Session,
    failure: Arc<FirstFailure>,
}

impl Reads {
    /// Pays for one read, of these keys of the shards' records.
    fn pay<'a>(&self, mut keys: impl Iterator<Item = &'a [u8]>) -> Result<(), Error> {
        let read = self.session.read(|disk| {
            if actor::is_in_simulated_round() {
                actor::spend(disk.read_latency);
            } else {
                disk.read_debt += disk.read_latency;
            }
            let meets_damage = disk.folder.damaged.is_some_and(|(share, seed)| {
                keys.any(|key| (xxh3_64_with_seed(key, seed) as f64) < share * u64::MAX as f64)
            });
            if meets_damage { Err(self.find_damage(disk)) } else { Ok(()) }
        });
        read.map_err(|cause| self.failure.error(cause))
    }

    fn find_damage(&self, disk: &mut DiskState) -> Cause {
        disk.folder.is_damage_known = true;
        self.failure.set(Cause::Damaged("a simulated table fails its checksum".into()))
    }

    async fn check_in_background(self) -> Result<(), Cause> {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            self.session.read(|disk| match (&disk.refusal, disk.folder.damaged) {
                (Some(Cause::Closed), _) => Err(Cause::Closed),
                (_, Some(_)) => Err(self.find_damage(disk)),
                (_, None) => Ok(()),
            })?;
        }
    }
}

impl SimStore {
    pub(super) fn new(store: DurableStore, session: Session, failure: Arc<FirstFailure>) -> Self {
        let reads = Reads { session, failure };
        tokio::spawn(reads.clone().check_in_background());
        Self { store, reads }
    }
}

impl Store for SimStore {
    fn write(&self, batch: Batch) -> BoxFuture<'static, Result<(), Error>> {
        self.store.write(batch)
    }

    fn view(&self) -> Arc<dyn View> {
        Arc::new(SimView { view: self.store.view(), reads: self.reads.clone() })
    }

    fn entries(
        &self,
        shard: ShardId,
        indexes: Range<u64>,
        bytes_max: usize,
    ) -> Result<Vec<(u64, Bytes)>, Error> {
        self.reads.pay([].into_iter())?;
        self.store.entries(shard, indexes, bytes_max)
    }

    fn failure(&self) -> &FirstFailure {
        self.store.failure()
    }

    fn id(&self) -> StoreId {
        self.store.id()
    }

    fn generation(&self) -> Generation {
        self.store.generation()
    }

    fn replaces_lost_data(&self) -> bool {
        self.store.replaces_lost_data()
    }

    fn remember_cluster(&self, cluster: ClusterId) {
        self.store.remember_cluster(cluster);
    }

    fn remembered_cluster(&self) -> Option<ClusterId> {
        self.store.remembered_cluster()
    }

    fn close(&self) -> BoxFuture<'static, ()> {
        self.store.close()
    }
}

struct SimView {
    view: Arc<dyn View>,
    reads: Reads,
}

impl View for SimView {
    fn get(&self, space: Space, key: &[u8]) -> Result<Option<Bytes>, Error> {
        let value = self.view.get(space, key)?;
        self.reads.pay([key].into_iter().filter(|_| space == Space::State && value.is_some()))?;
        Ok(value)
    }

    fn scan(
        &self,
        space: Space,
        from: &[u8],
        to: &[u8],
        bytes_max: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, Error> {
        let page = self.view.scan(space, from, to, bytes_max)?;
        self.reads.pay(page.iter().map(|(key, _)| &key[..]).filter(|_| space == Space::State))?;
        Ok(page)
    }
}
