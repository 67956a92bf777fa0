//! The one address type, for local, pooled, remote and sharded actors.

use std::{
    any::type_name,
    fmt,
    future::poll_fn,
    marker::PhantomData,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use actix::{
    Actor, Context, Handler, Message,
    dev::{MessageResponse, OneshotSender},
};
use tokio::task::coop;

use super::{
    CallError, Exit, Reason, RemoteDelivery, Route, StopRequest, ask,
    cell::Cell,
    current,
    message::{RemoteCall, Tell, erase},
    signals,
};

/// Remote senders have a window each. This bounds their sum, however many there are, at 64 full ones.
const DELIVERY_SLACK: usize = 262_144;

/// Where to send messages for an actor. It stays valid while the actor is restarted.
///
/// Dropping every address does not stop an actor; [`stop`](Self::stop) does.
pub struct Address<A: Actor> {
    target: Target,
    actor: PhantomData<fn(A) -> A>,
}

#[derive(Clone)]
enum Target {
    Local(Arc<Cell>),
    Routed(Arc<dyn Route>),
}

impl Target {
    fn watch(&self) -> impl Future<Output = Exit> + Send + use<> {
        let watched = match self {
            Self::Local(cell) => Ok(Arc::clone(&cell.control)),
            Self::Routed(route) => Err(route.watch()),
        };
        async move {
            match watched {
                Ok(control) => control.ended().await,
                Err(remote) => remote.await,
            }
        }
    }
}

impl<A: Actor<Context = Context<A>>> Address<A> {
    /// The address of the actor whose handler or hook is running; for a worker, its pool's.
    /// `None` if the actor was started by actix itself.
    pub fn of(_ctx: &Context<A>) -> Option<Self> {
        current::cell::<A>().map(Self::local)
    }
}

impl<A: Actor> Address<A> {
    /// Sends a message without waiting for its handler. If the mailbox is full, waits for room,
    /// for at most [`ask_timeout`](super::Config::ask_timeout).
    ///
    /// # Errors
    /// Hands the message back if it could not be queued.
    pub async fn tell<M>(&self, message: M) -> Result<(), CallError<M>>
    where
        A: Handler<M>,
        M: Message + Send + 'static,
    {
        let cell = match &self.target {
            Target::Local(cell) => cell,
            Target::Routed(route) => {
                // A sender that always finds room would never yield.
                coop::consume_budget().await;
                let told = route.tell(&message);
                return told.await.map_err(|reason| CallError::NotDelivered(message, reason));
            }
        };
        let mut unsent = {
            // A sender whose receiver keeps up would never yield. It spends tokio's budget once
            // for each batch.
            let budget = poll_fn(coop::poll_proceed).await;
            match cell.try_post(message, 0, Tell::<A, M>::queued) {
                Ok(signalled) => {
                    if signalled {
                        budget.made_progress();
                    }
                    return Ok(());
                }
                Err((message, _)) => Some(message),
            }
        };
        let mut take = || unsent.take().expect("a message is either queued or handed back");
        let mut make = || Tell::<A, M>::queued(take());
        // Boxed, so that its timer does not weigh on every tell.
        let posted = Box::pin(cell.post_or_wait(cell.system.config.ask_timeout, &mut make)).await;
        posted.map_err(|reason| cell.undelivered(take(), reason))
    }

    /// Sends a message if there is room now.
    ///
    /// # Errors
    /// Hands the message back if it could not be queued.
    #[inline]
    pub fn try_tell<M>(&self, message: M) -> Result<(), CallError<M>>
    where
        A: Handler<M>,
        M: Message + Send + 'static,
    {
        match &self.target {
            Target::Local(cell) => cell
                .try_post(message, 0, Tell::<A, M>::queued)
                .map(drop)
                .map_err(|(message, reason)| cell.undelivered(message, reason)),
            Target::Routed(route) => {
                route.try_tell(&message).map_err(|reason| CallError::NotDelivered(message, reason))
            }
        }
    }

    /// Sends a message and waits for the reply, for at most
    /// [`ask_timeout`](super::Config::ask_timeout). Nothing is sent until the future is polled.
    ///
    /// # Errors
    /// Says whether the handler may have run.
    pub fn ask<M>(
        &self,
        message: M,
    ) -> impl Future<Output = Result<M::Result, CallError<M>>> + Send + use<A, M>
    where
        A: Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        self.clone().call(message, None)
    }

    /// Like [`ask`](Self::ask), with a timeout of its own.
    ///
    /// # Errors
    /// Says whether the handler may have run.
    pub fn ask_within<M>(
        &self,
        message: M,
        timeout: Duration,
    ) -> impl Future<Output = Result<M::Result, CallError<M>>> + Send + use<A, M>
    where
        A: Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        self.clone().call(message, Some(timeout))
    }

    /// Resolves when the actor has ended for good, at once if it already has. A restart is no end.
    pub fn watch(&self) -> impl Future<Output = Exit> + Send + use<A> {
        self.target.watch()
    }

    /// Ends the actor, whatever its [`Restart`](super::Restart) policy: the handler in progress
    /// finishes, the stop hooks run, and what is still queued is not delivered.
    ///
    /// Returns `false`, and does nothing, for a remote or sharded actor.
    pub fn stop(&self) -> bool {
        self.request(StopRequest::Stop)
    }

    /// Stops the running instance, with its hooks, and starts a new one on the same mailbox. It
    /// does not count as a failure.
    ///
    /// Returns `false`, and does nothing, for a remote or sharded actor.
    pub fn restart(&self) -> bool {
        self.request(StopRequest::Restart)
    }

    /// The messages that wait in the mailbox; `None` for a remote or sharded actor.
    pub fn mailbox_depth(&self) -> Option<usize> {
        self.cell().map(|cell| cell.mailbox.depth())
    }

    /// An ask. Without a `timeout` it has the node's.
    pub(crate) async fn call<M>(
        self,
        message: M,
        timeout: Option<Duration>,
    ) -> Result<M::Result, CallError<M>>
    where
        A: Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        match &self.target {
            Target::Local(cell) => {
                let timeout = timeout.unwrap_or(cell.system.config.ask_timeout);
                ask::ask::<A, M>(cell, message, timeout).await
            }
            Target::Routed(route) => {
                let asked = route.ask(&message, timeout);
                let reply = asked.await.map_err(|failure| failure.with_message(message))?;
                reply.downcast().map(|reply| *reply).map_err(|_| {
                    let cause = format!("the reply is not a {}", type_name::<M::Result>());
                    CallError::OutcomeUnknown(Reason::Encoding(cause))
                })
            }
        }
    }

    fn request(&self, request: StopRequest) -> bool {
        self.cell().map(|cell| cell.control.request(request)).is_some()
    }

    fn cell(&self) -> Option<&Arc<Cell>> {
        match &self.target {
            Target::Local(cell) => Some(cell),
            Target::Routed(_) => None,
        }
    }

    /// The cell must be that of an `A`.
    pub(super) fn local(cell: Arc<Cell>) -> Self {
        Self { target: Target::Local(cell), actor: PhantomData }
    }
}

