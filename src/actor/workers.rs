//! Workers that share one mailbox: the part of a pool that needs the insides of an actor.

use std::{collections::VecDeque, sync::Arc};

use actix::{Actor, Context};

use super::{
    Actors, Address, Dispatch, Exit, Reason, SpawnError, StopRequest, cell::Cell, control::Control,
    pump::Role, schedulers::Affinity, signals, spec::ChildSpec, supervision::BLOCKED_AFTER,
    supervisor_state::ChildGuard, system::System, task,
};

/// A child of the root with a mailbox and no instance of its own. Dropping it ends it.
pub(crate) struct WorkerGroup {
    system: Arc<System>,
    control: Arc<Control>,
    /// These two hide the workers' type, so that one copy of a pool's code serves all types.
    launch: Box<dyn Fn(&WorkerHandle, Role) + Send + Sync>,
    close_mailbox: Box<dyn Fn() + Send + Sync>,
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
        let system = Arc::clone(&actors.system);
        let child_spec = ChildSpec::named(name);
        let control = system.new_control(None);
        let capacity = system.mailbox_capacity(capacity)?;
        let cell = Cell::new(&system, Arc::clone(&control), child_spec.name.clone(), capacity);
        let cell = Arc::new(Cell { dispatcher: Some(dispatcher), ..cell });
        let child = system.root.add(child_spec, Arc::clone(&control), Arc::clone(&cell) as _)?;
        let address = Address::local(Arc::clone(&cell));
        let closing = Arc::clone(&cell);
        let close_mailbox = Box::new(move || closing.close(VecDeque::new(), &Reason::Stopped));
        let launch = Box::new(move |worker: &WorkerHandle, role| {
            let factory = Arc::clone(&factory);
            task::launch(Arc::clone(&cell), &worker.0, role, Box::new(move || factory()));
        });
        Ok((Self { system, control, launch, close_mailbox, guard: ChildGuard(child) }, address))
    }

    pub(crate) fn schedulers(&self) -> usize {
        self.system.schedulers.online()
    }

    /// A worker for the scheduler with this index. It runs once it is passed to [`Self::launch`].
    pub(crate) fn new_worker(&self, scheduler: usize) -> WorkerHandle {
        WorkerHandle(self.system.new_control(Some(Affinity::Index(scheduler))))
    }

    /// One that `must_start` ends if its first start fails. Others keep trying, with backoff.
    pub(crate) fn launch(&self, worker: &WorkerHandle, must_start: bool) {
        (self.launch)(worker, Role::Worker { must_start });
    }

    /// The next request from the root or from an address. Safe to cancel.
    pub(crate) async fn next_request(&self) -> StopRequest {
        let request = self.control.next_request().await;
        self.control.conclude(&Exit::Normal, false).unwrap_or(request)
    }

    /// Gives all `workers` a final request at once, waits for them, and ends.
    pub(crate) async fn stop_all(&self, workers: Vec<WorkerHandle>, request: StopRequest) {
        workers.iter().for_each(|worker| worker.request(request));
        let limit = self.system.config.stop_timeout.saturating_add(BLOCKED_AFTER);
        let mut exit = Exit::Normal;
        let ended = tokio::time::timeout(limit, async {
            for worker in workers {
                if worker.0.ended().await == Exit::Killed {
                    exit = Exit::Killed;
                }
            }
        });
        if ended.await.is_err() {
            let pool = self.guard.0.label();
            tracing::error!(pool, "a worker cannot stop: its scheduler is blocked");
            exit = Exit::Killed;
        }
        (self.close_mailbox)();
        self.guard.end(exit);
    }
}

impl Drop for WorkerGroup {
    fn drop(&mut self) {
        (self.close_mailbox)();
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
