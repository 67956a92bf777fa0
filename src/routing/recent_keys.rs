//! A bounded table of sticky keys, in which a flood of one route's keys displaces only its own.

use lru::LruCache;

use crate::collections::VecMap;

/// The low bits of a key's hash. The others name its route.
pub(super) const KEY_BITS: u32 = 96;

pub(super) fn route_of(key: u128) -> u32 {
    (key >> KEY_BITS) as u32
}

pub(super) struct RecentKeys<T> {
    /// None is empty. A bounded `LruCache` would take all its memory at once.
    routes: VecMap<u32, LruCache<u128, T>>,
    capacity: usize,
}

impl<T> RecentKeys<T> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { routes: VecMap::new(), capacity }
    }

    pub(super) fn peek(&self, key: u128) -> Option<&T> {
        self.routes.get(&route_of(key))?.peek(&key)
    }

    /// Counts as a use.
    pub(super) fn get(&mut self, key: u128) -> Option<&T> {
        self.routes.get_mut(&route_of(key))?.get(&key)
    }

    /// When it is full, the route with the most keys loses the one that it has used least lately.
    pub(super) fn put(&mut self, key: u128, value: T) {
        self.routes.entry(route_of(key)).or_insert_with(LruCache::unbounded).put(key, value);
        if self.routes.values().map(LruCache::len).sum::<usize>() > self.capacity
            && let Some(largest) = self.routes.values_mut().max_by_key(|keys| keys.len())
        {
            largest.pop_lru();
            self.routes.retain(|_, keys| !keys.is_empty());
        }
    }
}
