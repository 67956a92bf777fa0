//! An application's handles to its workflows.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout};

use super::{
    ActivityError, Description, Error, Event, Filter, History, Page, Query, Service, Signal, Token,
    Workflow, WorkflowSpec, activity,
    limits::{check_name, key_of, split_key},
    machine::Outcome,
    payload::Payload,
    wire::{Door, Order, Reply, Verdict},
};
use crate::{
    actor::{CallError, Failure, Reason},
    ids::ShardId,
    jobs, placement,
    remote::Place,
};

/// The longest that one call waits for a workflow's end. Added to a failover, it is within the time
/// in which a call may be sent again.
const POLL_MAX: Duration = Duration::from_secs(5);

/// The same for a start, which must still have time to be answered if it is sent again.
const START_WAIT: Duration = Duration::from_secs(2);

/// The pause before a shard that gave no answer is asked again.
const RETRY: Duration = Duration::from_millis(100);

/// All workflows of the cluster. Clones are cheap.
#[derive(Clone)]
pub struct Workflows(pub(super) Arc<Service>);

/// One workflow, which need not exist yet. Clones are cheap.
pub struct Handle<I, O> {
    /// Or why there can be no such workflow.
    target: Result<Target, Arc<dyn Fn() -> Error + Send + Sync>>,
    types: PhantomData<fn(I) -> O>,
}

/// A [`Handle`] without its types.
#[derive(Clone)]
pub(crate) struct Target {
    all: Workflows,
    key: Arc<str>,
    request: Option<Arc<str>>,
}

fn unexpected() -> Error {
    Error::call(Failure::OutcomeUnknown(Reason::Encoding("the reply is to another call".into())))
}

impl Workflows {
    /// The workflow of this type and id. An id has 1 to 512 bytes.
    pub fn handle<I, O>(&self, workflow: Workflow<I, O>, id: &str) -> Handle<I, O> {
        let target = self.target(workflow.name, id).map_err(|error| {
            let (is_unknown, cause) = (matches!(error, Error::Unknown(_)), error.to_string());
            let kind = if is_unknown { Error::Unknown } else { Error::Invalid };
            Arc::new(move || kind(cause.clone())) as Arc<dyn Fn() -> Error + Send + Sync>
        });
        Handle { target, types: PhantomData }
    }

