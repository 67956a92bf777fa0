//! An activity on its worker.

use std::{
    fmt,
    future::{pending, ready},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use actix::Actor;
use futures_util::{FutureExt, future::LocalBoxFuture};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::sync::Notify;

use super::{
    Either, ErrorKind, Token, WorkflowError,
    history::is_default,
    limits::split_key,
    machine::StepOutcome,
    names::ActivityPolicy,
    payload::Payload,
    select,
    spec::{PayloadCheck, check},
};
use crate::{
    actor::Address,
    cache::Cache,
    codec::{cbor::Record, value},
    ids::NodeName,
    jobs::{Heartbeat, JobError, JobId, wire::AttemptOutcome},
    pool::{Pools, resource::Resources},
    remote::{Place, Remotes},
    topic::Topics,
};

/// Details travel with a node's polls of a partition, those of all its attempts at once.
pub(super) const DETAILS_BYTES_MAX: usize = 4 * 1024;

/// Why an attempt failed: [`retryable`](JobError::retryable), as any error becomes through `?`, or
/// [`fatal`](JobError::fatal), which ends the activity at once.
pub type ActivityError = JobError;

/// An activity, as its job holds it.
#[derive(Serialize, Deserialize)]
pub(super) struct Task {
    #[serde(rename = "w")]
    pub(super) workflow: Arc<str>,
    #[serde(rename = "s")]
    pub(super) step: u64,
    #[serde(rename = "n")]
    pub(super) name: String,
    #[serde(rename = "i")]
    pub(super) input: Payload,
    #[serde(rename = "p")]
    pub(super) policy: ActivityPolicy,
    #[serde(rename = "a")]
    pub(super) attempt: u32,
    /// Of the last heartbeat.
    #[serde(rename = "d", default, skip_serializing_if = "is_default")]
    pub(super) details: Option<Payload>,
    #[serde(rename = "x")]
    pub(super) secret: [u64; 2],
    /// For a compensation that an operator has retried, the job that it first had.
    #[serde(rename = "f", default, skip_serializing_if = "is_default")]
    pub(super) first_job: Option<JobId>,
    /// How its attempt ends, if that was decided while a node ran it. It takes effect once the
    /// attempt has stopped.
    #[serde(rename = "e", default, skip_serializing_if = "Option::is_none")]
    pub(super) ending: Option<Ending>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Ending {
    /// Of the whole activity.
    Outcome(StepOutcome),
    Failure {
        error: String,
        is_final: bool,
    },
}

impl Record for Task {}

/// What activities can use of their node.
pub(crate) struct NodeHandles {
    pub(crate) remotes: Remotes,
    pub(crate) cache: Cache,
    pub(crate) pools: Pools,
    pub(crate) resources: Resources,
    pub(crate) topics: Topics,
}

/// Tells an activity which attempt of which step this is, and leads to its node's services.
pub struct ActivityContext {
    task: Task,
    heartbeat: Arc<Heartbeat>,
    handles: Arc<NodeHandles>,
    deferred: Rc<Notify>,
}

impl ActivityContext {
    /// The same in every attempt, and in no other step of any workflow. Give it to other systems,
    /// so that they can tell a repeat.
    pub fn idempotency_key(&self) -> String {
        self.task.first_job.unwrap_or(self.heartbeat.job()).to_string()
    }

    /// From 1.
    pub fn attempt(&self) -> u32 {
        self.task.attempt
    }

    /// The id of the workflow that asked for it.
    pub fn workflow_id(&self) -> &str {
        split_key(&self.task.workflow).1
    }

    /// The node that it runs on.
    pub fn node(&self) -> &NodeName {
        self.handles.remotes.node()
    }

    /// The address of any sharded actor or durable entity.
    pub fn sharded<A: Actor<Context = actix::Context<A>>>(&self, key: &str) -> Address<A> {
        self.handles.remotes.address(Place::Keyed(key.into()))
    }

    /// The cluster's cache.
    pub fn cache(&self) -> &Cache {
        &self.handles.cache
    }

    /// Its node's worker pools. One that is spawned as the node starts may not be there yet, so
    /// answer a failed `lookup` with an error that is retried.
    pub fn pools(&self) -> &Pools {
        &self.handles.pools
    }

    /// Its node's resource pools, with the same caution as for [`pools`](Self::pools).
    pub fn resources(&self) -> &Resources {
        &self.handles.resources
    }

    /// The cluster's topics.
    pub fn topics(&self) -> &Topics {
        &self.handles.topics
    }

    /// Says that the attempt is alive, and how far it has come. It is cheap: only the latest
    /// details are stored, about once a second and when the attempt fails.
    ///
    /// # Errors
    /// If the step has been cancelled, so that `?` ends the attempt; or if the details cannot be
    /// encoded in 4 KiB.
    pub fn heartbeat(&self, details: &impl Serialize) -> Result<(), ActivityError> {
        let details = encode_details(details).and_then(within_limit);
        self.heartbeat.beat(details.map_err(JobError::fatal)?.0);
        match self.heartbeat.is_stopping() {
            true => Err(JobError::retryable(WorkflowError::cancelled())),
            false => Ok(()),
        }
    }

    /// The details of an earlier attempt's last stored heartbeat, if they are a `T`.
    pub fn details<T: DeserializeOwned>(&self) -> Option<T> {
        self.task.details.as_ref()?.decode().ok()
    }

    /// Lets an outside system end this activity. It holds for all attempts, until the activity ends.
    pub fn token(&self) -> Token {
        Token { job: self.heartbeat.job(), secret: self.task.secret }
    }

    /// Frees the worker, and leaves the result to whoever has the [`token`](Self::token). The
    /// start-to-close and heartbeat timeouts begin again.
    ///
    /// # Errors
    /// None: it never resolves, and the attempt is dropped at this point.
    pub async fn complete_later<O>(&self) -> Result<O, ActivityError> {
        self.deferred.notify_one();
        pending().await
    }
}

impl fmt::Debug for ActivityContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Task { workflow, name, attempt, .. } = &self.task;
        write!(f, "ActivityContext({name:?} of {workflow:?}, attempt {attempt})")
    }
}

