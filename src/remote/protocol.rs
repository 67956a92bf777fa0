//! The stable names under which an actor and its messages are known to other nodes.

use std::{
    any::{Any, TypeId, type_name},
    fmt,
    future::ready,
    sync::Arc,
};

use actix::{Actor, Context, Handler, Message};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};
use smol_str::SmolStr;

use super::{
    Endpoint, Envelope, JsonError, RefusedCall, Responder,
    endpoint::JsonCall,
    responder::EncodedMessage,
    scope::{SerdeScope, scoped},
    wire::BODY_BYTES_MAX,
};
use crate::{
    actor::{Actors, Address, Exit, Failure, Reason},
    codec::{self, frame, value},
};

/// Names travel with every call, and appear in routes of the HTTP API.
const NAME_BYTES_MAX: usize = 128;

/// Lists the messages that an actor takes from other nodes and over HTTP.
///
/// The names are what nodes agree on, so Rust types can be renamed and moved freely. Messages and
/// replies may be anything that survives JSON. Fields are matched by name: add one with
/// `#[serde(default)]`.
///
/// ```
/// use greenroom::{actix::prelude::*, remote::Protocol};
///
/// struct Room;
/// impl Actor for Room {
///     type Context = Context<Self>;
/// }
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Join(String);
/// impl Message for Join {
///     type Result = ();
/// }
/// impl Handler<Join> for Room {
///     type Result = ();
///     fn handle(&mut self, _: Join, _: &mut Context<Self>) {}
/// }
///
/// let protocol = Protocol::<Room>::new("room").message::<Join>("join");
/// ```
#[must_use]
pub struct Protocol<A: Actor<Context = Context<A>>> {
    pub(crate) name: Arc<str>,
    codecs: Vec<MessageCodec>,
    handlers: Vec<MessageHandlers<A>>,
    is_durable: bool,
}

/// The caller's side of one message.
#[derive(Clone)]
pub(super) struct MessageCodec {
    name: SmolStr,
    message: TypeId,
    encode: Encode,
    pub(super) decode_reply: DecodeReply,
}

/// Its second argument is the length that the message should fit into.
type Encode = fn(&dyn Any, usize) -> Result<Bytes, codec::Error>;
pub(super) type DecodeReply = fn(&[u8]) -> Result<Box<dyn Any + Send>, codec::Error>;

impl MessageCodec {
    pub(super) fn envelope(
        &self,
        scope: &dyn SerdeScope,
        message: &dyn Any,
        limit: usize,
    ) -> Result<Envelope, Reason> {
        let body = scoped(scope, || (self.encode)(message, limit))?;
        if body.len() > BODY_BYTES_MAX {
            return Err(Reason::TooLarge);
        }
        Ok(Envelope::new(self.name.clone(), body))
    }
}

/// The receiver's side of one message.
struct MessageHandlers<A: Actor<Context = Context<A>>> {
    deliver: Deliver<A>,
    call_json: for<'a> fn(&'a dyn SerdeScope, &Address<A>, &[u8]) -> JsonCall<'a>,
}

type Deliver<A> = fn(&Address<A>, Responder) -> Result<(), RefusedCall>;

impl<A: Actor<Context = Context<A>>> Protocol<A> {
    /// A protocol without messages. Names have 1 to 128 letters, digits, `-`, `_` or `.`; a node
    /// refuses to start with any other.
    pub fn new(name: impl AsRef<str>) -> Self {
        let name = name.as_ref().into();
        Self { name, codecs: Vec::new(), handlers: Vec::new(), is_durable: false }
    }

    /// Its calls carry request keys, and are sent again when their outcome is unknown.
    pub(crate) fn durable(self) -> Self {
        Self { is_durable: true, ..self }
    }

    /// Adds the message `M` under `name`.
    pub fn message<M>(mut self, name: &str) -> Self
    where
        A: Handler<M>,
        M: Message + Serialize + DeserializeOwned + Send + 'static,
        M::Result: Serialize + DeserializeOwned + Send,
    {
        #[cfg(test)]
        codec::fixtures::offer(|samples| {
            let name = format!("{}/{name}", self.name);
            samples.cbor::<M>(&name).cbor::<M::Result>(&format!("{name}/reply"))
        });
        self.codecs.push(MessageCodec {
            name: name.into(),
            message: TypeId::of::<M>(),
            encode: |message, limit| value::encode_transient(typed::<M>(message), limit),
            decode_reply: |reply| Ok(Box::new(value::decode::<M::Result>(reply)?)),
        });
        self.handlers
            .push(MessageHandlers { deliver: deliver::<A, M>, call_json: call_json::<A, M> });
        self
    }