    /// Up to `limit` workflows that match `filter`, from the place `after` that an earlier page
    /// gave. There is no index: it reads every workflow of the filter's type and prefix.
    ///
    /// # Errors
    /// If the filter's type is unknown, or a shard gives no answer in time.
    pub async fn list(
        &self,
        filter: &Filter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page, Error> {
        filter.kind.as_deref().map(|kind| self.0.registry.workflow(kind)).transpose()?;
        if filter.id_prefix.len().max(after.map_or(0, str::len)) > crate::remote::KEY_BYTES_MAX {
            return Err(Error::Invalid("the prefix or the place is longer than any id".into()));
        }
        let shards = self.shards().await?;
        let mut shard = after.map_or(0, |key| placement::shard_of(key.as_bytes(), shards).0);
        let (mut workflows, mut after) = (Vec::new(), after.map(str::to_owned));
        while workflows.len() < limit.max(1) && shard < shards {
            let limit = limit.max(1) - workflows.len();
            let order = Order::List { filter: filter.clone(), after, limit };
            let Reply::Listed(page, last) =
                self.ask(Place::Shard(ShardId(shard)), None, order).await?
            else {
                return Err(unexpected());
            };
            workflows.extend(page);
            shard += u16::from(last.is_none());
            after = last;
        }
        Ok(Page { workflows, next: after })
    }

    /// The activities of one task queue, summed over the shards. Those that have been cancelled may
    /// count until a worker comes by.
    ///
    /// # Errors
    /// If there is no such queue, or a shard gives no answer in time.
    pub async fn task_queue(&self, name: &str) -> Result<jobs::Status, Error> {
        if !self.0.registry.queue_names.contains(name) {
            return Err(Error::Unknown(format!("there is no task queue {name:?}")));
        }
        let count = |shard| {
            self.ask(Place::Shard(ShardId(shard)), None, Order::Count { queue: name.into() })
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
        let result = Payload::of("the result", result).map_err(Error::unsent)?;
        self.report(token, None, Verdict::Completed(result)).await.map(drop)
    }

    /// Fails the present attempt of the activity that has `token`.
    ///
    /// # Errors
    /// If the activity has ended.
    pub async fn fail_activity(&self, token: Token, error: ActivityError) -> Result<(), Error> {
        let (error, is_final) = error.into_parts();
        self.report(token, None, Verdict::Failed { error, is_final }).await.map(drop)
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
        let details = Payload::of("the details", details).map_err(Error::unsent)?;
        self.report(token, None, Verdict::Alive(details)).await
    }

    pub(crate) async fn report(
        &self,
        token: Token,
        request: Option<&str>,
        verdict: Verdict,
    ) -> Result<bool, Error> {
        if let Verdict::Alive(details) = &verdict {
            activity::within_limit(details.clone()).map_err(Error::unsent)?;
        }
        let shard = token.job.shard();
        if self.0.registry.is_empty() || shard.0 >= self.shards().await? {
            return Err(Error::NoActivity);
        }
        let order = Order::Report { token, verdict };
        match self.ask(Place::Shard(shard), request.map(Arc::from), order).await? {
            Reply::Flag(is_stopping) => Ok(is_stopping),
            _ => Err(unexpected()),
        }
    }

    pub(crate) fn target(&self, kind: &str, id: &str) -> Result<Target, Error> {
        self.0.registry.workflow(kind)?;
        let key = key_of(kind, id).map_err(Error::unsent)?.into();
        Ok(Target { all: self.clone(), key, request: None })
    }

    /// 0 on a node without workflows, which has nothing to ask.
    async fn shards(&self) -> Result<u16, Error> {
        if self.0.registry.is_empty() {
            return Ok(0);
        }
        let counted = timeout(self.patience(), self.0.directory.counted());
        counted.await.map_err(|_| Error::call(Failure::NotDelivered(Reason::NoLeader)))
    }

    fn patience(&self) -> Duration {
        self.0.remotes.actors().config().ask_timeout
    }

    async fn ask(
        &self,
        place: Place,
        request: Option<Arc<str>>,
        order: Order,
    ) -> Result<Reply, Error> {
        let wait = match order {
            Order::Start { wait_ms, .. }
            | Order::Await { wait_ms }
            | Order::Describe { wait_ms } => Duration::from_millis(wait_ms),
            _ => Duration::ZERO,
        };
        let (mut door, is_read) = (self.0.remotes.address::<Door>(place), order.is_read());
        if request.is_some() && !is_read {
            door = door.rerouted(|route| route.request = request);
        }
        match door.ask_within(order, wait + self.patience()).await {
            Ok(reply) => Ok(reply?),
            Err(error) if is_read => {
                Err(Error::call(Failure::NotDelivered(error.reason().clone())))
            }
            Err(error) => Err(Error::call(error)),
        }
    }
}

impl Target {
    pub(crate) fn keyed(self, request: Option<&str>) -> Self {
        Self { request: request.map(Arc::from), ..self }
    }

    fn spec(&self) -> &WorkflowSpec {
        self.all.0.registry.find(split_key(&self.key).0).expect("a target's type is known")
    }

    async fn ask(&self, order: Order) -> Result<Reply, Error> {
        self.all.ask(Place::Keyed(self.key.clone()), self.request.clone(), order).await
    }

    pub(crate) fn check_input(&self, input: &Payload) -> Result<(), Error> {
        let checked = (self.spec().check_input)(input);
        checked.map_err(|why| Error::Invalid(format!("cannot read the input: {why}")))
    }

    /// Gives the outcome if the workflow ends within `wait`.
    pub(crate) async fn start(
        &self,
        input: Payload,
        wait: Duration,
    ) -> Result<Option<Outcome>, Error> {
        match self.ask(Order::Start { input, wait_ms: wait.as_millis() as u64 }).await? {
            Reply::Outcome(outcome) => Ok(outcome),
            _ => Err(unexpected()),
        }
    }

    /// Returns whether it started the workflow.
    pub(crate) async fn signal(
        &self,
        name: &str,
        value: Payload,
        input: Option<Payload>,
    ) -> Result<bool, Error> {
        check_name("a signal", name).map_err(Error::unsent)?;
        let WorkflowSpec { name: kind, signals, .. } = self.spec();
        if let Some(check) = signals.get(name) {
            check(&value)
                .map_err(|why| Error::Invalid(format!("cannot read the signal: {why}")))?;
        } else if !signals.is_empty() {
            let known = signals.keys().copied().collect::<Vec<_>>().join(", ");
            return Err(Error::Unknown(format!("{kind} has no signal {name:?}; it has: {known}")));
        }
        match self.ask(Order::Signal { name: name.into(), value, input }).await? {
            Reply::Flag(has_started) => Ok(has_started),
            _ => Err(unexpected()),
        }
    }

    pub(crate) async fn query(&self, name: &str, argument: Payload) -> Result<Payload, Error> {
        check_name("a query", name).map_err(Error::unsent)?;
        let deadline = Instant::now() + self.all.patience();
        while Instant::now() < deadline {
            match self.ask(Order::Query { name: name.into(), argument: argument.clone() }).await? {
                Reply::Answer(answer) => return Ok(answer),
                // The workflow is working off events that came before the query.
                _ => sleep(RETRY).await,
            }
        }
        Err(Error::call(Failure::NotDelivered(Reason::Timeout)))
    }

    /// Waits up to `wait` for its end.
    pub(crate) async fn describe(&self, wait: Duration) -> Result<Description, Error> {
        let start = Instant::now();
        loop {
            let wait_ms = wait.saturating_sub(start.elapsed()).min(POLL_MAX).as_millis() as u64;
            let reply = self.ask(Order::Describe { wait_ms }).await;
            let is_over = start.elapsed() + Duration::from_millis(1) >= wait;
            match reply {
                Ok(Reply::Described(it)) if is_over || it.summary.status.has_ended() => {
                    return Ok(*it);
                }
                Ok(Reply::Described(_)) => {}
                Ok(_) => return Err(unexpected()),
                Err(error) if !is_over && self.is_passing(&error) => sleep(RETRY).await,
                Err(error) => return Err(error),
            }
        }
    }

    async fn outcome(&self) -> Result<Outcome, Error> {
        loop {
            match self.ask(Order::Await { wait_ms: POLL_MAX.as_millis() as u64 }).await {
                Ok(Reply::Outcome(Some(outcome))) => return Ok(outcome),
                Ok(Reply::Outcome(None)) => {}
                Ok(_) => return Err(unexpected()),
                Err(error) if self.is_passing(&error) => sleep(RETRY).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether a read may succeed if it is tried again.
    fn is_passing(&self, error: &Error) -> bool {
        use Reason::{MailboxFull, Moved, NoLeader, Stopped, Timeout, Unreachable};
        let Error::Call(CallError::NotDelivered((), reason)) = error else { return false };
        matches!(reason, MailboxFull | Moved | NoLeader | Stopped | Timeout | Unreachable)
            && !self.all.0.remotes.is_closed()
    }

    /// Its result as the type shows itself in JSON.
    #[cfg(feature = "http")]
    pub(crate) fn result_in_json(&self, description: &Description) -> Option<serde_json::Value> {
        let result = description.result.as_ref()?;
        Some((self.spec().show_result)(result).unwrap_or_else(|| result.to_json()))
    }

    pub(crate) async fn history(&self) -> Result<History, Error> {
        let (mut events, mut from_page, mut first) = (Vec::new(), 0, None);
        loop {
            let Reply::Events { run, bytes, next_page } =
                self.ask(Order::History { from_page }).await?
            else {
                return Err(unexpected());
            };
            if *first.get_or_insert(run) != run {
                (events, from_page, first) = (Vec::new(), 0, None);
                continue;
            }
            Event::read_page(&bytes, &mut events).map_err(|why| {
                Error::call(Failure::NotDelivered(Reason::Unreadable(format!(
                    "the history: {why}"
                ))))
            })?;
            match next_page {
                Some(next) => from_page = next,
                None => return Ok(History(events)),
            }
        }
    }

    pub(crate) async fn cancel(&self) -> Result<(), Error> {
        self.ask(Order::Cancel).await.map(drop)
    }

    pub(crate) async fn terminate(&self, reason: &str) -> Result<(), Error> {
        let reason = super::error::cut(reason.into(), 1024);
        self.ask(Order::Terminate { reason }).await.map(drop)
    }

    pub(crate) async fn retry(&self) -> Result<usize, Error> {
        self.count(Order::Retry).await
    }

    pub(crate) async fn dismiss(&self) -> Result<usize, Error> {
        self.count(Order::Dismiss).await
    }

    async fn count(&self, order: Order) -> Result<usize, Error> {
        match self.ask(order).await? {
            Reply::Number(number) => Ok(number),
            _ => Err(unexpected()),
        }
    }
}

impl<I, O> Handle<I, O> {
    /// The same workflow, for one call under an idempotency key of up to 1,024 bytes. Sent again
    /// under that key, the call gets its first answer and is not applied again.
    pub fn keyed(&self, key: &str) -> Self {
        Self { target: self.target.clone().map(|it| it.keyed(Some(key))), types: PhantomData }
    }

    /// Starts the workflow. When this returns, that is on the disks of a majority.
    ///
    /// # Errors
    /// [`Error::AlreadyStarted`] if the id is taken.
    pub async fn start(&self, input: &I) -> Result<(), Error>
    where
        I: Serialize,
    {
        self.target()?.start(encoded("the input", input)?, Duration::ZERO).await.map(drop)
    }

    /// Starts the workflow, and waits for its result.
    ///
    /// # Errors
    /// As for [`start`](Self::start) and [`result`](Self::result).
    pub async fn run(&self, input: &I) -> Result<O, Error>
    where
        I: Serialize,
        O: DeserializeOwned,
    {
        let target = self.target()?;
        // The first answer under a key is stored, so it cannot wait for the end.
        let wait = if target.request.is_some() { Duration::ZERO } else { START_WAIT };
        match target.start(encoded("the input", input)?, wait).await? {
            Some(outcome) => decoded(&outcome.map_err(Error::Failed)?),
            None => self.result().await,
        }
    }

    /// Waits for the workflow's end, through failovers and for however long that takes.
    ///
    /// # Errors
    /// [`Error::Failed`] if it failed, or was cancelled or terminated.
    pub async fn result(&self) -> Result<O, Error>
    where
        O: DeserializeOwned,
    {
        decoded(&self.target()?.outcome().await?.map_err(Error::Failed)?)
    }

    /// Sends a signal. When this returns it is durable, and it is kept until the code takes it.
    ///
    /// # Errors
    /// If the workflow does not exist, has ended, or has too many signals waiting.
    pub async fn signal<T: Serialize>(&self, signal: Signal<T>, value: &T) -> Result<(), Error> {
        self.target()?.signal(signal.name, encoded("the signal", value)?, None).await.map(drop)
    }

    /// Sends a signal, and in the same entry starts the workflow if there is none. The result says
    /// whether it did start it.
    ///
    /// # Errors
    /// If the workflow has ended, or has too many signals waiting.
    pub async fn signal_with_start<T: Serialize>(
        &self,
        signal: Signal<T>,
        value: &T,
        input: &I,
    ) -> Result<bool, Error>
    where
        I: Serialize,
    {
        let (value, input) = (encoded("the signal", value)?, encoded("the input", input)?);
        self.target()?.signal(signal.name, value, Some(input)).await
    }

    /// Asks the workflow's code. The answer shows every signal that the code could take before
    /// this call.
    ///
    /// # Errors
    /// If the workflow does not exist, is blocked, or has no handler for the query.
    pub async fn query<A: Serialize, R: DeserializeOwned>(
        &self,
        query: Query<A, R>,
        argument: &A,
    ) -> Result<R, Error> {
        decoded(&self.target()?.query(query.name, encoded("the argument", argument)?).await?)
    }

    /// Where it stands.
    ///
    /// # Errors
    /// If it does not exist.
    pub async fn describe(&self) -> Result<Description, Error> {
        self.target()?.describe(Duration::ZERO).await
    }

    /// The history of its present run.
    ///
    /// # Errors
    /// If it does not exist.
    pub async fn history(&self) -> Result<History, Error> {
        self.target()?.history().await
    }

    /// Asks it to cancel. Its code sees that as an error, and its sagas are undone.
    ///
    /// # Errors
    /// If it does not exist, or has ended.
    pub async fn cancel(&self) -> Result<(), Error> {
        self.target()?.cancel().await
    }

    /// Ends it at once, without running its code or its compensations. Its activities are dropped,
    /// and its children are asked to cancel.
    ///
    /// # Errors
    /// If it does not exist, or has ended.
    pub async fn terminate(&self, reason: &str) -> Result<(), Error> {
        self.target()?.terminate(reason).await
    }

    /// Runs its failed compensations again, and tries its code again if it is blocked. The result
    /// is the number of those compensations.
    ///
    /// # Errors
    /// If it does not exist.
    pub async fn retry(&self) -> Result<usize, Error> {
        self.target()?.retry().await
    }

    /// Gives up its failed compensations, so that it is no longer kept for them. The result is
    /// their number.
    ///
    /// # Errors
    /// If it does not exist.
    pub async fn dismiss_compensations(&self) -> Result<usize, Error> {
        self.target()?.dismiss().await
    }

    fn target(&self) -> Result<&Target, Error> {
        self.target.as_ref().map_err(|error| error())
    }
}

fn encoded<T: Serialize>(what: &str, value: &T) -> Result<Payload, Error> {
    Payload::of(what, value).map_err(Error::unsent)
}

fn decoded<T: DeserializeOwned>(payload: &Payload) -> Result<T, Error> {
    payload.decode().map_err(|why| Error::Invalid(format!("cannot read the result: {why}")))
}

impl<I, O> Clone for Handle<I, O> {
    fn clone(&self) -> Self {
        Self { target: self.target.clone(), types: PhantomData }
    }
}

impl<I, O> fmt::Debug for Handle<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.target().map(|it| &it.key)).finish()
    }
}

impl fmt::Debug for Workflows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workflows").finish_non_exhaustive()
    }
}
