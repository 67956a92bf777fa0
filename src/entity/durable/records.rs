//! What durable entities keep in a shard, and under which keys. Numbers in keys are big-endian;
//! an *id* is the type's name, a zero byte, the key's length in two bytes, and the key.
//!
//! | Table | Key | Value |
//! |---|---|---|
//! | `Heads` | type, 0, key | [`Head`] |
//! | `Events` | id, sequence of the first | [`Events`] of one command |
//! | `Requests` | [`Class`], generation, the request's key: see `requests.rs` | [`Answered`] |
//! | `Due` | time, id | empty: the entity's earliest reminder |
//! | `Expiring` | [`Clock::elapsed`], id | empty: when an ended workflow is forgotten |
//! | `Outbox` | target shard, [`Stamp`] | [`Mail`] |
//! | `Inbox` | id, [`Stamp`] | [`Mail`] |
//! | `Marks` | source shard | the [`Stamp`] of its last message that was taken in |
//! | `Feed` | type, 0, [`Stamp`] | [`Published`] |
//! | `FeedStart` | type | the [`Stamp`] of the last record that was trimmed |
//! | `FeedStart` | type, 0 | the [`Stamp`] that ends the last time without a feed |
//! | `Clock` | empty | [`Clock`] |

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

pub(super) use crate::entity::kind_prefix;
use crate::{codec::cbor::Record, ids::ShardId};

/// Milliseconds since 1970.
pub(crate) fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EntityId {
    pub(super) kind: Arc<str>,
    pub(super) key: Arc<str>,
}

impl EntityId {
    pub(super) fn head_key(&self) -> Vec<u8> {
        [self.kind.as_bytes(), &[0], self.key.as_bytes()].concat()
    }

    /// The id, then `suffix`.
    pub(super) fn key(&self, suffix: &[u8]) -> Vec<u8> {
        let length = (self.key.len() as u16).to_be_bytes();
        [self.kind.as_bytes(), &[0], &length, self.key.as_bytes(), suffix].concat()
    }

    pub(super) fn due_key(&self, due: u64) -> Vec<u8> {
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
pub(super) struct Stamp(pub(super) u64, pub(super) u64, pub(super) u32);

impl Stamp {
    const BYTES: usize = 20;

    pub(super) fn nth(self, n: usize) -> Self {
        Self(self.0, self.1, n as u32)
    }

    /// `prefix`, then the stamp.
    pub(super) fn after(self, prefix: &[u8]) -> Vec<u8> {
        [prefix, &self.0.to_be_bytes(), &self.1.to_be_bytes(), &self.2.to_be_bytes()].concat()
    }

    pub(super) fn at_end_of(key: &[u8]) -> Option<Self> {
        let mut bytes = &key.last_chunk::<{ Self::BYTES }>()?[..];
        Some(Self(bytes.get_u64(), bytes.get_u64(), bytes.get_u32()))
    }
}

pub(super) fn shard_key(shard: ShardId) -> [u8; 2] {
    shard.0.to_be_bytes()
}

/// An entity exists while it has a head: its last snapshot.
#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    #[serde(rename = "v")]
    pub(super) version: u32,
    /// The events that the state includes.
    #[serde(rename = "n")]
    pub(super) sequence: u64,
    #[serde(rename = "s")]
    pub(super) state: Bytes,
    #[serde(rename = "r", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) reminders: BTreeMap<String, Reminder>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Reminder {
    /// In [`millis`], as is the period.
    pub(super) due: u64,
    pub(super) period: Option<u64>,
    pub(super) command: Arc<str>,
    pub(super) body: Bytes,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Events {
    #[serde(rename = "v")]
    pub(super) version: u32,
    #[serde(rename = "e")]
    pub(super) events: Vec<Bytes>,
}

/// Whose key a request has. Each class has its own retention.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// The calling node's, for its own retries.
    Internal = 0,
    Caller = 1,
}

impl Class {
    pub(super) fn key(self, generation: u64, request: &[u8]) -> Vec<u8> {
        [&[self as u8][..], &generation.to_be_bytes(), request].concat()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Answered {
    /// A hash of the command's name and content; 0 for an internal key, which is never reused.
    #[serde(rename = "f")]
    pub(super) fingerprint: u64,
    #[serde(rename = "r")]
    pub(super) reply: Bytes,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Mail {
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
    pub(super) fn answer(self, reply: &Bytes) -> Mail {
        let reply = (reply.len() <= super::effects::MAIL_BYTES_MAX).then(|| reply.clone());
        let body = Replied { tag: self.tag, reply }.to_record();
        Mail { kind: self.kind, key: self.key, name: Replied::NAME.into(), body, reply_to: None }
    }
}

/// One command's events, in the feed.
#[derive(Serialize, Deserialize)]
pub(super) struct Published {
    pub(super) key: Arc<str>,
    /// Of the first event.
    pub(super) sequence: u64,
    pub(super) events: Events,
    /// The entity was deleted after them.
    pub(super) deleted: bool,
    /// In [`millis`].
    pub(super) time: u64,
    /// The shard's [`Clock::elapsed`].
    pub(super) elapsed: u64,
}

/// Time as a shard counts it: what its leaders have seen pass, summed up in the log. It may fall
/// behind real time, and never runs ahead, whatever wall clocks do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Clock {
    /// In milliseconds.
    pub(super) elapsed: u64,
    /// By [`Class`]. Requests are written to the present generation, and found in it or the last.
    pub(super) generations: [Generation; 2],
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Generation {
    pub(super) number: u64,
    pub(super) began: u64,
}

impl Record for Head {}
impl Record for Events {}
impl Record for Answered {}
impl Record for Mail {}
impl Record for Replied {}
impl Record for Published {}
impl Record for Stamp {}
impl Record for Clock {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn records_match_their_fixtures() {
        Samples::default()
            .record::<Head>("head")
            .record::<Events>("events")
            .record::<Answered>("answered")
            .record::<Mail>("mail")
            .record::<Replied>("replied")
            .record::<Published>("published")
            .record::<Stamp>("stamp")
            .record::<Clock>("clock")
            .check("records", "entities");
    }
}
