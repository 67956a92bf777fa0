//! A message of any type in a mailbox.

use std::{any::type_name, marker::PhantomData};

use actix::{Actor, Handler, Message};
use smallbox::{SmallBox, smallbox, space::S4};

use super::{
    Failure, Reason, RemoteDelivery,
    latency::Timing,
    replies::Replies,
    respond::{handle_ask, handle_tell},
};
use crate::trace::Step;

/// Up to four words are stored inline, so most messages cost no allocation.
pub(super) type QueuedMessage<A> = SmallBox<dyn AnyMessage<A>, S4>;

/// What an actor still tracks of the messages whose handlers have returned.
#[derive(Default)]
pub(super) struct InFlight {
    pub(super) replies: Replies,
    /// For the latest message, if it is one of the few that are timed.
    pub(super) timing: Option<Box<Timing>>,
}

/// Either `handle` or `refuse` is called, once.
pub(super) trait AnyMessage<A: Actor>: Send {
    /// Runs the handler, unless the sender has lost interest. Says whether it did.
    fn handle(&mut self, actor: &mut A, ctx: &mut A::Context, in_flight: &mut InFlight) -> bool;

    /// Tells the sender. If nobody listens, returns the message's type for a dead letter.
    fn refuse(&mut self, reason: &Reason) -> Option<&'static str>;

    fn message_type(&self) -> &'static str;
}

#[inline]
pub(super) fn erase<A: Actor>(message: impl AnyMessage<A> + 'static) -> QueuedMessage<A> {
    smallbox!(message)
}

/// A message that is timed, or traced, or both.
pub(super) struct Instrumented<A: Actor> {
    pub(super) queued: QueuedMessage<A>,
    pub(super) timing: Option<Box<Timing>>,
    pub(super) step: Option<Step>,
}

impl<A: Actor> AnyMessage<A> for Instrumented<A> {
    fn handle(&mut self, actor: &mut A, ctx: &mut A::Context, in_flight: &mut InFlight) -> bool {
        in_flight.timing = self.timing.take();
        match self.step.take() {
            Some(step) => {
                step.span.record("message_type", self.queued.message_type());
                step.run(|| self.queued.handle(actor, ctx, in_flight))
            }
            None => self.queued.handle(actor, ctx, in_flight),
        }
    }

    fn refuse(&mut self, reason: &Reason) -> Option<&'static str> {
        self.queued.refuse(reason)
    }

    fn message_type(&self) -> &'static str {
        self.queued.message_type()
    }
}

pub(super) struct Tell<M>(pub(super) Option<M>);

impl<A: Handler<M>, M: Message + Send + 'static> AnyMessage<A> for Tell<M> {
    fn handle(&mut self, actor: &mut A, ctx: &mut A::Context, in_flight: &mut InFlight) -> bool {
        self.0
            .take()
            .map(|message| handle_tell(actor, ctx, &mut in_flight.replies, message))
            .is_some()
    }

    fn refuse(&mut self, _: &Reason) -> Option<&'static str> {
        Some(type_name::<M>())
    }

    fn message_type(&self) -> &'static str {
        type_name::<M>()
    }
}

/// A tell or an ask from another node.
pub(super) struct RemoteCall<M, C> {
    delivery: Option<C>,
    message: PhantomData<fn() -> M>,
}

impl<M, C> RemoteCall<M, C> {
    pub(super) fn new(delivery: C) -> Self {
        Self { delivery: Some(delivery), message: PhantomData }
    }
}

impl<A, M, C> AnyMessage<A> for RemoteCall<M, C>
where
    A: Handler<M>,
    M: Message + Send + 'static,
    C: RemoteDelivery<M>,
{
    fn handle(&mut self, actor: &mut A, ctx: &mut A::Context, in_flight: &mut InFlight) -> bool {
        let Some(mut delivery) = self.delivery.take() else { return false };
        let Some(message) = delivery.take() else { return false };
        if delivery.wants_reply() {
            handle_ask(actor, ctx, &mut in_flight.replies, message, move |outcome| {
                delivery.finish(outcome)
            });
        } else {
            handle_tell(actor, ctx, &mut in_flight.replies, message);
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
