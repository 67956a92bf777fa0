//! One shard's entries: least recently used first out, each with an optional expiry.
//!
//! The table is cut into stripes by key, each under a lock of its own, so that the parts of a split
//! shard read side by side. Only the holder of the shard's copy may change it.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use crossbeam::utils::CachePadded;
use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Version, node_set::NodeSet, value::Value};

/// As many as a shard can have parts. Finding the entry to evict looks at each.
pub(super) const STRIPES: usize = 16;

/// Counted for each entry beside its key and value: about what its bookkeeping takes.
const ENTRY_OVERHEAD: usize = 160;

/// Longer times to live count as this, which keeps them within the clock's range.
const TTL_MAX: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Clone)]
pub(super) struct Item {
    pub(super) value: Value,
    pub(super) version: Version,
    expires: Option<Instant>,
}

/// An item between nodes. It carries the time left, since their clocks differ.
#[derive(Serialize, Deserialize)]
pub(super) struct WireItem {
    pub(super) value: Value,
    pub(super) version: Version,
    pub(super) ttl: Option<Duration>,
}

impl Item {
    pub(super) fn new(value: Value, version: Version, ttl: Option<Duration>, now: Instant) -> Self {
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

/// The same on every node. Its seed keeps it apart from the hash that picks the key's shard.
pub(super) fn hash(key: &str) -> u64 {
    xxh3_64_with_seed(key.as_bytes(), u64::from_le_bytes(*b"stripes."))
}

pub(super) fn stripe_of(key: &str) -> usize {
    (hash(key) % STRIPES as u64) as usize
}

#[derive(Default)]
pub(super) struct Table {
    /// Made for the first entry.
    stripes: OnceLock<Box<[CachePadded<Mutex<Stripe>>; STRIPES]>>,
    /// Counts the uses of entries, which orders them across stripes.
    uses: CachePadded<AtomicU64>,
    len: AtomicUsize,
    bytes: AtomicUsize,
    bytes_to_compress: AtomicUsize,
    saved_bytes: AtomicUsize,
}

struct Stripe {
    slots: LruCache<Arc<str>, StoredItem>,
    expiries: BTreeSet<(Instant, Arc<str>)>,
    /// The keys whose values might be compressed. They are by hash, so the first are a fair sample.
    to_compress: BTreeSet<(u64, Arc<str>)>,
}

struct StoredItem {
    item: Item,
    used: u64,
    /// The nodes whose near caches may have the item.
    subscribers: NodeSet,
}

impl Default for Stripe {
    fn default() -> Self {
        Self {
            slots: LruCache::unbounded(),
            expiries: BTreeSet::new(),
            to_compress: BTreeSet::new(),
        }
    }
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Of the large values on which compression has not been tried.
    pub(super) fn bytes_to_compress(&self) -> usize {
        self.bytes_to_compress.load(Relaxed)
    }

    pub(super) fn saved_bytes(&self) -> usize {
        self.saved_bytes.load(Relaxed)
    }

    /// The key's item, whose next change `subscribers` are to hear of.
    pub(super) fn get(&self, key: &str, subscribers: NodeSet, now: Instant) -> Option<Item> {
        self.with_slot(key, |slot| {
            slot.subscribers |= subscribers;
            slot.item.expires.is_none_or(|at| now < at).then(|| slot.item.clone())
        })?
    }

    /// Makes the key the last to be evicted, and gives its entry's weight.
    pub(super) fn touch(&self, key: &str) -> usize {
        self.with_slot(key, |slot| weight(key, slot.item.value.stored())).unwrap_or(0)
    }

    /// Sets the key's item, or removes it. Gives the nodes whose near caches may have the old one.
    pub(super) fn set(&self, key: Arc<str>, item: Option<Item>) -> NodeSet {
        let stripe = &mut *self.stripes.get_or_init(Box::default)[stripe_of(&key)].lock();
        let old = stripe.slots.pop(&key);
        if let Some(old) = &old {
            self.count(stripe, &key, &old.item, false);
        }
        if let Some(item) = item {
            self.count(stripe, &key, &item, true);
            let used = self.uses.fetch_add(1, Relaxed);
            stripe.slots.put(key, StoredItem { item, used, subscribers: NodeSet::NONE });
        }
        old.map_or(NodeSet::NONE, |old| old.subscribers)
    }

    /// Replaces a value by its compressed form, without changing its place in the order of
    /// eviction. `None` if the key no longer has that version.
    pub(super) fn replace_encoding(
        &self,
        key: &Arc<str>,
        version: Version,
        value: Value,
    ) -> Option<Item> {
        let stripe = &mut *self.stripes.get()?[stripe_of(key)].lock();
        let slot = stripe.slots.peek_mut(key).filter(|slot| slot.item.version == version)?;
        let new = Item { value, ..slot.item.clone() };
        let old = std::mem::replace(&mut slot.item, new.clone());
        self.count(stripe, key, &old, false);
        self.count(stripe, key, &new, true);
        Some(new)
    }

    pub(super) fn drop_expired(&self, now: Instant) {
        for stripe in self.stripes() {
            let due = || stripe.lock().expiries.first().filter(|(at, _)| *at <= now).cloned();
            while let Some((_, key)) = due() {
                self.set(key, None);
            }
        }
    }

    pub(super) fn least_recently_used(&self) -> Option<Arc<str>> {
        let oldest = |stripe: &Mutex<Stripe>| {
            stripe.lock().slots.peek_lru().map(|(key, slot)| (slot.used, key.clone()))
        };
        self.stripes().filter_map(oldest).min().map(|(_, key)| key)
    }

    /// Up to `each` from every stripe of the values that might be compressed.
    pub(super) fn to_compress(&self, each: usize) -> Vec<(Arc<str>, Item)> {
        let mut items = Vec::new();
        for stripe in self.stripes() {
            let Stripe { slots, to_compress, .. } = &*stripe.lock();
            let keys = to_compress.iter().take(each).map(|(_, key)| key);
            items.extend(keys.filter_map(|key| Some((key.clone(), slots.peek(key)?.item.clone()))));
        }
        items
    }

    /// Least recently used first, so that a table built from them evicts in the same order.
    pub(super) fn items(&self) -> Vec<(Arc<str>, Item)> {
        let mut items = Vec::with_capacity(self.len());
        for stripe in self.stripes() {
            let slots = &stripe.lock().slots;
            items.extend(
                slots.iter().rev().map(|(key, it)| (it.used, key.clone(), it.item.clone())),
            );
        }
        // Each stripe's are in order, so this only merges them.
        items.sort_by_key(|(used, ..)| *used);
        items.into_iter().map(|(_, key, item)| (key, item)).collect()
    }

    fn stripes(&self) -> impl Iterator<Item = &Mutex<Stripe>> {
        self.stripes.get().into_iter().flat_map(|stripes| stripes.iter().map(|it| &**it))
    }

    /// Makes the key the most recently used.
    fn with_slot<T>(&self, key: &str, look: impl FnOnce(&mut StoredItem) -> T) -> Option<T> {
        let mut stripe = self.stripes.get()?[stripe_of(key)].lock();
        let slot = stripe.slots.get_mut(key)?;
        slot.used = self.uses.fetch_add(1, Relaxed);
        Some(look(slot))
    }

    /// Enters an item in the totals and the indexes, or takes it out.
    fn count(&self, stripe: &mut Stripe, key: &Arc<str>, item: &Item, is_in: bool) {
        fn index<T: Ord>(set: &mut BTreeSet<T>, entry: T, is_in: bool) {
            let _ = if is_in { set.insert(entry) } else { set.remove(&entry) };
        }
        let total = |total: &AtomicUsize, amount| {
            let change = if is_in { AtomicUsize::fetch_add } else { AtomicUsize::fetch_sub };
            change(total, amount, Relaxed);
        };
        total(&self.len, 1);
        total(&self.bytes, weight(key, item.value.stored()));
        total(&self.saved_bytes, item.value.saved_bytes());
        if item.value.is_to_compress() {
            total(&self.bytes_to_compress, item.value.stored().len());
            index(&mut stripe.to_compress, (hash(key), key.clone()), is_in);
        }
        if let Some(at) = item.expires {
            index(&mut stripe.expiries, (at, key.clone()), is_in);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(table: &Table, key: &str, bytes: usize, ttl: Option<u64>, now: Instant) {
        let value = Value::plain(vec![0; bytes].into());
        let item = Item::new(value, Version::FIRST, ttl.map(Duration::from_secs), now);
        table.set(key.into(), Some(item));
    }

    #[test]
    fn the_order_of_use_holds_across_stripes() {
        let table = Table::default();
        let now = Instant::now();
        let mut keys: Vec<Arc<str>> = (0..100).map(|key| key.to_string().into()).collect();
        keys.iter().for_each(|key| put(&table, key, 1, None, now));
        fastrand::Rng::with_seed(1).shuffle(&mut keys);
        keys.iter().for_each(|key| drop(table.get(key, NodeSet::NONE, now)));
        assert!(table.items().iter().map(|(key, _)| key).eq(&keys));
        for key in keys {
            assert_eq!(table.least_recently_used(), Some(key.clone()));
            table.set(key, None);
        }
        assert_eq!((table.len(), table.bytes()), (0, 0));
    }

    #[test]
    fn overwriting_forgets_the_old_expiry() {
        let table = Table::default();
        let now = Instant::now();
        put(&table, "a", 1, Some(1), now);
        put(&table, "a", 1, Some(u64::MAX), now);
        table.drop_expired(now + Duration::from_secs(2));
        assert_eq!((table.len(), table.bytes()), (1, weight("a", b"v")));
    }

    #[test]
    fn compressing_in_place_keeps_order_and_expiry_and_undoes_no_write() {
        let table = Table::default();
        let now = Instant::now();
        put(&table, "a", 2000, Some(1), now);
        put(&table, "b", 1, None, now);
        let (key, item) = table.to_compress(1).pop().unwrap();
        let small = item.value.compressed();
        let earlier = Version { sequence: 0, ..item.version };
        assert!(table.replace_encoding(&key, earlier, small.clone()).is_none());
        assert_eq!((table.bytes_to_compress(), table.saved_bytes()), (2000, 0));
        assert!(table.replace_encoding(&key, item.version, small.clone()).is_some());
        assert_eq!((table.bytes_to_compress(), table.saved_bytes()), (0, small.saved_bytes()));
        assert_eq!(table.least_recently_used(), Some(key));
        table.drop_expired(now + Duration::from_secs(1));
        assert_eq!((table.bytes(), table.saved_bytes()), (weight("b", b"v"), 0));
    }
}
