//! A node's pools.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Weak},
};

use actix::{Actor, Context};
use parking_lot::Mutex;

use super::{Error, PoolSpec, Status, roster::Roster};
use crate::actor::{Actors, Address, Order, Team, Worker};

/// The pools of one node. Clones share them.
///
/// A pool is a child of the root supervisor, and stops with it or through its address.
#[derive(Clone)]
pub struct Pools {
    actors: Actors,
    /// Each pool's task owns it, so that it ends with the node.
    pools: Arc<Mutex<BTreeMap<String, Weak<dyn AnyPool>>>>,
}

impl Pools {
    /// No pools yet.
    pub fn new(actors: &Actors) -> Self {
        Self { actors: actors.clone(), pools: Arc::default() }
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
        let roster = Arc::new(Roster::new(Arc::clone(self.actors.env()), status));
        let team = Team::new(&self.actors, &name, mailbox, factory, Arc::clone(&roster) as _)?;
        let address = team.address();
        let pool = Arc::new(Pool { team, roster });
        let first = pool.set_size(min, true);
        {
            let mut pools = self.pools.lock();
            pools.retain(|_, pool| pool.strong_count() > 0);
            pools.insert(name, Arc::<Pool<A>>::downgrade(&pool));
        }
        self.actors.keep(pool.obey());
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
        let pools: Vec<_> = self.pools.lock().values().filter_map(Weak::upgrade).collect();
        pools.iter().filter_map(|pool| pool.status()).collect()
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
        pool.resize(workers);
        Ok(())
    }

    fn find(&self, name: &str) -> Option<(Arc<dyn AnyPool>, Status)> {
        let pool = self.pools.lock().get(name)?.upgrade()?;
        pool.status().map(|status| (pool, status))
    }
}

impl fmt::Debug for Pools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pools").field(&self.status()).finish()
    }
}

trait AnyPool: Send + Sync {
    fn status(&self) -> Option<Status>;

    fn resize(&self, workers: usize);
}

struct Pool<A: Actor> {
    team: Team<A>,
    roster: Arc<Roster>,
}

impl<A: Actor<Context = Context<A>>> Pool<A> {
    /// Returns the new workers.
    fn set_size(&self, workers: usize, on_trial: bool) -> Vec<Worker> {
        let recruit = |scheduler| self.team.recruit(scheduler);
        let change = self.roster.resize(workers, self.team.schedulers(), recruit);
        change.retired.iter().for_each(|worker| worker.order(Order::Retire));
        change.hired.iter().for_each(|worker| self.team.launch(worker, on_trial));
        change.hired
    }

    async fn obey(self: Arc<Self>) {
        loop {
            match self.team.next_order().await {
                Order::Restart | Order::Halt => {
                    self.roster.workers().iter().for_each(|worker| worker.order(Order::Restart));
                }
                order => return self.team.disband(self.roster.disband(), order).await,
            }
        }
    }
}

impl<A: Actor<Context = Context<A>>> AnyPool for Pool<A> {
    fn status(&self) -> Option<Status> {
        self.roster.status()
    }

    fn resize(&self, workers: usize) {
        self.set_size(workers, false);
    }
}
