//! Lets one of a node's callers fetch a key for all who want it at that time.

use std::sync::Arc;

use dashmap::{DashMap, Entry};
use tokio::sync::{Notify, watch};

pub(super) struct SingleFlight<T>(DashMap<Arc<str>, RunningFetch<T>>);

struct RunningFetch<T> {
    answer: watch::Receiver<Option<T>>,
    wake: Arc<Notify>,
}

/// The caller whose turn it is to fetch. If it is dropped, one of those who wait takes its place.
pub(super) struct Fetcher<'a, T> {
    fetches: &'a SingleFlight<T>,
    key: &'a str,
    answer: watch::Sender<Option<T>>,
    pub(super) wake: Arc<Notify>,
}

impl<T: Clone> SingleFlight<T> {
    pub(super) fn new() -> Self {
        Self(DashMap::with_shard_amount(16))
    }

    /// Waits for the caller who is fetching the key, and gives its answer if that `is_good`. If
    /// nobody is fetching, this caller becomes the [`Fetcher`].
    pub(super) async fn join<'a>(
        &'a self,
        key: &'a str,
        is_good: impl Fn(&T) -> bool,
    ) -> Result<T, Fetcher<'a, T>> {
        loop {
            let mut answer = match self.0.entry(key.into()) {
                Entry::Occupied(fetch) => fetch.get().answer.clone(),
                Entry::Vacant(place) => {
                    let (sender, answer) = watch::channel(None);
                    let wake = Arc::<Notify>::default();
                    place.insert(RunningFetch { answer, wake: wake.clone() });
                    return Err(Fetcher { fetches: self, key, answer: sender, wake });
                }
            };
            // The channel closes when the fetch has left the map, so the next turn finds another.
            while answer.changed().await.is_ok() {}
            if let Some(answer) = answer.borrow().as_ref().filter(|answer| is_good(answer)) {
                return Ok(answer.clone());
            }
        }
    }

    /// Tells the key's fetcher that the key has changed, so that it asks the shard again.
    pub(super) fn wake_fetcher(&self, key: &str) {
        if let Some(fetch) = self.0.get(key) {
            fetch.wake.notify_one();
        }
    }
}

impl<T: Clone> Fetcher<'_, T> {
    /// Shares the answer, and gives it back.
    pub(super) fn publish(self, answer: T) -> T {
        self.answer.send_replace(Some(answer.clone()));
        answer
    }
}

impl<T> Drop for Fetcher<'_, T> {
    fn drop(&mut self) {
        self.fetches.0.remove(self.key);
    }
}
