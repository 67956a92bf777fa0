//! An application's handle to all its workflows.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use super::{
    ActivityError, Error, Filter, NodeHandles, Page, Registry, Token,
    activity::{self, Task},
    engine::WorkflowService,
    limits::split_key,
    payload::Payload,
    threads::CodeThreads,
    windows::WINDOW_BYTES,
    wire::{ADDRESS, ActivityReport, Refusal, Reply, WorkflowRequest},
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    ids::ShardId,
    jobs::{self, Partitions, Queues, RunTask, wire::AttemptOutcome},
    placement,
    remote::{Place, Priority},
    runtime::{Runtime, ServiceClient, ServiceThread},
    shard::Format,
};

/// The full batches of heads that one call of a listing reads: about 4,000 workflows.
const LIST_BATCHES_MAX: usize = 32;

/// After a shard has refused a start, this node refuses that type's for so long, at no cost to the
/// shard. It is about the wait of the tasks that the shard still has.
const START_PAUSE: Duration = Duration::from_millis(200);

/// Schedulers for each shared thread of workflows' code, which is a small part of a step.
const SCHEDULERS_PER_THREAD: usize = 2;

/// All workflows of the cluster. Clones are cheap.
#[derive(Clone)]
pub struct Workflows {
    pub(super) registry: Arc<Registry>,
    pub(super) client: ServiceClient,
}

pub(super) fn unexpected() -> Error {
    Error::call(Failure::OutcomeUnknown(Reason::Encoding("the reply is to another call".into())))
}

impl Workflows {
    /// Call it before the shards run. With an empty registry it adds nothing to the node.
    pub(crate) async fn start(
        registry: Registry,
        queues: &Queues,
        runtime: &Runtime,
        handles: NodeHandles,
    ) -> Result<Self, jobs::Error> {
        let registry = Arc::new(registry);
        if !registry.is_empty() {
            let registry = registry.clone();
            let task_queues = queues.task_queues();
            let env = handles.remotes.actors().env().clone();
            let shared = handles.remotes.actors().schedulers().div_ceil(SCHEDULERS_PER_THREAD);
            // Only the services keep them, so they end with the node's last shard.
            let in_use = Mutex::new(Weak::new());
            let new_service = move || {
                let mut in_use = in_use.lock();
                let new_threads = || Arc::new(CodeThreads::new(env.clone(), shared));
                let threads = in_use.upgrade().unwrap_or_else(new_threads);
                *in_use = Arc::downgrade(&threads);
                let task_queues = Partitions::new(&task_queues);
                WorkflowService::new(registry.clone(), task_queues, threads, env.random())
            };
            runtime.serve(ServiceThread::Scheduler("workflows"), new_service);
        }
        if !registry.activities.is_empty() {
            let types_on =
                |queue: &str| registry.activities.values().filter(|it| it.queue == queue).count();
            queues.start_task_workers(task_runner(registry.clone(), handles), types_on).await?;
        }
        Ok(Self { registry, client: runtime.client(ADDRESS) })
    }

