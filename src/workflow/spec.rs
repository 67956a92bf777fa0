//! How an application describes its workflows and task queues.

use std::{
    collections::BTreeMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Blockage, Context, History, Signal, Workflow, WorkflowError,
    limits::{HISTORY_EVENTS_MAX, check_name},
    machine::{Code, Machine},
    names::START_TO_CLOSE,
    payload::Payload,
};
use crate::{
    codec::value,
    jobs::{QueueSettings, QueueSpec},
    shard::{Format, Release},
};

pub(super) const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// A start that is sent again must still find the workflow that its first attempt made.
const RETENTION_MIN: Duration = Duration::from_secs(60);

/// Leaves room for a step or two before the warning.
const HISTORY_LIMIT_MIN: u64 = 20;

/// Says why a payload is not of some type.
pub(super) type PayloadCheck = fn(&Payload) -> Result<(), String>;

pub(super) fn check<T: DeserializeOwned>(payload: &Payload) -> Result<(), String> {
    let read = catch_unwind(AssertUnwindSafe(|| payload.decode::<T>().map(drop)));
    read.unwrap_or_else(|_| Err("its serde implementation panicked".into()))
}

/// A type of workflow with its code, to be given to a node's builder. [`Workflow::runs`] makes one.
#[derive(Clone)]
#[must_use]
pub struct WorkflowSpec {
    pub(super) name: &'static str,
    pub(super) code: Code,
    pub(super) check_input: PayloadCheck,
    /// Encodes a result anew, so that one of format 1 is shown as JSON would show it.
    pub(super) show_result: fn(&Payload) -> Option<Payload>,
    pub(super) signals: BTreeMap<&'static str, PayloadCheck>,
    pub(super) retention: Duration,
    pub(super) history_limit: u64,
    /// The one that is started, and the highest that the code can run.
    versions: (u32, u32),
    /// Each with whether this release takes it.
    patches: BTreeMap<&'static str, bool>,
}

impl<I: DeserializeOwned + 'static, O: Serialize + DeserializeOwned + 'static> Workflow<I, O> {
    /// Joins the name to its code.
    pub fn runs(
        self,
        code: impl AsyncFn(Context, I) -> Result<O, WorkflowError> + Send + Sync + 'static,
    ) -> WorkflowSpec {
        let code = Arc::new(code);
        let code: Code = Arc::new(move |ctx: Context, input: Payload| {
            let code = code.clone();
            let run = async move {
                let first_step = ctx.state.borrow().next_step;
                let input = ctx.read(first_step, "the input", &input).await;
                let result = code(ctx.clone(), input).await?;
                ctx.new_payload("the workflow's result", &result, value::decode)
            };
            run.boxed_local()
        });
        WorkflowSpec {
            name: self.name,
            code,
            check_input: check::<I>,
            show_result: |result| Payload::unchecked("", &result.decode::<O>().ok()?).ok(),
            signals: BTreeMap::new(),
            retention: RETENTION,
            history_limit: HISTORY_EVENTS_MAX,
            versions: (1, 1),
            patches: BTreeMap::new(),
        }
    }
}

impl WorkflowSpec {
    /// Lists a signal that it takes. Once any is listed, clients are refused a signal with another
    /// name, or with a value of another type.
    pub fn accepts<T: DeserializeOwned>(mut self, signal: Signal<T>) -> Self {
        self.signals.insert(signal.name, check::<T>);
        self
    }

