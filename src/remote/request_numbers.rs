//! Numbers this node's durable calls, and tells each shard below which number all calls to it have
//! finished. The shard then needs no record of those.
//!
//! Those numbers are found now and then, by a scan of all calls, so a call pays nothing for them.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::{Priority, RequestKey};
use crate::ids::ShardId;

/// Shards share their numbers beyond so many. One that is stuck then holds back a few others'.
const SHARDS: usize = 64;

/// By whether the calls may wait for long, and by shard.
type ByShard<T> = [[T; SHARDS]; 2];

pub(super) struct RequestNumbers {
    /// A random number for this run. Calls that may wait for long have the next.
    pub(super) caller: u64,
    next: AtomicU64,
    finished_below: ByShard<AtomicU64>,
}

/// The lowest numbers that a scan of all calls has met so far.
pub(super) struct OpenRequests(ByShard<u64>);

fn class(request: &RequestKey) -> usize {
    usize::from(request.priority == Priority::Waiting)
}

impl RequestNumbers {
    pub(super) fn new(caller: u64) -> Self {
        let finished_below = [(); 2].map(|()| [const { AtomicU64::new(0) }; SHARDS]);
        Self { caller, next: AtomicU64::new(0), finished_below }
    }

    /// Call it under the lock that [`OpenRequests::add`] is called under for the same call.
    #[inline]
    pub(super) fn assign(&self, request: &mut RequestKey, shard: Option<ShardId>) {
        let class = class(request);
        request.caller = self.caller.wrapping_add(class as u64);
        request.number = self.next.fetch_add(1, SeqCst);
        request.finished_below = shard
            .map_or(0, |shard| self.finished_below[class][shard.index() % SHARDS].load(SeqCst));
    }

    /// Calls that are numbered from now on need not be added.
    pub(super) fn begin_scan(&self) -> OpenRequests {
        OpenRequests([[self.next.load(SeqCst); SHARDS]; 2])
    }

    pub(super) fn end_scan(&self, open: OpenRequests) {
        for (finished, lowest) in self.finished_below.iter().flatten().zip(open.0.as_flattened()) {
            finished.store(*lowest, SeqCst);
        }
    }
}

impl OpenRequests {
    /// A call whose shard is not known yet may be for any.
    pub(super) fn add(&mut self, request: &RequestKey, shard: Option<ShardId>) {
        let shards = shard.map_or(0..=SHARDS - 1, |it| it.index() % SHARDS..=it.index() % SHARDS);
        for lowest in &mut self.0[class(request)][shards] {
            *lowest = request.number.min(*lowest);
        }
    }
}
