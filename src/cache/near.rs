//! The near cache: this node's copies of the values that it has read lately.
//!
//! A copy is dropped when its key's invalidation comes, when its shard gets a new leader, and in any
//! case when it is as old as the bound. Its age counts from before the read that fetched it was sent.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use crossbeam::utils::CachePadded;
use lru::LruCache;
use parking_lot::{Mutex, MutexGuard};

use super::{
    Config, Entry, Error, LoadError, NearStatus,
    config::addressable,
    single_flight::SingleFlight,
    table::{hash, weight},
    wire::Invalidate,
};
use crate::{
    env::{Moment, SharedEnv},
    ids::{ShardId, Term},
    placement,
    remote::Locator,
    shard::Directory,
};

/// Each has a lock, and an equal part of the capacity.
const SEGMENTS: usize = 16;

/// The counters of changes in a segment. Keys that share one cost each other a miss now and then.
const COUNTERS: usize = 256;

/// The entries that go while a segment is locked, so that neither a reader nor the node's thread
/// waits long.
const DROPS_AT_ONCE: usize = 1024;

/// What a node knew of a key before it asked the shard. The answer is at least as new.
#[derive(Debug, Clone, Copy)]
pub(super) struct ReadStamp {
    at: Moment,
    changes: u64,
}

/// Which of the callers who waited for another's read or load get its result. The others ask again.
#[derive(Clone, Copy)]
pub(super) enum AppliesTo {
    /// The shard gave no answer.
    All,
    /// Those to whom this stamp is new enough.
    AsOf(ReadStamp),
    /// A failed load had lost its claim, so the key may have a value.
    Nobody,
}

pub(super) type SharedLoad = (Result<Option<Bytes>, LoadError>, AppliesTo);

pub(super) struct NearCache {
    env: SharedEnv,
    directory: Arc<Directory>,
    capacity: AtomicU64,
    pub(super) staleness_nanos: AtomicU64,
    /// Copies from before this [`Moment`] are invalid, since a leader said to drop everything.
    valid_from: AtomicU64,
    /// Made for the first read.
    segments: OnceLock<Box<[CachePadded<Mutex<Segment>>]>>,
    pub(super) reads: SingleFlight<(Result<Option<Entry>, Error>, AppliesTo)>,
    pub(super) loads: SingleFlight<SharedLoad>,
    pub(super) loads_begun: AtomicU64,
    pub(super) loads_failed: AtomicU64,
}

struct Segment {
    copies: LruCache<Arc<str>, (Entry, Validity)>,
    /// The weights of the values that were evicted lately, by their keys' hashes. They show which
    /// misses a segment of twice the size would have avoided.
    evicted: LruCache<u64, (usize, Validity)>,
    evicted_bytes: usize,
    /// Counts invalidations by key, so that a read can tell whether one overtook its reply.
    changes: [u64; COUNTERS],
    stats: NearStatus,
}

#[derive(Clone, Copy)]
struct Validity {
    since: Moment,
    expires: Option<Moment>,
    shard: ShardId,
    term: Term,
}

impl NearCache {
    pub(super) fn new(config: &Config, env: SharedEnv, directory: Arc<Directory>) -> Self {
        Self {
            env,
            directory,
            capacity: config.near_capacity.into(),
            staleness_nanos: (config.near_staleness.as_nanos() as u64).into(),
            valid_from: 0.into(),
            segments: OnceLock::new(),
            reads: SingleFlight::new(),
            loads: SingleFlight::new(),
            loads_begun: 0.into(),
            loads_failed: 0.into(),
        }
    }

