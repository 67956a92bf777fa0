//! The node's side of job queues.

use std::convert::Infallible;

use serde::{Serialize, de::DeserializeOwned};

use super::{Footing, Types};
use crate::{
    jobs::{self, Queue, QueueSettings, QueueSpec, Queues},
    node::{Builder, Error, Node},
};

/// What the builder was told.
#[derive(Default)]
pub(in crate::node) struct Declared(Vec<QueueSettings>);

pub(in crate::node) struct Running(pub(super) Queues);

impl Builder {
    /// Hosts a job queue. It takes jobs once every hosting node has it.
    pub fn queue<J>(mut self, queue: QueueSpec<J>) -> Self {
        self.services.jobs.0.push(queue.settings);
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
        self.0.iter().for_each(|settings| settings.describe(&mut types.of_services));
    }

    /// `task_queues` are those of workflows.
    pub(super) async fn start(
        mut self,
        footing: &Footing<'_>,
        task_queues: Vec<QueueSettings>,
    ) -> Result<Running, Error> {
        self.0.extend(task_queues);
        let &Footing { config, transport, membership, runtime, pools, .. } = footing;
        let capabilities = &config.node.capabilities;
        let queues = Queues::new(self.0, capabilities, transport, membership, runtime, pools);
        queues.map(Running).map_err(Error::Protocol)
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
