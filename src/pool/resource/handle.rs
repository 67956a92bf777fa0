//! One resource pool: a source behind a limiter, with its health.

use std::{
    fmt,
    future::poll_fn,
    ops::{Deref, DerefMut},
    pin::pin,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{Instant, timeout_at},
};

use super::{
    CheckoutError, Error, ResourceSpec, Source, Status,
    health::HealthMonitor,
    limiter::{Limiter, Permit},
    spec::ResourceSettings,
};
use crate::{actor::Actors, codec::BoxError};

/// Lends the resources of a [`Source`], no more at once than its size. Clones share the pool.
pub struct ResourcePool<S>(pub(super) Arc<PoolState<S>>);

pub(super) struct PoolState<S> {
    pub(super) source: S,
    pub(super) settings: ResourceSettings,
    pub(super) monitor: HealthMonitor,
    limiter: Arc<Limiter>,
    host_runtime: Handle,
    /// Held while the limiter and the source get their size, so that both end with the same.
    resizing: Mutex<()>,
}

/// A resource on loan. Dropping it gives it back.
#[must_use]
pub struct Checkout<S: Source> {
    // In this order, so that the next caller finds the resource in the source.
    item: S::Item,
    _permit: Permit,
}

impl<S: Source> ResourcePool<S> {
    pub(super) fn new(actors: &Actors, spec: ResourceSpec<S>) -> Self {
        let ResourceSpec { source, settings } = spec;
        let limiter = Limiter::new(actors.env().clone(), &settings);
        let host_runtime = actors.host_runtime().clone();
        let resizing = Mutex::new(());
        let monitor = HealthMonitor::default();
        Self(Arc::new(PoolState { source, settings, monitor, limiter, host_runtime, resizing }))
    }

    /// Waits for a resource, behind those who came earlier. A sick pool is tried all the same.
    ///
    /// # Errors
    /// If the queue is full, the pool's timeout passes, or the source fails.
    pub async fn get(&self) -> Result<Checkout<S>, CheckoutError> {
        let PoolState { settings, limiter, monitor, .. } = &*self.0;
        let began = Instant::now();
        let deadline = began + settings.timeout;
        let permit = self.enter(limiter, deadline).await?;
        let waited = began.elapsed();
        let cause = match timeout_at(deadline, self.borrow()).await {
            Ok(Ok(item)) => {
                limiter.state().status.checkouts += 1;
                return Ok(Checkout { item, _permit: permit });
            }
            Ok(Err(cause)) => cause,
            // The queue took most of the time, so the source is not to blame.
            Err(_) if waited > settings.timeout / 2 => {
                return Err(self.refusal(CheckoutError::Busy));
            }
            Err(_) => format!("no answer within {:?}", settings.timeout).into(),
        };
        limiter.state().status.failures += 1;
        monitor.suspect();
        Err(CheckoutError::Failed { name: settings.name.clone(), cause })
    }

    /// Sets how many resources it lends at once. Loans beyond a smaller size run to their end.
    ///
    /// # Errors
    /// If `size` is outside the pool's bounds.
    pub fn resize(&self, size: usize) -> Result<(), Error> {
        let PoolState { source, settings, limiter, resizing, .. } = &*self.0;
        let ResourceSettings { min, max, .. } = *settings;
        if !(min..=max).contains(&size) {
            return Err(Error::Size { name: settings.name.clone(), min, max, wanted: size });
        }
        let _alone = resizing.lock();
        // Whoever passes the limiter must find room in the source.
        let before = limiter.state().status.size;
        limiter.resize(size.min(before));
        source.resize(size);
        limiter.resize(size);
        Ok(())
    }

    /// Its state at this moment.
    pub fn status(&self) -> Status {
        let status = self.0.limiter.state().status.clone();
        Status { health: self.0.monitor.health(), ..status }
    }

    /// A line before this pool's own, which lets only so many into that at once that others still
    /// find a place there, and soon get their turn.
    pub(super) fn side_line(&self) -> Arc<Limiter> {
        let ResourceSettings { max, queue, .. } = self.0.settings;
        let line = Limiter::new(self.0.limiter.env.clone(), &self.0.settings);
        line.resize(max.min(queue / 2).max(1));
        line
    }

    /// Like [`Self::get`], by way of a [`Self::side_line`].
    pub(super) async fn get_behind(
        &self,
        line: &Arc<Limiter>,
    ) -> Result<Checkout<S>, CheckoutError> {
        let _place = self.enter(line, Instant::now() + self.0.settings.timeout).await?;
        self.get().await
    }

    /// The callers that hold or await a resource, divided by the size.
    pub(super) fn crowding(&self) -> f64 {
        let status = &self.0.limiter.state().status;
        (status.in_use + status.waiting) as f64 / status.size as f64
    }

    async fn enter(&self, line: &Arc<Limiter>, deadline: Instant) -> Result<Permit, CheckoutError> {
        match timeout_at(deadline, line.enter()).await {
            Ok(Some(permit)) => Ok(permit),
            Ok(None) => Err(self.refusal(CheckoutError::QueueFull)),
            Err(_) => Err(self.refusal(CheckoutError::Busy)),
        }
    }

    fn refusal(&self, error: fn(String) -> CheckoutError) -> CheckoutError {
        self.0.limiter.state().status.refusals += 1;
        error(self.0.settings.name.clone())
    }

    /// Polls the source within the host's runtime, because a database driver spawns a task for each
    /// connection. On the caller's scheduler, that task would stall behind a slow handler, and die
    /// when the scheduler is removed.
    async fn borrow(&self) -> Result<S::Item, BoxError> {
        let mut borrowing = pin!(self.0.source.get());
        poll_fn(|cx| {
            let _context = self.0.host_runtime.enter();
            borrowing.as_mut().poll(cx)
        })
        .await
    }
}

impl<S> Clone for ResourcePool<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for ResourcePool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResourcePool").field(&self.0.settings.name).finish()
    }
}

impl<S: Source> Deref for Checkout<S> {
    type Target = S::Item;

    fn deref(&self) -> &S::Item {
        &self.item
    }
}

impl<S: Source> DerefMut for Checkout<S> {
    fn deref_mut(&mut self) -> &mut S::Item {
        &mut self.item
    }
}

impl<S: Source> fmt::Debug for Checkout<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkout").finish_non_exhaustive()
    }
}
