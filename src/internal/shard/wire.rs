//! What drivers say to each other: one packet to each peer a round, which `driver::peers` splits
//! between two connections.

use std::time::Duration;

use bytes::Bytes;
use raft::eraftpb::{Entry, EntryType, Message, MessageType};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{directory::Claim, layout::Position};
use crate::{
    codec::frame::{self, Raw},
    ids::{ReplicaId, ShardId},
};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Packet {
    pub(super) report: SenderReport,
    /// Counts the packets with appends on one link. It is 0 on others.
    pub(super) number: u64,
    /// The last of the receiver's numbers that the sender has taken, and had room for.
    pub(super) confirmed: u64,
    pub(super) messages: Vec<(ShardId, RaftMessage)>,
    /// Replicas that were written to and that the sender does not have.
    pub(super) missing: Vec<(ShardId, ReplicaId)>,
    pub(super) claims: Vec<(ShardId, Claim)>,
}

/// What a packet says of the node that sent it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct SenderReport {
    /// It is stopping, its disk has stalled, or its release is in doubt: hand it no lead.
    pub(super) leaving: bool,
    /// Its entries have lately not got through: hand it a lead only if no other node can take it.
    pub(super) declines_leads: bool,
    /// The version of its roster.
    pub(super) roster: u64,
    pub(super) delays: Delays,
}

/// How long a node has been waiting for its disk, and how far its slowest voter is behind.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Delays {
    disk_ms: u64,
    log_ms: u64,
}

impl Delays {
    pub(super) fn new(disk: Duration, log: Duration) -> Self {
        Self { disk_ms: disk.as_millis() as u64, log_ms: log.as_millis() as u64 }
    }

    pub(super) fn disk(self) -> Duration {
        Duration::from_millis(self.disk_ms)
    }

    pub(super) fn log(self) -> Duration {
        Duration::from_millis(self.log_ms)
    }

    pub(super) fn longest(self) -> Duration {
        self.disk().max(self.log())
    }
}

impl Packet {
    /// A packet that says the same of its sender, and carries nothing.
    pub(super) fn without_content(&self) -> Self {
        Self { messages: Vec::new(), missing: Vec::new(), claims: Vec::new(), ..*self }
    }

    pub(super) fn has_content(&self) -> bool {
        !(self.messages.is_empty() && self.missing.is_empty() && self.claims.is_empty())
    }
}

/// How far the appends of one term to one replica have got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LogPlace {
    term: u64,
    to: ReplicaId,
    pub(super) index: u64,
}

impl LogPlace {
    pub(super) fn is_before(self, other: Self) -> bool {
        (self.term, self.to) == (other.term, other.to) && self.index < other.index
    }
}

/// The fields of raft-rs's message that we use. Its protobuf decoder can be made to recurse
/// without end, so it never reads what a peer sent.
#[derive(Serialize, Deserialize)]
pub(super) struct RaftMessage {
    kind: i32,
    pub(super) to: ReplicaId,
    from: ReplicaId,
    term: u64,
    log_term: u64,
    index: u64,
    commit: u64,
    commit_term: u64,
    reject: bool,
    reject_hint: u64,
    #[serde(deserialize_with = "frame::copied")]
    context: Bytes,
    entries: Vec<RaftEntry>,
}

/// A wrapper of the same size, so that a list of entries is converted without an allocation.
struct RaftEntry(Entry);

#[derive(Serialize, Deserialize)]
struct EntryFields<'a> {
    changes_members: bool,
    term: u64,
    index: u64,
    #[serde(borrow)]
    context: Raw<'a>,
    #[serde(borrow)]
    data: Raw<'a>,
}

impl Serialize for RaftEntry {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Self(Entry { entry_type, term, index, context, data, .. }) = self;
        let changes_members = *entry_type == EntryType::EntryConfChangeV2;
        EntryFields {
            changes_members,
            term: *term,
            index: *index,
            context: Raw(context),
            data: Raw(data),
        }
        .serialize(to)
    }
}

/// Copies, since an entry in the log must not keep its whole packet in memory.
impl<'de> Deserialize<'de> for RaftEntry {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let EntryFields { changes_members, term, index, context, data } =
            EntryFields::deserialize(from)?;
        let entry_type =
            if changes_members { EntryType::EntryConfChangeV2 } else { EntryType::EntryNormal };
        let [context, data] = [context, data].map(|it| Bytes::copy_from_slice(it.0));
        Ok(Self(Entry { entry_type, term, index, context, data, ..Entry::default() }))
    }
}