    /// The key's copy; or else the stamp that an answer to this caller must cover.
    pub(super) fn get(&self, key: &str) -> Result<Entry, ReadStamp> {
        let hash = hash(key);
        let now = self.env.now();
        let segment = &mut *self.segment(hash);
        if let Some((entry, _)) =
            segment.copies.get(key).filter(|(_, validity)| self.is_valid(*validity, now))
        {
            segment.stats.hits += 1;
            return Ok(entry.clone());
        }
        let was_evicted = segment.remove_evicted(hash).is_some_and(|it| self.is_valid(it, now));
        segment.remove(key);
        segment.stats.misses += 1;
        segment.stats.misses_of_evicted += u64::from(was_evicted);
        Err(ReadStamp { at: now, changes: segment.changes[counter(hash)] })
    }

    pub(super) fn stamp(&self, key: &str) -> ReadStamp {
        let hash = hash(key);
        ReadStamp { at: self.env.now(), changes: self.segment(hash).changes[counter(hash)] }
    }

    /// Whether an answer is good for a caller who came at `wanted`.
    pub(super) fn covers(&self, answer: AppliesTo, wanted: ReadStamp) -> bool {
        match answer {
            AppliesTo::All => true,
            AppliesTo::AsOf(asked) => {
                wanted.changes <= asked.changes && wanted.at <= asked.at + self.staleness()
            }
            AppliesTo::Nobody => false,
        }
    }

    /// Keeps a copy, unless its invalidation may have overtaken it. The leader of `term` will
    /// report the key's next change.
    pub(super) fn keep(
        &self,
        key: &str,
        asked: ReadStamp,
        entry: Entry,
        ttl: Option<Duration>,
        term: Term,
    ) {
        let Some(shards) = self.directory.shard_count() else { return };
        let shard = placement::shard_of(key.as_bytes(), shards);
        let validity =
            Validity { since: asked.at, expires: ttl.map(|ttl| asked.at + ttl), shard, term };
        let hash = hash(key);
        let now = self.env.now();
        let weight = weight(key, &entry.value);
        let segment = &mut *self.segment(hash);
        if segment.changes[counter(hash)] != asked.changes
            || weight > self.segment_capacity()
            || !self.is_valid(validity, now)
            || segment.copies.peek(key).is_some_and(|(kept, _)| kept.version > entry.version)
        {
            return;
        }
        segment.remove(key);
        segment.stats.bytes += weight;
        segment.copies.put(key.into(), (entry, validity));
        let capacity = self.segment_capacity();
        while self.drop_some(segment, capacity, now) && segment.stats.bytes > capacity {}
    }

    /// The key has changed, or may have.
    pub(super) fn forget(&self, key: &str) {
        if self.segments.get().is_none() {
            return;
        }
        let hash = hash(key);
        let mut segment = self.segment(hash);
        segment.changes[counter(hash)] += 1;
        segment.stats.invalidations += u64::from(segment.remove(key));
        segment.remove_evicted(hash);
        drop(segment);
        self.loads.wake_fetcher(key);
    }

    pub(super) fn invalidate(&self, message: &Invalidate) {
        if let Invalidate::Keys(keys) = message {
            return keys.iter().for_each(|key| self.forget(key));
        }
        self.valid_from.store(self.env.now().0 + 1, Relaxed);
        for segment in self.segments() {
            segment.lock().changes.iter_mut().for_each(|changes| *changes += 1);
        }
    }

    /// Frees some of what is no longer valid. Reads free the rest, or later calls.
    pub(super) fn drop_invalid(&self) {
        for segment in self.segments() {
            self.drop_some(&mut segment.lock(), self.segment_capacity(), self.env.now());
        }
    }

    /// Evicts until each segment holds no more than `target` makes of its present bytes.
    pub(super) fn shrink(&self, target: impl Fn(usize) -> usize) {
        for segment in self.segments() {
            let target = target(segment.lock().stats.bytes);
            let now = self.env.now();
            while self.drop_some(&mut segment.lock(), target, now) {}
        }
    }

    pub(super) fn set_capacity(&self, bytes: u64) {
        self.capacity.store(bytes, Relaxed);
        self.shrink(|_| self.segment_capacity());
    }

