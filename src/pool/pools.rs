//! A node's pools.

use std::{fmt, sync::Arc};

use actix::{Actor, Context};

use super::{Error, PoolSpec, Status, dispatcher::Dispatcher};
use crate::actor::{Actors, Address, StopRequest, WeakRegistry, WorkerGroup, WorkerHandle};

/// The pools of one node. Clones share them.
///
/// A pool is a child of the root supervisor, and stops with it or through its address.
#[derive(Clone)]
pub struct Pools {
    actors: Actors,
    /// Each pool's task owns it, so that it ends with the node.
    pools: Arc<WeakRegistry<Pool>>,
}

impl Pools {
    /// No pools yet.
    pub fn new(actors: &Actors) -> Self {
        Self { actors: actors.clone(), pools: Arc::new(WeakRegistry::new()) }
    }

    /// Starts a pool, and waits until its minimum of workers has started.
    ///
    /// # Errors
    /// If the specification cannot work, or one of those workers fails to start.
    pub async fn spawn<A>(&self, spec: PoolSpec<A>) -> Result<Address<A>, Error>
    where
        A: Actor<Context = Context<A>>,
    {
        spec.check()?;
        let PoolSpec { name, factory, min, max, mailbox } = spec;
        let status = Status { name: name.clone(), min, max, ..Status::default() };
        let dispatcher = Arc::new(Dispatcher::new(Arc::clone(self.actors.env()), status));
        let (group, address) =
            WorkerGroup::new(&self.actors, &name, mailbox, factory, dispatcher.clone())?;
        let pool = Arc::new(Pool { group, dispatcher });
        let first = pool.set_size(min, true);
        self.pools.insert(&name, &pool);
        self.actors.spawn_background(pool.run());
        for worker in first {
            if let Err(error) = worker.started(&self.actors).await {
                address.stop();
                address.watch().await;
                return Err(error.into());
            }
        }
        Ok(address)
    }

    /// The pool of this name, if its workers are of type `A`.
    pub fn lookup<A: Actor>(&self, name: &str) -> Option<Address<A>> {
        self.find(name).and_then(|_| self.actors.lookup(name))
    }

    /// The state of each pool, by name.
    pub fn status(&self) -> Vec<Status> {
        self.pools.all().iter().filter_map(|pool| pool.dispatcher.status()).collect()
    }

    /// Adds or removes workers. New ones take jobs once they have started; removed ones first
    /// finish their job, however long it takes.
    ///
    /// # Errors
    /// If there is no such pool, or `workers` is outside its bounds.
    pub fn resize(&self, name: &str, workers: usize) -> Result<(), Error> {
        let (pool, Status { name, min, max, .. }) =
            self.find(name).ok_or_else(|| Error::Unknown(name.to_owned()))?;
        if !(min..=max).contains(&workers) {
            return Err(Error::Size { name, min, max, wanted: workers });
        }
        pool.set_size(workers, false);
        Ok(())
    }

    fn find(&self, name: &str) -> Option<(Arc<Pool>, Status)> {
        let pool = self.pools.get(name)?;
        pool.dispatcher.status().map(|status| (pool, status))
    }
}

impl fmt::Debug for Pools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pools").field(&self.status()).finish()
    }
}

struct Pool {
    group: WorkerGroup,
    dispatcher: Arc<Dispatcher>,
}

impl Pool {
    /// Returns the new workers. If they `must_start`, one whose first start fails ends.
    fn set_size(&self, workers: usize, must_start: bool) -> Vec<WorkerHandle> {
        let new_worker = |scheduler| self.group.new_worker(scheduler);
        let change = self.dispatcher.resize(workers, self.group.schedulers(), &new_worker);
        change.retired.iter().for_each(|worker| worker.request(StopRequest::Retire));
        change.added.iter().for_each(|worker| self.group.launch(worker, must_start));
        change.added
    }

    /// Passes requests to restart or to stop on to the workers.
    async fn run(self: Arc<Self>) {
        loop {
            match self.group.next_request().await {
                StopRequest::Restart | StopRequest::Halt => {
                    let workers = self.dispatcher.workers();
                    workers.iter().for_each(|worker| worker.request(StopRequest::Restart));
                }
                request => return self.group.stop_all(self.dispatcher.close(), request).await,
            }
        }
    }
}
