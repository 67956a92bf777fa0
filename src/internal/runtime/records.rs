//! What the runtime keeps in a shard, and under which keys. Numbers in keys are big-endian.
//!
//! | Table | Key | Value |
//! |---|---|---|
//! | `Requests` | [`KeyClass`], generation, the request's key: see `request_keys.rs` | [`RecordedReply`] |
//! | `Due` | the cluster's time, [`OwnerId`] | empty: a timer |
//! | `Expiring` | [`ShardClock::elapsed`], [`OwnerId`] | empty: a timer |
//! | `Outbox` | target shard, [`WriteStamp`] | [`DurableMessage`] |
//! | `Inbox` | [`OwnerId`], [`WriteStamp`] | [`DurableMessage`] |
//! | `Marks` | source shard | the [`WriteStamp`] of its last message that was taken in |
//! | `Clock` | empty | [`ShardClock`] |

use std::{fmt, sync::Arc, time::SystemTime};

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    ids::ShardId,
    shard::{State, Table},
};

/// The body of a message or a reminder. They are stored and copied in batches, which must stay small.
pub(crate) const MESSAGE_BYTES_MAX: usize = 1024 * 1024;

/// Milliseconds since 1970.
pub(crate) fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// Logs why the shard's own data cannot be read, and gives the caller's error.
pub(crate) fn unreadable(error: impl fmt::Display) -> Failure {
    log_unreadable(&error)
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
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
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

/// Who chose a request's key. Each class has its own retention.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyClass {
    /// The calling node, for its own retries.
    Internal = 0,
    /// The application: an idempotency key.
    Caller = 1,
}

impl KeyClass {
    pub(super) fn key(self, generation: u64, request: &[u8]) -> Vec<u8> {
        [&[self as u8][..], &generation.to_be_bytes(), request].concat()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RecordedReply {
    /// A hash of the request's name and content; 0 for an internal key, which is never reused.
    #[serde(rename = "f")]
    pub(super) fingerprint: u64,
    #[serde(rename = "r")]
    pub(super) reply: Bytes,
}

/// A message to an entity or a service, which is handled exactly once and in order.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DurableMessage {
    pub(crate) kind: Arc<str>,
    pub(crate) key: Arc<str>,
    pub(crate) name: Arc<str>,
    pub(crate) body: Bytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reply_to: Option<ReplyTo>,
}

/// Who is sent a command's reply, in the entry that handles it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReplyTo {
    pub(crate) kind: Arc<str>,
    pub(crate) key: Arc<str>,
    /// It comes back with the reply.
    pub(crate) tag: Bytes,
}

/// The body of such a reply.
#[derive(Serialize, Deserialize)]
pub(crate) struct Replied {
    pub(crate) tag: Bytes,
    /// `None` if it is too large for a message.
    pub(crate) reply: Option<Bytes>,
}

impl Replied {
    pub(crate) const NAME: &'static str = "$reply";
}

impl ReplyTo {
    pub(crate) fn answer(self, reply: &Bytes) -> DurableMessage {
        let Self { kind, key, tag } = self;
        let reply = (reply.len() <= MESSAGE_BYTES_MAX).then(|| reply.clone());
        let body = Replied { tag, reply }.to_record();
        DurableMessage { kind, key, name: Replied::NAME.into(), body, reply_to: None }
    }
}

/// Time as a shard counts it: what its leaders have seen pass, summed up in the log. It may fall
/// behind real time, and never runs ahead, whatever wall clocks do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ShardClock {
    /// In milliseconds.
    pub(super) elapsed: u64,
    /// By [`KeyClass`]. Requests are written to the present generation, and found in it or the last.
    pub(super) generations: [KeyGeneration; 2],
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct KeyGeneration {
    pub(super) number: u64,
    pub(super) began: u64,
}

impl Record for RecordedReply {}
impl Record for DurableMessage {}
impl Record for Replied {}
impl Record for WriteStamp {}
impl Record for ShardClock {}

#[cfg(test)]
impl crate::codec::fixtures::Samples {
    /// Their fixtures are in the entities' file.
    pub(crate) fn runtime_records(&mut self) -> &mut Self {
        self.record::<RecordedReply>("answered")
            .record::<DurableMessage>("mail")
            .record::<Replied>("replied")
            .record::<WriteStamp>("stamp")
            .record::<ShardClock>("clock")
    }
}
