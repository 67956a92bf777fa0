//! One run of an actor's own code, from its factory until it stops or panics.

use std::{
    mem,
    pin::Pin,
    rc::Rc,
    task::{self, Poll},
};

use actix::{Actor, ActorContext, AsyncContext, Context, dev::ContextFut};
use futures_util::StreamExt;

use super::transit::InTransit;
use crate::actor::{
    Exit, catch_panic, context, drop_catching_panic,
    pump::{Forever, LocalCell, Pump},
    signals,
};

/// The running instance of an actor, if there is one, and the factory of the next. Only this part
/// of a task depends on the actor's type, so all types share the code of the rest.
pub(super) trait Instance {
    fn is_running(&self) -> bool;

    /// Runs the factory.
    fn create(&mut self, local: &Rc<LocalCell>) -> Result<(), Exit>;

    /// Ready when the instance has ended. Pending if none runs.
    fn poll(&mut self, local: &Rc<LocalCell>, cx: &mut task::Context<'_>) -> Poll<Exit>;

    /// Tells the context to stop, with its hooks.
    fn stop(&mut self);

    /// Drops the instance without hooks.
    fn kill(&mut self);

    /// Drops the next message that was sent to a plain `Addr`. Says whether there was one.
    fn drop_actix_message(&self, local: &LocalCell) -> bool;

    /// Sends the factory and actix's queue along with `actor`.
    fn move_to(&mut self, index: usize, actor: InTransit, local: &LocalCell);
}

pub(super) struct TypedInstance<A: Actor<Context = Context<A>>> {
    pub(super) factory: Box<dyn FnMut() -> A + Send>,
    pub(super) running: Option<ContextFut<A, Context<A>>>,
}

impl<A: Actor<Context = Context<A>>> Instance for TypedInstance<A> {
    fn is_running(&self) -> bool {
        self.running.is_some()
    }

    fn create(&mut self, local: &Rc<LocalCell>) -> Result<(), Exit> {
        let actor = catch_panic(&mut self.factory)?;
        let mut ctx = local.with_actix_queue(|queue| context::with_address(queue));
        // First, so that messages come before what `started` spawns, as they do in actix.
        ctx.spawn(Pump::new(local));
        ctx.spawn(Forever);
        self.running = Some(ctx.into_future(actor));
        Ok(())
    }

    #[inline]
    fn poll(&mut self, local: &Rc<LocalCell>, cx: &mut task::Context<'_>) -> Poll<Exit> {
        let Some(running) = &mut self.running else { return Poll::Pending };
        match catch_panic(|| Pin::new(&mut *running).poll(cx)) {
            Ok(Poll::Ready(())) => return Poll::Ready(Exit::Normal),
            Err(exit) => return Poll::Ready(exit),
            Ok(Poll::Pending) => {}
        }
        if !local.work.borrow().has_pump {
            running.ctx().spawn(Pump::new(local));
            local.control.signal(signals::AGAIN);
        }
        Poll::Pending
    }

    fn stop(&mut self) {
        if let Some(running) = &mut self.running {
            running.ctx().stop();
        }
    }

    fn kill(&mut self) {
        if let Some(mut running) = self.running.take() {
            // Dropping a live context would poll it, and run hooks on what may be broken state.
            running.ctx().terminate();
            drop_catching_panic(running);
        }
    }

    fn drop_actix_message(&self, local: &LocalCell) -> bool {
        let cx = &mut task::Context::from_waker(task::Waker::noop());
        let next = local.with_actix_queue::<A, _>(|queue| queue.poll_next_unpin(cx));
        let Poll::Ready(Some(envelope)) = next else { return false };
        drop_catching_panic(envelope);
        true
    }

    fn move_to(&mut self, index: usize, actor: InTransit, local: &LocalCell) {
        let gone = Box::new(|| unreachable!("a task that has ended makes no instance"));
        actor.send_to(index, mem::replace(&mut self.factory, gone), local.actix_queue().take());
    }
}
