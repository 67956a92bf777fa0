//! A local ask. The message waits in a slot that both sides share, so that a caller who runs out
//! of time can take it back and know that it never ran.

use std::{
    any::type_name,
    future::poll_fn,
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use actix::{Handler, Message};
use tokio::time::Instant;

use super::{
    CallError, Failure, Reason,
    any_actor::AnyActor,
    cell::Cell,
    message::{AnyMessage, InFlight, erase},
    respond::handle_ask,
    spin_lock::SpinLock,
    wait::within,
};

pub(super) async fn ask<A, M>(
    cell: &Arc<Cell>,
    message: M,
    mut timeout: Duration,
) -> Result<M::Result, CallError<M>>
where
    A: Handler<M>,
    M: Message<Result: Send> + Send + 'static,
{
    let exchange = Exchange { message: Some(message), outcome: None, caller: None };
    let slot = Arc::new(ReplySlot(SpinLock::new(exchange)));
    let mut make = || erase(Ask::<A, M> { slot: Some(Arc::clone(&slot)), actor: PhantomData });
    if cell.try_post((), 0, |()| make()).is_err() {
        let began = Instant::now();
        if let Err(reason) = Box::pin(cell.post_or_wait(timeout, &mut make)).await {
            return slot.give_up(reason);
        }
        timeout = timeout.saturating_sub(began.elapsed());
    }
    let outcome = within(timeout, cell.control.is_nearby(), poll_fn(|cx| slot.poll(cx))).await;
    outcome.unwrap_or_else(|| slot.give_up(Reason::Timeout))
}

struct ReplySlot<M: Message>(SpinLock<Exchange<M>>);

struct Exchange<M: Message> {
    /// Whoever takes it decides whether the handler runs.
    message: Option<M>,
    outcome: Option<Result<M::Result, Reason>>,
    caller: Option<Waker>,
}

impl<M: Message> ReplySlot<M> {
    fn poll(&self, cx: &Context<'_>) -> Poll<Result<M::Result, CallError<M>>> {
        let mut exchange = self.0.lock();
        match exchange.outcome.take() {
            Some(outcome) => Poll::Ready(outcome.map_err(|reason| exchange.error(reason))),
            None => {
                exchange.caller = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    fn give_up(&self, reason: Reason) -> Result<M::Result, CallError<M>> {
        let mut exchange = self.0.lock();
        exchange.outcome.take().unwrap_or(Err(reason)).map_err(|reason| exchange.error(reason))
    }

    fn finish(&self, outcome: Result<M::Result, Reason>) {
        let mut exchange = self.0.lock();
        exchange.outcome = Some(outcome);
        let caller = exchange.caller.take();
        drop(exchange);
        if let Some(caller) = caller {
            caller.wake();
        }
    }
}

impl<M: Message> Exchange<M> {
    fn error(&mut self, reason: Reason) -> CallError<M> {
        match self.message.take() {
            Some(message) => CallError::NotDelivered(message, reason),
            None => CallError::OutcomeUnknown(reason),
        }
    }
}

struct Ask<A, M: Message> {
    slot: Option<Arc<ReplySlot<M>>>,
    actor: PhantomData<fn(A)>,
}

impl<A, M> AnyMessage for Ask<A, M>
where
    A: Handler<M>,
    M: Message<Result: Send> + Send + 'static,
{
    fn handle(&mut self, to: AnyActor<'_>, in_flight: &mut InFlight) -> bool {
        // As in actix, an ask whose future was dropped is skipped.
        let Some(slot) = self.slot.take().filter(|slot| Arc::strong_count(slot) > 1) else {
            return false;
        };
        let Some(message) = slot.0.lock().message.take() else { return false };
        handle_ask::<A, M>(to, &mut in_flight.replies, message, move |outcome| {
            slot.finish(outcome.map_err(Failure::into_reason));
        });
        true
    }

    fn refuse(&mut self, reason: &Reason) -> Option<&'static str> {
        if let Some(slot) = self.slot.take() {
            slot.finish(Err(reason.clone()));
        }
        None
    }

    fn message_type(&self) -> &'static str {
        type_name::<M>()
    }
}
