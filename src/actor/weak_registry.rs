//! Finds running things by name, without keeping them alive.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::collections::VecMap;

pub(crate) struct WeakRegistry<T>(Mutex<VecMap<String, Weak<T>>>);

impl<T> WeakRegistry<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    /// Also forgets those that have been dropped.
    pub(crate) fn insert(&self, name: &str, value: &Arc<T>) {
        let mut entries = self.0.lock();
        entries.retain(|_, entry| entry.strong_count() > 0);
        entries.insert(name.to_owned(), Arc::downgrade(value));
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<T>> {
        self.0.lock().get(name)?.upgrade()
    }

    /// In the order of their names.
    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }
}
