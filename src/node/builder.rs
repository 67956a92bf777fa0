//! Describes a node, and starts it.

use std::{fmt, sync::Arc};

use actix::{Actor, Context};
use futures_util::{FutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{oneshot, watch};

use super::{
    Error,
    application::Application,
    handle::{Node, NodeInner},
    identity,
    lifecycle::{self, OpenStore},
};
use crate::{
    actor::Actors,
    architect::Provisioner,
    codec::BoxError,
    config::{Config, ConfigError, Settings},
    entity::{DurableDefinition, Entity, EntitySpec, ShardedDefinition, ShardedSpec},
    env::{Real, SharedEnv},
    jobs::QueueSpec,
    remote::{ErasedProtocol, Protocol},
    storage,
    workflow::{Activity, ActivityContext, ActivityError, TaskQueueSpec, WorkflowSpec},
};

/// What a node will host. A type is used only once every hosting node of the cluster has it.
///
/// Describe an application as one `fn(Builder) -> Builder`. The same function then serves your own
/// `main`, `cli::App` and the simulator.
#[must_use]
pub struct Builder {
    pub(crate) config: Config,
    application: Application,
    pub(crate) starts: StartSteps,
}

/// What the application does at each start of a node.
#[derive(Default)]
pub(crate) struct StartSteps(Vec<StartStep>);

type StartStep = Box<dyn FnOnce(Node) -> BoxFuture<'static, Result<(), BoxError>> + Send>;

impl Node {
    /// Begins the description of a node.
    pub fn builder(config: Config) -> Builder {
        Builder { config, application: Application::default(), starts: StartSteps::default() }
    }
}

impl Builder {
    /// Lets actors and pools of type `A` be called from other nodes and over HTTP, and their
    /// addresses travel in messages. Callers' nodes need it too.
    pub fn protocol<A: Actor<Context = Context<A>>>(mut self, protocol: Protocol<A>) -> Self {
        self.application.protocols.push(ErasedProtocol::of(&Arc::new(protocol)));
        self
    }

    /// Hosts a type of sharded actor.
    pub fn sharded<A: Actor<Context = Context<A>>>(mut self, sharded: ShardedSpec<A>) -> Self {
        let (kind, definition) = ShardedDefinition::new(sharded);
        self.application.protocols.push(kind);
        self.application.sharded.push(definition);
        self
    }

    /// Hosts a type of durable entity.
    pub fn entity<A: Entity>(mut self, entity: EntitySpec<A>) -> Self {
        let (kind, definition) = DurableDefinition::new(entity);
        self.application.protocols.push(kind);
        self.application.durable.push(definition);
        self
    }

    /// Hosts a job queue. It takes jobs once every hosting node has it.
    pub fn queue<J>(mut self, queue: QueueSpec<J>) -> Self {
        self.application.queues.push(queue.settings);
        self
    }

    /// Hosts a type of workflow. It can be started once every hosting node has it.
    pub fn workflow(mut self, workflow: WorkflowSpec) -> Self {
        self.application.workflows.add_workflow(workflow);
        self
    }

    /// Runs `activity` with `code`, if this node has what its task queue requires. It is scheduled
    /// once every hosting node has it. An attempt that times out or is superseded is dropped at its
    /// next `await`.
    pub fn activity<I, O>(
        mut self,
        activity: Activity<I, O>,
        code: impl AsyncFn(ActivityContext, I) -> Result<O, ActivityError> + Send + Sync + 'static,
    ) -> Self
    where
        I: DeserializeOwned + 'static,
        O: Serialize + DeserializeOwned + 'static,
    {
        self.application.workflows.add_activity(activity, code);
        self
    }

    /// Changes the settings of a task queue. Every node must have the same ones, except for
    /// `workers` and `stop_timeout`.
    pub fn task_queue(mut self, queue: TaskQueueSpec) -> Self {
        self.application.workflows.add_queue(queue);
        self
    }

    /// Lets the architect add and remove nodes, in place of `architect.provisioner`.
    pub fn provisioner(mut self, provisioner: impl Provisioner) -> Self {
        self.application.provisioner = Some(Arc::new(provisioner));
        self
    }

    /// Adds a step that [`start`](Self::start) runs last: the place to spawn pools and local
    /// actors, and to work on queues. Steps run in their order, and the first error stops the node.
    ///
    /// The node may not have found its cluster yet. If it has, calls and activities may reach it
    /// before the step has ended.
    ///
    /// ```
    /// use greenroom::{pool::PoolSpec, prelude::*};
    ///
    /// struct Mailer;
    ///
    /// impl AsyncActor for Mailer {}
    ///
    /// fn describe(node: Builder) -> Builder {
    ///     let mailers = PoolSpec::new("mailers", || Async::new(Mailer)).workers(1, 32);
    ///     node.on_start(async |node| node.pools().spawn(mailers).await)
    /// }
    /// ```
    pub fn on_start<F, T, E>(mut self, step: impl FnOnce(Node) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let step = |node| async move { step(node).await.map(drop).map_err(E::into) }.boxed();
        self.starts.0.push(Box::new(step));
        self
    }

    /// Says that this release lacks on purpose what the cluster has used, so that it is not refused
    /// as too old. `name` is as in the refusal, such as `entity:coupon`. What is stored stays as
    /// it is. Once every member has run a release that drops it, later ones need not say so.
    pub fn dropped(mut self, name: &str) -> Self {
        self.application.dropped.push(name.into());
        self
    }

    /// Opens the data folder, listens, and begins to look for the cluster. Local actors and pools
    /// work at once; [`Node::ready`] waits for the rest. It works in any tokio runtime, since the
    /// node has threads of its own. It shuts down when that runtime ends.
    ///
    /// # Errors
    /// Names the cause: a bad setting, a port or folder in use, a name in use, another cluster, or
    /// the error of an [`on_start`](Self::on_start) step.
    pub async fn start(self) -> Result<Node, Error> {
        self.config.check().map_err(ConfigError::from)?;
        let folder = self.config.node.data_dir.clone();
        self.start_in(Arc::new(Real::new()), Box::new(move |env| storage::open(env, &folder))).await
    }

    pub(crate) async fn start_in(
        mut self,
        env: SharedEnv,
        open_store: OpenStore,
    ) -> Result<Node, Error> {
        let starts = std::mem::take(&mut self.starts);
        let node = self.launch(env, open_store).await?;
        if let Err(error) = starts.run(&node).await {
            // If the node has stopped by itself, that is why the step failed.
            node.shutdown().await?;
            return Err(error);
        }
        Ok(node)
    }

    async fn launch(self, env: SharedEnv, open_store: OpenStore) -> Result<Node, Error> {
        let Self { config, application, .. } = self;
        let open_store: OpenStore = match config.node.client {
            true => Box::new(|env| Ok(identity::client_store(env))),
            false => open_store,
        };
        let no_thread = |error| Error::Broken(format!("cannot start the node's threads: {error}"));
        let actors = Actors::start_in(env.clone(), config.actors.clone()).map_err(no_thread)?;
        let (stop, stopping) = watch::channel(None);
        let (started, layers) = oneshot::channel();
        let (end, outcome) = oneshot::channel();
        // However the thread ends: if this future was dropped, nobody else would stop the actors.
        let guard = actors.shutdown_on_drop();
        let hosted = actors.clone();
        let main = move || {
            let running =
                lifecycle::run(config, application, hosted, open_store, started, stopping);
            running.map(|outcome| drop((end.send(outcome), guard))).boxed_local()
        };
        let thread = env.spawn_thread("greenroom-node".into(), Box::new(main));
        let ended = async move {
            let joined = thread.map_err(no_thread).map(|thread| thread.join());
            let outcome = match joined {
                Ok(joined) => joined.then(|()| outcome).await.ok(),
                Err(error) => Some(Err(error)),
            };
            // The thread has done this, unless it never ran or panicked.
            actors.shutdown().await;
            outcome.unwrap_or_else(|| Err(Error::Broken("the node's thread panicked".into())))
        };
        let Ok(layers) = layers.await else {
            return Err(ended.await.expect_err("only an error ends a node before it has started"));
        };
        Ok(Node(Arc::new(NodeInner { layers, stop, ended: ended.boxed().shared() })))
    }
}

impl StartSteps {
    pub(crate) async fn run(self, node: &Node) -> Result<(), Error> {
        for step in self.0 {
            let done = step(node.clone()).await;
            done.map_err(|error| Error::Application(crate::pool::explain(&*error)))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.config).finish_non_exhaustive()
    }
}
