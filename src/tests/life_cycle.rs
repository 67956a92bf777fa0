//! Drains, lost disks, backups and recoveries, with data written straight to the shards' logs.

mod archives;
mod disks;
mod drains;
#[cfg(feature = "http")]
mod health;
mod moves;
mod snapshots;

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use bytes::Bytes;
use futures_util::future::join_all;

use super::*;
use crate::{
    shard::{Table, Writes},
    sim::{SimDisk, SimEnv},
    storage::Store,
};

const SHARDS: u16 = 4;

/// No layer above reads this table on a data shard.
const TABLE: Table = Table::Roster;

type Keys = BTreeSet<(ShardId, Bytes)>;

fn plain(adjust: impl Fn(&mut Config) + 'static) -> impl Fn(Config) -> Builder + 'static {
    move |mut config| {
        config.cluster.shards = SHARDS;
        adjust(&mut config);
        Node::builder(config)
    }
}

fn small(seed: u64, nodes: usize) -> Cluster {
    Cluster::new(seed, nodes, plain(|_| {}))
}

fn put(key: &[u8], value: impl Into<Bytes>) -> Writes {
    let mut writes = Writes::default();
    writes.put(TABLE, key, value.into());
    writes
}

/// Writes new keys to every shard that a node leads, and notes those that were acknowledged.
#[derive(Clone, Default)]
struct Ledger(Rc<RefCell<(u64, Keys)>>);

impl Ledger {
    fn kept_by(cluster: &mut Cluster) -> Self {
        let ledger = Self::default();
        cluster.running().into_iter().for_each(|node| ledger.write_on(cluster, node));
        ledger
    }

    fn write_on(&self, cluster: &mut Cluster, node: usize) {
        let ledger = self.clone();
        cluster.spawn(node, async move |node| {
            let write = async |shard| loop {
                tokio::time::sleep(millis(50)).await;
                let Some(lease) = node.shards().serving(shard) else { continue };
                ledger.0.borrow_mut().0 += 1;
                let key = Bytes::from(ledger.0.borrow().0.to_string());
                if lease.commit(put(&key, key.clone())).await.is_ok() {
                    ledger.0.borrow_mut().1.insert((shard, key));
                }
            };
            join_all((0..SHARDS).map(ShardId).map(write)).await;
        });
    }

    fn acknowledged(&self) -> Keys {
        self.0.borrow().1.clone()
    }

    /// Every shard takes writes, and has all that it ever acknowledged.
    fn check(&self, cluster: &mut Cluster) {
        let before = self.acknowledged();
        cluster.wait("every shard takes a write", |_| {
            let now = self.acknowledged();
            now.difference(&before).map(|it| it.0).collect::<BTreeSet<_>>().len()
                == usize::from(SHARDS)
        });
        assert_holds(cluster, &self.acknowledged());
    }
}

fn assert_holds(cluster: &mut Cluster, wanted: &Keys) {
    let stored = cluster.stored().into_keys().collect();
    assert!(!wanted.is_empty());
    assert_eq!(wanted.difference(&stored).collect::<Vec<_>>(), Vec::<&(ShardId, Bytes)>::new());
}

/// Works on the disk of a node that is not running.
pub(super) fn offline<T>(
    disk: &SimDisk,
    seed: u64,
    work: impl AsyncFnOnce(&dyn Store, &SimEnv) -> T,
) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let env = SimEnv::new(seed);
        let store = disk.open(&env);
        let output = work(&*store, &env).await;
        store.close().await;
        output
    })
}

impl Cluster {
    /// Runs `work` under the shard's lease, wherever that is.
    fn under_lease<T: 'static>(
        &mut self,
        shard: ShardId,
        work: impl AsyncFn(crate::shard::Lease) -> Option<T> + Clone + 'static,
    ) -> T {
        let mut output = None;
        self.wait("the shard has a leader", |cluster| {
            output = cluster.running().into_iter().find_map(|node| {
                let work = work.clone();
                cluster.on(node, async move |node| work(node.shards().serving(shard)?).await)
            });
            output.is_some()
        });
        output.unwrap()
    }

    fn stored(&mut self) -> BTreeMap<(ShardId, Bytes), Bytes> {
        let read = async |lease: crate::shard::Lease| {
            lease.settled().await.ok()?;
            let pairs = lease.state().scan(TABLE, &[], usize::MAX).unwrap().into_iter();
            Some(pairs.map(|(key, value)| ((lease.shard(), key), value)).collect::<Vec<_>>())
        };
        (0..SHARDS).flat_map(|shard| self.under_lease(ShardId(shard), read)).collect()
    }

    /// Gives the shard 600 kB, which is several parts of a snapshot or an archive.
    fn fatten(&mut self, shard: ShardId) {
        self.under_lease(shard, async |lease| {
            let commits = (0..6).map(|n| lease.commit(put(&[b'~', n], vec![n; 100_000])));
            join_all(commits).await.iter().all(Result::is_ok).then_some(())
        });
    }

    fn grow(&mut self) -> usize {
        let node = self.add();
        self.on(node, async |_| ());
        node
    }

    fn hindrance(&mut self, node: usize) -> String {
        let ready = self.on(node, async |node| node.ready(Duration::ZERO).await);
        ready.err().map(|why| why.to_string()).unwrap_or_default()
    }
}
