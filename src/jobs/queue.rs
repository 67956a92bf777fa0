//! An application's handle to one queue.

use std::{
    fmt,
    marker::PhantomData,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{
    Attempt, Error, JobError, JobId, QueueSettings, Status,
    dispatcher::PROMPTS_MAX,
    events::{DispatchEvent, EventSender},
    pacing::Pacing,
    wire::{Adjust, AttemptOutcome, EnqueueReply, QueueOperation, QueueRequest},
    worker::{Run, TakeJob, Worker},
    worker_nodes::WorkerNodes,
};
use crate::{
    actor::{Async, Failure, Reason},
    codec::value,
    ids::ShardId,
    pool::{PoolSpec, Pools},
    remote::{KEY_BYTES_MAX, Place, Priority},
    runtime::ServiceClient,
    shard::Format,
};

/// Shards that a job without a key is offered to. They fill evenly, so if these are full, all
/// nearly are.
const OFFERS_MAX: u16 = 4;

/// How long after its start a node may not have heard of the others' capabilities.
const FIRST_GOSSIP: Duration = Duration::from_secs(5);

/// A queue of jobs of type `J`, in the whole cluster. Clones are cheap.
pub struct Queue<J> {
    pub(super) untyped: Arc<UntypedQueue>,
    job: PhantomData<fn(J) -> J>,
}

/// A [`Queue`] with the job's type erased.
pub(super) struct UntypedQueue {
    pub(super) settings: Arc<QueueSettings>,
    pub(super) client: ServiceClient,
    pub(super) pools: Pools,
    pub(super) nodes: watch::Receiver<Arc<WorkerNodes>>,
    pub(super) dispatcher: EventSender,
    /// Whether this node has what the queue requires.
    pub(super) is_capable: bool,
    /// A client's release is not checked, so it might not be able to read the jobs.
    pub(super) is_on_client: bool,
    pub(super) started: Instant,
    /// Jobs without a key go to the shards in turn.
    pub(super) next_shard: AtomicU64,
    /// It is made once the number of shards is known.
    pub(super) pacing: OnceLock<Pacing>,
}

/// A job that is enqueued when this is awaited. The result is its id, once it is on the disks of a
/// majority.
#[must_use = "the job is enqueued only when this is awaited"]
pub struct Enqueue {
    untyped: Arc<UntypedQueue>,
    body: Result<Bytes, Reason>,
    to_compact: fn(&[u8]) -> Option<Bytes>,
    key: Option<Arc<str>>,
    delay: Duration,
}

impl<J: Serialize + DeserializeOwned + 'static> Queue<J> {
    /// Adds a job. If that fails with an unknown outcome, only one that is [`keyed`](Enqueue::keyed)
    /// can be enqueued again without the risk of having it twice.
    pub fn enqueue(&self, job: &J) -> Enqueue {
        let limit = self.untyped.settings.job_bytes;
        let encode = || value::encode_within(job, limit);
        Enqueue {
            untyped: self.untyped.clone(),
            body: self.untyped.client.remotes.scope(encode).map_err(Reason::from),
            to_compact: |body| value::to_compact(body, value::decode::<J>),
            key: None,
            delay: Duration::ZERO,
        }
    }

    /// Has this node run the queue's jobs with `handler`, in the pool `jobs.<name>`, until it
    /// stops. Returns when that pool has started.
    ///
    /// An attempt is dropped at its next `await` if it times out, or if this node cannot renew its
    /// [lease](super::QueueSpec::lease).
    ///
    /// # Errors
    /// If this node is a client, lacks the queue's capability, or runs its jobs already.
    pub async fn work(
        &self,
        handler: impl AsyncFn(J, Attempt) -> Result<(), JobError> + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let handler = Arc::new(handler);
        let remotes = self.untyped.client.remotes.clone();
        let run: Run = Arc::new(move |body: Bytes, attempt: Attempt, _| {
            let handler = handler.clone();
            let job = remotes.scope(|| value::decode::<J>(&body));
            let attempt = async move {
                match job {
                    Ok(job) => match handler(job, attempt).await {
                        Ok(()) => AttemptOutcome::Done,
                        Err(error) => error.into_outcome(),
                    },
                    Err(why) => AttemptOutcome::unreadable(format!("cannot read the job: {why}")),
                }
            };
            attempt.boxed_local()
        });
        self.untyped.work(run, false).await
    }
}

impl<J> Queue<J> {
    pub(super) fn new(untyped: Arc<UntypedQueue>) -> Self {
        Self { untyped, job: PhantomData }
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.untyped.settings.name
    }