    /// For one of our own messages that its [`ShardHost`](super::ShardHost) reads and answers in
    /// bincode. The protocol itself never delivers it.
    pub(crate) fn frame<M>(mut self, name: &str) -> Self
    where
        M: Message<Result: Serialize + DeserializeOwned + Send>
            + Serialize
            + DeserializeOwned
            + 'static,
    {
        #[cfg(test)]
        codec::fixtures::offer(|samples| {
            let name = format!("{}/{name}", self.name);
            samples.bincode::<M>(&name).bincode::<M::Result>(&format!("{name}/reply"))
        });
        self.codecs.push(MessageCodec {
            name: name.into(),
            message: TypeId::of::<M>(),
            encode: |message, _| Ok(frame::encode(typed::<M>(message))),
            decode_reply: |reply| Ok(Box::new(frame::decode::<M::Result>(reply)?)),
        });
        self.handlers.push(MessageHandlers {
            deliver: |_, responder| Err((responder, Reason::Stopped)),
            call_json: |_, _, _| ready(Err(Failure::NotDelivered(Reason::Stopped).into())).boxed(),
        });
        self
    }

    pub(crate) fn message_names(&self) -> impl Iterator<Item = &str> {
        self.codecs.iter().map(|codec| &*codec.name)
    }

    pub(crate) fn deliver(
        &self,
        to: &Address<A>,
        envelope: &Envelope,
        responder: Responder,
    ) -> Result<(), RefusedCall> {
        match position(&self.name, &self.codecs, &envelope.name) {
            Ok(at) => (self.handlers[at].deliver)(to, responder),
            Err(unknown) => Err((responder, Reason::Unknown(unknown))),
        }
    }
}

/// Where `message` is among the `codecs` of `protocol`, or else a text that lists them.
fn position(protocol: &str, codecs: &[MessageCodec], message: &str) -> Result<usize, String> {
    codecs.iter().position(|codec| *codec.name == *message).ok_or_else(|| {
        let known: Vec<_> = codecs.iter().map(|codec| &*codec.name).collect();
        format!("{protocol} has no message {message:?}; it has: {}", known.join(", "))
    })
}

impl<A: Actor<Context = Context<A>>> fmt::Debug for Protocol<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages: Vec<_> = self.codecs.iter().map(|codec| &codec.name).collect();
        f.debug_struct("Protocol").field("name", &self.name).field("messages", &messages).finish()
    }
}

fn typed<M: 'static>(message: &dyn Any) -> &M {
    message.downcast_ref().expect("its codec was found by its type")
}

fn deliver<A, M>(to: &Address<A>, responder: Responder) -> Result<(), RefusedCall>
where
    A: Actor<Context = Context<A>> + Handler<M>,
    M: Message<Result: Serialize + DeserializeOwned> + DeserializeOwned + Send + 'static,
{
    to.deliver::<M, _>(EncodedMessage(responder)).map_err(|(encoded, reason)| (encoded.0, reason))
}

fn call_json<'a, A, M>(scope: &'a dyn SerdeScope, to: &Address<A>, json: &[u8]) -> JsonCall<'a>
where
    A: Actor<Context = Context<A>> + Handler<M>,
    M: Message + DeserializeOwned + Send + 'static,
    M::Result: Serialize + Send,
{
    let message = scoped(scope, || serde_json::from_slice::<M>(json).map_err(codec::Error::new));
    let to = to.clone();
    Box::pin(async move {
        let message = message.map_err(|error| JsonError::BadMessage(error.to_string()))?;
        let reply = to.ask(message).await.map_err(Failure::from)?;
        // serde_json refuses a map whose keys are tuples or structs.
        let shown = |_| Ok(value::to_json(&value::encode_unchecked(&reply)?).get().into());
        let json = scoped(scope, || serde_json::to_vec(&reply).or_else(shown));
        Ok(json.map_err(|error| Failure::OutcomeUnknown(error.into()))?)
    })
}

/// The [`Endpoint`] of an address whose type is known.
pub(crate) struct TypedEndpoint<A: Actor<Context = Context<A>>> {
    protocol: Arc<Protocol<A>>,
    address: Address<A>,
}

