//! Describes a node, and starts it.

use std::{fmt, sync::Arc};

use actix::{Actor, Context};
use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};

use super::{
    Error, Handle, Node, identity,
    runtime::{self, OpenStore, Plan},
    services::{Declared, Types},
    starts::Starts,
};
use crate::{
    actor::Actors,
    config::{Config, ConfigError, Settings},
    entity::{DurableDefinition, Entity, EntitySpec, ShardedDefinition, ShardedSpec},
    env::{Real, SharedEnv},
    remote::{Kind, Protocol},
    storage,
};

/// What a node will host. A type is used only once every hosting node of the cluster has it.
///
/// Describe an application as one `fn(Builder) -> Builder`. The same function then serves your own
/// `main`, `cli::App` and the simulator.
#[must_use]
pub struct Builder {
    pub(crate) config: Config,
    types: Types,
    pub(super) services: Declared,
    pub(super) scaling: super::scaling::Declared,
    pub(crate) starts: Starts,
}

impl Builder {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            types: Types::default(),
            services: Declared::default(),
            scaling: Default::default(),
            starts: Starts::default(),
        }
    }

    /// Lets actors and pools of type `A` be called from other nodes and over HTTP, and their
    /// addresses travel in messages. Callers' nodes need it too.
    pub fn protocol<A: Actor<Context = Context<A>>>(mut self, protocol: Protocol<A>) -> Self {
        self.types.kinds.push(Kind::of(&Arc::new(protocol)));
        self
    }

    /// Hosts a type of sharded actor.
    pub fn sharded<A: Actor<Context = Context<A>>>(mut self, sharded: ShardedSpec<A>) -> Self {
        let (kind, definition) = ShardedDefinition::new(sharded);
        self.types.kinds.push(kind);
        self.types.sharded.push(definition);
        self
    }

    /// Hosts a type of durable entity.
    pub fn entity<A: Entity>(mut self, entity: EntitySpec<A>) -> Self {
        let (kind, definition) = DurableDefinition::new(entity);
        self.types.kinds.push(kind);
        self.types.durable.push(definition);
        self
    }

    /// Says that this release lacks on purpose what the cluster has used, so that it is not refused
    /// as too old. `name` is as in the refusal, such as `entity:coupon`. What is stored stays as
    /// it is. Once every member has run a release that drops it, later ones need not say so.
    pub fn dropped(mut self, name: &str) -> Self {
        self.types.dropped.push(name.into());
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
        let Self { config, mut types, mut services, scaling, .. } = self;
        services.add_types(&mut types);
        let open_store: OpenStore = match config.node.client {
            true => Box::new(|env| Ok(identity::client_store(env))),
            false => open_store,
        };
        let no_thread = |error| Error::Broken(format!("cannot start the node's threads: {error}"));
        let actors = Actors::start_in(env.clone(), config.actors.clone()).map_err(no_thread)?;
        let plan = Plan {
            env: env.clone(),
            config: config.clone(),
            actors: actors.clone(),
            open_store,
            types,
            services,
            scaling,
        };
        let (stop, stopping) = watch::channel(None);
        let (started, parts) = oneshot::channel();
        let (end, outcome) = oneshot::channel();
        // However the thread ends: if this future was dropped, nobody else would stop the actors.
        let guard = actors.shutdown_on_drop();
        let main = move || {
            let report = move |outcome| drop((end.send(outcome), guard));
            runtime::run(plan, started, stopping).map(report).boxed_local()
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
        match parts.await {
            Ok(parts) => {
                Ok(Node(Arc::new(Handle { config, parts, stop, ended: ended.boxed().shared() })))
            }
            Err(_) => {
                Err(ended.await.expect_err("only an error ends a node before it has started"))
            }
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.config).finish_non_exhaustive()
    }
}
