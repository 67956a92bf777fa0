//! A call between its admission and its reply. However it is dropped, its caller is answered.

use actix::{Actor, Context, Handler, Message};
use bytes::Bytes;

use crate::{
    actor::{Address, Failure, Reason, RemoteDelivery},
    remote::{Envelope, Responder},
    shard::Lease,
};

/// A call that waits for its service. Dropping it tells the caller that it was not delivered, or
/// redirects it if the lease is over.
pub(crate) struct QueuedCall {
    pub(crate) envelope: Envelope,
    pub(crate) responder: Option<Responder>,
}

impl QueuedCall {
    pub(crate) fn new(envelope: &Envelope, responder: Responder) -> Self {
        Self { envelope: envelope.clone(), responder: Some(responder) }
    }
}

impl Drop for QueuedCall {
    fn drop(&mut self) {
        if let Some(responder) = self.responder.take() {
            responder.refuse(Reason::Stopped);
        }
    }
}

/// A call that has run, and whose reply comes later. If the lease ends first, the
/// caller asks the next leader.
pub(crate) struct DeferredReply {
    responder: Option<Responder>,
    lease: Lease,
}

impl DeferredReply {
    pub(super) fn new(responder: Responder, lease: Lease) -> Self {
        Self { responder: Some(responder), lease }
    }

    /// For a reply that rests only on what has committed.
    pub(crate) fn reply(self, reply: Result<Bytes, Failure>) {
        match reply {
            // What was read under a lease that has ended may have been replaced or deleted.
            _ if !self.lease.is_held() => {}
            Ok(reply) => self.into_responder().reply(reply),
            Err(failure) => self.into_responder().fail(failure),
        }
    }

    pub(super) fn into_responder(mut self) -> Responder {
        self.responder.take().expect("it is taken once")
    }
}

impl Drop for DeferredReply {
    fn drop(&mut self) {
        if let Some(responder) = self.responder.take().filter(|_| !self.lease.is_held()) {
            responder.ask_again();
        }
    }
}

/// Puts a message that answers for itself into a mailbox, under the bound for remote senders. If
/// there is no room, it gives the message back.
pub(crate) fn deliver_to<A, M>(actor: &Address<A>, message: M) -> Result<(), (M, Reason)>
where
    A: Actor<Context = Context<A>> + Handler<M>,
    M: Message<Result = ()> + Send + 'static,
{
    let delivered = actor.deliver(NoReply(Some(message)));
    delivered.map_err(|(NoReply(message), reason)| (message.expect("it was not taken"), reason))
}

struct NoReply<M>(Option<M>);

impl<M: Message + Send + 'static> RemoteDelivery<M> for NoReply<M> {
    fn wants_reply(&self) -> bool {
        false
    }

    fn take(&mut self) -> Option<M> {
        self.0.take()
    }

    fn finish(self, _: Result<M::Result, Failure>) {}
}
