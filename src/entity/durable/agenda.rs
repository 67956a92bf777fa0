//! A set of things to attend to, each until that succeeds.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    convert::Infallible,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::{actor::Backoff, env::Env};

/// The first retry covers a shard that is about to serve; the last, code that must be fixed.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(10));

pub(super) struct Agenda<K> {
    items: Mutex<Items<K>>,
    added: Notify,
}

struct Items<K> {
    /// For each, whether it has been marked since work on it last began.
    marked: BTreeMap<K, bool>,
    new: Vec<K>,
}

impl<K: Ord + Clone> Agenda<K> {
    pub(super) fn new() -> Self {
        Self {
            items: Mutex::new(Items { marked: BTreeMap::new(), new: Vec::new() }),
            added: Notify::new(),
        }
    }

    /// Work on `key` will begin after this call.
    pub(super) fn mark(&self, key: K) {
        let items = &mut *self.items.lock();
        match items.marked.entry(key) {
            Entry::Occupied(mut entry) => *entry.get_mut() = true,
            Entry::Vacant(entry) => {
                items.new.push(entry.key().clone());
                entry.insert(true);
                self.added.notify_one();
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.items.lock().marked.len()
    }

    /// Runs `work`, once at a time for each key and at most `limit` times at once. A key for which
    /// it gives `None` is tried again later, and holds up no other meanwhile.
    pub(super) async fn run<F: Future<Output = Option<()>>>(
        &self,
        env: &dyn Env,
        limit: usize,
        work: impl Fn(K) -> F,
    ) -> Infallible {
        let turns = &Semaphore::new(limit);
        let work = &work;
        let attend = |key: K| async move {
            let mut failures = 0;
            loop {
                let turn = turns.acquire().await;
                self.items.lock().marked.insert(key.clone(), false);
                let is_done = work(key.clone()).await.is_some();
                drop(turn);
                failures = if is_done { 0 } else { failures + 1 };
                if !is_done {
                    tokio::time::sleep(BACKOFF.delay(failures - 1, env.random())).await;
                } else if self.finish(&key) {
                    return;
                }
            }
        };
        let mut running = FuturesUnordered::new();
        loop {
            running.extend(std::mem::take(&mut self.items.lock().new).into_iter().map(attend));
            tokio::select! {
                biased;
                () = self.added.notified() => {}
                Some(()) = running.next() => {}
            }
        }
    }

    fn finish(&self, key: &K) -> bool {
        let marked = &mut self.items.lock().marked;
        marked.get(key) == Some(&false) && marked.remove(key).is_some()
    }
}
