//! The node's side of job queues.

use std::convert::Infallible;

use serde::{Serialize, de::DeserializeOwned};

use super::{Footing, Types};
use crate::{
    jobs::{self, Queue, QueueSpec, Queues, Terms},
    node::{Builder, Error, Node},
};

/// What the builder was told.
#[derive(Default)]
pub(in crate::node) struct Declared(Vec<Terms>);

pub(in crate::node) struct Running(pub(super) Queues);

impl Builder {
    /// Hosts a job queue. It takes jobs once every hosting node has it.
    pub fn queue<J>(mut self, queue: QueueSpec<J>) -> Self {
        self.services.jobs.0.push(queue.terms);
        self
    }
}

impl Node {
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
        &self.0.parts.services.jobs.0
    }
}

impl Declared {
    pub(super) fn add_types(&mut self, types: &mut Types) {
        self.0.iter().for_each(|terms| terms.describe(&mut types.of_services));
        if !self.0.is_empty() {
            types.kinds.extend(Queues::kinds());
        }
    }

    /// `hosted` are the task queues of workflows.
    pub(super) async fn start(
        mut self,
        footing: &Footing<'_>,
        hosted: Vec<Terms>,
    ) -> Result<Running, Error> {
        self.0.extend(hosted);
        let &Footing { config, transport, membership, remotes, shards, durables, pools, .. } =
            footing;
        let ground = jobs::Ground { transport, membership, remotes, shards, durables, pools };
        Queues::new(self.0, &config.node.capabilities, ground).map(Running).map_err(Error::Protocol)
    }
}

impl Running {
    pub(super) async fn run(&self) -> Infallible {
        self.0.run().await
    }

    pub(super) async fn leave(&self) {
        self.0.leave().await;
    }
}
