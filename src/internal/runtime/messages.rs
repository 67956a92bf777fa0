//! Messages between durable parties, and what the caller of one hears back.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Depth, OwnerId};
use crate::codec::cbor::Record;

/// The body of a message or a reminder. They are stored and copied in batches, which must stay small.
pub(crate) const MESSAGE_BYTES_MAX: usize = 1024 * 1024;

/// Takes back the call that has the same `reply_to`. The runtime handles it, and no service sees it.
pub(super) const WITHDRAW: &str = "$withdraw";

/// The kind of a reminder, as the sender of a message. Its key is the reminder's name.
pub(crate) const REMINDER: &str = "$reminder";

/// A message to an entity or a service, which is handled exactly once and in order.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DurableMessage {
    pub(crate) kind: Arc<str>,
    pub(crate) key: Arc<str>,
    pub(crate) name: Arc<str>,
    pub(crate) body: Bytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reply_to: Option<ReplyTo>,
    /// Set when it is sent. Format 1 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) from: Option<OwnerId>,
    /// The cluster's time when it was sent, in milliseconds. Format 1 has 0.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) sent: u64,
}

fn is_zero(time: &u64) -> bool {
    *time == 0
}

impl DurableMessage {
    pub(crate) fn new(OwnerId { kind, key }: OwnerId, name: Arc<str>, body: Bytes) -> Self {
        Self { kind, key, name, body, reply_to: None, from: None, sent: 0 }
    }

    pub(crate) fn target(&self) -> OwnerId {
        OwnerId { kind: self.kind.clone(), key: self.key.clone() }
    }

    /// Those that name neither a sender nor a caller count as one sender's, whose id is empty.
    pub(crate) fn sender(&self) -> OwnerId {
        let caller = || self.reply_to.as_ref().map(ReplyTo::caller);
        self.from.clone().or_else(caller).unwrap_or_default()
    }

    /// The name of the reminder that it stands for, if any.
    pub(crate) fn reminder(&self) -> Option<&str> {
        self.from.as_ref().filter(|from| *from.kind == *REMINDER).map(|from| &*from.key)
    }

    /// About what it takes on disk.
    pub(crate) fn bytes(&self) -> usize {
        let parties = [&self.kind, &self.key].into_iter();
        let parties = parties.chain(self.from.iter().flat_map(|it| [&it.kind, &it.key]));
        parties.map(|it| it.len()).sum::<usize>() + self.name.len() + self.body.len() + 64
    }

    pub(super) fn depth(&self) -> Depth {
        let oldest = (self.sent > 0).then_some(self.sent);
        Depth { messages: 1, bytes: self.bytes() as u64, oldest }
    }
}

/// Who is told what becomes of a command. It hears [`Stalled`] any number of times, and then either
/// [`Replied`] or [`Withdrawn`], once.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReplyTo {
    pub(crate) kind: Arc<str>,
    pub(crate) key: Arc<str>,
    /// It comes back with each of those.
    pub(crate) tag: Bytes,
}

/// The command has been applied, in the entry that sent this.
#[derive(Serialize, Deserialize)]
pub(crate) struct Replied {
    pub(crate) tag: Bytes,
    /// `None` if it is too large for a message.
    pub(crate) reply: Option<Bytes>,
}

/// The command is parked, and will be tried again.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stalled {
    pub(crate) tag: Bytes,
    pub(crate) error: String,
}

/// The command has not been applied, and never will be.
#[derive(Serialize, Deserialize)]
pub(crate) struct Withdrawn {
    pub(crate) tag: Bytes,
    pub(crate) why: String,
}

impl Replied {
    pub(crate) const NAME: &'static str = "$reply";
}

impl Stalled {
    pub(crate) const NAME: &'static str = "$stalled";
}

impl Withdrawn {
    pub(crate) const NAME: &'static str = "$withdrawn";
}

impl ReplyTo {
    pub(super) fn caller(&self) -> OwnerId {
        OwnerId { kind: self.kind.clone(), key: self.key.clone() }
    }

    pub(crate) fn answer(&self, reply: &Bytes) -> DurableMessage {
        let reply = (reply.len() <= MESSAGE_BYTES_MAX).then(|| reply.clone());
        self.tell(Replied::NAME, &Replied { tag: self.tag.clone(), reply })
    }

    pub(super) fn stalled(&self, error: String) -> DurableMessage {
        self.tell(Stalled::NAME, &Stalled { tag: self.tag.clone(), error })
    }

    pub(super) fn withdrawn(&self, why: String) -> DurableMessage {
        self.tell(Withdrawn::NAME, &Withdrawn { tag: self.tag.clone(), why })
    }

    pub(super) fn withdrawal(self, to: OwnerId) -> DurableMessage {
        DurableMessage {
            reply_to: Some(self),
            ..DurableMessage::new(to, WITHDRAW.into(), Bytes::new())
        }
    }

    fn tell(&self, name: &str, body: &impl Record) -> DurableMessage {
        DurableMessage::new(self.caller(), name.into(), body.to_record())
    }
}

impl Record for DurableMessage {}
impl Record for Replied {}
impl Record for Stalled {}
impl Record for Withdrawn {}
