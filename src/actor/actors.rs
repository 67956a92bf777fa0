//! The handle to one node's actors.

use std::{
    any::TypeId,
    fmt, io,
    num::NonZero,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Actor, Addr, Context};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc, oneshot},
};

use super::{
    Address, Config, CountedBroadcast, DeadLetters, Exit, Failure, Fence, Label, Latencies,
    LatencyCounts, SchedulerUsage, SpawnError, Spec, Status, Supervisor, SupervisorSpec,
    WeakRegistry,
    backlog::{Backlog, MailboxSurvey},
    cell::{Cell, SaveState},
    current,
    dead_letters::SUBSCRIPTION_CAPACITY,
    pump::Role,
    schedulers::{Affinity, Schedulers},
    sizes::{ReportedSize, ReportedSizes},
    supervisor,
    supervisor_state::SupervisorState,
    supervisor_thread::SupervisorThread,
    system::{RestartOutcomes, System},
    task,
};
use crate::env::{Real, SharedEnv};

/// Keeps an actor's state for its next instance, before it moves to another scheduler.
type TypedSaveState<A> = Box<dyn Fn(&mut A) + Send + Sync>;

/// Fixed, so that a simulation replays on any machine.
const SIMULATED_CORES: usize = 2;

/// How many of the latest ids are searched for a child with a name.
const NEWEST_SEARCHED: u64 = 1024;

/// One node's schedulers, root supervisor, registry and dead letters. Clones share them.
///
/// They run until [`shutdown`](Self::shutdown), even if every handle is dropped, or until the
/// runtime that they were started in ends.
#[derive(Clone)]
pub struct Actors {
    pub(super) system: Arc<System>,
}

impl Actors {
    /// Starts the threads for local actors; they need no port and no disk. Call it inside any
    /// tokio runtime, such as that of `#[tokio::main]` or of actix-web.
    ///
    /// # Errors
    /// If a setting cannot work, there is no runtime, or a thread cannot be started.
    pub fn start(config: Config) -> io::Result<Self> {
        let actors = Self::start_in(Arc::new(Real::new()), config)?;
        let host_ended = actors.host_ended();
        let guard = actors.shutdown_on_drop();
        actors.spawn_background(host_ended.map(|()| drop(guard)));
        Ok(actors)
    }

