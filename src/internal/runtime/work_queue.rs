//! A set of keys that need work. The work on each is retried until it succeeds.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    convert::Infallible,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::{actor::Backoff, env::Env};

pub(super) struct WorkQueue<K> {
    items: Mutex<Items<K>>,
    added: Notify,
}

struct Items<K> {
    /// For each, whether it has been pushed since work on it last began.
    marked: BTreeMap<K, bool>,
    new: Vec<K>,
}

impl<K: Ord + Clone> WorkQueue<K> {
    pub(super) fn new() -> Self {
        Self {
            items: Mutex::new(Items { marked: BTreeMap::new(), new: Vec::new() }),
            added: Notify::new(),
        }
    }

    /// Work on `key` will begin after this call.
    pub(super) fn push(&self, key: K) {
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
        let work_on = |key: K| async move {
            let mut retries = Backoff::PATIENT.retries(env.random());
            loop {
                let turn = turns.acquire().await;
                self.items.lock().marked.insert(key.clone(), false);
                let is_done = work(key.clone()).await.is_some();
                drop(turn);
                if !is_done {
                    retries.wait().await;
                } else if self.finish(&key) {
                    return;
                } else {
                    retries.reset();
                }
            }
        };
        let mut running = FuturesUnordered::new();
        loop {
            running.extend(std::mem::take(&mut self.items.lock().new).into_iter().map(work_on));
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
