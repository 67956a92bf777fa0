//! Workers that share one mailbox: the part of a pool that needs the insides of an actor.

use std::{collections::VecDeque, sync::Arc};

use actix::{Actor, Context};

use super::{
    Actors, Address, Exit, Order, Reason, SpawnError, cell::Cell, control::Control,
    family::Membership, host, pump::Role, seating::Seating, signals, spec::Terms,
    supervision::BLOCKED_AFTER,
};

/// Matches a shared mailbox's jobs with its workers, who are known by their ids.
pub(crate) trait Crew: Send + Sync {
    /// A job was queued.
    fn arrived(&self);

    /// Whether there is a job for this worker. If not, it waits for [`Worker::call`].
    fn claim(&self, worker: u64) -> bool;

    fn finished(&self, worker: u64, end: JobEnd);

    /// The worker has no job, and cannot take one until it claims again.
    fn absent(&self, worker: u64);

    /// The worker has ended.
    fn left(&self, worker: u64);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum JobEnd {
    Completed,
    /// It panicked, or was cut off.
    Failed,
    /// Its sender had given up before it began.
    Withdrawn,
}

/// A child of the root with a mailbox and no instance. Dropping it ends it.
pub(crate) struct Team<A: Actor> {
    cell: Arc<Cell<A>>,
    factory: Arc<dyn Fn() -> A + Send + Sync>,
    membership: Membership,
}

impl<A: Actor<Context = Context<A>>> Team<A> {
    pub(crate) fn new(
        actors: &Actors,
        name: &str,
        capacity: Option<usize>,
        factory: Arc<dyn Fn() -> A + Send + Sync>,
        crew: Arc<dyn Crew>,
    ) -> Result<Self, SpawnError> {
        let terms = Terms::named(name);
        let control = actors.new_control(None);
        let capacity = actors.capacity(capacity)?;
        let cell = actors.new_cell(Arc::clone(&control), terms.name.clone(), capacity, Some(crew));
        let child = actors.core.root.add(actors, terms, control, Arc::clone(&cell) as _)?;
        Ok(Self { cell, factory, membership: Membership { child, actors: actors.clone() } })
    }

    pub(crate) fn address(&self) -> Address<A> {
        Address::local(Arc::clone(&self.cell))
    }

    pub(crate) fn schedulers(&self) -> usize {
        self.cell.actors.schedulers()
    }

    /// A worker for the scheduler with this index. It runs once it is passed to [`Self::launch`].
    pub(crate) fn recruit(&self, scheduler: usize) -> Worker {
        let actors = &self.cell.actors;
        Worker(actors.new_control(Some(actors.place(Seating::Index(scheduler)))))
    }

    /// One that is `on_trial` ends if its first start fails. Others keep trying, with backoff.
    pub(crate) fn launch(&self, worker: &Worker, on_trial: bool) {
        let factory = Arc::clone(&self.factory);
        let role = Role::Worker { on_trial };
        host::launch(Arc::clone(&self.cell), &worker.0, role, Box::new(move || factory()));
    }

    /// The next order from the root or from an address. Safe to cancel.
    pub(crate) async fn next_order(&self) -> Order {
        let order = self.cell.control.next_order().await;
        self.cell.control.conclude(&Exit::Normal, false).unwrap_or(order)
    }

    /// Gives all `workers` a final order at once, waits for them, and ends.
    pub(crate) async fn disband(&self, workers: Vec<Worker>, order: Order) {
        workers.iter().for_each(|worker| worker.order(order));
        let limit = self.cell.actors.config().stop_timeout.saturating_add(BLOCKED_AFTER);
        let mut exit = Exit::Normal;
        let ended = tokio::time::timeout(limit, async {
            for worker in workers {
                if worker.0.ended().await == Exit::Killed {
                    exit = Exit::Killed;
                }
            }
        });
        if ended.await.is_err() {
            tracing::error!(
                pool = self.cell.label(),
                "a worker cannot stop: its scheduler is blocked"
            );
            exit = Exit::Killed;
        }
        self.cell.close(VecDeque::new(), &Reason::Stopped);
        self.membership.end(exit);
    }
}

impl<A: Actor> Drop for Team<A> {
    fn drop(&mut self) {
        self.cell.close(VecDeque::new(), &Reason::Stopped);
    }
}

#[derive(Clone)]
pub(crate) struct Worker(Arc<Control>);

impl Worker {
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// Makes it claim a job.
    pub(crate) fn call(&self) {
        self.0.signal(signals::MAIL);
    }

    pub(crate) fn order(&self, order: Order) {
        self.0.order(order);
    }

    pub(crate) async fn started(&self, actors: &Actors) -> Result<(), SpawnError> {
        self.0.started(actors.config().start_timeout).await
    }
}
