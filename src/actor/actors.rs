//! The handle to one node's actors.

use std::{
    any::Any,
    fmt, io,
    num::NonZero,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use actix::{Actor, Context};
use dashmap::DashMap;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc, oneshot},
};

use super::{
    Address, Config, Crew, DeadLetters, Exit, Failure, Fence, SpawnError, Spec, Supervisor,
    SupervisorSpec,
    cell::{Cell, Packer},
    control::Control,
    current,
    dead_letters::Office,
    family::Family,
    host,
    keeper::Keeper,
    latency::LatencyCounts,
    pump::Role,
    seating::{Schedulers, Seat, Seating},
    sizes::Sizes,
    status::{Backlog, Samples},
    supervisor,
};
use crate::env::{Real, SharedEnv};

/// Fixed, as is the next, so that a simulation replays on any machine.
const REGISTRY_SHARDS: usize = 16;
const SIMULATED_CORES: usize = 2;

/// One node's schedulers, root supervisor, registry and dead letters. Clones share them.
///
/// They run until [`shutdown`](Self::shutdown), even if every handle is dropped, or until the
/// runtime that they were started in ends.
#[derive(Clone)]
pub struct Actors {
    pub(super) core: Arc<Core>,
}

pub(super) struct Core {
    pub(super) env: SharedEnv,
    pub(super) config: Config,
    pub(super) schedulers: Arc<Schedulers>,
    pub(super) root: Arc<Family>,
    pub(super) registry: DashMap<Arc<str>, Arc<dyn Any + Send + Sync>>,
    pub(super) dead_letters: Office,
    pub(super) fates: super::bulletin::Fates,
    pub(super) backlog: Backlog,
    pub(super) samples: Samples,
    pub(super) latencies: LatencyCounts,
    pub(super) sizes: Sizes,
    pub(super) shutdown: Notify,
    keeper_tasks: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
    keeper_ended: OnceLock<Shared<BoxFuture<'static, ()>>>,
    host_runtime: Handle,
    next_id: AtomicU64,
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
        actors.keep(host_ended.map(|()| drop(guard)));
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
        let (keeper_tasks, tasks) = mpsc::unbounded_channel();
        let core = Arc::new(Core {
            env,
            config,
            schedulers,
            root: Family::new(Control::new(0, None)),
            registry: DashMap::with_shard_amount(REGISTRY_SHARDS),
            dead_letters: Office::new(),
            fates: Default::default(),
            backlog: Backlog::default(),
            samples: Samples::default(),
            latencies: LatencyCounts::new(),
            sizes: Sizes::default(),
            shutdown: Notify::new(),
            keeper_tasks,
            keeper_ended: OnceLock::new(),
            host_runtime,
            next_id: AtomicU64::new(1),
        });
        let keeper = Keeper { actors: Self { core: Arc::clone(&core) }, tasks };
        let main = Box::new(move || keeper.run().boxed_local());
        let thread = core.env.spawn_thread("greenroom-keep".to_owned(), main)?;
        core.keeper_ended.get_or_init(|| thread.join().boxed().shared());
        Ok(Self { core })
    }

    /// The node of the actor whose factory, hook or handler is running.
    pub fn current() -> Option<Self> {
        current::actors()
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
        supervisor::spawn(self, &self.core.root, spec).await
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
        let target = Arc::clone(&*self.core.registry.get(name)?);
        target.downcast().ok().map(Address::local)
    }

    /// Subscribes to the tells that cannot be delivered from now on.
    pub fn dead_letters(&self) -> DeadLetters {
        self.core.dead_letters.subscribe()
    }

    /// The runtime that these actors were started in. Connections and tasks that must outlive a
    /// scheduler belong there.
    pub fn host_runtime(&self) -> &Handle {
        &self.core.host_runtime
    }

    /// Resolves, with the child's name, if the root supervisor gave up on a critical child and has
    /// stopped all others. The threads still need [`shutdown`](Self::shutdown).
    pub async fn failed(&self) -> String {
        match self.core.root.control.ended().await {
            Exit::Escalated(child) => child,
            _ => std::future::pending().await,
        }
    }

    /// Stops all actors, last first, and joins the threads. What has not stopped within
    /// [`shutdown_timeout`](Config::shutdown_timeout) is dropped without hooks. Once polled, it
    /// goes on even if the future is dropped.
    pub async fn shutdown(&self) {
        drop(self.shutdown_on_drop());
        if let Some(ended) = self.core.keeper_ended.get() {
            ended.clone().await;
        }
    }

    pub(crate) fn shutdown_on_drop(&self) -> impl Send + use<> {
        ShutdownOnDrop(self.clone())
    }

    /// Resolves when the host's runtime has ended. In a simulation it never does.
    pub(crate) fn host_ended(&self) -> impl Future<Output = ()> + Send + use<> {
        let (mut alive, ended) = oneshot::channel::<()>();
        let is_simulated = self.core.env.is_simulated();
        if !is_simulated {
            self.core.host_runtime.spawn(async move { alive.closed().await });
        }
        async move {
            if is_simulated {
                std::future::pending::<()>().await;
            }
            let _ = ended.await;
        }
    }

    /// The settings in force: `schedulers` and `schedulers_max` are real numbers.
    pub(crate) fn config(&self) -> &Config {
        &self.core.config
    }

    /// The schedulers that take new actors.
    pub(crate) fn schedulers(&self) -> usize {
        self.core.schedulers.online()
    }

    /// Adds or removes schedulers. What runs on a removed one goes on there.
    pub(crate) fn set_schedulers(&self, count: usize) -> io::Result<()> {
        self.core.schedulers.resize(&*self.core.env, count)
    }

    /// Adds a child of the root on a thread of its own kind, which no user's handler can block.
    pub(crate) async fn spawn_apart<A>(&self, mut spec: Spec<A>) -> io::Result<Address<A>>
    where
        A: Actor<Context = Context<A>>,
    {
        self.core.schedulers.start_apart(&*self.core.env)?;
        spec.scheduler = Seating::Apart;
        self.spawn(spec).await.map_err(io::Error::other)
    }

    pub(crate) fn env(&self) -> &SharedEnv {
        &self.core.env
    }

    pub(crate) fn dead_letter(&self, target: &str, message_type: &str, failure: Failure) {
        self.core.dead_letters.record(target, message_type, failure);
    }

    /// Starts an actor outside the tree, which runs only while `fence` is open. Shutdown drops it
    /// without hooks. With a `packer` it is movable: that is called on its state before a move.
    pub(crate) fn activate_as<A: Actor<Context = Context<A>>>(
        &self,
        label: Arc<str>,
        factory: impl FnMut() -> A + Send + 'static,
        packer: Option<Packer<A>>,
        fence: Arc<dyn Fence>,
    ) -> Address<A> {
        let seating = if packer.is_some() { Seating::Movable } else { Seating::Anywhere };
        self.launch_activation(seating, Some(label), Box::new(factory), packer, fence)
    }

    /// Like [`Self::activate_as`], on the scheduler with this index, modulo their number.
    pub(crate) fn activate_on<A: Actor<Context = Context<A>>>(
        &self,
        scheduler: Option<usize>,
        factory: impl FnMut() -> A + Send + 'static,
        fence: Arc<dyn Fence>,
    ) -> Address<A> {
        let seating = scheduler.map_or(Seating::Anywhere, Seating::Index);
        self.launch_activation(seating, None, Box::new(factory), None, fence)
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
        seating: Seating,
        label: Option<Arc<str>>,
        factory: Box<dyn FnMut() -> A + Send>,
        packer: Option<Packer<A>>,
        fence: Arc<dyn Fence>,
    ) -> Address<A> {
        let control = self.new_control(Some(self.place(seating)));
        let mut cell = Cell::new(self.clone(), control, label, self.config().mailbox_capacity);
        cell.packer = packer.map(Box::new);
        let cell = Arc::new(cell);
        host::launch(Arc::clone(&cell), &cell.control, Role::Activation(fence), factory);
        Address::local(cell)
    }

    /// Runs a supervisor's or a pool's task. After shutdown it is dropped.
    pub(crate) fn keep(&self, task: impl Future<Output = ()> + Send + 'static) {
        let _ = self.core.keeper_tasks.send(task.boxed());
    }

    pub(super) fn root(&self) -> Supervisor {
        Supervisor { actors: self.clone(), family: Arc::clone(&self.core.root) }
    }

    pub(super) fn place(&self, seating: Seating) -> Seat {
        self.core.schedulers.seat(seating)
    }

    pub(super) fn capacity(&self, wanted: Option<usize>) -> Result<usize, SpawnError> {
        match wanted {
            Some(0) => Err(SpawnError::Invalid("a mailbox must hold at least one message".into())),
            _ => Ok(wanted.unwrap_or(self.config().mailbox_capacity)),
        }
    }

    pub(super) fn new_control(&self, scheduler: Option<Seat>) -> Arc<Control> {
        Control::new(self.core.next_id.fetch_add(1, Ordering::Relaxed), scheduler)
    }

    pub(super) fn last_id(&self) -> u64 {
        self.core.next_id.load(Ordering::Relaxed)
    }

    pub(super) fn new_cell<A: Actor>(
        &self,
        control: Arc<Control>,
        name: Option<Arc<str>>,
        capacity: usize,
        crew: Option<Arc<dyn Crew>>,
    ) -> Arc<Cell<A>> {
        let mut cell = Cell::new(self.clone(), control, name, capacity);
        cell.crew = crew;
        Arc::new(cell)
    }
}

struct ShutdownOnDrop(Actors);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        self.0.core.root.set_closed(true);
        self.0.core.shutdown.notify_one();
    }
}

impl fmt::Debug for Actors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Actors").field("config", self.config()).finish_non_exhaustive()
    }
}
