//! Writes to a primary, and reads to its replicas.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Checkout, CheckoutError, ResourcePool, Source, limiter::Limiter};

/// The pools of a primary and of its read replicas. Clones share them.
pub struct Replicated<S> {
    primary: ResourcePool<S>,
    replicas: Arc<[ResourcePool<S>]>,
    spares_primary: bool,
    /// Where reads wait for the primary while no replica works, so that writes pass them.
    displaced_reads: Arc<Limiter>,
    /// Spreads reads over replicas that are equally crowded.
    turn: Arc<AtomicUsize>,
}

impl<S: Source> Replicated<S> {
    /// With no replicas, the primary takes the reads too.
    pub fn new(
        primary: ResourcePool<S>,
        replicas: impl IntoIterator<Item = ResourcePool<S>>,
    ) -> Self {
        let replicas = replicas.into_iter().collect();
        let displaced_reads = primary.side_line();
        Self { primary, replicas, spares_primary: false, displaced_reads, turn: Arc::default() }
    }

    /// Reads fail while no replica works, instead of going to the primary.
    #[must_use]
    pub fn spare_primary(mut self) -> Self {
        self.spares_primary = true;
        self
    }

    /// A resource of the primary: for writes, and for reads that must see them.
    ///
    /// # Errors
    /// As for [`ResourcePool::get`].
    pub async fn write(&self) -> Result<Checkout<S>, CheckoutError> {
        self.primary.get().await
    }

    /// A resource of the least crowded healthy replica. If that one fails, or falls sick
    /// meanwhile, the next is tried, and the primary last. Each may take its own timeout.
    ///
    /// # Errors
    /// That of the last pool tried. A replica that is only busy ends the search: reads that are too
    /// many for the replicas would otherwise crowd out the writes.
    pub async fn read(&self) -> Result<Checkout<S>, CheckoutError> {
        let mut last_error = None;
        for replica in self.in_order() {
            let outcome = tokio::select! {
                biased;
                cause = replica.0.monitor.sickness() => {
                    Err(CheckoutError::Sick { name: replica.0.settings.name.clone(), cause })
                }
                outcome = replica.get() => outcome,
            };
            match outcome {
                Err(error @ (CheckoutError::Sick { .. } | CheckoutError::Failed { .. })) => {
                    last_error = Some(error);
                }
                outcome => return outcome,
            }
        }
        match last_error {
            Some(error) if self.spares_primary => Err(error),
            Some(_) => self.primary.get_behind(&self.displaced_reads).await,
            None => self.primary.get().await,
        }
    }

    fn in_order(&self) -> impl Iterator<Item = &ResourcePool<S>> {
        let mut order: Vec<_> = self.replicas.iter().map(|it| (it.crowding(), it)).collect();
        let turn = self.turn.fetch_add(1, Relaxed).checked_rem(order.len());
        order.rotate_left(turn.unwrap_or(0));
        order.sort_by(|(one, _), (other, _)| one.total_cmp(other));
        order.into_iter().map(|(_, replica)| replica)
    }
}

impl<S> Clone for Replicated<S> {
    fn clone(&self) -> Self {
        Self {
            primary: self.primary.clone(),
            replicas: self.replicas.clone(),
            spares_primary: self.spares_primary,
            displaced_reads: self.displaced_reads.clone(),
            turn: self.turn.clone(),
        }
    }
}

impl<S> fmt::Debug for Replicated<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replicated")
            .field("primary", &self.primary)
            .field("replicas", &self.replicas)
            .finish_non_exhaustive()
    }
}