    /// Its load and its settings, summed over the shards.
    ///
    /// # Errors
    /// If a shard gives no answer in time.
    pub async fn status(&self) -> Result<Status, Error> {
        Ok(self
            .untyped
            .ask_all(QueueOperation::Count)
            .await?
            .into_iter()
            .fold(Status::default(), Status::plus))
    }

    /// Hands out no more jobs, on any node, until [`resume`](Self::resume). Running jobs go on, and
    /// new ones are accepted. The setting is stored.
    ///
    /// # Errors
    /// If a shard gives no answer in time. The others have the setting, so call it again.
    pub async fn pause(&self) -> Result<(), Error> {
        self.untyped.adjust(Adjust::Paused(true)).await
    }

    /// Ends a pause.
    ///
    /// # Errors
    /// As for [`pause`](Self::pause).
    pub async fn resume(&self) -> Result<(), Error> {
        self.untyped.adjust(Adjust::Paused(false)).await
    }

    /// Stores a capacity in place of the specification's; `None` goes back to that. Jobs that are
    /// over a lower one stay.
    ///
    /// # Errors
    /// If it is zero, and as for [`pause`](Self::pause).
    pub async fn set_capacity(&self, jobs: impl Into<Option<u64>>) -> Result<(), Error> {
        let jobs = jobs.into();
        if jobs == Some(0) {
            return Err(Error::Invalid("a queue's capacity must be at least 1".into()));
        }
        self.untyped.adjust(Adjust::Capacity(jobs)).await
    }

    /// Speaks to a partition as a node would, or as its late and repeated messages would.
    #[cfg(test)]
    pub(crate) async fn poll(
        &self,
        shard: ShardId,
        poll: super::wire::WorkerPoll,
    ) -> Option<super::wire::PollReply> {
        let poll = super::wire::WorkerPoll { queue: self.untyped.settings.name.clone(), ..poll };
        self.untyped.client.ask(Place::Shard(shard), &QueueRequest::Poll(poll)).await.unwrap()
    }
}

impl Enqueue {
    /// Gives the job an idempotency key of up to 1,024 bytes. The same job under that key, from any
    /// node, gets the same id and is not enqueued again; another job is refused with
    /// [`KeyReused`](Reason::KeyReused).
    ///
    /// A key holds for one queue, for as long as its job is there and at least
    /// `entities.key_retention`.
    pub fn keyed(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Keeps the job from the workers until `delay` has passed.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    async fn send(self) -> Result<JobId, Error> {
        let body = self.body.clone().map_err(|why| Error::call(Failure::NotDelivered(why)))?;
        let sent = self.offer(&body).await;
        // Format 1 may have recorded the key for this very job, in its own encoding.
        if matches!(&sent, Err(Error::Call(it)) if *it.reason() == Reason::KeyReused)
            && let Ok(Some(compact)) =
                self.untyped.client.remotes.scope(|| Ok((self.to_compact)(&body)))
            && compact.len() <= self.untyped.settings.job_bytes
        {
            return self.offer(&compact).await;
        }
        sent
    }

    async fn offer(&self, body: &Bytes) -> Result<JobId, Error> {
        let Self { untyped, key, delay, .. } = self;
        let queue = &untyped.settings.name;
        let limit = untyped.settings.job_bytes;
        if body.len() > limit {
            return Err(Error::TooLarge { queue: queue.to_string(), bytes: body.len(), limit });
        }
        if let Some(bytes) = key.as_ref().map(|key| key.len())
            && !(1..=KEY_BYTES_MAX).contains(&bytes)
        {
            let cause = format!("the key has {bytes} bytes, and must have 1 to {KEY_BYTES_MAX}");
            return Err(Error::Invalid(cause));
        }
        let shards = untyped.shards().await?;
        untyped.check_capability().await?;
        untyped.client.put_to_use(Format::queue(queue)).await.map_err(Error::call)?;

        let delay_ms = delay.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        let first = untyped.next_shard.fetch_add(key.is_none().into(), Relaxed);
        for offer in 0..if key.is_some() { 1 } else { OFFERS_MAX.min(shards) } {
            let in_turn = ShardId(((first + u64::from(offer)) % u64::from(shards)) as u16);
            let id = match &key {
                Some(key) => JobId::keyed(queue, key, shards),
                None => JobId::random(in_turn, &**untyped.client.remotes.actors().env()),
            };
            let operation = QueueOperation::Enqueue { id, body: body.clone(), delay_ms };
            let request = QueueRequest::Operate { queue: queue.clone(), operation };
            let asked = untyped.client.ask_with(
                Place::Shard(id.shard()),
                &request,
                key.clone(),
                Duration::ZERO,
            );
            let pacing = untyped.pacing(shards);
            match pacing.enqueue(id.shard(), body.len(), asked).await.map_err(Error::call)? {
                EnqueueReply::Accepted(false) => continue,
                EnqueueReply::Accepted(true) => {}
                EnqueueReply::SlowDown => pacing.slow_down(),
            }
            return Ok(id);
        }
        Err(Error::Full { queue: queue.to_string() })
    }
}

impl IntoFuture for Enqueue {
    type Output = Result<JobId, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.send().boxed()
    }
}