    pub(crate) fn start_in(env: SharedEnv, mut config: Config) -> io::Result<Self> {
        config.check().map_err(|(key, rule)| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("`{key}` {rule}"))
        })?;
        let host_runtime = Handle::try_current()
            .map_err(|_| io::Error::other("actors must be started inside a tokio runtime"))?;
        if config.schedulers == 0 {
            let cores = match env.is_simulated() {
                true => SIMULATED_CORES,
                false => std::thread::available_parallelism().map_or(1, NonZero::get),
            };
            let budget = NonZero::new(config.schedulers_max);
            config.schedulers = budget.map_or(cores, |budget| cores.min(budget.get()));
        }
        config.schedulers_max = config.schedulers_max.max(config.schedulers);
        let schedulers = Schedulers::new(config.schedulers_max);
        schedulers.resize(&*env, config.schedulers).inspect_err(|_| drop(schedulers.close()))?;
        let (background, tasks) = mpsc::unbounded_channel();
        let system = Arc::new(System {
            env,
            config,
            host_runtime,
            schedulers,
            root: Arc::new(SupervisorState::root()),
            partitioned: WeakRegistry::new(),
            next_id: AtomicU64::new(1),
            dead_letters: CountedBroadcast::with_capacity(SUBSCRIPTION_CAPACITY),
            restart_outcomes: RestartOutcomes::default(),
            failure_log: Mutex::default(),
            backlog: Backlog::default(),
            latencies: LatencyCounts::new(),
            sizes: ReportedSizes::default(),
            background,
            shutdown: Notify::new(),
            stopped: OnceLock::new(),
        });
        let supervisors = SupervisorThread(Arc::clone(&system));
        let main = Box::new(move || supervisors.run(tasks).boxed_local());
        let thread = system.env.spawn_thread("greenroom-super".to_owned(), main)?;
        system.stopped.get_or_init(|| thread.join().boxed().shared());
        Ok(Self { system })
    }

    /// The node of the actor whose factory, hook or handler is running.
    pub fn current() -> Option<Self> {
        current::get().map(|local| Self { system: Arc::clone(&local.cell.system) })
    }

    /// Adds an actor to the root supervisor, and waits until it has started.
    ///
    /// The root counts each child's restarts apart, and ends only the child that has too many,
    /// unless that one is [`critical`](Spec::critical).
    ///
    /// # Errors
    /// A first start that fails is not retried.
    pub async fn spawn<A>(&self, spec: Spec<A>) -> Result<Address<A>, SpawnError>
    where
        A: Actor<Context = Context<A>>,
    {
        supervisor::spawn(&self.system, &self.system.root, spec).await
    }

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

    /// Adds a supervisor to the root supervisor.
    ///
    /// # Errors
    /// If its name is taken or not valid, or the node is shutting down.
    pub fn supervise(&self, spec: SupervisorSpec) -> Result<Supervisor, SpawnError> {
        self.root().supervise(spec)
    }

    /// The actor or pool of this name and type. A name lasts from before the first start until
    /// the final end.
    pub fn lookup<A: Actor>(&self, name: &str) -> Option<Address<A>> {
        self.system.root.lookup(name, TypeId::of::<A>()).map(Address::local)
    }

    /// Subscribes to the tells that cannot be delivered from now on.
    pub fn dead_letters(&self) -> DeadLetters {
        DeadLetters { receiver: self.system.dead_letters.listen(), missed: 0 }
    }

    /// The state at this moment. Idle actors add nothing to its cost.
    pub fn status(&self) -> Status {
        let mut status = Status::default();
        let now = self.system.env.now();
        let online = self.schedulers();
        for (index, scheduler) in self.system.schedulers.started().enumerate() {
            scheduler.add_to(&mut status, now, index >= online);
        }
        (status.mailbox_depth, status.deepest_mailbox) = self.system.backlog.measure();
        for (code, count) in self.system.dead_letters.counts() {
            status.dead_letters.insert(code.to_owned(), count);
        }
        status
    }

    /// The runtime that these actors were started in. Connections and tasks that must outlive a
    /// scheduler belong there.
    pub fn host_runtime(&self) -> &Handle {
        &self.system.host_runtime
    }

    /// Resolves, with the child's name, if the root supervisor gave up on a critical child and has
    /// stopped all others. The threads still need [`shutdown`](Self::shutdown).
    pub async fn failed(&self) -> String {
        match self.system.root.control.ended().await {
            Exit::Escalated(child) => child,
            _ => std::future::pending().await,
        }
    }

    /// Stops all actors, last first, and joins the threads. What has not stopped within
    /// [`shutdown_timeout`](Config::shutdown_timeout) is dropped without hooks. Once polled, it
    /// goes on even if the future is dropped.
    pub async fn shutdown(&self) {
        drop(self.shutdown_on_drop());
        if let Some(ended) = self.system.stopped.get() {
            ended.clone().await;
        }
    }

    pub(crate) fn shutdown_on_drop(&self) -> impl Send + use<> {
        ShutdownOnDrop(self.clone())
    }

    /// Resolves when the host's runtime has ended. In a simulation it never does.
    pub(crate) fn host_ended(&self) -> impl Future<Output = ()> + Send + use<> {
        let (mut alive, ended) = oneshot::channel::<()>();
        let is_simulated = self.system.env.is_simulated();
        if !is_simulated {
            self.system.host_runtime.spawn(async move { alive.closed().await });
        }
        async move {
            if is_simulated {
                std::future::pending::<()>().await;
            }
            let _ = ended.await;
        }
    }

    /// The settings in force: `schedulers` and `schedulers_max` are never 0.
    pub(crate) fn config(&self) -> &Config {
        &self.system.config
    }

    /// The schedulers that take new actors.
    pub(crate) fn schedulers(&self) -> usize {
        self.system.schedulers.online()
    }

    /// Adds or removes schedulers. What runs on a removed one goes on there.
    pub(crate) fn set_schedulers(&self, count: usize) -> io::Result<()> {
        self.system.schedulers.resize(&*self.system.env, count)
    }

    /// Adds a child of the root on the dedicated scheduler, which no user's handler can block.
    pub(crate) async fn spawn_dedicated<A>(&self, mut spec: Spec<A>) -> io::Result<Address<A>>
    where
        A: Actor<Context = Context<A>>,
    {
        self.system.schedulers.start_dedicated(&*self.system.env)?;
        spec.scheduler = Affinity::Dedicated;
        self.spawn(spec).await.map_err(io::Error::other)
    }

    pub(crate) fn env(&self) -> &SharedEnv {
        &self.system.env
    }

    pub(crate) fn dead_letter(&self, target: &str, message_type: &str, failure: Failure) {
        self.system.dead_letter(target, message_type, failure);
    }

    /// Starts an *activation*: an actor outside the supervision tree, which runs only while `fence`
    /// is open. Shutdown drops it without hooks. With `save_state` it may move between schedulers.
    pub(crate) fn activate_as<A: Actor<Context = Context<A>>>(
        &self,
        label: Arc<str>,
        factory: impl FnMut() -> A + Send + 'static,
        save_state: Option<TypedSaveState<A>>,
        fence: Arc<dyn Fence>,
    ) -> Address<A> {
        let save_state = save_state
            .map(|save| -> SaveState { Box::new(move |actor| save(actor.downcast::<A>().0)) });
        let affinity = if save_state.is_some() { Affinity::Movable } else { Affinity::Anywhere };
        self.launch_activation(affinity, Some(label), Box::new(factory), save_state, fence)
    }

    /// Like [`Self::activate_as`], on the scheduler with this index, modulo their number.
    pub(crate) fn activate_on<A: Actor<Context = Context<A>>>(
        &self,
        scheduler: Option<usize>,
        factory: impl FnMut() -> A + Send + 'static,
        fence: Arc<dyn Fence>,
    ) -> Address<A> {
        let affinity = scheduler.map_or(Affinity::Anywhere, Affinity::Index);
        self.launch_activation(affinity, None, Box::new(factory), None, fence)
    }

    #[cfg(test)]
    pub(crate) fn activate<A: Actor<Context = Context<A>>>(
        &self,
        factory: impl FnMut() -> A + Send + 'static,
        fence: Arc<dyn Fence>,
    ) -> Address<A> {
        self.activate_on(None, factory, fence)
    }

    fn launch_activation<A: Actor<Context = Context<A>>>(
        &self,
        affinity: Affinity,
        label: Option<Arc<str>>,
        factory: Box<dyn FnMut() -> A + Send>,
        save_state: Option<SaveState>,
        fence: Arc<dyn Fence>,
    ) -> Address<A> {
        let control = self.system.new_control(Some(affinity));
        let label = Label::of::<A>(label);
        let cell = Cell::new(&self.system, control, label, self.config().mailbox_capacity);
        let cell = Arc::new(Cell { save_state: save_state.map(Box::new), ..cell });
        task::launch(Arc::clone(&cell), &cell.control, Role::Activation(fence), factory);
        Address::local(cell)
    }

    /// Runs a task on the supervisors' thread, which no handler can block. Shutdown drops it.
    pub(crate) fn spawn_background(&self, task: impl Future<Output = ()> + Send + 'static) {
        let _ = self.system.background.send(task.boxed());
    }

    pub(super) fn root(&self) -> Supervisor {
        Supervisor { system: Arc::clone(&self.system), state: Arc::clone(&self.system.root) }
    }
}

