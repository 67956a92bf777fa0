//! Supervision for actors whose callers know only actix's `Addr`.

use actix::{Actor, Addr, Context};
use tokio::sync::oneshot;

use super::{Actors, SpawnError, Spec, Supervisor, current};

impl Actors {
    /// Like [`spawn`](Self::spawn), in place of [`Actor::start`]: it gives actix's own address, so
    /// that callers need no change. That address survives restarts. Its messages use actix's queue,
    /// with no deadline, and outside the mailbox's capacity and depth.
    ///
    /// # Errors
    /// A first start that fails is not retried.
    pub async fn adopt<A>(&self, spec: Spec<A>) -> Result<Addr<A>, SpawnError>
    where
        A: Actor<Context = Context<A>>,
    {
        self.root().adopt(spec).await
    }
}

impl Supervisor {
    /// As [`Actors::adopt`], for a child of this supervisor.
    ///
    /// # Errors
    /// A first start that fails is not retried, and costs the supervisor nothing.
    pub async fn adopt<A>(&self, mut spec: Spec<A>) -> Result<Addr<A>, SpawnError>
    where
        A: Actor<Context = Context<A>>,
    {
        let (send, mut addr) = oneshot::channel();
        let mut send = Some(send);
        let mut factory = spec.factory;
        spec.factory = Box::new(move || {
            if let Some(send) = send.take() {
                let _ = send.send(current::addr::<A>());
            }
            factory()
        });
        self.spawn(spec).await?;
        addr.try_recv().ok().flatten().ok_or(SpawnError::Stopped)
    }
}
