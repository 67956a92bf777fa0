//! A node's resource pools, whatever they lend.

use std::{any::Any, fmt, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Error, ResourcePool, ResourceSpec, Source, Status};
use crate::{actor::Actors, collections::VecMap};

/// The resource pools of one node. Clones share them.
#[derive(Clone)]
pub struct Resources {
    actors: Actors,
    pools: Arc<Mutex<VecMap<String, Registration>>>,
}

struct Registration {
    pool: Arc<dyn AnyPool>,
    /// Ends its health checks.
    _checks: DropGuard,
}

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
        spec.settings.check()?;
        let pool = ResourcePool::new(&self.actors, spec);
        let settings = &pool.0.settings;
        let mut pools = self.pools.lock();
        if pools.contains_key(&settings.name) {
            return Err(Error::NameTaken(settings.name.clone()));
        }
        let end_checks = CancellationToken::new();
        let until_shutdown = end_checks.clone().drop_guard();
        let _checks = end_checks.clone().drop_guard();
        pools.insert(settings.name.clone(), Registration { pool: Arc::new(pool.clone()), _checks });
        drop(pools);
        let state = pool.0.clone();
        let seed = self.actors.env().random();
        let task = self.actors.host_runtime().spawn(async move {
            let checks = state.monitor.run(&state.source, &state.settings, seed);
            end_checks.run_until_cancelled(checks).await;
        });
        self.actors.spawn_background(async move {
            let _checks = until_shutdown;
            let _ = task.await;
        });
        pool.resize(settings.min)?;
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