pub(super) fn within_limit(details: Payload) -> Result<Payload, WorkflowError> {
    let bytes = details.len();
    (bytes <= DETAILS_BYTES_MAX).then_some(details).ok_or_else(|| {
        let cause = format!("the heartbeat's details have {bytes} bytes, of {DETAILS_BYTES_MAX}");
        WorkflowError::of(ErrorKind::Limit, cause)
    })
}

pub(super) fn encode_details(details: &impl Serialize) -> Result<Payload, WorkflowError> {
    let bytes = value::encode_unchecked_within(details, DETAILS_BYTES_MAX);
    Payload::encoded("the heartbeat's details", bytes)
}

type RunActivity = dyn Fn(ActivityContext) -> LocalBoxFuture<'static, AttemptOutcome> + Send + Sync;

/// An activity's code, with its types erased.
pub(super) struct ActivityCode {
    run: Box<RunActivity>,
    pub(super) check_result: PayloadCheck,
    /// The task queue that it runs on, unless a call names another.
    pub(super) queue: &'static str,
}

impl ActivityCode {
    pub(super) fn new<I: DeserializeOwned + 'static, O: Serialize + DeserializeOwned + 'static>(
        queue: &'static str,
        code: impl AsyncFn(ActivityContext, I) -> Result<O, ActivityError> + Send + Sync + 'static,
    ) -> Self {
        let code = Arc::new(code);
        let run = move |ctx: ActivityContext| {
            let code = code.clone();
            let attempt = async move {
                let input = match ctx.task.input.decode::<I>() {
                    Ok(input) => input,
                    Err(why) => {
                        let cause = format!("cannot read the activity's input: {why}");
                        return AttemptOutcome::unreadable(cause);
                    }
                };
                let deferred = ctx.deferred.clone();
                match select(code(ctx, input), deferred.notified()).await {
                    Either::First(Ok(result)) => {
                        match Payload::of("the activity's result", &result, value::decode) {
                            Ok(result) => AttemptOutcome::Returned(result.0),
                            Err(error) if error.kind() == ErrorKind::Limit => {
                                AttemptOutcome::Oversized(error.to_string())
                            }
                            Err(error) => JobError::fatal(error).into_outcome(),
                        }
                    }
                    Either::First(Err(error)) => error.into_outcome(),
                    Either::Second(()) => AttemptOutcome::Deferred,
                }
            };
            attempt.boxed_local()
        };
        Self { run: Box::new(run), check_result: check::<O>, queue }
    }

    /// Runs one attempt.
    pub(super) fn start(
        &self,
        task: Task,
        heartbeat: Arc<Heartbeat>,
        handles: Arc<NodeHandles>,
    ) -> LocalBoxFuture<'static, AttemptOutcome> {
        if task.ending.is_some() {
            return ready(AttemptOutcome::Released).boxed_local();
        }
        let policy = &task.policy;
        if policy.start_to_close.is_some() || policy.heartbeat.is_some() {
            let timeout = Duration::from_millis(policy.attempt_limit());
            heartbeat.limit(timeout, policy.heartbeat.map(Duration::from_millis));
        }
        (self.run)(ActivityContext { task, heartbeat, handles, deferred: Rc::default() })
    }
}