    /// Up to `limit` workflows that match `filter`, from the place `after` that an earlier page
    /// gave. There is no index, and one call reads only a few thousand workflows of the filter's
    /// type and prefix. So a page may be short or empty: go on until it has no `next`.
    ///
    /// # Errors
    /// If the filter's type is unknown, too many listings are under way, or a shard gives no answer
    /// in time.
    pub async fn list(
        &self,
        filter: &Filter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page, Error> {
        filter.kind.as_deref().map(|kind| self.registry.workflow(kind)).transpose()?;
        if filter.id_prefix.len().max(after.map_or(0, str::len)) > crate::remote::KEY_BYTES_MAX {
            return Err(Error::Invalid("the prefix or the place is longer than any id".into()));
        }
        let shards = self.shards().await?;
        let mut shard = after.map_or(0, |key| placement::shard_of(key.as_bytes(), shards).0);
        let mut workflows = Vec::new();
        let mut after = after.map(str::to_owned);
        let deadline = Instant::now() + self.client.ask_timeout() / 2;
        let mut batches = 0;
        while workflows.len() < limit.max(1) && shard < shards {
            let limit = limit.max(1) - workflows.len();
            let request = WorkflowRequest::List { filter: filter.clone(), after, limit };
            let Reply::Listed(page, last) =
                self.ask(Place::Shard(ShardId(shard)), None, request).await?
            else {
                return Err(unexpected());
            };
            workflows.extend(page);
            shard += u16::from(last.is_none());
            batches += usize::from(last.is_some());
            after = last;
            if after.is_some() && (batches >= LIST_BATCHES_MAX || Instant::now() >= deadline) {
                break;
            }
        }
        Ok(Page { workflows, next: after })
    }

    /// The activities of one task queue, summed over the shards. Those that have been cancelled may
    /// count until a worker comes by.
    ///
    /// # Errors
    /// If there is no such queue, or a shard gives no answer in time.
    pub async fn task_queue_status(&self, name: &str) -> Result<jobs::Status, Error> {
        if !self.registry.queue_names.contains(name) {
            return Err(Error::Unknown(format!("there is no task queue {name:?}")));
        }
        let count = |shard| {
            self.ask(
                Place::Shard(ShardId(shard)),
                None,
                WorkflowRequest::Count { queue: name.into() },
            )
        };
        let all = try_join_all((0..self.shards().await?).map(count)).await?;
        all.into_iter().try_fold(jobs::Status::default(), |sum, reply| match reply {
            Reply::Counted(status) => Ok(sum.plus(status)),
            _ => Err(unexpected()),
        })
    }

    /// Ends the activity that has `token` with `result`, whether or not an attempt is running.
    ///
    /// # Errors
    /// If the activity has ended, or its results have another type.
    pub async fn complete_activity(
        &self,
        token: Token,
        result: &impl Serialize,
    ) -> Result<(), Error> {
        let result = Payload::unchecked("the result", result).map_err(Error::unsent)?;
        self.report(token, None, ActivityReport::Completed(result)).await.map(drop)
    }

    /// Fails the present attempt of the activity that has `token`.
    ///
    /// # Errors
    /// If the activity has ended.
    pub async fn fail_activity(&self, token: Token, error: ActivityError) -> Result<(), Error> {
        let (error, is_final) = error.into_parts();
        self.report(token, None, ActivityReport::Failed { error, is_final }).await.map(drop)
    }

    /// A heartbeat for an activity that was left to an outside system. The result says whether the
    /// step has been cancelled.
    ///
    /// # Errors
    /// If the activity has ended, or the details have over 4 KiB.
    pub async fn heartbeat_activity(
        &self,
        token: Token,
        details: &impl Serialize,
    ) -> Result<bool, Error> {
        let details = activity::encode_details(details).map_err(Error::unsent)?;
        self.report(token, None, ActivityReport::Alive(details)).await
    }

    pub(crate) async fn report(
        &self,
        token: Token,
        idempotency_key: Option<&str>,
        report: ActivityReport,
    ) -> Result<bool, Error> {
        if let ActivityReport::Alive(details) = &report {
            activity::within_limit(details.clone()).map_err(Error::unsent)?;
        }
        let shard = token.shard();
        if self.registry.is_empty() || shard.0 >= self.shards().await? {
            return Err(Error::NoActivity);
        }
        let request = WorkflowRequest::Report { token, report };
        match self.ask(Place::Shard(shard), idempotency_key.map(Arc::from), request).await? {
            Reply::Flag(is_stopping) => Ok(is_stopping),
            _ => Err(unexpected()),
        }
    }

    /// Waits until the version of `kind` that this release starts is in use.
    pub(super) async fn put_to_use(&self, kind: &str) -> Result<(), Error> {
        self.shards().await?;
        self.client.put_to_use(Format::workflow(kind)).await.map_err(Error::call)
    }

    /// 0 on a node without workflows, which has nothing to ask.
    async fn shards(&self) -> Result<u16, Error> {
        if self.registry.is_empty() {
            return Ok(0);
        }
        self.client.shard_count().await.map_err(Error::call)
    }

    pub(super) async fn ask(
        &self,
        place: Place,
        idempotency_key: Option<Arc<str>>,
        request: WorkflowRequest,
    ) -> Result<Reply, Error> {
        let is_read = request.is_read();
        let idempotency_key = idempotency_key.filter(|_| !is_read);
        let starts = match (&place, &request) {
            (Place::Keyed(key), WorkflowRequest::Start { .. }) => {
                let shard = placement::shard_of(key.as_bytes(), self.shards().await?);
                Some((self.registry.workflow(split_key(key).0)?.name, shard))
            }
            _ => None,
        };
        let paused = &self.registry.starts_paused;
        let is_paused = |it| paused.lock().get(&it).is_some_and(|end| Instant::now() < *end);
        // One with a key may repeat a start that was applied, and then gets its first reply.
        if idempotency_key.is_none() && starts.is_some_and(is_paused) {
            return Err(Refusal::Behind.into());
        }
        let window = match (&place, request.weight()) {
            (Place::Keyed(key), Some(weight)) => Some((key.clone(), weight)),
            // No workflow has the empty key. All listings share its window, two batches at a time.
            _ if matches!(request, WorkflowRequest::List { .. }) => {
                Some(("".into(), WINDOW_BYTES / 2))
            }
            _ => None,
        };
        let _share = match window {
            Some((key, weight)) => {
                let patience = self.client.ask_timeout() / 2;
                Some(
                    self.registry
                        .windows
                        .enter(&key, weight, patience)
                        .await
                        .map_err(Error::call)?,
                )
            }
            None => None,
        };
        let client = self.client.clone().with_priority(match request {
            WorkflowRequest::Report { .. } => Priority::Begun,
            WorkflowRequest::List { .. } | WorkflowRequest::Count { .. } => Priority::Listing,
            _ => Priority::New,
        });
        let asked = client.ask_with(place, &request, idempotency_key, request.wait());
        match asked.await {
            Ok(Err(Refusal::Behind)) => {
                paused.lock().extend(starts.map(|it| (it, Instant::now() + START_PAUSE)));
                Err(Refusal::Behind.into())
            }
            Ok(response) => response.map_err(Error::from),
            Err(failure) if is_read => {
                Err(Error::call(Failure::NotDelivered(failure.into_reason())))
            }
            Err(failure) => Err(Error::call(failure)),
        }
    }
}

/// What the workers of every task queue do with a job.
fn task_runner(registry: Arc<Registry>, handles: NodeHandles) -> RunTask {
    let handles = Arc::new(handles);
    Arc::new(move |body, heartbeat| {
        let cause = match Task::from_record(&body) {
            Ok(task) => match registry.activities.get(&*task.name) {
                Some(code) => return code.start(task, heartbeat, handles.clone()),
                None => format!("node {} has no activity {:?}", handles.remotes.node(), task.name),
            },
            Err(why) => format!("cannot read the task: {why}"),
        };
        Box::pin(std::future::ready(AttemptOutcome::unreadable(cause)))
    })
}

impl fmt::Debug for Workflows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workflows").finish_non_exhaustive()
    }
}