impl UntypedQueue {
    pub(super) async fn shards(&self) -> Result<u16, Error> {
        self.client.shard_count().await.map_err(Error::call)
    }

    pub(super) async fn ask<R: DeserializeOwned>(
        &self,
        shard: ShardId,
        operation: QueueOperation,
    ) -> Result<R, Error> {
        let client = self.client.clone().with_priority(match operation {
            QueueOperation::Count | QueueOperation::ListDead { .. } => Priority::Listing,
            _ => Priority::New,
        });
        let is_cheap = matches!(operation, QueueOperation::Count | QueueOperation::Adjust(_));
        let request = QueueRequest::Operate { queue: self.settings.name.clone(), operation };
        let asked = client.ask(Place::Shard(shard), &request);
        let answer = match is_cheap {
            true => asked.await,
            false => self.pacing(self.shards().await?).dead_letters(shard, asked).await,
        };
        answer.map_err(Error::call)
    }

    fn pacing(&self, shards: u16) -> &Pacing {
        let workers = self.settings.workers.1;
        self.pacing.get_or_init(|| Pacing::new(shards, workers, self.client.ask_timeout()))
    }

    /// A shard that fails keeps no other from being asked.
    async fn ask_all<R: DeserializeOwned>(
        &self,
        operation: QueueOperation,
    ) -> Result<Vec<R>, Error> {
        let shards = (0..self.shards().await?).map(ShardId);
        let asked: Vec<_> = shards.map(|shard| self.ask(shard, operation.clone())).collect();
        join_all(asked).await.into_iter().collect()
    }

    async fn adjust(&self, adjust: Adjust) -> Result<(), Error> {
        self.ask_all::<()>(QueueOperation::Adjust(adjust)).await.map(drop).map_err(Error::in_part)
    }

    async fn check_capability(&self) -> Result<(), Error> {
        let Some(capability) = &self.settings.capability else { return Ok(()) };
        let mut nodes = self.nodes.clone();
        let known = nodes.wait_for(|nodes| nodes.knows(capability)).map(|it| it.is_ok());
        match timeout(FIRST_GOSSIP.saturating_sub(self.started.elapsed()), known).await {
            Ok(true) => Ok(()),
            _ => Err(Error::UnknownCapability {
                queue: self.settings.name.to_string(),
                capability: capability.clone(),
            }),
        }
    }

    /// `is_shared` says that several types of job use the workers.
    pub(super) async fn work(&self, run: Run, is_shared: bool) -> Result<(), Error> {
        let QueueSettings { name, capability, workers: (min, max), .. } = &*self.settings;
        if self.is_on_client {
            return Err(Error::Invalid(format!(
                "a client runs no jobs; work on queue {name:?} on a node without node.client"
            )));
        }
        if let Some(capability) = capability.clone().filter(|_| !self.is_capable) {
            return Err(Error::LacksCapability { queue: name.to_string(), capability });
        }
        let worker = Worker { queue: name.clone(), run, dispatcher: self.dispatcher.clone() };
        let spec = PoolSpec::new(self.settings.pool_name(), move || Async::new(worker.clone()));
        let pool = self.pools.spawn(spec.workers(*min, *max).mailbox(PROMPTS_MAX)).await?;
        let prompt = move || !pool.is_closed() && pool.try_tell(TakeJob).is_ok();
        let _ = self.dispatcher.send(DispatchEvent::PoolStarted(Box::new(prompt), is_shared));
        Ok(())
    }
}

impl<J> Clone for Queue<J> {
    fn clone(&self) -> Self {
        Self::new(self.untyped.clone())
    }
}

impl<J> fmt::Debug for Queue<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.name()).finish()
    }
}

impl fmt::Debug for Enqueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Enqueue");
        f.field("key", &self.key).field("delay", &self.delay).finish_non_exhaustive()
    }
}
