//! The handle that an application holds to a running node.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use actix::{Actor, Context};
use futures_util::future::{BoxFuture, Shared};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::watch;

use super::{Error, NotReady, layers::Layers, lifecycle::StopMode};
use crate::{
    actor::{Actors, Address},
    cache::Cache,
    config::Config,
    entity::{Catalog, Entity, Parked},
    ids::{NodeName, ShardId},
    jobs::{self, Queue, Queues},
    pipeline::Pipelines,
    placement,
    pool::{Pools, resource::Resources},
    remote::{Locator, Place},
    routing::Routing,
    topic::{Topic, Topics},
    workflow::{self, Workflow, Workflows},
};

/// How often [`Node::ready`] looks.
const READY_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A running node. Clones share it. When the last is dropped, or the runtime that started it ends,
/// it shuts down in the background.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// use greenroom::{Config, Node};
///
/// let node = Node::builder(Config::standalone(&folder)).start().await?;
/// node.ready(std::time::Duration::from_secs(30)).await?;
///
/// node.cache().set("greeting", "hello", None).await?;
/// assert_eq!(node.cache().get("greeting").await?.unwrap().value, "hello");
/// node.shutdown().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Node(pub(super) Arc<NodeInner>);

pub(super) struct NodeInner {
    pub(super) layers: Arc<Layers>,
    pub(super) stop: watch::Sender<Option<StopMode>>,
    pub(super) ended: Shared<BoxFuture<'static, Result<(), Error>>>,
}

impl Node {
    /// This node's name.
    pub fn name(&self) -> &NodeName {
        &self.0.layers.config.node.name
    }

    /// The settings that it was started with.
    pub fn config(&self) -> &Config {
        &self.0.layers.config
    }

    /// Where other nodes reach it, with the real port if port 0 was configured.
    pub fn address(&self) -> SocketAddr {
        self.0.layers.transport.identity().address
    }

    /// Its schedulers, root supervisor, registry and dead letters.
    pub fn actors(&self) -> &Actors {
        &self.0.layers.actors
    }

    /// Its worker pools, which its architect sizes.
    pub fn pools(&self) -> &Pools {
        &self.0.layers.pools
    }

    /// Its resource pools, which its architect sizes.
    pub fn resources(&self) -> &Resources {
        &self.0.layers.resources
    }

    /// Its pipelines. When it shuts down, they get `actors.stop_timeout` to drain.
    pub fn pipelines(&self) -> &Pipelines {
        &self.0.layers.pipelines
    }

    /// Its routers to the cluster's pools, and the health checks of its own.
    pub fn routing(&self) -> &Routing {
        &self.0.layers.routing
    }

