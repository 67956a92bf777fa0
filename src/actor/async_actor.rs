//! Actors whose handlers are `async fn`s with `&mut self`.
//!
//! The adapter moves the state into the handler's future, makes its context wait if that future
//! does, and takes the state back when it ends.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{self, Poll},
    time::Duration,
};

use actix::{
    Actor, ActorContext, ActorFuture, ActorFutureExt, AsyncContext, Context, Handler, Message,
    ResponseActFuture, Running, dev::MessageResponse, fut::wrap_future,
};
use futures_util::{
    Stream, StreamExt,
    stream::{self, AbortHandle},
};
use tokio::time::{Instant, sleep_until};

use super::{Address, AsyncResponse, current, wait::deadline};
use crate::trace;

/// An actor with asynchronous hooks. It runs inside an [`Async`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an async actor",
    note = "write `impl AsyncActor for {Self} {{}}`; an actix actor needs no `Async<..>` around it"
)]
pub trait AsyncActor: Sized + 'static {
    /// Runs before the first message, and after each restart.
    fn started(&mut self, ctx: &mut Ctx<Self>) -> impl Future<Output = ()> {
        let _ = ctx;
        async {}
    }

    /// Runs after the last message, but not after a panic or a kill.
    fn stopped(&mut self, ctx: &mut Ctx<Self>) -> impl Future<Output = ()> {
        let _ = ctx;
        async {}
    }
}

/// Handles messages of type `M`. The actor takes no other message and no timer until it returns.
#[diagnostic::on_unimplemented(
    message = "the async actor `{Self}` does not handle the message `{M}`",
    note = "write `impl AsyncHandler<{M}> for {Self}`"
)]
pub trait AsyncHandler<M: Message>: AsyncActor {
    /// Its result is the reply.
    fn handle(&mut self, message: M, ctx: &mut Ctx<Self>) -> impl Future<Output = M::Result>;
}

/// Makes an [`AsyncActor`] an actix actor.
pub struct Async<T: AsyncActor> {
    /// `None` while a handler or a hook has it.
    lent: Option<Box<Lent<T>>>,
    /// It was told to stop while a handler had the state.
    must_stop: bool,
    has_stopped: bool,
}

/// What moves into the future of a handler or a hook, and comes back with its output.
struct Lent<T: AsyncActor> {
    state: T,
    ctx: Ctx<T>,
}

impl<T: AsyncActor> Async<T> {
    /// Wraps the actor's state.
    pub fn new(state: T) -> Self {
        let ctx = Ctx { timers: Vec::new(), must_stop: false };
        Self { lent: Some(Box::new(Lent { state, ctx })), must_stop: false, has_stopped: false }
    }

    /// `None` while a handler or a hook runs.
    pub(crate) fn state_mut(&mut self) -> Option<&mut T> {
        self.lent.as_mut().map(|lent| &mut lent.state)
    }

    fn lend(&mut self) -> Box<Lent<T>> {
        self.lent.take().expect("a context that waits runs no handler")
    }

    #[inline]
    fn take_back(&mut self, mut lent: Box<Lent<T>>, ctx: &mut Context<Self>) {
        for timer in lent.ctx.timers.drain(..) {
            ctx.spawn(timer);
        }
        if lent.ctx.must_stop || self.must_stop {
            ctx.stop();
        }
        self.lent = Some(lent);
    }

    fn when_done<R, F: Future<Output = (Box<Lent<T>>, R)>>(
        future: F,
    ) -> impl ActorFuture<Self, Output = R> {
        wrap_future(future).map(|(lent, output), this: &mut Self, ctx| {
            this.take_back(lent, ctx);
            output
        })
    }
}

impl<T: AsyncActor> Actor for Async<T> {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let mut lent = self.lend();
        ctx.wait(Self::when_done(async move {
            lent.state.started(&mut lent.ctx).await;
            (lent, ())
        }));
    }

    /// actix's stop hooks cannot wait, so the stop is put off until ours has run.
    fn stopping(&mut self, ctx: &mut Context<Self>) -> Running {
        self.must_stop = true;
        if self.lent.is_none() {
            return Running::Continue;
        }
        if std::mem::replace(&mut self.has_stopped, true) {
            return Running::Stop;
        }
        let mut lent = self.lend();
        ctx.wait(Self::when_done(async move {
            lent.state.stopped(&mut lent.ctx).await;
            (lent, ())
        }));
        Running::Continue
    }
}

