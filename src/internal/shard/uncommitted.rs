//! Bounds what leases have proposed and not yet committed, so that an overload is refused, not
//! queued for the disks. That bounds the driver's inbox too. A committed proposal still counts
//! while a voter that keeps up lacks it.
//!
//! A node's busy shards have equal shares of its bytes. What one of them holds beyond its share,
//! because it was alone or cannot commit, is not taken from the others. So with `n` busy shards the
//! node holds at most the bytes times `1 + 1/2 + … + 1/n`, and under a steady load just the bytes.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

const NODE_BYTES: usize = 8 * 1024 * 1024;

/// A shard that holds this much is busy. No share is smaller.
const BUSY_BYTES: usize = 64 * 1024;

/// Such proposals can always have a quarter of a share, so that large ones cannot keep them out.
const SMALL_BYTES_MAX: usize = 4 * 1024;

/// How many of a node's leases are busy.
pub(super) type BusyLeases = Arc<AtomicUsize>;

/// What one lease holds.
pub(super) struct Uncommitted {
    busy_leases: BusyLeases,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    bytes: usize,
    /// The part of `bytes` that small proposals hold.
    small_bytes: usize,
    has_ended: bool,
}

impl Held {
    fn is_busy(&self) -> bool {
        self.bytes >= BUSY_BYTES && !self.has_ended
    }
}

impl Uncommitted {
    pub(super) fn new(busy_leases: BusyLeases) -> Self {
        Self { busy_leases, held: Mutex::default() }
    }

    /// A lease under its share takes one proposal of any size.
    pub(super) fn try_add(&self, bytes: usize) -> bool {
        self.change(|held| {
            let share = self.share();
            let is_small = bytes <= SMALL_BYTES_MAX;
            let has_room = held.bytes < share || is_small && held.small_bytes < share / 4;
            if has_room {
                held.bytes += bytes;
                held.small_bytes += if is_small { bytes } else { 0 };
            }
            has_room
        })
    }

    fn share(&self) -> usize {
        (NODE_BYTES / self.busy_leases.load(Relaxed).max(1)).max(BUSY_BYTES)
    }

    pub(super) fn remove(&self, bytes: usize) {
        self.change(|held| {
            held.bytes = held.bytes.saturating_sub(bytes);
            if bytes <= SMALL_BYTES_MAX {
                held.small_bytes = held.small_bytes.saturating_sub(bytes);
            }
        });
    }

    /// From now on it counts against no other lease, whatever is still proposed under it.
    pub(super) fn end(&self) {
        self.change(|held| *held = Held { has_ended: true, ..Held::default() });
    }

    fn change<T>(&self, change: impl FnOnce(&mut Held) -> T) -> T {
        let mut held = self.held.lock();
        let was_busy = held.is_busy();
        let outcome = change(&mut held);
        match (was_busy, held.is_busy()) {
            (false, true) => _ = self.busy_leases.fetch_add(1, Relaxed),
            (true, false) => _ = self.busy_leases.fetch_sub(1, Relaxed),
            _ => {}
        }
        outcome
    }
}