impl From<Message> for RaftMessage {
    fn from(message: Message) -> Self {
        Self {
            kind: message.msg_type as i32,
            to: ReplicaId(message.to),
            from: ReplicaId(message.from),
            term: message.term,
            log_term: message.log_term,
            index: message.index,
            commit: message.commit,
            commit_term: message.commit_term,
            reject: message.reject,
            reject_hint: message.reject_hint,
            context: message.context,
            entries: message.entries.into_vec().into_iter().map(RaftEntry).collect(),
        }
    }
}

impl RaftMessage {
    pub(super) fn is_append(&self) -> bool {
        self.kind == MessageType::MsgAppend as i32
    }

    pub(super) fn has_entries(&self) -> bool {
        !self.entries.is_empty()
    }

    pub(super) fn is_acknowledgement(&self) -> bool {
        self.kind == MessageType::MsgAppendResponse as i32
    }

    /// The last entry that it says its sender has, if it says so in `term`.
    pub(super) fn acknowledged_in(&self, term: u64) -> Option<u64> {
        (self.is_acknowledgement() && !self.reject && self.term == term).then_some(self.index)
    }

    /// Whether it asks for a real vote, or grants one.
    pub(super) fn is_vote(&self) -> bool {
        let kinds = [MessageType::MsgRequestVote, MessageType::MsgRequestVoteResponse];
        !self.reject && kinds.iter().any(|kind| *kind as i32 == self.kind)
    }

    /// About its size in a packet.
    pub(super) fn bytes(&self) -> usize {
        128 + self.entries.iter().map(|entry| 32 + entry.0.data.len()).sum::<usize>()
    }

    /// What an append follows.
    pub(super) fn start(&self) -> LogPlace {
        LogPlace { term: self.term, to: self.to, index: self.index }
    }

    /// What the next append follows.
    pub(super) fn end(&self) -> LogPlace {
        LogPlace { index: self.index + self.entries.len() as u64, ..self.start() }
    }

    /// Whether its entries could follow, in some log, the position that it names. The log asserts
    /// that of all that it takes.
    fn has_entries_in_order(&self) -> bool {
        let mut previous = Position { index: self.index, term: self.log_term };
        for RaftEntry(entry) in &self.entries {
            if previous.index.checked_add(1) != Some(entry.index) || entry.term < previous.term {
                return false;
            }
            previous = Position::of(entry);
        }
        self.log_term > 0 && previous.term <= self.term
    }

    /// `None` for a message that no sound peer sends this way.
    pub(super) fn into_raft(self) -> Option<Message> {
        if self.is_append() && !self.has_entries_in_order() {
            return None;
        }
        let msg_type = <MessageType as protobuf::ProtobufEnum>::from_i32(self.kind)
            .filter(|kind| *kind != MessageType::MsgSnapshot)?;
        let entries: Vec<_> = self.entries.into_iter().map(|entry| entry.0).collect();
        Some(Message {
            msg_type,
            to: self.to.0,
            from: self.from.0,
            term: self.term,
            log_term: self.log_term,
            index: self.index,
            commit: self.commit,
            commit_term: self.commit_term,
            reject: self.reject,
            reject_hint: self.reject_hint,
            context: self.context,
            entries: entries.into(),
            ..Message::new()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn an_append_whose_entries_are_out_of_order_is_dropped() {
        let is_taken = |log_term, entries: &[(u64, u64)]| {
            let entry = |&(index, term)| Entry { index, term, ..Entry::default() };
            let entries = entries.iter().map(entry).collect();
            let msg_type = MessageType::MsgAppend;
            let append =
                Message { msg_type, term: 5, index: 9, log_term, entries, ..Message::new() };
            RaftMessage::from(append).into_raft().is_some()
        };
        assert!(is_taken(3, &[]) && is_taken(3, &[(10, 3), (11, 5)]));
        assert!(!is_taken(3, &[(11, 3)]) && !is_taken(3, &[(10, 3), (12, 3)]));
        assert!(!is_taken(3, &[(10, 2)]) && !is_taken(3, &[(10, 6)]) && !is_taken(0, &[]));
    }

    #[test]
    fn packets_and_claims_match_their_fixtures() {
        Samples::default()
            .bincode::<Packet>("packet")
            .json::<Claim>("gossip", Claim::to_gossip)
            .check("wire", "raft");
    }
}