    /// The cluster's job queue called `name`.
    ///
    /// # Errors
    /// If the builder was given no such queue, or one with another type of job.
    pub fn queue<J: Serialize + DeserializeOwned + 'static>(
        &self,
        name: &str,
    ) -> Result<Queue<J>, jobs::Error> {
        self.queues().get(name)
    }

    pub(crate) fn queues(&self) -> &Queues {
        &self.0.layers.queues
    }

    /// The workflow of this type and id, which need not exist yet. An id has 1 to 512 bytes.
    pub fn workflow<I, O>(&self, workflow: Workflow<I, O>, id: &str) -> workflow::Handle<I, O> {
        self.workflows().workflow(workflow, id)
    }

    /// All workflows, as a handle that an actor can keep.
    pub fn workflows(&self) -> &Workflows {
        &self.0.layers.workflows
    }

    /// The cluster's cache.
    pub fn cache(&self) -> &Cache {
        &self.0.layers.cache
    }

    /// The cluster's topic called `name`, which has 1 to 256 bytes.
    pub fn topic<M>(&self, name: &str) -> Topic<M> {
        self.topics().topic(name)
    }

    /// All topics, as a handle that an actor can keep.
    pub fn topics(&self) -> &Topics {
        &self.0.layers.topics
    }

    /// The sharded actor or durable entity of `key`, wherever it is. A key has at most 1,024 bytes.
    pub fn sharded<A: Actor<Context = Context<A>>>(&self, key: &str) -> Address<A> {
        self.0.layers.remotes.address(Place::Keyed(key.into()))
    }

    /// All durable entities of one type: to list or delete them, or to read their feed.
    pub fn entities<A: Entity>(&self) -> Catalog<A> {
        Catalog::new(self.0.layers.durable_entities.clone())
    }

    /// The messages and reminders, in the whole cluster, whose handlers have failed.
    pub fn parked(&self) -> &Parked {
        &self.0.layers.durable_entities.parked
    }

    /// Whichever actor or pool is registered as `name` on `node` when a message arrives there.
    pub fn remote<A: Actor<Context = Context<A>>>(
        &self,
        node: &NodeName,
        name: &str,
    ) -> Address<A> {
        self.0.layers.remotes.address(Place::Named { node: node.clone(), name: name.into() })
    }

    /// The shard of a sharded actor's or the cache's key. `None` until this node has a cluster.
    pub fn shard_of(&self, key: &str) -> Option<ShardId> {
        Some(placement::shard_of(key.as_bytes(), self.0.layers.shards.directory().shard_count()?))
    }

    /// Waits until this node is a member, is in touch with a majority, and votes in its shards with
    /// replicas that keep up. With a zero `timeout` it only looks. A client waits until it knows a
    /// live leader of every shard.
    ///
    /// # Errors
    /// Says what the node was still waiting for.
    pub async fn ready(&self, timeout: Duration) -> Result<(), NotReady> {
        let start = tokio::time::Instant::now();
        loop {
            if self.0.layers.has_stopped() {
                return Err(NotReady("it has stopped".into()));
            }
            match self.0.layers.shards.unready() {
                None => return Ok(()),
                Some(reason) if start.elapsed() >= timeout => return Err(NotReady(reason)),
                Some(_) => tokio::time::sleep(READY_POLL_INTERVAL).await,
            }
        }
    }

    /// Hands over its leads, stops its actors, tells the others that it has left, and releases
    /// its threads, ports and data folder. It stays a member, expected back.
    ///
    /// # Errors
    /// If the node had stopped by itself, why.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.stop(StopMode::Gracefully).await
    }

    /// Stops as a crash would look to the other nodes: at once, with no hand-over and no word.
    /// For trying out failover.
    ///
    /// # Errors
    /// If the node had stopped by itself, why.
    pub async fn abort(&self) -> Result<(), Error> {
        self.stop(StopMode::Abruptly).await
    }

    /// Waits until the node has stopped: because it was told to, was drained, or failed.
    ///
    /// # Errors
    /// If it stopped by itself, why: a failed disk, a twin, or a critical actor.
    pub async fn stopped(&self) -> Result<(), Error> {
        self.0.ended.clone().await
    }

    async fn stop(&self, how: StopMode) -> Result<(), Error> {
        self.0.stop.send_modify(|stop| *stop = Some(how).max(*stop));
        self.stopped().await
    }

    pub(crate) fn stray_clocks(&self) -> Vec<(NodeName, i64)> {
        self.0.layers.clocks.strays()
    }

    pub(crate) fn layers(&self) -> &Arc<Layers> {
        &self.0.layers
    }

    #[cfg(any(test, feature = "sim"))]
    pub(crate) fn own_decisions(&self) -> Vec<crate::architect::Decision> {
        self.0.layers.architect.log.all()
    }

    #[cfg(test)]
    pub(crate) fn runtime(&self) -> &crate::runtime::Runtime {
        &self.0.layers.runtime
    }

    #[cfg(any(test, feature = "sim"))]
    pub(crate) fn shards(&self) -> &crate::shard::Shards {
        &self.0.layers.shards
    }

    #[cfg(test)]
    pub(crate) fn view(&self) -> Arc<crate::membership::View> {
        self.0.layers.membership.view()
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("name", self.name()).field("address", &self.address()).finish()
    }
}
