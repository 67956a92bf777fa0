//! What nodes say to each other about calls.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Priority, epochs::EpochStamp};
use crate::{
    actor::{Exit, Failure},
    codec::frame::Raw,
    ids::{Generation, NodeName, ShardId, Term},
    trace::TraceContext,
    transport::MESSAGE_BYTES_MAX,
};

/// The longest key of a sharded actor or of the cache, in bytes. Keys travel with every call.
pub(crate) const KEY_BYTES_MAX: usize = 1024;

/// The largest encoded message or reply. The rest of a frame is for the names around it.
pub(super) const BODY_BYTES_MAX: usize = MESSAGE_BYTES_MAX - 4 * KEY_BYTES_MAX;

/// How long after its first attempt a call to a durable entity may be sent again under an
/// internal key. Several failovers fit in it; the keys' retention follows from it.
pub(crate) const REPEAT_WINDOW: Duration = Duration::from_secs(10);

/// An actor, as any node can name it. This is also how an address looks inside a message.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Target {
    /// The name of the actor's protocol.
    pub(crate) kind: Arc<str>,
    pub(crate) place: Place,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Place {
    /// One actor of one incarnation of a node, whose address was sent out.
    Exported { node: NodeName, generation: Generation, id: u64 },
    /// Whichever actor is registered under a name on a node.
    Named { node: NodeName, name: Arc<str> },
    /// A sharded actor.
    Keyed(Arc<str>),
    /// One of the library's actors, of which each shard has one.
    Shard(ShardId),
}

/// A [`Target`] as it travels: borrowed, and without the name of the node that it is sent to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct WireTarget<'a> {
    pub(super) kind: &'a str,
    #[serde(borrow)]
    #[serde(rename = "spot")]
    pub(super) place: WirePlace<'a>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum WirePlace<'a> {
    Exported(Generation, u64),
    Named(&'a str),
    Keyed(&'a str),
    Shard(ShardId),
}

impl Target {
    /// What its node needs to find it.
    pub(super) fn to_wire(&self) -> WireTarget<'_> {
        let place = match &self.place {
            Place::Exported { generation, id, .. } => WirePlace::Exported(*generation, *id),
            Place::Named { name, .. } => WirePlace::Named(name),
            Place::Keyed(key) => WirePlace::Keyed(key),
            Place::Shard(shard) => WirePlace::Shard(*shard),
        };
        WireTarget { kind: &self.kind, place }
    }
}

impl WireTarget<'_> {
    /// `node` is the one that it was sent to.
    pub(super) fn to_target(self, node: &NodeName) -> Target {
        let node = node.clone();
        let place = match self.place {
            WirePlace::Exported(generation, id) => Place::Exported { node, generation, id },
            WirePlace::Named(name) => Place::Named { node, name: name.into() },
            WirePlace::Keyed(key) => Place::Keyed(key.into()),
            WirePlace::Shard(shard) => Place::Shard(shard),
        };
        Target { kind: self.kind.into(), place }
    }
}

impl Place {
    /// `None` if it lives on a shard.
    pub(super) fn node(&self) -> Option<&NodeName> {
        match self {
            Self::Exported { node, .. } | Self::Named { node, .. } => Some(node),
            Self::Keyed(_) | Self::Shard(_) => None,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.kind.escape_debug();
        match &self.place {
            Place::Exported { node, id, .. } => write!(f, "{kind} #{id} on {node}"),
            Place::Named { node, name } => write!(f, "{kind} {name:?} on {node}"),
            Place::Keyed(key) => write!(f, "{kind} {key:?}"),
            Place::Shard(shard) => write!(f, "{kind} of shard {shard}"),
        }
    }
}

/// Chosen by the caller's node; both numbers are never used again while it runs.
#[derive(Debug, Clone, Copy)]
pub(super) struct CallId {
    pub(super) stream: u64,
    pub(super) call: u64,
}

/// A message, by its stable name. It is in CBOR, unless its protocol lists it as a frame.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Envelope {
    /// A short one is copied, where threads would contend for a count of references.
    pub(crate) name: SmolStr,
    pub(crate) body: Bytes,
    /// Only for a durable target, which applies an envelope once however often it comes.
    pub(crate) request: Option<RequestKey>,
    #[serde(skip)]
    pub(crate) trace: Option<Arc<TraceContext>>,
}

