//! The node's side of workflows.

use serde::{Serialize, de::DeserializeOwned};

use super::{Footing, Types};
use crate::{
    jobs::{QueueSettings, Queues},
    node::{Builder, Error, Node},
    pool::resource::Resources,
    workflow::{
        Activity, ActivityContext, ActivityError, Handle, NodeHandles, Registry, TaskQueueSpec,
        Workflow, WorkflowSpec, Workflows,
    },
};

/// What the builder was told.
#[derive(Default)]
pub(in crate::node) struct Declared(Registry);

pub(in crate::node) struct Running(Workflows);

impl Builder {
    /// Hosts a type of workflow. It can be started once every hosting node has it.
    pub fn workflow(mut self, workflow: WorkflowSpec) -> Self {
        self.services.workflows.0.add_workflow(workflow);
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
        self.services.workflows.0.add_activity(activity, code);
        self
    }

    /// Changes the settings of a task queue. Every node must have the same ones, except for
    /// `workers` and `stop_timeout`.
    pub fn task_queue(mut self, queue: TaskQueueSpec) -> Self {
        self.services.workflows.0.add_queue(queue);
        self
    }
}

impl Node {
    /// The workflow of this type and id, which need not exist yet. An id has 1 to 512 bytes.
    pub fn workflow<I, O>(&self, workflow: Workflow<I, O>, id: &str) -> Handle<I, O> {
        self.workflows().workflow(workflow, id)
    }

    /// All workflows, as a handle that an actor can keep.
    pub fn workflows(&self) -> &Workflows {
        &self.0.parts.services.workflows.0
    }
}

impl Declared {
    pub(super) fn add_types(&mut self, types: &mut Types) {
        self.0.describe(&mut types.of_services);
    }

    pub(super) fn take_queues(&mut self) -> Result<Vec<QueueSettings>, Error> {
        self.0.take_queues().map_err(Error::Protocol)
    }

    pub(super) async fn start(
        self,
        footing: &Footing<'_>,
        queues: &Queues,
        resources: &Resources,
    ) -> Result<Running, Error> {
        let handles = NodeHandles {
            remotes: footing.remotes.clone(),
            cache: footing.cache.clone(),
            pools: footing.pools.clone(),
            resources: resources.clone(),
            topics: footing.topics.clone(),
        };
        let started = Workflows::start(self.0, queues, footing.runtime, handles).await;
        started.map(Running).map_err(|why| Error::Broken(format!("cannot run activities: {why}")))
    }
}
