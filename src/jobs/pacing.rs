//! Holds back one node's calls to one queue, so that they crowd out neither that queue's workers
//! nor the calls to other queues.
//!
//! Workers have at most one result each on its way, while producers can send any number of jobs.
//! So on a busy cluster the producers would get nearly all of it, and the backlog would grow the
//! faster the fewer jobs finish. While a queue has a backlog and its workers spend their time waiting
//! for the shards, its producers are therefore *paced*: each node has only a few jobs on their way.

use std::{
    pin::pin,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout, timeout_at},
};

use crate::{
    actor::{Failure, Reason},
    ids::ShardId,
};

/// Jobs on their way to all shards, when the producers are not paced.
const IN_FLIGHT_MAX: u32 = 4096;

/// When they are, half as many as a node has workers, and at least this.
const PACED_MIN: usize = 16;

/// Without further word from a shard, twice as many are let through after each such span.
const PACE_DOUBLES_AFTER: Duration = Duration::from_secs(1);

/// Kilobytes on their way to one shard, with a job as at least one. It is a sixteenth of the window
/// that all queues share.
const SHARD_KILOBYTES: u32 = 256;

/// A call that takes longer stops counting against the pace, since its shard may be down.
const OVERDUE_AFTER: Duration = Duration::from_millis(500);

/// The jobs that wait while the producers are paced, each as at least [`WAITING_JOB_BYTES`].
const WAITING_BYTES_PACED: usize = 64 * 1024 * 1024;

/// At other times a larger burst can be taken within the calls' deadlines.
const WAITING_BYTES_MAX: usize = 8 * WAITING_BYTES_PACED;

const WAITING_JOB_BYTES: usize = 16 * 1024;

const NO_ROOM: Failure = Failure::NotDelivered(Reason::MailboxFull);

pub(super) struct Pacing {
    /// A job takes one permit, or more when the producers are paced.
    in_flight: Semaphore,
    paced_permits: u32,
    /// Only the first in line waits for permits, so that the present pace decides how many it takes.
    first_in_line: tokio::sync::Mutex<()>,
    slowed_at: Mutex<Option<Instant>>,
    waiting_bytes: AtomicUsize,
    shards: Box<[ShardWindow]>,
    /// The longest wait for room.
    patience: Duration,
}

struct ShardWindow {
    kilobytes: Semaphore,
    /// A call to it was overdue, and none has been answered since.
    is_silent: AtomicBool,
    /// A call about dead letters can read a megabyte, so they go one at a time.
    dead_letters: Semaphore,
}

/// Counts a job as waiting until it is dropped.
struct Waiting<'a>(&'a AtomicUsize, usize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Pacing {
    pub(super) fn new(shards: u16, workers: usize, patience: Duration) -> Self {
        let window = |_| ShardWindow {
            kilobytes: Semaphore::new(SHARD_KILOBYTES as usize),
            is_silent: false.into(),
            dead_letters: Semaphore::new(1),
        };
        Self {
            in_flight: Semaphore::new(IN_FLIGHT_MAX as usize),
            paced_permits: (IN_FLIGHT_MAX as usize / PACED_MIN.max(workers / 2)) as u32,
            first_in_line: tokio::sync::Mutex::new(()),
            slowed_at: Mutex::new(None),
            waiting_bytes: 0.into(),
            shards: (0..shards).map(window).collect(),
            patience,
        }
    }

    /// A shard has said that the queue's workers are kept waiting.
    pub(super) fn slow_down(&self) {
        *self.slowed_at.lock() = Some(Instant::now());
    }

    /// Makes the call that enqueues a job of `bytes`, once there is room for it.
    pub(super) async fn enqueue<T>(
        &self,
        shard: ShardId,
        bytes: usize,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let deadline = Instant::now() + self.patience;
        let window = &self.shards[shard.index()];
        let waiting = Waiting(&self.waiting_bytes, bytes.max(WAITING_JOB_BYTES));
        let most = if self.permits() > 1 { WAITING_BYTES_PACED } else { WAITING_BYTES_MAX };
        if self.waiting_bytes.fetch_add(waiting.1, Relaxed) >= most {
            return Err(NO_ROOM);
        }
        let paced = async {
            let _first = self.first_in_line.lock().await;
            let permits = if window.is_silent.load(Relaxed) { 0 } else { self.permits() };
            self.in_flight.acquire_many(permits).await
        };
        let permits = timeout_at(deadline, paced).await.map_err(|_| NO_ROOM)?;
        let mut sent = pin!(async {
            let kilobytes = bytes.div_ceil(1024).clamp(1, SHARD_KILOBYTES as usize) as u32;
            let room = timeout_at(deadline, window.kilobytes.acquire_many(kilobytes));
            let _room = room.await.map_err(|_| NO_ROOM)?;
            drop(waiting);
            call.await.inspect(|_| window.is_silent.store(false, Relaxed))
        });
        if let Ok(answer) = timeout(OVERDUE_AFTER, &mut sent).await {
            return answer;
        }
        window.is_silent.store(true, Relaxed);
        drop(permits);
        sent.await
    }

    /// Makes a call that lists dead letters or disposes of them, in its turn.
    pub(super) async fn dead_letters<T>(
        &self,
        shard: ShardId,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let turn = timeout(self.patience, self.shards[shard.index()].dead_letters.acquire());
        let _turn = turn.await.map_err(|_| NO_ROOM)?;
        call.await
    }

    fn permits(&self) -> u32 {
        let Some(slowed_at) = *self.slowed_at.lock() else { return 1 };
        let doublings = slowed_at.elapsed().div_duration_f32(PACE_DOUBLES_AFTER) as u32;
        self.paced_permits.checked_shr(doublings).unwrap_or(0).max(1)
    }
}