    pub(super) fn status(&self) -> NearStatus {
        let mut status = NearStatus {
            capacity: self.capacity.load(Relaxed),
            staleness: self.staleness(),
            loads: self.loads_begun.load(Relaxed),
            failed_loads: self.loads_failed.load(Relaxed),
            ..NearStatus::default()
        };
        for segment in self.segments() {
            let Segment { copies, stats, .. } = &*segment.lock();
            status.entries += copies.len();
            status.bytes += stats.bytes;
            status.hits += stats.hits;
            status.misses += stats.misses;
            status.misses_of_evicted += stats.misses_of_evicted;
            status.evictions += stats.evictions;
            status.invalidations += stats.invalidations;
        }
        status
    }

    /// Says whether there may be more to drop.
    fn drop_some(&self, segment: &mut Segment, capacity: usize, now: Moment) -> bool {
        (0..DROPS_AT_ONCE).all(|_| self.drop_one(segment, capacity, now))
    }

    /// Drops the oldest record of an evicted copy, or the least recently used copy, if it is over
    /// `capacity` or no longer valid. Says whether it did.
    fn drop_one(&self, segment: &mut Segment, capacity: usize, now: Moment) -> bool {
        if let Some((&hash, &(_, validity))) = segment.evicted.peek_lru()
            && (segment.evicted_bytes > capacity || !self.is_valid(validity, now))
        {
            return segment.remove_evicted(hash).is_some();
        }
        let Some((key, (entry, validity))) = segment.copies.peek_lru() else { return false };
        let is_valid = self.is_valid(*validity, now);
        let is_over = segment.stats.bytes > capacity;
        if is_valid && !is_over {
            return false;
        }
        let key = key.clone();
        let weight = weight(&key, &entry.value);
        let validity = *validity;
        if is_valid {
            segment.stats.evictions += 1;
            segment.remove_evicted(hash(&key));
            segment.evicted.put(hash(&key), (weight, validity));
            segment.evicted_bytes += weight;
        }
        segment.remove(&key)
    }

    /// A new leader does not know who has read what, and would report no change.
    fn is_valid(&self, Validity { since, expires, shard, term }: Validity, now: Moment) -> bool {
        now < since + self.staleness()
            && since.0 >= self.valid_from.load(Relaxed)
            && expires.is_none_or(|at| now < at)
            && self.directory.claim(shard).is_none_or(|claim| claim.term <= term)
    }

    fn staleness(&self) -> Duration {
        Duration::from_nanos(self.staleness_nanos.load(Relaxed))
    }

    fn segment_capacity(&self) -> usize {
        addressable(self.capacity.load(Relaxed)) / SEGMENTS
    }

    fn segment(&self, hash: u64) -> MutexGuard<'_, Segment> {
        let segments = || (0..SEGMENTS).map(|_| Mutex::new(Segment::new()).into()).collect();
        self.segments.get_or_init(segments)[(hash % SEGMENTS as u64) as usize].lock()
    }

    fn segments(&self) -> impl Iterator<Item = &Mutex<Segment>> {
        self.segments.get().into_iter().flat_map(|segments| segments.iter().map(|it| &**it))
    }
}

fn counter(hash: u64) -> usize {
    (hash / SEGMENTS as u64 % COUNTERS as u64) as usize
}

impl Segment {
    fn new() -> Self {
        Self {
            copies: LruCache::unbounded(),
            evicted: LruCache::unbounded(),
            evicted_bytes: 0,
            changes: [0; COUNTERS],
            stats: NearStatus::default(),
        }
    }

    fn remove(&mut self, key: &str) -> bool {
        let removed = self.copies.pop(key);
        removed.map(|(entry, _)| self.stats.bytes -= weight(key, &entry.value)).is_some()
    }

    fn remove_evicted(&mut self, hash: u64) -> Option<Validity> {
        let (weight, validity) = self.evicted.pop(&hash)?;
        self.evicted_bytes -= weight;
        Some(validity)
    }
}
