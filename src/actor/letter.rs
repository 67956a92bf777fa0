//! A message of any type in a mailbox.

use std::any::{TypeId, type_name};

use actix::{Actor, AtomicResponse, Handler, Message, dev::MessageResponse};
use smallbox::{SmallBox, smallbox, space::S4};
use tokio::{sync::oneshot, time::Instant};

use super::{
    Courier, Failure, Reason,
    replies::{Promise, Replies},
};

/// Up to four words are stored inline, so most messages cost no allocation.
pub(super) type Letter<A> = SmallBox<dyn Contents<A>, S4>;

/// Either `open` or `refuse` is called, once.
pub(super) trait Contents<A: Actor>: Send {
    /// Runs the handler, unless the sender has lost interest. Says whether it did.
    fn open(&mut self, actor: &mut A, ctx: &mut A::Context, replies: &mut Replies) -> bool;

    /// Tells the sender. If nobody listens, returns the message's type for a dead letter.
    fn refuse(&mut self, reason: &Reason) -> Option<&'static str>;

    fn message_type(&self) -> &'static str;

    /// When it was sent, if it is one of the few that are timed.
    fn sent(&self) -> Option<Instant> {
        None
    }
}

#[inline]
pub(super) fn seal<A: Actor>(contents: impl Contents<A> + 'static) -> Letter<A> {
    smallbox!(contents)
}

#[cold]
pub(super) fn timed<A: Actor>(letter: Letter<A>) -> Letter<A> {
    seal(Timed(letter, Instant::now()))
}

struct Timed<A: Actor>(Letter<A>, Instant);

impl<A: Actor> Contents<A> for Timed<A> {
    fn open(&mut self, actor: &mut A, ctx: &mut A::Context, replies: &mut Replies) -> bool {
        self.0.open(actor, ctx, replies)
    }

    fn refuse(&mut self, reason: &Reason) -> Option<&'static str> {
        self.0.refuse(reason)
    }

    fn message_type(&self) -> &'static str {
        self.0.message_type()
    }

    fn sent(&self) -> Option<Instant> {
        Some(self.1)
    }
}

pub(super) struct Told<M>(pub(super) Option<M>);

impl<A: Handler<M>, M: Message + Send + 'static> Contents<A> for Told<M> {
    fn open(&mut self, actor: &mut A, ctx: &mut A::Context, replies: &mut Replies) -> bool {
        self.0.take().map(|message| handle_tell(actor, ctx, replies, message)).is_some()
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
    C: Courier<M>,
{
    fn open(&mut self, actor: &mut A, ctx: &mut A::Context, replies: &mut Replies) -> bool {
        let Some(mut courier) = self.0.take() else { return false };
        let Some(message) = courier.take() else { return false };
        if courier.wants_reply() {
            handle_ask(actor, ctx, replies, message, move |outcome| courier.finish(outcome));
        } else {
            handle_tell(actor, ctx, replies, message);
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

/// Nobody wants a tell's reply, but until there is one its work is not done. That needs watching
/// only if the response can hold a future, and does not make the context wait for it.
#[inline]
fn handle_tell<A: Handler<M>, M: Message + 'static>(
    actor: &mut A,
    ctx: &mut A::Context,
    replies: &mut Replies,
    message: M,
) {
    let is_atomic = TypeId::of::<A::Result>() == TypeId::of::<AtomicResponse<A, M::Result>>();
    if std::mem::needs_drop::<A::Result>() && !is_atomic {
        handle_ask(actor, ctx, replies, message, drop);
    } else {
        actor.handle(message, ctx).handle(ctx, None);
    }
}

#[inline]
pub(super) fn handle_ask<A: Handler<M>, M: Message + 'static>(
    actor: &mut A,
    ctx: &mut A::Context,
    replies: &mut Replies,
    message: M,
    finish: impl FnOnce(Result<M::Result, Failure>) + 'static,
) {
    let (sender, reply) = oneshot::channel();
    let promise = Promise::new(reply, finish);
    actor.handle(message, ctx).handle(ctx, Some(sender));
    replies.expect(promise);
}
