//! What an address does when its target is not in a local mailbox.

use std::{
    any::{Any, type_name},
    borrow::Cow,
    future::ready,
    sync::Arc,
    time::Duration,
};

use actix::{Actor, Context};
use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{
    Envelope, ErasedProtocol, KEY_BYTES_MAX, Place, Priority, Remotes, RequestKey, Target,
    outgoing::{OutgoingCall, ReplySink, StreamKey},
    protocol::DecodeReply,
    wire::BODY_BYTES_MAX,
};
use crate::{
    actor::{self, Address, Exit, Failure, Fence, Reason, Route, TellFuture},
    env::DeferredFlush,
};

/// Longer timeouts count as this, which keeps deadlines within the clock's range.
const TIMEOUT_MAX: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// A way to answer an ask without its target.
pub(crate) trait Shortcut: Send + Sync {
    /// With no future, or no reply from it, the ask goes to its target after all.
    fn ask(
        &self,
        remotes: &Remotes,
        target: &Target,
        envelope: &Envelope,
    ) -> Option<BoxFuture<'static, Option<Bytes>>>;
}

#[derive(Clone)]
pub(crate) struct RemoteRoute {
    remotes: Remotes,
    /// If the actor's type has no protocol on this node, every message fails with this error.
    protocol: Result<Arc<ErasedProtocol>, Reason>,
    key: StreamKey,
    /// The caller's idempotency key.
    pub(crate) request: Option<Arc<str>>,
    pub(crate) shortcut: Option<Arc<dyn Shortcut>>,
}

impl<A: Actor> Address<A> {
    pub(super) fn remote_route(&self) -> Option<&RemoteRoute> {
        (&**self.route()? as &dyn Any).downcast_ref()
    }

    /// A copy whose route is changed. A local address has none, and stays as it is.
    pub(crate) fn rerouted(&self, change: impl FnOnce(&mut RemoteRoute)) -> Self {
        let Some(mut route) = self.remote_route().cloned() else { return self.clone() };
        change(&mut route);
        Self::routed(Arc::new(route))
    }
}

impl Remotes {
    pub(crate) fn address<A: Actor<Context = Context<A>>>(&self, place: Place) -> Address<A> {
        let protocol = self.protocol::<A>().cloned();
        let kind = protocol.as_ref().map_or_else(|_| type_name::<A>().into(), |it| it.name.clone());
        Address::routed(Arc::new(RemoteRoute::new(self, protocol, Target { kind, place })))
    }

    /// When a call that begins now ends. `None` means the default timeout.
    pub(crate) fn deadline(&self, timeout: Option<Duration>) -> Instant {
        Instant::now() + timeout.unwrap_or(self.actors().config().ask_timeout).min(TIMEOUT_MAX)
    }

    /// Asks a durable [`ShardHost`](super::ShardHost) by its name, and gives the reply undecoded.
    /// While the outcome is unknown the call is sent again, under `idempotency_key` if there is one.
    pub(crate) async fn ask_host(
        &self,
        target: Target,
        envelope: Envelope,
        idempotency_key: Option<Arc<str>>,
        timeout: Option<Duration>,
    ) -> Result<Bytes, Failure> {
        self.ask_host_as(Priority::New, target, envelope, idempotency_key, timeout).await
    }

    /// Like [`Self::ask_host`], with another priority.
    pub(crate) async fn ask_host_as(
        &self,
        priority: Priority,
        target: Target,
        envelope: Envelope,
        idempotency_key: Option<Arc<str>>,
        timeout: Option<Duration>,
    ) -> Result<Bytes, Failure> {
        // It needs no protocol, since the envelope is encoded already.
        let mut route = RemoteRoute::new(self, Err(Reason::Stopped), target);
        route.request = idempotency_key;
        route.key = route.key.ranked(priority);
        let envelope = route.checked(envelope, Some(priority)).map_err(Failure::NotDelivered)?;
        route.ask_envelope(envelope, actor::current_fence(), self.deadline(timeout)).await
    }
}

impl RemoteRoute {
    fn new(
        remotes: &Remotes,
        protocol: Result<Arc<ErasedProtocol>, Reason>,
        target: Target,
    ) -> Self {
        let key = StreamKey::new(&remotes.0.context, target);
        Self { remotes: remotes.clone(), protocol, key, request: None, shortcut: None }
    }

    pub(super) fn target(&self) -> &Target {
        &self.key.target
    }

    /// The message's envelope, and what decodes its reply.
    fn encode(&self, message: &dyn Any) -> Result<(Envelope, DecodeReply), Reason> {
        let protocol = self.protocol.as_ref().map_err(Reason::clone)?;
        let codec = protocol.codec(message)?;
        let envelope = codec.envelope(&*self.remotes.0, message, BODY_BYTES_MAX)?;
        Ok((
            self.checked(envelope, protocol.is_durable.then_some(Priority::New))?,
            codec.decode_reply,
        ))
    }

    /// Checks the limits, and gives the envelope a request key if the target is `durable`.
    fn checked(&self, envelope: Envelope, durable: Option<Priority>) -> Result<Envelope, Reason> {
        let name = match &self.key.target.place {
            Place::Keyed(name) | Place::Named { name, .. } => Some(name),
            Place::Exported { .. } | Place::Shard(_) => None,
        };
        let has_long_key = name.into_iter().chain(&self.request).any(|it| it.len() > KEY_BYTES_MAX);
        if has_long_key || envelope.body.len() > BODY_BYTES_MAX {
            return Err(Reason::TooLarge);
        }
        if self.remotes.is_closed() {
            return Err(Reason::Stopped);
        }
        // It gets its number when it enters its stream.
        let request = durable.map(|priority| {
            let key = self.request.clone();
            RequestKey { caller: 0, number: 0, finished_below: 0, is_repeat: false, key, priority }
        });
        Ok(Envelope { request, ..envelope })
    }