impl<T: AsyncHandler<M>, M: Message + 'static> Handler<M> for Async<T> {
    type Result = AsyncResponse<Self, M::Result>;

    /// Most handlers end without waiting, and then the context need not wait either.
    fn handle(&mut self, message: M, ctx: &mut Context<Self>) -> Self::Result {
        let mut lent = self.lend();
        let mut handling = Box::pin(async move {
            let reply = lent.state.handle(message, &mut lent.ctx).await;
            (lent, reply)
        });
        let mut is_polled = match current::poll_in_turn(|cx| handling.as_mut().poll(cx)) {
            Some(Poll::Ready((lent, reply))) => {
                self.take_back(lent, ctx);
                return AsyncResponse(Ok(reply));
            }
            first => first.is_some(),
        };
        // A second poll at once would cancel the handler's wish to yield.
        let rest = poll_fn(move |cx| match std::mem::take(&mut is_polled) {
            true => Poll::Pending,
            false => handling.as_mut().poll(cx),
        });
        AsyncResponse(Err(Box::pin(Self::when_done(trace::carry(rest)))))
    }
}

impl<T: AsyncActor> fmt::Debug for Async<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Async<{}>", std::any::type_name::<T>())
    }
}

/// What an [`AsyncActor`] can do to itself.
pub struct Ctx<T: AsyncActor> {
    timers: Vec<ResponseActFuture<Async<T>, ()>>,
    must_stop: bool,
}

impl<T: AsyncActor> Ctx<T> {
    /// The actor's own address; for a worker, its pool's.
    ///
    /// # Panics
    /// If the actor was started by actix itself, which gives it no such address.
    pub fn address(&self) -> Address<Async<T>> {
        let cell = current::cell::<Async<T>>();
        Address::local(cell.expect("only `Actors` gives an actor an `Address`"))
    }

    /// Stops the actor when this handler returns.
    pub fn stop(&mut self) {
        self.must_stop = true;
    }

    /// Handles `message` after `delay`, whatever waits in the mailbox. Timers end with the
    /// instance that set them.
    pub fn after<M: Message + 'static>(&mut self, delay: Duration, message: M) -> Timer
    where
        T: AsyncHandler<M>,
    {
        let due = deadline(Instant::now(), delay);
        self.start_timer(stream::once(async move {
            sleep_until(due).await;
            message
        }))
    }

    /// Handles a message from `make` once in every `period`, which is at least a millisecond.
    /// Ticks that the actor was too busy for are skipped.
    pub fn every<M: Message + 'static>(
        &mut self,
        period: Duration,
        mut make: impl FnMut() -> M + 'static,
    ) -> Timer
    where
        T: AsyncHandler<M>,
    {
        let period = period.max(Duration::from_millis(1));
        let ticks = stream::unfold(deadline(Instant::now(), period), move |due| async move {
            sleep_until(due).await;
            let next = deadline(due, period);
            let now = Instant::now();
            Some(((), if next > now { next } else { deadline(now, period) }))
        });
        self.start_timer(ticks.map(move |()| make()))
    }

    fn start_timer<M: Message + 'static>(
        &mut self,
        messages: impl Stream<Item = M> + 'static,
    ) -> Timer
    where
        T: AsyncHandler<M>,
    {
        let (messages, handle) = stream::abortable(messages);
        self.timers.push(Box::pin(TimerFuture(Box::pin(messages))));
        Timer(handle)
    }
}

impl<T: AsyncActor> fmt::Debug for Ctx<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ctx").finish_non_exhaustive()
    }
}

/// A timer of an [`AsyncActor`]. Dropping the handle leaves it running.
#[derive(Debug, Clone)]
pub struct Timer(AbortHandle);

impl Timer {
    /// From now on its messages are not handled, even if one is due.
    pub fn cancel(&self) {
        self.0.abort();
    }
}

/// Hands each of a timer's messages to the actor's handler.
struct TimerFuture<M>(Pin<Box<dyn Stream<Item = M>>>);

impl<T: AsyncHandler<M>, M: Message + 'static> ActorFuture<Async<T>> for TimerFuture<M> {
    type Output = ();

    fn poll(
        mut self: Pin<&mut Self>,
        actor: &mut Async<T>,
        ctx: &mut Context<Async<T>>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        // actix polls it again when the wait is over.
        while !ctx.waiting() {
            let Some(message) = task::ready!(self.0.poll_next_unpin(cx)) else {
                return Poll::Ready(());
            };
            MessageResponse::<_, M>::handle(actor.handle(message, ctx), ctx, None);
        }
        Poll::Pending
    }
}
