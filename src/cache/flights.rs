//! Lets one of a node's callers fetch a key for all who want it at that time.

use std::sync::Arc;

use dashmap::{DashMap, Entry};
use tokio::sync::{Notify, watch};

pub(super) struct Flights<T>(DashMap<Arc<str>, Flight<T>>);

struct Flight<T> {
    answer: watch::Receiver<Option<T>>,
    news: Arc<Notify>,
}

/// The caller whose turn it is to fetch. If it is dropped, one of those who wait takes its place.
pub(super) struct Pilot<'a, T> {
    flights: &'a Flights<T>,
    key: &'a str,
    answer: watch::Sender<Option<T>>,
    news: Arc<Notify>,
}

impl<T: Clone> Flights<T> {
    pub(super) fn new() -> Self {
        Self(DashMap::with_shard_amount(16))
    }

    /// Another caller's answer, if it `is_good`; or else the duty to fetch one.
    pub(super) async fn join<'a>(
        &'a self,
        key: &'a str,
        is_good: impl Fn(&T) -> bool,
    ) -> Result<T, Pilot<'a, T>> {
        loop {
            let mut answer = match self.0.entry(key.into()) {
                Entry::Occupied(flight) => flight.get().answer.clone(),
                Entry::Vacant(place) => {
                    let (sender, answer) = watch::channel(None);
                    let news = Arc::<Notify>::default();
                    place.insert(Flight { answer, news: news.clone() });
                    return Err(Pilot { flights: self, key, answer: sender, news });
                }
            };
            // The channel closes when the flight has left the map, so the next turn finds another.
            while answer.changed().await.is_ok() {}
            if let Some(answer) = answer.borrow().as_ref().filter(|answer| is_good(answer)) {
                return Ok(answer.clone());
            }
        }
    }

    /// Tells the key's pilot that its shard has something new to say.
    pub(super) fn nudge(&self, key: &str) {
        if let Some(flight) = self.0.get(key) {
            flight.news.notify_one();
        }
    }
}

impl<T: Clone> Pilot<'_, T> {
    pub(super) async fn nudged(&self) {
        self.news.notified().await;
    }

    /// Shares the answer, and gives it back.
    pub(super) fn land(self, answer: T) -> T {
        self.answer.send_replace(Some(answer.clone()));
        answer
    }
}

impl<T> Drop for Pilot<'_, T> {
    fn drop(&mut self) {
        self.flights.0.remove(self.key);
    }
}
