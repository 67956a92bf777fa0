//! The counts of a queue.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The state of one queue in the whole cluster. Its counters are stored with the jobs, so they are
/// exact and survive failovers. The shards are not read at one instant.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// Jobs that wait for a worker.
    pub ready: u64,
    /// Jobs that wait for their time, or for their next attempt.
    pub delayed: u64,
    /// Jobs that a worker has.
    pub running: u64,
    /// Dead letters.
    pub dead: u64,
    /// Jobs that no node has been able to decode so far, and that wait for one which can. In a job
    /// queue they are dead letters too.
    pub unreadable: u64,
    /// Jobs that were ever accepted.
    pub enqueued: u64,
    /// Jobs that ever succeeded.
    pub finished: u64,
    /// Attempts that ever failed, timed out or lost their node.
    pub failed_attempts: u64,
    /// The longest that a job which is next in line on its shard has been ready.
    pub longest_wait: Duration,
    /// The most jobs that the queue holds, dead letters included.
    pub capacity: u64,
    /// Whether any shard holds back its jobs.
    pub is_paused: bool,
}

impl Status {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            ready: self.ready + other.ready,
            delayed: self.delayed + other.delayed,
            running: self.running + other.running,
            dead: self.dead + other.dead,
            unreadable: self.unreadable + other.unreadable,
            enqueued: self.enqueued + other.enqueued,
            finished: self.finished + other.finished,
            failed_attempts: self.failed_attempts + other.failed_attempts,
            longest_wait: self.longest_wait.max(other.longest_wait),
            capacity: self.capacity.saturating_add(other.capacity),
            is_paused: self.is_paused || other.is_paused,
        }
    }
}
