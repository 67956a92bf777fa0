//! Rare events: counted for the metrics, and passed on to whoever listens.

use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::collections::VecMap;

/// Listeners do nothing but pass events on, so this only has to hold one burst.
const CAPACITY_DEFAULT: usize = 256;

/// Broadcasts events of type `T`, and counts them by `K`, which must have few values.
pub(crate) struct CountedBroadcast<K, T> {
    counts: Mutex<VecMap<K, u64>>,
    sender: broadcast::Sender<T>,
}

impl<K: Ord + Clone, T: Clone> Default for CountedBroadcast<K, T> {
    fn default() -> Self {
        Self::with_capacity(CAPACITY_DEFAULT)
    }
}

impl<K: Ord + Clone, T> CountedBroadcast<K, T> {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self { counts: Mutex::default(), sender: broadcast::Sender::new(capacity) }
    }

    pub(crate) fn count(&self, key: K) {
        *self.counts.lock().entry(key).or_default() += 1;
    }

    /// Counts, and calls `event` only if anybody listens. It never waits for a listener.
    pub(crate) fn post(&self, key: K, event: impl FnOnce() -> T) {
        self.count(key);
        if self.has_listeners() {
            let _ = self.sender.send(event());
        }
    }

    pub(crate) fn has_listeners(&self) -> bool {
        self.sender.receiver_count() > 0
    }

    pub(crate) fn listen(&self) -> broadcast::Receiver<T> {
        self.sender.subscribe()
    }

    pub(crate) fn counts(&self) -> VecMap<K, u64> {
        self.counts.lock().clone()
    }
}
