//! Runs a handler, and gets the reply out of what it returns.
//!
//! actix gives every response a channel for that, which costs as much as the rest of an ask. For
//! the types whose `MessageResponse` is known only to send their value, the channel is left out.

use std::{
    any::{Any, TypeId, type_name},
    fmt,
    marker::PhantomData,
};

use actix::{
    Actor, AtomicResponse, Context, Handler, Message, MessageResult, ResponseActFuture,
    dev::{MessageResponse, OneshotSender},
};
use tokio::sync::oneshot;

use super::{
    Failure, Reason,
    any_actor::AnyActor,
    replies::{PendingReply, Replies},
};

/// What an [`Async`](super::Async) gives actix for a message: the reply, or the handler to wait for.
#[doc(hidden)]
pub struct AsyncResponse<A, R>(pub(super) Result<R, ResponseActFuture<A, R>>);

impl<A: Actor<Context = Context<A>>, M: Message> MessageResponse<A, M>
    for AsyncResponse<A, M::Result>
{
    #[inline]
    fn handle(self, ctx: &mut Context<A>, sender: Option<OneshotSender<M::Result>>) {
        match self.0 {
            Ok(reply) => drop(sender.map(|sender| sender.send(reply))),
            Err(rest) => MessageResponse::<A, M>::handle(AtomicResponse::new(rest), ctx, sender),
        }
    }
}

impl<A, R> fmt::Debug for AsyncResponse<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncResponse").field("is_ready", &self.0.is_ok()).finish()
    }
}

/// Nobody wants a tell's reply, but until there is one its work is not done. That needs watching
/// only if the response can hold a future, and does not make the context wait for it.
#[inline]
pub(super) fn handle_tell<A: Handler<M>, M: Message + 'static>(
    to: AnyActor<'_>,
    replies: &mut Replies,
    message: M,
) {
    let is_atomic = is::<A::Result, AtomicResponse<A, M::Result>>()
        || is::<A::Result, AsyncResponse<A, M::Result>>();
    if std::mem::needs_drop::<A::Result>() && !is_atomic {
        handle_ask::<A, M>(to, replies, message, drop);
    } else {
        let (actor, ctx) = to.downcast::<A>();
        actor.handle(message, ctx).handle(ctx, None);
    }
}

#[inline]
pub(super) fn handle_ask<A: Handler<M>, M: Message + 'static>(
    to: AnyActor<'_>,
    replies: &mut Replies,
    message: M,
    finish: impl FnOnce(Result<M::Result, Failure>) + 'static,
) {
    let (actor, ctx) = to.downcast::<A>();
    let mut unless_panic = OnPanic { finish: Some(finish), reply: PhantomData };
    let response = actor.handle(message, ctx);
    let finish = unless_panic.finish.take().expect("only this takes it");
    match ready::<A, M>(response) {
        Ok(reply) => finish(Ok(reply)),
        Err(response) => {
            let (sender, reply) = oneshot::channel();
            let pending = PendingReply::new(reply, finish);
            response.handle(ctx, Some(sender));
            replies.expect(pending);
        }
    }
}

/// The reply, if the response is known to be nothing else. The compiler keeps only one branch.
#[inline]
fn ready<A: Handler<M>, M: Message + 'static>(response: A::Result) -> Result<M::Result, A::Result> {
    let mut response = Some(response);
    let slot: &mut dyn Any = &mut response;
    let reply = if let Some(slot) = slot.downcast_mut::<Option<MessageResult<M>>>() {
        slot.take().map(|MessageResult(reply)| reply)
    } else if let Some(slot) = slot.downcast_mut::<Option<AsyncResponse<A, M::Result>>>() {
        slot.take_if(|it| it.0.is_ok()).and_then(|it| it.0.ok())
    } else {
        let slot = slot.downcast_mut::<Option<M::Result>>();
        slot.filter(|_| is_plain::<M::Result>()).and_then(Option::take)
    };
    reply.ok_or_else(|| response.expect("it is taken only for a reply"))
}

/// Whether actix itself makes `T` a response of its own type, so that no user's code can. A name
/// that changes with the compiler only costs the channel.
#[inline]
fn is_plain<T: 'static>() -> bool {
    macro_rules! is_one_of {
        ($($known:ty),*) => { $(is::<T, $known>())||* };
    }
    let name = type_name::<T>();
    is_one_of!((), bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64, String)
        || name.starts_with("core::result::Result<")
        || name.starts_with("core::option::Option<")
        || name.starts_with("alloc::vec::Vec<")
}

#[inline]
fn is<T: 'static, U: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<U>()
}

/// Fails the call if its handler panics.
struct OnPanic<R, F: FnOnce(Result<R, Failure>)> {
    finish: Option<F>,
    reply: PhantomData<fn(R)>,
}

impl<R, F: FnOnce(Result<R, Failure>)> Drop for OnPanic<R, F> {
    #[inline]
    fn drop(&mut self) {
        if let Some(finish) = self.finish.take() {
            finish(Err(Failure::OutcomeUnknown(Reason::Panicked)));
        }
    }
}
