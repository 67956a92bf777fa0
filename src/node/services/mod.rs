//! The services that stand on the shards and on remote calls. Each file joins one to the node.

mod capacity;
mod clocks;
mod jobs;
mod pipelines;
mod routing;
mod workflows;

use std::{convert::Infallible, sync::Arc};

use super::Error;
use crate::{
    actor::Actors,
    cache::Cache,
    config::Config,
    entity::{DurableDefinition, ShardedDefinition},
    membership::Membership,
    pool::Pools,
    remote::{Kind, Remotes},
    runtime::Runtime,
    shard::{Release, Shards},
    storage::Store,
    topic::Topics,
    transport::Transport,
};

/// The protocols, sharded actors and entities that a node hosts.
#[derive(Default)]
pub(super) struct Types {
    pub(super) kinds: Vec<Kind>,
    pub(super) sharded: Vec<ShardedDefinition>,
    pub(super) durable: Vec<DurableDefinition>,
    pub(super) dropped: Vec<String>,
    /// What the services read and write.
    of_services: Release,
}

impl Types {
    pub(super) fn release(&self) -> Result<Release, String> {
        let mut release = self.of_services.clone();
        self.sharded.iter().for_each(|sharded| sharded.describe(&mut release));
        self.durable.iter().for_each(|durable| durable.describe(&mut release));
        release.finish(&self.dropped)
    }
}

/// The layers below the services. None serves before the services have started.
pub(super) struct Footing<'a> {
    pub(super) config: &'a Config,
    pub(super) actors: &'a Actors,
    pub(super) pools: &'a Pools,
    pub(super) cache: &'a Cache,
    pub(super) topics: &'a Topics,
    pub(super) store: &'a Arc<dyn Store>,
    pub(super) transport: &'a Transport,
    pub(super) membership: &'a Membership,
    pub(super) shards: &'a Shards,
    pub(super) remotes: &'a Remotes,
    pub(super) runtime: &'a Runtime,
}

#[derive(Default)]
pub(super) struct Declared {
    pub(super) jobs: jobs::Declared,
    pub(super) workflows: workflows::Declared,
}

pub(super) struct Services {
    pub(super) capacity: capacity::Running,
    pub(super) clocks: clocks::Running,
    pub(super) jobs: jobs::Running,
    pub(super) pipelines: pipelines::Running,
    pub(super) routing: routing::Running,
    pub(super) workflows: workflows::Running,
}

impl Declared {
    pub(super) fn add_types(&mut self, types: &mut Types) {
        self.jobs.add_types(types);
        self.workflows.add_types(types);
    }

    pub(super) async fn start(mut self, footing: &Footing<'_>) -> Result<Services, Error> {
        let jobs = self.jobs.start(footing, self.workflows.take_queues()?).await?;
        let capacity = capacity::Running::start(footing);
        Ok(Services {
            clocks: clocks::Running::start(footing),
            pipelines: pipelines::Running::start(footing),
            routing: routing::Running::start(footing),
            workflows: self.workflows.start(footing, &jobs.0, &capacity.resources).await?,
            capacity,
            jobs,
        })
    }
}

impl Services {
    /// On the node's own thread, so it runs no user's code.
    pub(super) async fn run(&self) -> Infallible {
        tokio::select! {
            biased;
            never = self.capacity.run() => never,
            never = self.clocks.run() => never,
            never = self.jobs.run() => never,
            never = self.routing.run() => never,
        }
    }

    /// Lets work in hand end, while the node still serves its shards.
    pub(super) async fn leave(&self) {
        futures_util::future::join3(
            self.jobs.leave(),
            self.pipelines.leave(),
            self.routing.leave(),
        )
        .await;
    }
}
