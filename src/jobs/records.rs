//! What a partition keeps in its shard's `Jobs` table. Every key starts with the queue's name and
//! a zero byte, and numbers in keys are big-endian.
//!
//! A job is its [`Body`] and exactly one of the four records that say where it is.
//!
//! | Key | Value |
//! |---|---|
//! | `t` | [`Counters`] |
//! | `b`, id | [`Body`] |
//! | `r`, place in the line | [`Ready`] |
//! | `w`, time, id | [`Delayed`] |
//! | `c`, id | [`Claim`] |
//! | `d`, id | [`DeadRecord`] |

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    JobId,
    wire::{DeadRecord, WorkerNode},
};
use crate::codec::cbor::Record;

pub(super) struct Keys(Vec<u8>);

impl Keys {
    pub(super) fn of(queue: &str) -> Self {
        Self([queue.as_bytes(), &[0]].concat())
    }

    pub(super) fn counters(&self) -> Vec<u8> {
        self.key(b"t", &[])
    }

    pub(super) fn body(&self, id: JobId) -> Vec<u8> {
        self.key(b"b", &id.to_key())
    }

    pub(super) fn ready(&self, place: i64) -> Vec<u8> {
        self.key(b"r", &place.to_be_bytes())
    }

    pub(super) fn delayed(&self, due: u64, id: JobId) -> Vec<u8> {
        self.key(b"w", &[&due.to_be_bytes()[..], &id.to_key()].concat())
    }

    pub(super) fn claim(&self, id: JobId) -> Vec<u8> {
        self.key(b"c", &id.to_key())
    }

    pub(super) fn dead(&self, id: JobId) -> Vec<u8> {
        self.key(b"d", &id.to_key())
    }

    fn key(&self, tag: &[u8], rest: &[u8]) -> Vec<u8> {
        [&self.0[..], tag, rest].concat()
    }
}

/// A partition's counts and settings. It is written with every change, so nothing is ever counted
/// by reading the jobs.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Counters {
    /// The ready jobs have the places `front..back`.
    pub(super) front: i64,
    pub(super) back: i64,
    pub(super) delayed: u64,
    pub(super) running: u64,
    pub(super) dead: u64,
    pub(super) enqueued: u64,
    pub(super) finished: u64,
    pub(super) failed: u64,
    /// Of the earliest delayed job.
    pub(super) next_due: Option<u64>,
    /// The partition's time when this was written.
    pub(super) time: u64,
    /// Of the whole queue, if it was set while the queue ran.
    pub(super) capacity: Option<u64>,
    pub(super) is_paused: bool,
}

impl Counters {
    pub(super) fn ready(&self) -> u64 {
        self.back.abs_diff(self.front)
    }

    pub(super) fn held(&self) -> u64 {
        self.ready() + self.delayed + self.running + self.dead
    }
}

/// The application's job, as CBOR.
#[derive(Serialize, Deserialize)]
pub(super) struct Body(pub(super) Bytes);

/// What goes with a job from place to place.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(super) id: JobId,
    /// Its attempts that have failed.
    pub(super) failures: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ready {
    pub(super) job: Job,
    /// The cluster's time, in milliseconds.
    pub(super) since: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Delayed {
    pub(super) job: Job,
    /// By the partition's time.
    pub(super) due: u64,
}

/// The one attempt whose result counts.
#[derive(Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) job: Job,
    #[serde(rename = "taker")]
    pub(super) node: WorkerNode,
    /// The number of the poll that took the job.
    #[serde(rename = "visit")]
    pub(super) poll: u64,
}

impl Record for Counters {}
impl Record for Body {}
impl Record for Ready {}
impl Record for Delayed {}
impl Record for Claim {}
impl Record for DeadRecord {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn records_match_their_fixtures() {
        Samples::default()
            .record::<Counters>("tally")
            .record::<Body>("body")
            .record::<Ready>("ready")
            .record::<Delayed>("delayed")
            .record::<Claim>("claim")
            .record::<DeadRecord>("death")
            .check("records", "jobs");
    }
}