    /// Calls from the actors of the target's own shard have a stream of their own.
    fn stream_key(&self, fence: Option<&Arc<dyn Fence>>) -> Cow<'_, StreamKey> {
        if let Some(caller) = fence.and_then(|it| it.lease_info())
            && self.remotes.0.context.shard_of(&self.target().place) == Some(caller.shard)
        {
            return Cow::Owned(self.key.within(caller.term));
        }
        Cow::Borrowed(&self.key)
    }

    async fn ask_envelope(
        &self,
        envelope: Envelope,
        fence: Option<Arc<dyn Fence>>,
        deadline: Instant,
    ) -> Result<Bytes, Failure> {
        let shortcut = self.shortcut.as_ref().filter(|_| self.request.is_none());
        if let Some(asked) =
            shortcut.and_then(|it| it.ask(&self.remotes, &self.key.target, &envelope))
            && let Ok(Some(reply)) = Box::pin(timeout_at(deadline, asked)).await
        {
            return Ok(reply);
        }
        let key = self.stream_key(fence.as_ref());
        let (sink, answer) = oneshot::channel();
        let pushed = {
            let call = OutgoingCall::new(envelope, Some(deadline), ReplySink::Ask(sink), fence);
            self.remotes.send(&key, call)
        };
        let id = pushed.or_else(|call| self.remotes.0.outgoing.waitlist_ask(&key, call));
        let id = id.map_err(Failure::NotDelivered)?;
        let mut pending = self.remotes.0.outgoing.pending(id, answer);
        let answer = timeout_at(deadline, pending.answer()).await;
        answer.unwrap_or_else(|_| pending.abandon())
    }

    /// Gives the call back, with its stream, if that has no room.
    #[inline]
    fn push_tell(&self, message: &dyn Any) -> Result<Option<Unsent<'_>>, Reason> {
        let fence = actor::current_fence();
        let key = self.stream_key(fence.as_ref());
        let call = OutgoingCall::new(self.encode(message)?.0, None, ReplySink::Tell, fence);
        Ok(self.remotes.send(&key, call).err().map(|call| (key, call)))
    }
}

type Unsent<'a> = (Cow<'a, StreamKey>, Box<OutgoingCall>);

impl Route for RemoteRoute {
    fn try_tell(&self, message: &dyn Any) -> Result<(), Reason> {
        self.push_tell(message)?.map_or(Ok(()), |_| Err(Reason::MailboxFull))
    }

    fn tell(&self, message: &dyn Any) -> TellFuture<'_> {
        let join = |(key, call): Unsent<'_>| self.remotes.0.outgoing.waitlist_tell(&key, call);
        match self.push_tell(message).and_then(|unsent| unsent.map(join).transpose()) {
            Ok(Some(waiting)) => {
                Either::Right(Box::pin(waiting.until_room(self.remotes.deadline(None))))
            }
            pushed => Either::Left(ready(pushed.map(drop))),
        }
    }

    fn ask(
        &self,
        message: &dyn Any,
        timeout: Option<Duration>,
    ) -> BoxFuture<'_, Result<Box<dyn Any + Send>, Failure>> {
        let encoded = self.encode(message);
        let fence = actor::current_fence();
        Box::pin(async move {
            let (envelope, decode) = encoded.map_err(Failure::NotDelivered)?;
            let reply = self.ask_envelope(envelope, fence, self.remotes.deadline(timeout)).await?;
            self.remotes
                .scope(|| decode(&reply))
                .map_err(|error| Failure::OutcomeUnknown(error.into()))
        })
    }

    fn watch(&self) -> BoxFuture<'static, Exit> {
        // The watch must not overtake a call that starts its actor.
        DeferredFlush::flush();
        self.remotes.clone().watch(self.key.target.clone()).boxed()
    }

    fn describe(&self) -> String {
        self.key.target.to_string()
    }
}

#[cfg(test)]
impl<A: Actor> Address<A> {
    /// Hands this node, which leads the target's shard, one attempt at the durable call `number`.
    pub(crate) fn attempt(
        &self,
        message: &dyn Any,
        number: u64,
        finished_below: u64,
        is_repeat: bool,
    ) {
        use super::{
            batch::ReceivedCall,
            wire::{BatchHeader, ReplyAddress, Via},
        };

        let route = self.remote_route().unwrap();
        let shared = &route.remotes.0.context;
        let priority = Priority::New;
        let request =
            Some(RequestKey { caller: 0, number, finished_below, is_repeat, key: None, priority });
        let envelope = Envelope { request, ..route.encode(message).unwrap().0 };
        let stamp = shared.epochs.stamp(0);
        let call = ReceivedCall { number, envelope, deadline: None, first_stamp: None };
        let via = Via::Leader(shared.leader_of(&route.target().place).unwrap().term);
        let header = BatchHeader { origin: ReplyAddress { stream: 0, path: 0 }, via, stamp };
        route.remotes.accept(header, route.target().to_wire(), vec![call], None);
    }
}
