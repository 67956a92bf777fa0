//! A test's view into its actors.

use std::{collections::VecDeque, fmt, sync::Arc};

use parking_lot::Mutex;

/// Carries values from actors, on any simulated node, to the test. Give a clone to the actors'
/// factory, and wait with [`Cluster::expect`](super::Cluster::expect). It outlives crashes.
pub struct Probe<T>(Arc<Mutex<VecDeque<T>>>);

impl<T> Probe<T> {
    /// An empty one.
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Keeps `value` until the test takes it.
    pub fn record(&self, value: T) {
        self.0.lock().push_back(value);
    }

    /// Takes all that has been recorded, oldest first.
    pub fn take_all(&self) -> Vec<T> {
        self.0.lock().drain(..).collect()
    }

    pub(super) fn take(&self) -> Option<T> {
        self.0.lock().pop_front()
    }
}

impl<T> Default for Probe<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Clone for Probe<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Probe<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Probe").field("waiting", &self.0.lock().len()).finish()
    }
}
