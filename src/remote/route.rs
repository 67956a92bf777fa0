//! What an address does when its target is not in a local mailbox.

use std::{
    any::{Any, type_name},
    borrow::Cow,
    future::ready,
    sync::Arc,
    time::Duration,
};

use actix::Actor;
use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    Envelope, KEY_BYTES_MAX, Kind, Place, Remotes, RequestKey, Target,
    outbox::{Full, Key, Outgoing, Sink},
    wire::{CallId, Home},
};
use crate::{
    actor::{self, Address, Exit, Failure, Fence, Reason, Route, Telling},
    env::Cork,
};

/// A sender that waits for room looks again this often, besides being notified.
const ROOM_RECHECK: Duration = Duration::from_millis(25);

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
    /// If the actor's type has no protocol on this node, its Rust name; every call then fails.
    kind: Result<Arc<Kind>, &'static str>,
    key: Key,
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
    /// When a call that begins now ends. `None` means the default timeout.
    pub(crate) fn deadline(&self, timeout: Option<Duration>) -> Instant {
        Instant::now() + timeout.unwrap_or(self.0.actors.config().ask_timeout).min(TIMEOUT_MAX)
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
        let route = RemoteRoute {
            remotes: self.clone(),
            kind: Err("a host"),
            key: Key::new(self, target),
            request: idempotency_key,
            shortcut: None,
        };
        let envelope = route.seal(envelope, true).map_err(Failure::NotDelivered)?;
        route.ask_envelope(envelope, actor::current_fence(), self.deadline(timeout)).await
    }
}

impl RemoteRoute {
    pub(super) fn new<A: 'static>(remotes: Remotes, place: Place) -> Self {
        let kind = remotes.kind::<A>().cloned().ok_or(type_name::<A>());
        let name = kind.as_ref().map_or_else(|name| (*name).into(), |kind| kind.name.clone());
        let key = Key::new(&remotes, Target { kind: name, place });
        Self { remotes, kind, key, request: None, shortcut: None }
    }

    pub(super) fn target(&self) -> &Target {
        &self.key.target
    }

    fn kind(&self) -> Result<&Kind, Reason> {
        self.kind.as_deref().map_err(|name| super::no_protocol(name))
    }

    fn write(&self, message: &dyn Any) -> Result<Envelope, Reason> {
        let kind = self.kind()?;
        self.seal(kind.encode(&self.remotes, message, super::BODY_BYTES_MAX)?, kind.is_durable)
    }

    /// Checks the limits, and gives a durable target's envelope its key.
    fn seal(&self, envelope: Envelope, is_durable: bool) -> Result<Envelope, Reason> {
        let name = match &self.key.target.place {
            Place::Keyed(name) | Place::Named { name, .. } => Some(name),
            Place::Exported { .. } | Place::Shard(_) => None,
        };
        let has_long_key = name.into_iter().chain(&self.request).any(|it| it.len() > KEY_BYTES_MAX);
        if has_long_key || envelope.body.len() > super::BODY_BYTES_MAX {
            return Err(Reason::TooLarge);
        }
        if self.remotes.is_closed() {
            return Err(Reason::Stopped);
        }
        // The outbox numbers it.
        let request = is_durable.then(|| {
            let caller = self.remotes.0.caller;
            let key = self.request.clone();
            RequestKey { caller, number: 0, is_repeat: false, key }
        });
        Ok(Envelope { request, ..envelope })
    }

    fn deadline(&self, timeout: Option<Duration>) -> Instant {
        self.remotes.deadline(timeout)
    }

    fn key(&self, origin: Option<&Arc<dyn Fence>>) -> Cow<'_, Key> {
        let is_within = |origin: &actor::Tenancy| matches!(self.key.target.place.home(self.remotes.shard_count()), Home::Shard(Some(shard)) if shard == origin.shard);
        let from_within = origin.and_then(|it| it.tenancy()).filter(is_within).map(|it| it.term);
        from_within.map_or(Cow::Borrowed(&self.key), |term| Cow::Owned(self.key.within(term)))
    }

    /// Callers box it, so that it does not weigh on the calls that find room.
    async fn push_when_free(
        &self,
        key: Cow<'_, Key>,
        mut full: Box<Full>,
        deadline: Instant,
    ) -> Result<CallId, Reason> {
        loop {
            let now = Instant::now();
            if self.remotes.is_closed() {
                return Err(Reason::Stopped);
            } else if now >= deadline {
                return Err(Reason::MailboxFull);
            }
            let again = deadline.min(now + ROOM_RECHECK);
            match &full.room {
                Some(room) => drop(timeout_at(again, room.notified()).await),
                None => sleep_until(again).await,
            }
            match self.remotes.0.outbox.push(&self.remotes, &key, full.call) {
                Ok(id) => return Ok(id),
                Err(still) => full = still,
            }
        }
    }

    async fn ask_envelope(
        &self,
        envelope: Envelope,
        origin: Option<Arc<dyn Fence>>,
        deadline: Instant,
    ) -> Result<Bytes, Failure> {
        let shortcut = self.shortcut.as_ref().filter(|_| self.request.is_none());
        if let Some(asked) =
            shortcut.and_then(|it| it.ask(&self.remotes, &self.key.target, &envelope))
            && let Ok(Some(reply)) = Box::pin(timeout_at(deadline, asked)).await
        {
            return Ok(reply);
        }
        let key = self.key(origin.as_ref());
        let (sink, mut answer) = oneshot::channel();
        let pushed = {
            let call = Outgoing::new(envelope, Some(deadline), Sink::Ask(sink), origin);
            self.remotes.0.outbox.push(&self.remotes, &key, call)
        };
        let id = match pushed {
            Ok(id) => id,
            Err(full) => Box::pin(self.push_when_free(key, full, deadline))
                .await
                .map_err(Failure::NotDelivered)?,
        };
        let mut waiting = Waiting { remotes: &self.remotes, id: Some(id) };
        let answer = match timeout_at(deadline, &mut answer).await {
            Ok(answer) => waiting.id.take().and(answer.ok()),
            Err(_) => waiting.abandon().map(Err).or_else(|| answer.try_recv().ok()),
        };
        answer.unwrap_or(Err(Failure::OutcomeUnknown(Reason::Stopped)))
    }

    fn told(&self, message: &dyn Any) -> Result<(Cow<'_, Key>, Outgoing), Reason> {
        let origin = actor::current_fence();
        Ok((
            self.key(origin.as_ref()),
            Outgoing::new(self.write(message)?, None, Sink::Tell, origin),
        ))
    }
}