impl Envelope {
    /// In the trace that is current, if there is one.
    pub(crate) fn new(name: SmolStr, body: Bytes) -> Self {
        let trace = crate::trace::current().map(|step| step.context);
        Self { name, body, request: None, trace }
    }

    /// Only a call to a durable target can have another than `New`.
    pub(crate) fn priority(&self) -> Priority {
        self.request.as_ref().map_or(Priority::New, |request| request.priority)
    }

    /// Whether an earlier attempt may have been handled.
    pub(crate) fn is_repeat(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.is_repeat)
    }
}

/// What makes a call to a durable entity safe to repeat.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RequestKey {
    /// Made up by the calling node: a random number for its run, and one that rises along each of
    /// its streams.
    pub(crate) caller: u64,
    pub(crate) number: u64,
    /// The node has finished all its calls to this shard that have a lower number.
    pub(crate) finished_below: u64,
    /// An earlier attempt may have been handled.
    pub(crate) is_repeat: bool,
    /// The caller's own idempotency key.
    pub(crate) key: Option<Arc<str>>,
    pub(crate) priority: Priority,
}

/// Where calls come from, and so where their answers go.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ReplyAddress {
    pub(super) stream: u64,
    /// Tells apart the attempts of one call.
    pub(super) path: u32,
}

/// What the calls that travel together have in common, beside their target.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct BatchHeader {
    pub(super) origin: ReplyAddress,
    pub(super) via: Via,
    pub(super) stamp: EpochStamp,
}

/// One attempt at a call, inside a frame.
#[derive(Serialize, Deserialize)]
pub(super) struct WireCall<'a> {
    pub(super) call: u64,
    /// `None` if the call before it has the same.
    pub(super) name: Option<&'a str>,
    #[serde(borrow)]
    pub(super) body: Raw<'a>,
    /// For an ask, the time left. A span, because nodes' clocks differ.
    pub(super) budget: Option<Duration>,
    pub(super) request: Option<RequestKey>,
    pub(super) trace: Option<Arc<TraceContext>>,
    /// For a call that has been relayed, its caller's.
    pub(super) first_stamp: Option<EpochStamp>,
}

/// In which role a node is sent a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Via {
    /// The target lives on the receiving node.
    Node,
    /// The receiver must serve the target's shard in exactly this term.
    Leader(Term),
    /// The receiver passes the call on to the leader.
    Relay,
    /// As `Leader`, from one of the shard's own actors.
    Within(Term),
}

impl Via {
    pub(super) fn term(self) -> Option<Term> {
        match self {
            Self::Leader(term) | Self::Within(term) => Some(term),
            Self::Node | Self::Relay => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum CallAnswer<B = Bytes> {
    /// A tell has left the mailbox for its handler.
    Taken,
    Reply(B),
    Failed(Failure),
    /// Not taken, because that term is over; nor will any later call of that term be.
    Redirect,
    /// As `Redirect`, but the call was taken, and its write may yet commit.
    AskAgain,
}

impl<B> CallAnswer<B> {
    pub(super) fn map<'a, C>(&'a self, reply: impl FnOnce(&'a B) -> C) -> CallAnswer<C> {
        match self {
            Self::Taken => CallAnswer::Taken,
            Self::Reply(body) => CallAnswer::Reply(reply(body)),
            Self::Failed(failure) => CallAnswer::Failed(failure.clone()),
            Self::Redirect => CallAnswer::Redirect,
            Self::AskAgain => CallAnswer::AskAgain,
        }
    }
}

/// The number of a call, and its answer.
pub(super) type WireAnswer<'a> = (u64, CallAnswer<Raw<'a>>);

/// The most calls in one message. Each keeps all of them in memory until it is answered.
pub(super) const BATCH_CALLS_MAX: usize = 64;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame<'a> {
    /// One [`WireCall`] after another follows, to the end of the message.
    Calls(BatchHeader, #[serde(borrow)] WireTarget<'a>),
    /// One [`WireAnswer`] after another follows, to the end of the message.
    Answers(ReplyAddress),
    Watch(u64, Arc<Target>),
    Unwatch(u64),
    Ended(u64, Exit),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn frames_and_addresses_match_their_fixtures() {
        Samples::default()
            .bincode::<Frame<'_>>("frame")
            .bincode::<WireCall<'_>>("call")
            .bincode::<WireAnswer<'_>>("answer")
            .cbor::<Target>("address")
            .check("wire", "calls");
    }
}
