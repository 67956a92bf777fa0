//! What workflows keep in a shard. Every key begins with `$w` and a zero byte, a *birth* is 16
//! random bytes, and numbers in keys are big-endian.
//!
//! | Table | Key | Value |
//! |---|---|---|
//! | `Heads` | type, `/`, id | [`Head`], with the end of the history |
//! | `Events` | `h`, birth, number | a [`Page`] of the history |
//! | `Events` | `q`, birth, hash of the line's name, place | a [`QueuedEvent`] |
//! | `Events` | `f`, birth, step | the task of a compensation that has failed |
//! | `Events` | `b`, type, `/`, id | [`BlockedFlag`]: it is blocked |
//!
//! Its activities are jobs in `Jobs`, and its next deadline is in `Due`, as an entity's would be.
//! The end of its retention is in `Expiring`.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::{
    codec::cbor::Record,
    ids::ShardId,
    jobs::JobId,
    workflow::{
        Blockage, Event, Registry, Status, Summary, Warning,
        history::is_default,
        limits::split_key,
        machine::StepOutcome,
        wire::{KIND, StepId},
    },
};

/// The line of all events but signals, which have one for each name.
pub(super) const MAIN_LINE: &str = "";

/// All of a workflow that can be needed without running its code.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Head {
    /// Tells it from any other that has had or will have its key.
    #[serde(rename = "b")]
    pub(super) birth: [u64; 2],
    /// The request that started it, which may come again.
    #[serde(rename = "r", skip_serializing_if = "is_default")]
    pub(super) starter: Option<(u64, u64)>,
    #[serde(rename = "f", skip_serializing_if = "is_default")]
    pub(super) parent: Option<StepId>,
    #[serde(rename = "t")]
    pub(super) started: u64,
    #[serde(rename = "n")]
    pub(super) run: u64,
    #[serde(rename = "e")]
    pub(super) events: u64,
    #[serde(rename = "p", skip_serializing_if = "is_default")]
    pub(super) pages: u32,
    /// The events after the last page. A short workflow is one record.
    #[serde(rename = "h")]
    pub(super) tail: Bytes,
    /// Numbers rise through all runs, so the late end of a step fits no other.
    #[serde(rename = "s", skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) steps: BTreeMap<u64, OpenStep>,
    /// The events that the code has not been given have the places `front..back` of their line.
    #[serde(rename = "l", skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) lines: BTreeMap<String, (i64, i64)>,
    /// Of the signals in the lines. Those that format 1 stored are not counted.
    #[serde(rename = "sb", skip_serializing_if = "is_default")]
    pub(super) signal_bytes: usize,
    #[serde(rename = "a")]
    pub(super) arrivals: u64,
    #[serde(rename = "c", skip_serializing_if = "is_default")]
    pub(super) is_cancel_requested: bool,
    /// With the instance of the service that found it. Any other tries again.
    #[serde(rename = "x", skip_serializing_if = "Option::is_none")]
    pub(super) blocked: Option<(Box<Blockage>, u64)>,
    #[serde(rename = "xs", skip_serializing_if = "is_default")]
    pub(super) blocked_since: Option<u64>,
    /// When to go on, if it gave way with events left.
    #[serde(rename = "g", skip_serializing_if = "is_default")]
    pub(super) resume_at: Option<u64>,
    /// A workflow that was behind when this one sent to it.
    #[serde(rename = "hb", skip_serializing_if = "is_default")]
    pub(super) held_back_by: Option<Arc<str>>,
    /// How often in a row it has found no room, on a thread or at a target.
    #[serde(rename = "hr", skip_serializing_if = "is_default")]
    pub(super) rests: u32,
    /// What the `Due` table has for it.
    #[serde(rename = "d", skip_serializing_if = "is_default")]
    pub(super) due: Option<u64>,
    /// What the `Expiring` table has for it: when it is deleted, by the shard's elapsed time.
    #[serde(rename = "y", skip_serializing_if = "is_default")]
    pub(super) expires: Option<u64>,
    #[serde(rename = "w", skip_serializing_if = "is_default")]
    pub(super) warnings: Vec<Warning>,
    #[serde(rename = "z", skip_serializing_if = "Option::is_none")]
    pub(super) end: Option<End>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct End {
    #[serde(rename = "s")]
    pub(super) status: Status,
    #[serde(rename = "o")]
    pub(super) outcome: StepOutcome,
    #[serde(rename = "t")]
    pub(super) time: u64,
    /// Only its distance from `time` counts, which is the retention.
    #[serde(rename = "k")]
    pub(super) kept_until: u64,
}