/// Readings for the architect, the metrics and the node's health.
impl Actors {
    /// For how long every scheduler that takes actors has been stalled.
    pub(crate) fn wedged_for(&self) -> Duration {
        self.status().wedged_for()
    }

    /// See [`Backlog::survey`].
    pub(crate) fn queues(&self, is_wanted: impl Fn(usize, usize) -> bool) -> Vec<MailboxSurvey> {
        self.system.backlog.survey(&is_wanted)
    }

    /// What was sampled since the last call. The first call begins the collection.
    pub(crate) fn take_usage(&self) -> Vec<SchedulerUsage> {
        self.system.schedulers.started().flat_map(|scheduler| scheduler.profile.take()).collect()
    }

    pub(crate) fn latencies(&self) -> Latencies {
        self.system.latencies.read()
    }

    pub(crate) fn reported_sizes(&self) -> Vec<ReportedSize> {
        self.system.sizes.largest_first()
    }

    pub(crate) fn restart_outcomes(&self) -> &RestartOutcomes {
        &self.system.restart_outcomes
    }

    /// The instances that have panicked or were killed since the start.
    pub(crate) fn failure_count(&self) -> u64 {
        self.system.failure_log.lock().total
    }

    /// The number of registered names.
    pub(crate) fn name_count(&self) -> usize {
        self.system.root.registry.len()
    }

    /// The registered name of a recent child of the root.
    pub(crate) fn newest_name(&self) -> Option<String> {
        let first = self.system.next_id.load(Relaxed).saturating_sub(NEWEST_SEARCHED);
        let children = self.system.root.children_from(first);
        children.iter().rev().find_map(|child| child.name.as_deref().map(str::to_owned))
    }
}

struct ShutdownOnDrop(Actors);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        self.0.system.root.set_closed(true);
        self.0.system.shutdown.notify_one();
    }
}

impl fmt::Debug for Actors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Actors").field("config", self.config()).finish_non_exhaustive()
    }
}