/// For the layers above. The methods that control an actor do nothing to a routed address.
impl<A: Actor> Address<A> {
    pub(crate) fn routed(route: Arc<dyn Route>) -> Self {
        Self { target: Target::Routed(route), actor: PhantomData }
    }

    pub(crate) fn route(&self) -> Option<&Arc<dyn Route>> {
        match &self.target {
            Target::Local(_) => None,
            Target::Routed(route) => Some(route),
        }
    }

    /// Unique in its [`Actors`](super::Actors), and never reused.
    pub(crate) fn local_id(&self) -> Option<u64> {
        self.cell().map(|cell| cell.control.id)
    }

    /// Queues a message from another node. Never waits. Refuses with `Stopped` if the mailbox is
    /// closed, for whatever reason.
    pub(crate) fn deliver<M, C>(&self, delivery: C) -> Result<(), (C, Reason)>
    where
        A: Handler<M>,
        M: Message + Send + 'static,
        C: RemoteDelivery<M>,
    {
        let Some(cell) = self.cell() else { return Err((delivery, Reason::Unreachable)) };
        let wrap = |it| erase(RemoteCall::<A, M, C> { delivery: Some(it), types: PhantomData });
        cell.try_post(delivery, DELIVERY_SLACK, wrap).map(drop)
    }

    /// Stops an activation, unless it has work in hand. It ends if its mailbox is still empty after
    /// its hooks, and otherwise starts anew.
    pub(crate) fn passivate(&self) {
        if let Some(cell) = self.cell() {
            cell.control.signal(signals::PASSIVATE);
        }
    }

    /// Like [`Self::passivate`], before its idle time. Its fence is told if it does stop.
    pub(crate) fn shed(&self) {
        if let Some(cell) = self.cell() {
            cell.control.signal(signals::PASSIVATE | signals::EARLY);
        }
    }

    /// Lets the work in progress finish, calls `hook` on the state, runs the stop hooks, and closes
    /// the mailbox with `Moved`. If there is no state, because the actor has failed or misses
    /// `stop_timeout`, `hook` is dropped.
    pub(crate) fn stop_with(&self, hook: impl FnOnce(&mut A) + Send + 'static) {
        if let Some(cell) = self.cell() {
            cell.control.hand_over(Box::new(|actor| hook(actor.downcast::<A>().0)));
        }
    }

    /// Drops the actor without hooks, and closes the mailbox with `Moved`.
    pub(crate) fn kill(&self) {
        self.request(StopRequest::Kill);
    }

    /// The messages that all its instances have taken from the mailbox.
    pub(crate) fn handled(&self) -> u64 {
        self.cell().map_or(0, |cell| cell.control.handled.load(Ordering::Relaxed))
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.cell().is_some_and(|cell| cell.mailbox.is_closed())
    }
}

impl<A: Actor> Clone for Address<A> {
    fn clone(&self) -> Self {
        Self { target: self.target.clone(), actor: PhantomData }
    }
}

impl<A: Actor> fmt::Debug for Address<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Local(cell) => write!(f, "Address({}#{})", cell.label, cell.control.id),
            Target::Routed(route) => write!(f, "Address({})", route.describe()),
        }
    }
}

/// Lets a handler reply with an address.
impl<A: Actor, B: Actor, M: Message<Result = Self>> MessageResponse<A, M> for Address<B> {
    fn handle(self, _: &mut A::Context, sender: Option<OneshotSender<Self>>) {
        if let Some(sender) = sender {
            let _ = sender.send(self);
        }
    }
}