impl Route for RemoteRoute {
    fn try_tell(&self, message: &dyn Any) -> Result<(), Reason> {
        let (key, call) = self.told(message)?;
        self.remotes
            .0
            .outbox
            .push(&self.remotes, &key, call)
            .map(drop)
            .map_err(|_| Reason::MailboxFull)
    }

    fn tell(&self, message: &dyn Any) -> Telling<'_> {
        let (key, call) = match self.told(message) {
            Ok(told) => told,
            Err(reason) => return Either::Left(ready(Err(reason))),
        };
        match self.remotes.0.outbox.push(&self.remotes, &key, call) {
            Ok(_) => Either::Left(ready(Ok(()))),
            Err(full) => Either::Right(Box::pin(async move {
                self.push_when_free(key, full, self.deadline(None)).await.map(drop)
            })),
        }
    }

    fn ask(
        &self,
        message: &dyn Any,
        timeout: Option<Duration>,
    ) -> BoxFuture<'_, Result<Box<dyn Any + Send>, Failure>> {
        let written = self
            .write(message)
            .and_then(|envelope| Ok((envelope, self.kind()?.codec(message)?.decode_reply)));
        let origin = actor::current_fence();
        Box::pin(async move {
            let (envelope, decode) = written.map_err(Failure::NotDelivered)?;
            let reply = self.ask_envelope(envelope, origin, self.deadline(timeout)).await?;
            self.remotes
                .scope(|| decode(&reply))
                .map_err(|error| Failure::OutcomeUnknown(error.into()))
        })
    }

    fn watch(&self) -> BoxFuture<'static, Exit> {
        // The watch must not overtake a call that starts its actor.
        Cork::flush();
        self.remotes.clone().watch(self.key.target.clone()).boxed()
    }

    fn describe(&self) -> String {
        self.key.target.to_string()
    }
}

/// Frees an ask's place in the window when its caller goes away.
struct Waiting<'a> {
    remotes: &'a Remotes,
    id: Option<CallId>,
}

impl Waiting<'_> {
    fn abandon(&mut self) -> Option<Failure> {
        self.remotes.0.outbox.abandon(self.remotes, self.id.take()?)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.abandon();
    }
}

#[cfg(test)]
impl<A: Actor> Address<A> {
    /// Hands this node, which leads the target's shard, one attempt at the durable call `number`.
    pub(crate) fn attempt(
        &self,
        message: &dyn Any,
        number: u64,
        is_repeat: bool,
        is_relayed: bool,
    ) {
        use super::{
            bundle::Arrived,
            wire::{Head, Origin, Via},
        };

        let route = self.remote_route().unwrap();
        let Remotes(shared) = &route.remotes;
        let Home::Shard(Some(shard)) = route.target().place.home(route.remotes.shard_count())
        else {
            panic!("it is not sharded");
        };
        let request = Some(RequestKey { caller: 0, number, is_repeat, key: None });
        let envelope = Envelope { request, ..route.write(message).unwrap() };
        let stamp = shared.epochs.stamp(0);
        let call =
            Arrived { number, envelope, deadline: None, first_stamp: is_relayed.then_some(stamp) };
        let via = Via::Leader(shared.locator.locate(shard).unwrap().term);
        let head = Head { origin: Origin { stream: 0, path: 0 }, via, stamp };
        route.remotes.accept(head, route.target().aim(), vec![call], None);
    }
}
