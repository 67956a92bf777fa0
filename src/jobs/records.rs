//! What a partition keeps in its shard's `Jobs` table. Every key starts with the queue's name and
//! a zero byte, and numbers in keys are big-endian.
//!
//! A job is its [`Body`] and exactly one of the records that say where it is. Only one that is
//! set aside in a job queue has two: it is a dead letter too.
//!
//! | Key | Value |
//! |---|---|
//! | `t` | [`Counters`] |
//! | `b`, id | [`Body`] |
//! | `r`, place in the main line | [`Ready`] |
//! | `l`, line, place | [`Ready`] |
//! | `w`, time, id | [`Delayed`] |
//! | `c`, id | [`Claim`] |
//! | `d`, id | [`DeadRecord`] |
//! | `u`, place | [`SetAside`] |
//! | `v`, id | [`SetAsidePlace`], to find that by |

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    JobId,
    lines::LineId,
    wire::{DeadRecord, WorkerNode},
};
use crate::{
    codec::cbor::Record,
    collections::{VecMap, VecSet},
};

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

    pub(super) fn ready(&self, line: LineId, place: i64) -> Vec<u8> {
        match line {
            LineId::MAIN => self.key(b"r", &place.to_be_bytes()),
            LineId(line) => {
                self.key(b"l", &[&line.to_be_bytes()[..], &place.to_be_bytes()].concat())
            }
        }
    }

    pub(super) fn set_aside(&self, place: u64) -> Vec<u8> {
        self.key(b"u", &place.to_be_bytes())
    }

    pub(super) fn set_aside_place(&self, id: JobId) -> Vec<u8> {
        self.key(b"v", &id.to_key())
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
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Counters {
    /// The jobs of the main line have the places `front..back`.
    front: i64,
    back: i64,
    /// The same for each other line that has jobs.
    #[serde(default, skip_serializing_if = "VecMap::is_empty")]
    lines: VecMap<LineId, (i64, i64)>,
    /// The jobs that are set aside, and the place for the next.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) unreadable: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) unreadable_back: u64,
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
    /// Each line that has jobs, with their places.
    pub(super) fn lines(&self) -> impl Iterator<Item = (LineId, Range<i64>)> {
        let others = self.lines.iter().map(|(line, (front, back))| (*line, *front..*back));
        let all = [(LineId::MAIN, self.front..self.back)].into_iter().chain(others);
        all.filter(|(_, places)| !places.is_empty())
    }

    /// Moves the front or the back of a line.
    pub(super) fn change_line<T>(
        &mut self,
        line: LineId,
        change: impl FnOnce(&mut i64, &mut i64) -> T,
    ) -> T {
        if line.is_main() {
            return change(&mut self.front, &mut self.back);
        }
        let (front, back) = self.lines.entry(line).or_default();
        let output = change(front, back);
        self.lines.retain(|_, (front, back)| front != back);
        output
    }

    pub(super) fn ready(&self) -> u64 {
        self.lines().map(|(_, places)| places.end.abs_diff(places.start)).sum()
    }
}

fn is_zero(number: &u64) -> bool {
    *number == 0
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
    #[serde(default, skip_serializing_if = "LineId::is_main")]
    pub(super) line: LineId,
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
pub(crate) struct Claim {
    pub(super) job: Job,
    #[serde(rename = "taker")]
    pub(super) node: WorkerNode,
    /// The number of the poll that took the job.
    #[serde(rename = "visit")]
    pub(super) poll: u64,
    /// The length of its node's lease; 0 in format 1.
    #[serde(default)]
    pub(super) lease_ms: u64,
    /// Its node is to drop the attempt. The claim stays until that is certain to have happened.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_revoked: bool,
    /// As in [`SetAside`], if the job came from there.
    #[serde(default, skip_serializing_if = "VecSet::is_empty")]
    pub(super) refused_by: VecSet<WorkerNode>,
}

/// A job that waits for a node that can read it.
#[derive(Serialize, Deserialize)]
pub(super) struct SetAside {
    pub(super) job: Job,
    /// The nodes that could not.
    pub(super) refused_by: VecSet<WorkerNode>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SetAsidePlace(pub(super) u64);

impl Record for Counters {}
impl Record for Body {}
impl Record for Ready {}
impl Record for Delayed {}
impl Record for Claim {}
impl Record for DeadRecord {}
impl Record for SetAside {}
impl Record for SetAsidePlace {}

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
            .record::<SetAside>("set_aside")
            .record::<SetAsidePlace>("set_aside_place")
            .check("records", "jobs");
    }
}
