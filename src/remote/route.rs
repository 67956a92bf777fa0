//! What an address does when its target is not in a local mailbox.

use std::{any::Any, future::ready, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    BODY_BYTES_MAX, KEY_BYTES_MAX, Kind, Letter, Place, Remotes, Target,
    outbox::{Key, Outgoing, Sink},
    protocol::Codec,
    wire::CallId,
};
use crate::actor::{Exit, Failure, Reason, Route};

/// A sender that waits for room looks again this often, besides being notified.
const ROOM_RECHECK: Duration = Duration::from_millis(25);

/// Longer timeouts count as this, which keeps deadlines within the clock's range.
const TIMEOUT_MAX: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Clone)]
pub(super) struct RemoteRoute {
    remotes: Remotes,
    /// `None` if the actor's type has no protocol on this node; every call then fails.
    kind: Option<Arc<Kind>>,
    key: Key,
}

impl RemoteRoute {
    pub(super) fn new(remotes: Remotes, kind: Option<Arc<Kind>>, target: Target) -> Self {
        Self { remotes, kind, key: Key { target: Arc::new(target), may_relay: true } }
    }

    pub(super) fn target(&self) -> &Target {
        &self.key.target
    }

    fn write(&self, message: &dyn Any) -> Result<(Letter, &Codec), Reason> {
        let target = self.target();
        let unknown = |what: &str| Reason::Unknown(format!("{what}, so {target} cannot be called"));
        let kind = self
            .kind
            .as_ref()
            .ok_or_else(|| unknown("the actor's type has no protocol on this node"))?;
        let codec = kind.codecs.iter().find(|codec| codec.message == message.type_id());
        let codec =
            codec.ok_or_else(|| unknown("the protocol does not list this message's type"))?;
        let body = self.remotes.scope(|| (codec.encode)(message));
        let body = body.map_err(|error| Reason::Encoding(error.to_string()))?;
        match &target.place {
            _ if self.remotes.is_closed() => Err(Reason::Stopped),
            Place::Keyed(name) | Place::Named { name, .. } if name.len() > KEY_BYTES_MAX => {
                Err(Reason::TooLarge)
            }
            _ if body.len() > BODY_BYTES_MAX => Err(Reason::TooLarge),
            _ => Ok((Letter { name: codec.name.clone(), body }, codec)),
        }
    }

    fn deadline(&self, timeout: Option<Duration>) -> Instant {
        Instant::now()
            + timeout.unwrap_or(self.remotes.0.actors.config().ask_timeout).min(TIMEOUT_MAX)
    }

    async fn push(&self, mut call: Outgoing, deadline: Instant) -> Result<CallId, Reason> {
        loop {
            let full = match self.remotes.0.outbox.push(&self.remotes, &self.key, call) {
                Ok(id) => return Ok(id),
                Err(_) if self.remotes.is_closed() => return Err(Reason::Stopped),
                Err(_) if Instant::now() >= deadline => return Err(Reason::MailboxFull),
                Err(full) => *full,
            };
            let again = deadline.min(Instant::now() + ROOM_RECHECK);
            match full.room {
                Some(room) => drop(timeout_at(again, room.notified()).await),
                None => sleep_until(again).await,
            }
            call = full.call;
        }
    }
}

impl Route for RemoteRoute {
    fn try_tell(&self, message: &dyn Any) -> Result<(), Reason> {
        let call = Outgoing::new(self.write(message)?.0, None, Sink::Tell);
        let pushed = self.remotes.0.outbox.push(&self.remotes, &self.key, call);
        pushed.map(drop).map_err(|_| Reason::MailboxFull)
    }

    fn tell(&self, message: &dyn Any) -> BoxFuture<'static, Result<(), Reason>> {
        let (this, letter) = (self.clone(), self.write(message).map(|(letter, _)| letter));
        Box::pin(async move {
            this.push(Outgoing::new(letter?, None, Sink::Tell), this.deadline(None)).await.map(drop)
        })
    }

    fn ask(
        &self,
        message: &dyn Any,
        timeout: Option<Duration>,
    ) -> BoxFuture<'static, Result<Box<dyn Any + Send>, Failure>> {
        let (letter, decode) = match self.write(message) {
            Ok((letter, codec)) => (letter, codec.decode_reply),
            Err(reason) => return ready(Err(Failure::NotDelivered(reason))).boxed(),
        };
        let this = self.clone();
        Box::pin(async move {
            let (deadline, (sink, mut answer)) = (this.deadline(timeout), oneshot::channel());
            let call = Outgoing::new(letter, Some(deadline), Sink::Ask(sink));
            let id = this.push(call, deadline).await.map_err(Failure::NotDelivered)?;
            let mut waiting = Waiting { remotes: &this.remotes, id: Some(id) };
            let answer = match timeout_at(deadline, &mut answer).await {
                Ok(answer) => waiting.id.take().and(answer.ok()),
                Err(_) => waiting.abandon().map(Err).or_else(|| answer.try_recv().ok()),
            };
            let reply = answer.unwrap_or(Err(Failure::OutcomeUnknown(Reason::Stopped)))?;
            let decoded = this.remotes.scope(|| decode(&reply));
            decoded.map_err(|error| Failure::OutcomeUnknown(Reason::Encoding(error.to_string())))
        })
    }

    fn watch(&self) -> BoxFuture<'static, Exit> {
        self.remotes.clone().watch(self.key.target.clone()).boxed()
    }

    fn describe(&self) -> String {
        self.target().to_string()
    }
}

/// Frees an ask's place in the window when its caller goes away.
struct Waiting<'a> {
    remotes: &'a Remotes,
    id: Option<CallId>,
}

impl Waiting<'_> {
    fn abandon(&mut self) -> Option<Failure> {
        self.remotes.0.outbox.abandon(self.id.take()?)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.abandon();
    }
}
