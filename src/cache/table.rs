//! One shard's entries: least recently used first out, each with an optional expiry.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use lru::LruCache;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Entry, Version};

/// Counted for each entry beside its key and value: about what its bookkeeping takes.
const ENTRY_OVERHEAD: usize = 160;

/// Longer times to live count as this, which keeps them within the clock's range.
const TTL_MAX: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Clone)]
pub(super) struct Item {
    pub(super) value: Bytes,
    pub(super) version: Version,
    expires: Option<Instant>,
}

/// An item between nodes. It carries the time left, since their clocks differ.
#[derive(Serialize, Deserialize)]
pub(super) struct WireItem {
    value: Bytes,
    version: Version,
    ttl: Option<Duration>,
}

impl Item {
    pub(super) fn new(value: Bytes, version: Version, ttl: Option<Duration>, now: Instant) -> Self {
        Self { value, version, expires: ttl.map(|ttl| now + ttl.min(TTL_MAX)) }
    }

    pub(super) fn to_wire(&self, now: Instant) -> WireItem {
        let ttl = self.expires.map(|at| at.saturating_duration_since(now));
        WireItem { value: self.value.clone(), version: self.version, ttl }
    }
}

impl WireItem {
    pub(super) fn into_item(self, now: Instant) -> Item {
        Item::new(self.value, self.version, self.ttl, now)
    }
}

pub(super) fn weight(key: &str, value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD
}

pub(super) struct Table {
    items: LruCache<Arc<str>, Item>,
    expiries: BTreeSet<(Instant, Arc<str>)>,
    bytes: usize,
}

impl Default for Table {
    fn default() -> Self {
        Self { items: LruCache::unbounded(), expiries: BTreeSet::new(), bytes: 0 }
    }
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn get(&mut self, key: &str, now: Instant) -> Option<Entry> {
        let item = self.items.get(key).filter(|item| item.expires.is_none_or(|at| now < at))?;
        Some(Entry { value: item.value.clone(), version: item.version })
    }

    /// Sets the key's item, or removes it.
    pub(super) fn set(&mut self, key: Arc<str>, item: Option<Item>) {
        if let Some(old) = self.items.pop(&key) {
            self.bytes -= weight(&key, &old.value);
            old.expires.map(|at| self.expiries.remove(&(at, key.clone())));
        }
        if let Some(item) = item {
            self.bytes += weight(&key, &item.value);
            self.expiries.extend(item.expires.map(|at| (at, key.clone())));
            self.items.put(key, item);
        }
    }

    pub(super) fn drop_expired(&mut self, now: Instant) {
        while let Some((_, key)) = self.expiries.first().filter(|(at, _)| *at <= now) {
            self.set(key.clone(), None);
        }
    }

    /// The next key to evict, while the table holds more than `bytes`.
    pub(super) fn victim(&mut self, bytes: usize, now: Instant) -> Option<Arc<str>> {
        if self.bytes > bytes {
            self.drop_expired(now);
        }
        self.items.peek_lru().filter(|_| self.bytes > bytes).map(|(key, _)| key.clone())
    }

    /// Least recently used first, so that a table built from them evicts in the same order.
    pub(super) fn items(&self) -> Vec<(Arc<str>, Item)> {
        self.items.iter().rev().map(|(key, item)| (key.clone(), item.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(table: &mut Table, key: &str, ttl: Option<u64>, now: Instant) {
        let item = Item::new("v".into(), Version::FIRST, ttl.map(Duration::from_secs), now);
        table.set(key.into(), Some(item));
    }

    #[test]
    fn the_expired_go_before_the_least_recently_used() {
        let (mut table, now) = (Table::default(), Instant::now());
        for (key, ttl) in [("a", None), ("b", None), ("c", Some(1))] {
            put(&mut table, key, ttl, now);
        }
        table.get("a", now);
        let (two, later) = (2 * weight("a", b"v"), now + Duration::from_secs(1));
        assert_eq!(table.victim(two, now).as_deref(), Some("b"));
        assert_eq!(table.get("c", later), None);
        assert_eq!((table.victim(two, later), table.bytes()), (None, two));
    }

    #[test]
    fn overwriting_forgets_the_old_expiry() {
        let (mut table, now) = (Table::default(), Instant::now());
        put(&mut table, "a", Some(1), now);
        put(&mut table, "a", Some(u64::MAX), now);
        table.drop_expired(now + Duration::from_secs(2));
        assert_eq!((table.len(), table.bytes()), (1, weight("a", b"v")));
    }
}