impl<A: Actor<Context = Context<A>>> TypedEndpoint<A> {
    pub(crate) fn endpoint(protocol: &Arc<Protocol<A>>, address: Address<A>) -> Arc<dyn Endpoint> {
        Arc::new(Self { protocol: protocol.clone(), address })
    }
}

impl<A: Actor<Context = Context<A>>> Endpoint for TypedEndpoint<A> {
    fn deliver(&self, envelope: &Envelope, responder: Responder) -> Result<(), RefusedCall> {
        self.protocol.deliver(&self.address, envelope, responder)
    }

    fn call_json<'a>(&self, scope: &'a dyn SerdeScope, message: &str, json: &[u8]) -> JsonCall<'a> {
        match position(&self.protocol.name, &self.protocol.codecs, message) {
            Ok(at) => (self.protocol.handlers[at].call_json)(scope, &self.address, json),
            Err(unknown) => ready(Err(JsonError::NotFound(unknown))).boxed(),
        }
    }

    fn watch(&self) -> BoxFuture<'static, Exit> {
        Box::pin(self.address.watch())
    }

    fn is_closed(&self) -> bool {
        self.address.is_closed()
    }

    fn address(&self) -> &dyn Any {
        &self.address
    }
}

/// A [`Protocol`] with the actor's type erased.
pub(crate) struct ErasedProtocol {
    pub(super) name: Arc<str>,
    pub(super) actor: TypeId,
    codecs: Vec<MessageCodec>,
    /// An `Arc<Protocol<A>>`.
    pub(super) protocol: Arc<dyn Any + Send + Sync>,
    pub(super) find: Find,
    pub(super) is_durable: bool,
    actor_name: &'static str,
}

type Find = Box<dyn Fn(&Actors, &str) -> Option<Arc<dyn Endpoint>> + Send + Sync>;

impl ErasedProtocol {
    pub(crate) fn of<A: Actor<Context = Context<A>>>(protocol: &Arc<Protocol<A>>) -> Self {
        let found = protocol.clone();
        Self {
            name: protocol.name.clone(),
            actor: TypeId::of::<A>(),
            codecs: protocol.codecs.clone(),
            protocol: protocol.clone(),
            find: Box::new(move |actors, name| {
                Some(TypedEndpoint::endpoint(&found, actors.lookup(name)?))
            }),
            is_durable: protocol.is_durable,
            actor_name: type_name::<A>(),
        }
    }

    pub(super) fn codec(&self, message: &dyn Any) -> Result<&MessageCodec, Reason> {
        let unlisted = || {
            let name = &self.name;
            let method = if self.is_durable { "command" } else { "message" };
            Reason::Unknown(format!(
                "the protocol {name:?} does not list this message's type; add it with `.{method}`"
            ))
        };
        let wanted = message.type_id();
        self.codecs.iter().find(|codec| codec.message == wanted).ok_or_else(unlisted)
    }

    /// What keeps `protocols` from being one node's protocols, if anything does.
    pub(crate) fn check(protocols: &[Self]) -> Result<(), String> {
        let is_valid = |name: &str| {
            let is_plain = name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
            is_plain && (1..=NAME_BYTES_MAX).contains(&name.len())
        };
        for (at, protocol) in protocols.iter().enumerate() {
            let mut names =
                protocol.codecs.iter().map(|codec| &*codec.name).chain([&*protocol.name]);
            if let Some(name) = names.find(|name| !is_valid(name)) {
                return Err(format!(
                    "{name:?} is no name: use 1 to {NAME_BYTES_MAX} letters, digits, '-', '_' or '.'"
                ));
            }
            if protocols[..at].iter().any(|other| other.name == protocol.name) {
                return Err(format!("two protocols are named {:?}", protocol.name));
            }
            if protocols[..at].iter().any(|other| other.actor == protocol.actor) {
                return Err(format!(
                    "{} has two protocols; give each its own actor type",
                    protocol.actor_name
                ));
            }
            for (at, codec) in protocol.codecs.iter().enumerate() {
                if protocol.codecs[..at]
                    .iter()
                    .any(|it| it.name == codec.name || it.message == codec.message)
                {
                    return Err(format!(
                        "{} lists the name or the type of message {:?} twice",
                        protocol.name, codec.name
                    ));
                }
            }
        }
        Ok(())
    }
}
