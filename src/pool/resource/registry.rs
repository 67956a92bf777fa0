//! A node's resource pools, whatever they lend.

use std::{
    any::Any,
    collections::{BTreeMap, btree_map::Entry},
    fmt,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::{Error, ResourcePool, ResourceSpec, Source, Status, health};
use crate::actor::Actors;

/// The resource pools of one node. Clones share them.
#[derive(Clone)]
pub struct Resources {
    actors: Actors,
    pools: Arc<Mutex<BTreeMap<String, Listed>>>,
}

struct Listed {
    pool: Arc<dyn AnyPool>,
    _checks: Checks,
}

/// Ends a pool's health checks when it is dropped.
struct Checks(AbortHandle);

impl Resources {
    /// No pools yet.
    pub fn new(actors: &Actors) -> Self {
        Self { actors: actors.clone(), pools: Arc::default() }
    }

    /// Gives the source its least size, and begins to check it, on the host's runtime. The source
    /// need not be reachable yet. The checks end when the actors shut down.
    ///
    /// # Errors
    /// If the specification cannot work, or its name is taken. The source is then left as it was.
    pub fn add<S: Source>(&self, spec: ResourceSpec<S>) -> Result<ResourcePool<S>, Error> {
        spec.terms.check()?;
        let pool = ResourcePool::new(&self.actors, spec);
        let terms = &pool.0.terms;
        let mut pools = self.pools.lock();
        let Entry::Vacant(entry) = pools.entry(terms.name.clone()) else {
            return Err(Error::NameTaken(terms.name.clone()));
        };
        let watching = health::watch(pool.clone(), self.actors.env().clone());
        let task = self.actors.host_runtime().spawn(watching);
        entry.insert(Listed { pool: Arc::new(pool.clone()), _checks: Checks(task.abort_handle()) });
        drop(pools);
        let until_shutdown = Checks(task.abort_handle());
        self.actors.keep(async move {
            let _checks = until_shutdown;
            let _ = task.await;
        });
        pool.resize(*terms.sizes.start())?;
        Ok(pool)
    }

    /// Ends a pool's checks, and frees its name. Handles that remain still lend, at the last size.
    ///
    /// # Errors
    /// If there is no such pool.
    pub fn remove(&self, name: &str) -> Result<(), Error> {
        let removed = self.pools.lock().remove(name);
        removed.map(drop).ok_or_else(|| Error::Unknown(name.to_owned()))
    }

    /// The pool of this name, if its source is of type `S`.
    pub fn lookup<S: Source>(&self, name: &str) -> Option<ResourcePool<S>> {
        let pool: Arc<dyn Any + Send + Sync> = self.find(name)?;
        pool.downcast_ref().cloned()
    }

    /// The state of each pool, by name.
    pub fn status(&self) -> Vec<Status> {
        self.pools.lock().values().map(|listed| listed.pool.status()).collect()
    }

    /// Sets how many resources a pool lends at once. Loans beyond a smaller size run to their end.
    ///
    /// # Errors
    /// If there is no such pool, or `size` is outside its bounds.
    pub(crate) fn resize(&self, name: &str, size: usize) -> Result<(), Error> {
        self.find(name).ok_or_else(|| Error::Unknown(name.to_owned()))?.resize(size)
    }

    fn find(&self, name: &str) -> Option<Arc<dyn AnyPool>> {
        self.pools.lock().get(name).map(|listed| listed.pool.clone())
    }
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Resources").field(&self.status()).finish()
    }
}

impl Drop for Checks {
    fn drop(&mut self) {
        self.0.abort();
    }
}

trait AnyPool: Any + Send + Sync {
    fn status(&self) -> Status;

    fn resize(&self, size: usize) -> Result<(), Error>;
}

impl<S: Source> AnyPool for ResourcePool<S> {
    fn status(&self) -> Status {
        ResourcePool::status(self)
    }

    fn resize(&self, size: usize) -> Result<(), Error> {
        ResourcePool::resize(self, size)
    }
}
