//! What the runtime keeps in a shard, and under which keys. Numbers in keys are big-endian.
//!
//! | Table | Key | Value |
//! |---|---|---|
//! | `Requests` | 1, generation, [`OwnerId`], the application's idempotency key | [`RecordedReply`] |
//! | `Calls` | cell | see `call_records.rs` |
//! | `Due` | the cluster's time, [`OwnerId`] | empty: a timer |
//! | `Expiring` | [`ShardClock::elapsed`], [`OwnerId`] | empty: a timer |
//! | `Outbox` | target shard, [`WriteStamp`] | [`DurableMessage`] |
//! | `Inbox` | [`OwnerId`], [`WriteStamp`] | [`DurableMessage`] |
//! | `Parked` | [`PairId`], the [`WriteStamp`] that it had in the inbox | [`DurableMessage`] |
//! | `Stalls` | [`PairId`] | [`Stall`] |
//! | `Marks` | source shard | the [`WriteStamp`] of its last message that was taken in |
//! | `Clock` | empty | [`ShardClock`] |
//!
//! [`DurableMessage`]: super::DurableMessage

use std::{fmt, sync::Arc, time::SystemTime};

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Depth;
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    ids::ShardId,
    shard::{State, Table},
};

/// Milliseconds since 1970.
pub(crate) fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// Logs why the shard's own data cannot be read, and gives the caller's error.
pub(crate) fn unreadable(error: impl fmt::Display + std::any::Any) -> Failure {
    match (&error as &dyn std::any::Any).downcast_ref::<crate::storage::Error>() {
        Some(error) if error.is_lease_over() => Failure::NotDelivered(Reason::Moved),
        _ => log_unreadable(&error),
    }
}

fn log_unreadable(error: &dyn fmt::Display) -> Failure {
    tracing::error!(%error, "a shard's data cannot be read");
    Failure::NotDelivered(Reason::Unreadable(format!("the shard's data: {error}")))
}

pub(crate) fn read_record<R: Record>(
    state: &State,
    table: Table,
    key: &[u8],
) -> Result<Option<R>, Failure> {
    let bytes = state.get(table, key).map_err(unreadable)?;
    bytes.map(|bytes| R::from_record(&bytes)).transpose().map_err(unreadable)
}

/// Starts the keys of one type, in every table that is ordered by type.
pub(crate) fn kind_prefix(kind: &str) -> Vec<u8> {
    [kind.as_bytes(), &[0]].concat()
}

pub(super) fn shard_key(shard: ShardId) -> [u8; 2] {
    shard.0.to_be_bytes()
}

/// Whose request keys, timers and messages these are: one entity, one workflow or one queue.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct OwnerId {
    /// An entity's type, or [`Service::KIND`](super::Service::KIND).
    pub(crate) kind: Arc<str>,
    pub(crate) key: Arc<str>,
}

impl OwnerId {
    /// The kind, a zero byte, the key's length in two bytes, the key, and then `suffix`.
    pub(crate) fn key(&self, suffix: &[u8]) -> Vec<u8> {
        let length = (self.key.len() as u16).to_be_bytes();
        [self.kind.as_bytes(), &[0], &length, self.key.as_bytes(), suffix].concat()
    }

    pub(super) fn hash(&self) -> u64 {
        xxh3_64_with_seed(self.key.as_bytes(), xxh3_64(self.kind.as_bytes()))
    }

    pub(super) fn timer_key(&self, due: u64) -> Vec<u8> {
        [&due.to_be_bytes()[..], &self.key(&[])].concat()
    }

    /// The id at the start of `bytes`.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let (kind, mut rest) = bytes.split_at(bytes.iter().position(|&byte| byte == 0)?);
        rest.advance(1);
        let length = rest.try_get_u16().ok()?.into();
        Some(Self {
            kind: str::from_utf8(kind).ok()?.into(),
            key: str::from_utf8(rest.get(..length)?).ok()?.into(),
        })
    }
}

/// Orders what a shard has written, across leaders: the Raft term, a count of that term's
/// submissions, and a count within the submission.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename = "Stamp")]
pub(crate) struct WriteStamp(pub(crate) u64, pub(crate) u64, pub(crate) u32);

impl WriteStamp {
    const BYTES: usize = 20;

    /// The least stamp after this one.
    pub(super) fn next(self) -> Self {
        Self(self.0, self.1, self.2 + 1)
    }

    pub(super) fn nth(self, n: usize) -> Self {
        Self(self.0, self.1, n as u32)
    }

    /// `prefix`, then the stamp.
    pub(crate) fn after(self, prefix: &[u8]) -> Vec<u8> {
        [prefix, &self.0.to_be_bytes(), &self.1.to_be_bytes(), &self.2.to_be_bytes()].concat()
    }

    pub(crate) fn at_end_of(key: &[u8]) -> Option<Self> {
        let mut bytes = &key.last_chunk::<{ Self::BYTES }>()?[..];
        Some(Self(bytes.get_u64(), bytes.get_u64(), bytes.get_u32()))
    }
}

pub(super) fn request_key(generation: u64, request: &[u8]) -> Vec<u8> {
    [&[1][..], &generation.to_be_bytes(), request].concat()
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RecordedReply {
    /// A hash of the request's name and content.
    #[serde(rename = "f")]
    pub(super) fingerprint: u64,
    #[serde(rename = "r")]
    pub(super) reply: Bytes,
}

/// Stands for one sender and one target: the first half of a SHA-256 of both.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PairId(pub(super) [u8; 16]);

impl PairId {
    pub(super) fn of(from: &OwnerId, to: &OwnerId) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, &to.key(&from.key(&[])));
        Self(*digest.as_ref().first_chunk().expect("a digest has 32 bytes"))
    }
}

/// Says that one sender's messages to one target are parked, and why.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stall {
    pub(super) from: OwnerId,
    pub(super) to: OwnerId,
    pub(super) depth: Depth,
    /// How often the first of the messages has failed. With 0 it is tried at once.
    pub(super) attempts: u32,
    /// The last failure.
    pub(super) error: Arc<str>,
}

/// Time as a shard counts it: what its leaders have seen pass, summed up in the log. It may fall
/// behind real time, and never runs ahead, whatever wall clocks do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ShardClock {
    /// In milliseconds.
    pub(super) elapsed: u64,
    /// The first is unused: format 1 had the keys that nodes make up in `Requests` too, under 0.
    generations: [KeyGeneration; 2],
}

impl ShardClock {
    /// Requests are written to the present generation, and found in it or the last.
    pub(super) fn generation(&mut self) -> &mut KeyGeneration {
        &mut self.generations[1]
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct KeyGeneration {
    pub(super) number: u64,
    pub(super) began: u64,
}

impl Record for RecordedReply {}
impl Record for Stall {}
impl Record for WriteStamp {}
impl Record for ShardClock {}

#[cfg(test)]
impl crate::codec::fixtures::Samples {
    /// Their fixtures are in the entities' file.
    pub(crate) fn runtime_records(&mut self) -> &mut Self {
        self.record::<RecordedReply>("answered")
            .record::<super::DurableMessage>("mail")
            .record::<super::Replied>("replied")
            .record::<super::Stalled>("stalled")
            .record::<super::Withdrawn>("withdrawn")
            .record::<Stall>("stall")
            .record::<WriteStamp>("stamp")
            .record::<ShardClock>("clock")
    }
}
