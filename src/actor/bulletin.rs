//! Rare happenings: counted for the metrics, and passed on to whoever listens.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::{Actors, Exit};

/// Listeners do nothing but pass news on, so this only has to hold one burst.
const NEWS_MAX: usize = 256;

/// Counts by `K`, which must have few values, and news of type `T`.
pub(crate) struct Bulletin<K, T> {
    counts: Mutex<BTreeMap<K, u64>>,
    sender: broadcast::Sender<T>,
}

impl<K, T: Clone> Default for Bulletin<K, T> {
    fn default() -> Self {
        Self { counts: Mutex::default(), sender: broadcast::Sender::new(NEWS_MAX) }
    }
}

impl<K: Ord + Clone, T> Bulletin<K, T> {
    pub(crate) fn count(&self, key: K) {
        *self.counts.lock().entry(key).or_default() += 1;
    }

    /// Counts, and calls `news` only if anybody listens. It never waits for a listener.
    pub(crate) fn post(&self, key: K, news: impl FnOnce() -> T) {
        self.count(key);
        if self.has_listeners() {
            let _ = self.sender.send(news());
        }
    }

    pub(crate) fn has_listeners(&self) -> bool {
        self.sender.receiver_count() > 0
    }

    pub(crate) fn listen(&self) -> broadcast::Receiver<T> {
        self.sender.subscribe()
    }

    #[cfg(feature = "http")]
    pub(crate) fn counts(&self) -> BTreeMap<K, u64> {
        self.counts.lock().clone()
    }
}

/// What follows an actor's exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    Restarted,
    GivenUp,
}

/// With the actor's label.
pub(crate) type Fates = Bulletin<Fate, (Fate, String, Exit)>;

impl Actors {
    pub(crate) fn fates(&self) -> &Fates {
        &self.core.fates
    }

    pub(super) fn post_fate(&self, fate: Fate, actor: &str, exit: &Exit) {
        self.core.fates.post(fate, || (fate, actor.to_owned(), exit.clone()));
    }
}
