//! Workers that share one mailbox: the part of a pool that needs the insides of an actor.

use std::{collections::VecDeque, sync::Arc};

use actix::{Actor, Context};

use super::{
    Actors, Address, Dispatch, Exit, Label, Reason, SpawnError, StopRequest,
    cell::Cell,
    control::Control,
    pump::Role,
    schedulers::Affinity,
    signals,
    spec::ChildSpec,
    supervision::BLOCKED_AFTER,
    supervisor_state::{ChildGuard, Registered},
    task,
};

type Launch = Box<dyn Fn(Arc<Cell>, &WorkerHandle, Role) + Send + Sync>;

/// A child of the root with a mailbox and no instance of its own. Dropping it ends it.
pub(crate) struct WorkerGroup {
    cell: Arc<Cell>,
    /// Hides the workers' type, so that one copy of a pool's code serves all types.
    launch: Launch,
    guard: ChildGuard,
}

impl WorkerGroup {
    pub(crate) fn new<A: Actor<Context = Context<A>>>(
        actors: &Actors,
        name: &str,
        capacity: Option<usize>,
        factory: Arc<dyn Fn() -> A + Send + Sync>,
        dispatcher: Arc<dyn Dispatch>,
    ) -> Result<(Self, Address<A>), SpawnError> {
        let system = &actors.system;
        let control = system.new_control(None);
        let capacity = system.mailbox_capacity(capacity)?;
        let cell = Cell::new(system, Arc::clone(&control), Label::Name(name.into()), capacity);
        let cell = Arc::new(Cell { dispatcher: Some(dispatcher), ..cell });
        let registered = Registered::of_type::<A>(cell.clone());
        let guard = ChildGuard(system.root.add(ChildSpec::named(name), control, registered)?);
        let launch = Box::new(move |cell, worker: &WorkerHandle, role| {
            let factory = Arc::clone(&factory);
            task::launch(cell, &worker.0, role, Box::new(move || factory()));
        });
        Ok((Self { cell: Arc::clone(&cell), launch, guard }, Address::local(cell)))
    }

    pub(crate) fn schedulers(&self) -> usize {
        self.cell.system.schedulers.online()
    }

    /// A worker for the scheduler with this index. It runs once it is passed to [`Self::launch`].
    pub(crate) fn new_worker(&self, scheduler: usize) -> WorkerHandle {
        WorkerHandle(self.cell.system.new_control(Some(Affinity::Index(scheduler))))
    }

    /// One that `must_start` ends if its first start fails. Others keep trying, with backoff.
    pub(crate) fn launch(&self, worker: &WorkerHandle, must_start: bool) {
        (self.launch)(Arc::clone(&self.cell), worker, Role::Worker { must_start });
    }

    /// The next request from the root or from an address. Safe to cancel.
    pub(crate) async fn next_request(&self) -> StopRequest {
        let request = self.cell.control.next_request().await;
        self.cell.control.conclude(&Exit::Normal, false).unwrap_or(request)
    }

    /// Gives all `workers` a final request at once, waits for them, and ends.
    pub(crate) async fn stop_all(&self, workers: Vec<WorkerHandle>, request: StopRequest) {
        workers.iter().for_each(|worker| worker.request(request));
        let limit = self.cell.system.config.stop_timeout.saturating_add(BLOCKED_AFTER);
        let mut exit = Exit::Normal;
        let ended = tokio::time::timeout(limit, async {
            for worker in workers {
                if worker.0.ended().await == Exit::Killed {
                    exit = Exit::Killed;
                }
            }
        });
        if ended.await.is_err() {
            let pool = self.cell.label.as_str();
            tracing::error!(pool, "a worker cannot stop: its scheduler is blocked");
            exit = Exit::Killed;
        }
        self.cell.close(VecDeque::new(), &Reason::Stopped);
        self.guard.end(exit);
    }
}

impl Drop for WorkerGroup {
    fn drop(&mut self) {
        self.cell.close(VecDeque::new(), &Reason::Stopped);
    }
}

#[derive(Clone)]
pub(crate) struct WorkerHandle(Arc<Control>);

impl WorkerHandle {
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// Makes it claim a job.
    pub(crate) fn wake(&self) {
        self.0.signal(signals::MAIL);
    }

    pub(crate) fn request(&self, request: StopRequest) {
        self.0.request(request);
    }

    pub(crate) async fn started(&self, actors: &Actors) -> Result<(), SpawnError> {
        self.0.started(actors.config().start_timeout).await
    }
}
