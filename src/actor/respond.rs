//! Runs a handler, and gets the reply out of what it returns.
//!
//! actix gives every response a channel for that, which costs as much as the rest of an ask. For
//! the types whose `MessageResponse` is known only to send their value, the channel is left out.

use std::any::{Any, TypeId, type_name};

use actix::{AtomicResponse, Handler, Message, MessageResult, dev::MessageResponse};
use tokio::sync::oneshot;

use super::{
    AsyncResponse, Failure, Reason,
    replies::{Promise, Replies},
};

/// Nobody wants a tell's reply, but until there is one its work is not done. That needs watching
/// only if the response can hold a future, and does not make the context wait for it.
#[inline]
pub(super) fn handle_tell<A: Handler<M>, M: Message + 'static>(
    actor: &mut A,
    ctx: &mut A::Context,
    replies: &mut Replies,
    message: M,
) {
    let is_atomic = is::<A::Result, AtomicResponse<A, M::Result>>()
        || is::<A::Result, AsyncResponse<A, M::Result>>();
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
    let mut unless_panic = OnPanic(Some(finish), std::marker::PhantomData);
    let response = actor.handle(message, ctx);
    let finish = unless_panic.0.take().expect("only this takes it");
    match ready::<A, M>(response) {
        Ok(reply) => finish(Ok(reply)),
        Err(response) => {
            let (sender, reply) = oneshot::channel();
            let promise = Promise::new(reply, finish);
            response.handle(ctx, Some(sender));
            replies.expect(promise);
        }
    }
}

/// All of its branches but one are removed at compile time.
#[inline]
fn ready<A: Handler<M>, M: Message + 'static>(response: A::Result) -> Result<M::Result, A::Result> {
    let mut response = Some(response);
    let slot: &mut dyn Any = &mut response;
    let reply = if let Some(slot) = slot.downcast_mut::<Option<MessageResult<M>>>() {
        slot.take().map(|MessageResult(reply)| reply)
    } else if let Some(slot) = slot.downcast_mut::<Option<AsyncResponse<A, M::Result>>>() {
        slot.take_if(|it| it.is_ready()).and_then(AsyncResponse::into_reply)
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

struct OnPanic<R, F: FnOnce(Result<R, Failure>)>(Option<F>, std::marker::PhantomData<fn(R)>);

impl<R, F: FnOnce(Result<R, Failure>)> Drop for OnPanic<R, F> {
    #[inline]
    fn drop(&mut self) {
        if let Some(finish) = self.0.take() {
            finish(Err(Failure::OutcomeUnknown(Reason::Panicked)));
        }
    }
}
