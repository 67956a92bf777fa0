//! The workflows, activities and task queues that one node has.

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{
    Activity, ActivityContext, ActivityError, Blockage, Error, TaskQueueSpec, WorkflowSpec,
    activity::ActivityCode, counts::Attention, limits::check_name, names::DEFAULT_QUEUE,
    windows::Windows,
};
use crate::{
    actor::CountedBroadcast,
    collections::{VecMap, VecSet},
    ids::ShardId,
    jobs::QueueSettings,
    shard::{Format, Release},
};

/// Counts by type and the status that a workflow has reached.
pub(crate) type Counts = CountedBroadcast<(&'static str, &'static str), Blocked>;

#[derive(Clone)]
pub(crate) struct Blocked {
    pub(crate) kind: String,
    pub(crate) id: String,
    pub(crate) blockage: Blockage,
}

#[derive(Default)]
pub(crate) struct Registry {
    pub(super) workflows: VecMap<&'static str, WorkflowSpec>,
    pub(super) activities: VecMap<&'static str, ActivityCode>,
    /// Until the job queues take them.
    queues: VecMap<&'static str, TaskQueueSpec>,
    pub(super) queue_names: VecSet<&'static str>,
    /// Those that are meant to hold a backlog, up to a capacity that the application has set.
    pub(super) queues_with_capacity: VecSet<&'static str>,
    pub(super) counts: Counts,
    /// By the instance of each shard's service.
    pub(super) attention: Mutex<VecMap<u64, Attention>>,
    pub(super) windows: Windows,
    /// Until when this node refuses a type's starts for a shard that has refused one.
    pub(super) starts_paused: Mutex<VecMap<(&'static str, ShardId), Instant>>,
    /// Activities that were asked for in vain. Their names are constants, so there are few.
    missed: Mutex<VecSet<String>>,
    /// The first thing that keeps the node from starting.
    fault: Option<String>,
}

impl Registry {
    pub(crate) fn add_workflow(&mut self, spec: WorkflowSpec) {
        let name = spec.name;
        let checked = spec.check();
        let is_new = self.workflows.insert(name, spec).is_none();
        self.note(checked, is_new, "workflows", name);
    }

    pub(crate) fn add_activity<I: DeserializeOwned + 'static, O>(
        &mut self,
        activity: Activity<I, O>,
        code: impl AsyncFn(ActivityContext, I) -> Result<O, ActivityError> + Send + Sync + 'static,
    ) where
        O: Serialize + DeserializeOwned + 'static,
    {
        let Activity { name, queue, .. } = activity;
        let checked = check_name("an activity", name).and(check_name("a task queue", queue));
        let is_new = self.activities.insert(name, ActivityCode::new(queue, code)).is_none();
        self.queue_names.insert(queue);
        self.note(checked.map_err(|error| error.to_string()), is_new, "activities", name);
    }

    pub(crate) fn add_queue(&mut self, queue: TaskQueueSpec) {
        let name = queue.name;
        let checked = check_name("a task queue", queue.name);
        if queue.has_capacity {
            self.queues_with_capacity.insert(name);
        }
        let is_new = self.queues.insert(name, queue).is_none();
        self.queue_names.insert(name);
        self.note(checked.map_err(|error| error.to_string()), is_new, "task queues", name);
    }

    fn note(&mut self, checked: Result<(), String>, is_new: bool, what: &str, name: &str) {
        let twice = || (!is_new).then(|| format!("two {what} are named {name:?}"));
        self.fault = self.fault.take().or(checked.err()).or_else(twice);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.workflows.is_empty() && self.queue_names.is_empty()
    }

    pub(crate) fn describe(&self, release: &mut Release) {
        self.workflows.values().for_each(|spec| spec.describe(release));
        self.activities.keys().for_each(|name| release.has(Format::activity(name)));
        // Every node with a workflow has the default one.
        let queues = self.queue_names.iter().filter(|name| **name != DEFAULT_QUEUE);
        queues.for_each(|name| release.has(Format::tasks(name)));
    }

    /// The job queues that the activities run on.
    pub(crate) fn take_queues(&mut self) -> Result<Vec<QueueSettings>, String> {
        self.fault.take().map_or(Ok(()), Err)?;
        if !self.is_empty() {
            self.queue_names.insert(DEFAULT_QUEUE);
        }
        let queue =
            |name: &&'static str| self.queues.remove(name).unwrap_or(TaskQueueSpec::new(name));
        Ok(self.queue_names.iter().map(queue).map(TaskQueueSpec::into_settings).collect())
    }

    /// Says once that a workflow has asked for an activity which this node was not given.
    pub(super) fn warn_if_missing(&self, activity: &str) {
        if !self.activities.contains_key(activity) && self.missed.lock().insert(activity.into()) {
            tracing::warn!(
                activity,
                "a workflow waits for an activity that this node lacks; give it to every node's builder"
            );
        }
    }

    pub(super) fn find(&self, name: &str) -> Option<&WorkflowSpec> {
        self.workflows.get(name)
    }

    pub(super) fn workflow(&self, name: &str) -> Result<&WorkflowSpec, Error> {
        self.find(name).ok_or_else(|| {
            let known: Vec<_> = self.workflows.keys().copied().collect();
            let known = known.join(", ");
            Error::Unknown(format!("there is no workflow type {name:?}; the types are: {known}"))
        })
    }
}
