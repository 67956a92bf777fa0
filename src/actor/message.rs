//! A message of any type, for an actor of any type, as it waits in a mailbox.
//!
//! Only the message knows both types, so one copy of the mailbox's code serves all actors.

use std::{any::type_name, marker::PhantomData};

use actix::{Handler, Message};
use smallbox::{SmallBox, smallbox, space::S4};

use super::{
    Failure, Reason, RemoteDelivery,
    any_actor::AnyActor,
    latency::Timing,
    replies::Replies,
    respond::{handle_ask, handle_tell},
};
use crate::trace::ActiveSpan;

/// Up to four words are stored inline, so most messages cost no allocation.
pub(super) type QueuedMessage = SmallBox<dyn AnyMessage, S4>;

/// What an actor still tracks of the messages whose handlers have returned.
#[derive(Default)]
pub(super) struct InFlight {
    pub(super) replies: Replies,
    /// For the latest message, if it is one of the few that are timed.
    pub(super) timing: Option<Box<Timing>>,
}

/// Either `handle` or `refuse` is called, once.
pub(super) trait AnyMessage: Send {
    /// Runs the handler, unless the sender has lost interest. Says whether it did.
    fn handle(&mut self, to: AnyActor<'_>, in_flight: &mut InFlight) -> bool;

    /// Tells the sender. If nobody listens, returns the message's type for a dead letter.
    fn refuse(&mut self, reason: &Reason) -> Option<&'static str>;

    fn message_type(&self) -> &'static str;
}

#[inline]
pub(super) fn erase(message: impl AnyMessage + 'static) -> QueuedMessage {
    smallbox!(message)
}

/// A message that is timed, or traced, or both.
pub(super) struct Instrumented {
    pub(super) queued: QueuedMessage,
    pub(super) timing: Option<Box<Timing>>,
    pub(super) step: Option<ActiveSpan>,
}

impl AnyMessage for Instrumented {
    fn handle(&mut self, to: AnyActor<'_>, in_flight: &mut InFlight) -> bool {
        in_flight.timing = self.timing.take();
        match self.step.take() {
            Some(step) => {
                step.span.record("message_type", self.queued.message_type());
                step.run(|| self.queued.handle(to, in_flight))
            }
            None => self.queued.handle(to, in_flight),
        }
    }

    fn refuse(&mut self, reason: &Reason) -> Option<&'static str> {
        self.queued.refuse(reason)
    }

    fn message_type(&self) -> &'static str {
        self.queued.message_type()
    }
}

pub(super) struct Tell<A, M> {
    message: Option<M>,
    actor: PhantomData<fn(A)>,
}

impl<A: Handler<M>, M: Message + Send + 'static> Tell<A, M> {
    #[inline]
    pub(super) fn queued(message: M) -> QueuedMessage {
        erase(Self { message: Some(message), actor: PhantomData })
    }
}

impl<A: Handler<M>, M: Message + Send + 'static> AnyMessage for Tell<A, M> {
    fn handle(&mut self, to: AnyActor<'_>, in_flight: &mut InFlight) -> bool {
        let Some(message) = self.message.take() else { return false };
        handle_tell::<A, M>(to, &mut in_flight.replies, message);
        true
    }

    fn refuse(&mut self, _: &Reason) -> Option<&'static str> {
        Some(type_name::<M>())
    }

    fn message_type(&self) -> &'static str {
        type_name::<M>()
    }
}

/// A tell or an ask from another node.
pub(super) struct RemoteCall<A, M, C> {
    pub(super) delivery: Option<C>,
    pub(super) types: PhantomData<fn(A, M)>,
}

impl<A, M, C> AnyMessage for RemoteCall<A, M, C>
where
    A: Handler<M>,
    M: Message + Send + 'static,
    C: RemoteDelivery<M>,
{
    fn handle(&mut self, to: AnyActor<'_>, in_flight: &mut InFlight) -> bool {
        let Some(mut delivery) = self.delivery.take() else { return false };
        let Some(message) = delivery.take() else { return false };
        if delivery.wants_reply() {
            let finish = move |outcome| delivery.finish(outcome);
            handle_ask::<A, M>(to, &mut in_flight.replies, message, finish);
        } else {
            handle_tell::<A, M>(to, &mut in_flight.replies, message);
        }
        true
    }

    fn refuse(&mut self, reason: &Reason) -> Option<&'static str> {
        if let Some(delivery) = self.delivery.take() {
            delivery.finish(Err(Failure::NotDelivered(reason.clone())));
        }
        None
    }

    fn message_type(&self) -> &'static str {
        type_name::<M>()
    }
}