    /// How long a workflow is kept after its end: a week by default, and at least a minute. Its id
    /// is taken until then.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = retention;
        self
    }

    /// Lowers the limit on one run's history from 50,000 events, to at least 20. It holds for runs
    /// that begin afterwards.
    pub fn history_limit(mut self, events: u64) -> Self {
        self.history_limit = events;
        self
    }

    /// Declares a change that the code has behind [`Context::patched`]. Runs take its new side only
    /// once every node has it, and from then on a release without it is refused.
    pub fn patch(mut self, change: &'static str) -> Self {
        self.patches.insert(change, true);
        self
    }

    /// Like [`patch`](Self::patch), but this release only replays the new side, and never chooses
    /// it. So it can be rolled back, and so can the next one, which does choose it.
    pub fn reads_patch(mut self, change: &'static str) -> Self {
        self.patches.insert(change, false);
        self
    }

    /// The version of the workflows that this release starts: 1 by default. Raise it when an
    /// earlier release could not read their input; they then start only once every node reads it.
    pub fn version(mut self, version: u32) -> Self {
        self.versions.0 = version;
        self
    }

    /// Says that this release can run workflows up to a later `version` than it starts. The next
    /// release can then start those from its first node on.
    pub fn reads_version(mut self, version: u32) -> Self {
        self.versions.1 = version;
        self
    }

    pub(super) fn describe(&self, release: &mut Release) {
        let (writes, reads) = self.versions;
        release.add(Format::workflow(self.name), reads.max(writes), Some(writes));
        for (change, is_taken) in &self.patches {
            release.add(Format::patch(self.name, change), 1, is_taken.then_some(1));
        }
    }

    /// Runs the code on an exported history, to show that deploying it would not block that
    /// workflow. It needs no node, and runs no activity.
    ///
    /// # Errors
    /// What the workflow would be blocked with.
    pub fn replay(&self, history: &History) -> Result<(), Box<Blockage>> {
        let mut machine = Machine::new(self.code.clone(), Rc::default(), None);
        machine.replay(history.0.clone()).map_err(Box::new)
    }

    /// As a node replays it, which knows the types of its entities' commands.
    #[cfg(test)]
    pub(crate) fn replay_on(
        &self,
        node: &super::Workflows,
        history: &History,
    ) -> Result<(), Blockage> {
        Machine::new(self.code.clone(), Rc::default(), Some(node.client.remotes.clone()))
            .replay(history.0.clone())
    }

    pub(super) fn check(&self) -> Result<(), String> {
        check_name("a workflow", self.name).map_err(|error| error.to_string())?;
        let signals = self.signals.keys().try_for_each(|name| check_name("a signal", name));
        let fault = match signals {
            Err(error) => error.to_string(),
            _ if self.retention < RETENTION_MIN => "`retention` must be at least a minute".into(),
            _ if !(HISTORY_LIMIT_MIN..=HISTORY_EVENTS_MAX).contains(&self.history_limit) => {
                format!("`history_limit` must be from {HISTORY_LIMIT_MIN} to {HISTORY_EVENTS_MAX}")
            }
            Ok(()) => return Ok(()),
        };
        Err(format!("workflow {:?}: {fault}", self.name))
    }
}

impl fmt::Debug for WorkflowSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkflowSpec").field("name", &self.name).finish_non_exhaustive()
    }
}

/// The settings of a task queue. A queue that an activity names needs this only to change them.
#[derive(Debug)]
#[must_use]
pub struct TaskQueueSpec {
    pub(super) name: &'static str,
    pub(super) has_capacity: bool,
    spec: QueueSpec<()>,
}

impl TaskQueueSpec {
    /// Activities that name no queue run on the one called `default`.
    pub fn new(name: &'static str) -> Self {
        let spec = QueueSpec::task_queue(name).workers(8, 512).timeout(START_TO_CLOSE);
        Self { name, has_capacity: false, spec }
    }

    /// Runs its activities only on nodes that have `capability` in `node.capabilities`.
    pub fn requires(self, capability: &str) -> Self {
        Self { spec: self.spec.requires(capability), ..self }
    }

    /// The bounds of its pool on this node, which the architect sizes: 8 to 512 workers by default.
    pub fn workers(self, min: usize, max: usize) -> Self {
        Self { spec: self.spec.workers(min, max), ..self }
    }

    /// How long a shard waits for word from a node that runs its activities, before it retries
    /// them. See [`QueueSpec::lease`].
    pub fn lease(self, lease: Duration) -> Self {
        Self { spec: self.spec.lease(lease), ..self }
    }

    /// How long running attempts may take to finish when their node stops gracefully: 10 s by
    /// default.
    pub fn stop_timeout(self, timeout: Duration) -> Self {
        Self { spec: self.spec.stop_timeout(timeout), ..self }
    }

    /// Lets the queue hold a backlog: this many activities may be open before clients are refused
    /// new workflows of the types that fill it. Each shard holds an equal part, rounded up.
    ///
    /// By default that is a million, but they are also refused while 8,192 activities are ready and
    /// the oldest has waited for a second.
    pub fn capacity(self, activities: u64) -> Self {
        Self { spec: self.spec.capacity(activities), has_capacity: true, ..self }
    }

    pub(super) fn into_settings(self) -> QueueSettings {
        self.spec.settings
    }
}
