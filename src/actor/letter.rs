//! A message of any type in a mailbox.

use std::any::type_name;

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
pub(super) type Letter<A> = SmallBox<dyn Contents<A>, S4>;

/// What a letter leaves with the actor that has opened it.
#[derive(Default)]
pub(super) struct Hand {
    pub(super) replies: Replies,
    /// For the message in hand, if it is one of the few that are timed.
    pub(super) timing: Option<Box<Timing>>,
}

/// Either `open` or `refuse` is called, once.
pub(super) trait Contents<A: Actor>: Send {
    /// Runs the handler, unless the sender has lost interest. Says whether it did.
    fn open(&mut self, actor: &mut A, ctx: &mut A::Context, hand: &mut Hand) -> bool;

    /// Tells the sender. If nobody listens, returns the message's type for a dead letter.
    fn refuse(&mut self, reason: &Reason) -> Option<&'static str>;

    fn message_type(&self) -> &'static str;
}

#[inline]
pub(super) fn seal<A: Actor>(contents: impl Contents<A> + 'static) -> Letter<A> {
    smallbox!(contents)
}

/// A letter that is timed, or traced, or both.
pub(super) struct Noted<A: Actor> {
    pub(super) letter: Letter<A>,
    pub(super) timing: Option<Box<Timing>>,
    pub(super) step: Option<Step>,
}

impl<A: Actor> Contents<A> for Noted<A> {
    fn open(&mut self, actor: &mut A, ctx: &mut A::Context, hand: &mut Hand) -> bool {
        hand.timing = self.timing.take();
        match self.step.take() {
            Some(step) => {
                step.span.record("message_type", self.letter.message_type());
                step.run(|| self.letter.open(actor, ctx, hand))
            }
            None => self.letter.open(actor, ctx, hand),
        }
    }

    fn refuse(&mut self, reason: &Reason) -> Option<&'static str> {
        self.letter.refuse(reason)
    }

    fn message_type(&self) -> &'static str {
        self.letter.message_type()
    }
}

pub(super) struct Told<M>(pub(super) Option<M>);

impl<A: Handler<M>, M: Message + Send + 'static> Contents<A> for Told<M> {
    fn open(&mut self, actor: &mut A, ctx: &mut A::Context, hand: &mut Hand) -> bool {
        self.0.take().map(|message| handle_tell(actor, ctx, &mut hand.replies, message)).is_some()
    }

    fn refuse(&mut self, _: &Reason) -> Option<&'static str> {
        Some(type_name::<M>())
    }

    fn message_type(&self) -> &'static str {
        type_name::<M>()
    }
}

pub(super) struct Carried<M, C>(
    pub(super) Option<C>,
    pub(super) std::marker::PhantomData<fn() -> M>,
);

impl<A, M, C> Contents<A> for Carried<M, C>
where
    A: Handler<M>,
    M: Message + Send + 'static,
    C: RemoteDelivery<M>,
{
    fn open(&mut self, actor: &mut A, ctx: &mut A::Context, hand: &mut Hand) -> bool {
        let Some(mut courier) = self.0.take() else { return false };
        let Some(message) = courier.take() else { return false };
        if courier.wants_reply() {
            handle_ask(actor, ctx, &mut hand.replies, message, move |outcome| {
                courier.finish(outcome)
            });
        } else {
            handle_tell(actor, ctx, &mut hand.replies, message);
        }
        true
    }

    fn refuse(&mut self, reason: &Reason) -> Option<&'static str> {
        if let Some(courier) = self.0.take() {
            courier.finish(Err(Failure::NotDelivered(reason.clone())));
        }
        None
    }

    fn message_type(&self) -> &'static str {
        type_name::<M>()
    }
}