/// A step that has not ended. Times are the cluster's, in milliseconds.
#[derive(Serialize, Deserialize)]
pub(super) enum OpenStep {
    Timer(u64),
    Child {
        key: String,
        is_stopping: bool,
    },
    /// A call of format 1, of which it has only [the name](PendingCall::name).
    Entity(String),
    Activity(OpenTask),
    Call(PendingCall),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PendingCall {
    /// The entity's type, a slash and the command's name.
    #[serde(rename = "n")]
    pub(super) name: String,
    #[serde(rename = "k")]
    pub(super) key: String,
    #[serde(rename = "x", skip_serializing_if = "is_default")]
    pub(super) is_withdrawing: bool,
    /// It is of format 1, so its code may have given it up, and only a replay shows that.
    #[serde(rename = "r", skip_serializing_if = "is_default")]
    pub(super) needs_replay: bool,
    #[serde(rename = "e", skip_serializing_if = "is_default")]
    pub(super) error: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct OpenTask {
    #[serde(rename = "n")]
    pub(super) name: String,
    #[serde(rename = "q")]
    pub(super) queue: String,
    #[serde(rename = "a")]
    pub(super) attempt: u32,
    /// How often an operator has retried it.
    #[serde(rename = "r", skip_serializing_if = "is_default")]
    pub(super) round: u32,
    #[serde(rename = "s", skip_serializing_if = "is_default")]
    pub(super) start_by: Option<u64>,
    #[serde(rename = "c", skip_serializing_if = "is_default")]
    pub(super) close_by: Option<u64>,
    /// While an outside system has the attempt, when that times out.
    #[serde(rename = "o", skip_serializing_if = "is_default")]
    pub(super) outside_until: Option<u64>,
    #[serde(rename = "h", skip_serializing_if = "is_default")]
    pub(super) beat_by: Option<u64>,
    #[serde(rename = "x", skip_serializing_if = "is_default")]
    pub(super) is_stopping: bool,
    #[serde(rename = "u", skip_serializing_if = "is_default")]
    pub(super) is_compensation: bool,
    /// Only a compensation stays after that.
    #[serde(rename = "f", skip_serializing_if = "is_default")]
    pub(super) has_failed: bool,
    #[serde(rename = "e", skip_serializing_if = "is_default")]
    pub(super) error: Option<String>,
}

/// Events, as a CBOR sequence.
#[derive(Serialize, Deserialize)]
pub(super) struct Page(pub(super) Bytes);

/// An event, after the number of its arrival.
#[derive(Serialize, Deserialize)]
pub(super) struct QueuedEvent(pub(super) u64, pub(super) Event);

#[derive(Serialize, Deserialize)]
pub(super) struct BlockedFlag;

impl Record for Head {}
impl Record for Page {}
impl Record for QueuedEvent {}
impl Record for BlockedFlag {}

pub(super) fn head_key(key: &str) -> Vec<u8> {
    [KIND.as_bytes(), &[0], key.as_bytes()].concat()
}

pub(super) fn blocked_key(key: &str) -> Vec<u8> {
    [KIND.as_bytes(), b"\0b", key.as_bytes()].concat()
}

/// The beginning of every [`Head::failed_key`].
pub(super) fn failed_prefix() -> Vec<u8> {
    [KIND.as_bytes(), b"\0f"].concat()
}

/// The length of the part of those that one workflow's share.
pub(super) const FAILED_PREFIX_BYTES: usize = KIND.len() + 2 + size_of::<[u64; 2]>();

/// The workflow's key in `stored`, which `make` has made.
pub(super) fn key_in(stored: &[u8], make: fn(&str) -> Vec<u8>) -> String {
    String::from_utf8_lossy(&stored[make("").len()..]).into()
}

impl Head {
    pub(super) fn page_key(&self, page: u32) -> Vec<u8> {
        self.key(b'h', &page.to_be_bytes(), &[])
    }

    pub(super) fn line_key(&self, line: &str, place: i64) -> Vec<u8> {
        self.key(b'q', &xxh3_128(line.as_bytes()).to_be_bytes(), &place.to_be_bytes())
    }

    pub(super) fn failed_key(&self, step: u64) -> Vec<u8> {
        self.key(b'f', &step.to_be_bytes(), &[])
    }

    fn key(&self, tag: u8, first: &[u8], second: &[u8]) -> Vec<u8> {
        let birth = self.birth.map(u64::to_be_bytes);
        [KIND.as_bytes(), &[0, tag], birth.as_flattened(), first, second].concat()
    }

    /// Outside systems have seen it as an idempotency key, so it must never change.
    pub(super) fn job_id(&self, shard: ShardId, step: u64, round: u32) -> JobId {
        let name = [self.birth[0], self.birth[1], step].map(u64::to_be_bytes);
        JobId::new(shard, xxh3_128_with_seed(name.as_flattened(), round.into()))
    }

    pub(super) fn job(&mut self, step: u64) -> Option<&mut OpenTask> {
        match self.steps.get_mut(&step)? {
            OpenStep::Activity(job) => Some(job),
            _ => None,
        }
    }

    pub(super) fn jobs(&self) -> impl Iterator<Item = (u64, &OpenTask)> {
        self.steps.iter().filter_map(|(step, open)| match open {
            OpenStep::Activity(job) => Some((*step, job)),
            _ => None,
        })
    }

    pub(super) fn failed_steps(&self) -> Vec<u64> {
        self.jobs().filter(|(_, job)| job.has_failed).map(|(step, _)| step).collect()
    }

    /// The queue of each activity that waits for a worker, or has one.
    pub(super) fn open_tasks(&self) -> Vec<String> {
        let open = self.jobs().filter(|(_, job)| !job.has_failed && job.outside_until.is_none());
        open.map(|(_, job)| job.queue.clone()).collect()
    }

    pub(super) fn needs_replay(&self) -> bool {
        self.steps.values().any(|it| matches!(it, OpenStep::Call(call) if call.needs_replay))
    }

    pub(super) fn has_failed_steps(&self) -> bool {
        self.jobs().any(|(_, job)| job.has_failed)
    }

    pub(super) fn signals_waiting(&self) -> u64 {
        let signals = self.lines.iter().filter(|(line, _)| *line != MAIN_LINE);
        signals.map(|(_, (front, back))| back.abs_diff(*front)).sum()
    }

    /// For how many milliseconds it is to be kept, if nothing counts them yet. A compensation that
    /// waits for an operator puts that off.
    pub(super) fn retention_to_begin(&self) -> Option<u64> {
        let end = self.end.as_ref().filter(|_| self.steps.is_empty() && self.expires.is_none())?;
        Some(end.kept_until.saturating_sub(end.time))
    }

    /// The deadlines of a blocked workflow's stranded activities wait for the next leader, which
    /// wakes it in any case.
    pub(super) fn next_due(&self, registry: &Registry) -> Option<u64> {
        let counts = |open: &&OpenStep| match open {
            OpenStep::Activity(job) => self.blocked.is_none() || !job.is_stranded(registry),
            _ => true,
        };
        let steps = self.steps.values().filter(counts).filter_map(OpenStep::due);
        steps.chain(self.resume_at).min()
    }

    /// About what its parts of varying size take in the store.
    pub(super) fn weight(&self) -> usize {
        let result = self.end.as_ref().and_then(|end| end.outcome.as_ref().ok());
        self.tail.len() + 64 * self.steps.len() + result.map_or(0, |it| it.len())
    }

    pub(super) fn summary(&self, key: &str) -> Summary {
        let (kind, id) = split_key(key);
        let unended = if self.blocked.is_some() { Status::Blocked } else { Status::Running };
        Summary {
            kind: kind.into(),
            id: id.into(),
            status: self.end.as_ref().map_or(unended, |end| end.status),
            started_ms: self.started,
            ended_ms: self.end.as_ref().map(|end| end.time),
            failed_compensations: self.failed_steps().len(),
        }
    }
}

impl OpenTask {
    /// Whether its task is in a queue that this node lacks, and so out of reach.
    pub(super) fn is_stranded(&self, registry: &Registry) -> bool {
        !self.has_failed && !registry.queue_names.contains(self.queue.as_str())
    }

    /// No deadline comes before `time` after this.
    pub(super) fn put_off(&mut self, time: u64) {
        let Self { start_by, close_by, outside_until, beat_by, .. } = self;
        for due in [start_by, close_by, outside_until, beat_by].into_iter().flatten() {
            *due = time.max(*due);
        }
    }
}

impl OpenStep {
    pub(super) fn due(&self) -> Option<u64> {
        match self {
            Self::Timer(due) => Some(*due),
            Self::Activity(OpenTask { start_by, close_by, outside_until, beat_by, .. }) => {
                [*start_by, *close_by, *outside_until, *beat_by].into_iter().flatten().min()
            }
            Self::Child { .. } | Self::Entity(_) | Self::Call(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workflow::payload::to_hex;

    #[test]
    fn stored_keys_and_idempotency_keys_never_change() {
        let head = Head { birth: [1, 2], ..Head::default() };
        assert_eq!(head_key("order/7"), b"$w\0order/7");
        assert_eq!(to_hex(&head.page_key(3)), format!("24770068{:016x}{:016x}00000003", 1, 2));
        assert_eq!(head.job_id(ShardId(5), 1, 0).to_string(), "000515d268b75d41e572cca09557f1aa");
    }

    #[test]
    fn records_match_their_fixtures() {
        crate::codec::fixtures::Samples::default()
            .record::<Head>("head")
            .record::<Page>("page")
            .record::<QueuedEvent>("waiting")
            .record::<BlockedFlag>("flag")
            .record::<StepId>("caller")
            .record::<crate::workflow::wire::WorkflowMessage>("note")
            .record::<crate::workflow::activity::Task>("task")
            .check("records", "workflows");
    }
}
