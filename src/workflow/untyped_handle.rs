//! The calls to one workflow, which handles and the HTTP API share.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Description, Error, Event, History, WorkflowSpec, Workflows,
    client::unexpected,
    limits::{check_name, key_of, split_key},
    machine::StepOutcome,
    payload::Payload,
    wire::{Reply, WorkflowRequest},
};
use crate::{
    actor::{Backoff, CallError, Failure, Reason, Retries},
    remote::Place,
    shard::Format,
};

/// The longest that one call waits for a workflow's end. Added to a failover, it is within the time
/// in which a call may be sent again.
const POLL_MAX: Duration = Duration::from_secs(5);

/// A [`Handle`](super::Handle) without its types.
#[derive(Clone)]
pub(crate) struct UntypedHandle {
    pub(super) all: Workflows,
    pub(super) key: Arc<str>,
    pub(super) idempotency_key: Option<Arc<str>>,
}

impl Workflows {
    pub(crate) fn target(&self, kind: &str, id: &str) -> Result<UntypedHandle, Error> {
        self.registry.workflow(kind).map_err(|unknown| {
            let withheld = self.client.releases().withheld([Format::workflow(kind)]);
            withheld.map_or(unknown, |why| Error::call(Failure::NotDelivered(why)))
        })?;
        let key = key_of(kind, id).map_err(Error::unsent)?.into();
        Ok(UntypedHandle { all: self.clone(), key, idempotency_key: None })
    }
}

impl UntypedHandle {
    pub(crate) fn keyed(self, idempotency_key: Option<&str>) -> Self {
        Self { idempotency_key: idempotency_key.map(Arc::from), ..self }
    }

    fn retries(&self) -> Retries {
        Backoff::BRIEF.retries(self.all.client.remotes.actors().env().random())
    }

    fn spec(&self) -> &WorkflowSpec {
        self.all.registry.find(split_key(&self.key).0).expect("a target's type is known")
    }

    async fn ask(&self, request: WorkflowRequest) -> Result<Reply, Error> {
        if matches!(
            request,
            WorkflowRequest::Start { .. } | WorkflowRequest::Signal { input: Some(_), .. }
        ) {
            self.all.put_to_use(split_key(&self.key).0).await?;
        }
        self.all.ask(Place::Keyed(self.key.clone()), self.idempotency_key.clone(), request).await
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
    ) -> Result<Option<StepOutcome>, Error> {
        match self.ask(WorkflowRequest::Start { input, wait_ms: wait.as_millis() as u64 }).await? {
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
        match self.ask(WorkflowRequest::Signal { name: name.into(), value, input }).await? {
            Reply::Flag(has_started) => Ok(has_started),
            _ => Err(unexpected()),
        }
    }

    pub(crate) async fn query(&self, name: &str, argument: Payload) -> Result<Payload, Error> {
        check_name("a query", name).map_err(Error::unsent)?;
        let deadline = Instant::now() + self.all.client.ask_timeout();
        let mut retries = self.retries();
        while Instant::now() < deadline {
            match self
                .ask(WorkflowRequest::Query { name: name.into(), argument: argument.clone() })
                .await?
            {
                Reply::Answer(answer) => return Ok(answer),
                // The workflow is working off events that came before the query.
                _ => retries.wait().await,
            }
        }
        Err(Error::call(Failure::NotDelivered(Reason::Timeout)))
    }

    /// Waits up to `wait` for its end.
    pub(crate) async fn describe(&self, wait: Duration) -> Result<Description, Error> {
        let mut retries = self.retries();
        let start = Instant::now();
        loop {
            let wait_ms = wait.saturating_sub(start.elapsed()).min(POLL_MAX).as_millis() as u64;
            let reply = self.ask(WorkflowRequest::Describe { wait_ms }).await;
            let is_over = start.elapsed() + Duration::from_millis(1) >= wait;
            match reply {
                Ok(Reply::Described(it)) if is_over || it.summary.status.has_ended() => {
                    return Ok(*it);
                }
                Ok(Reply::Described(_)) => {}
                Ok(_) => return Err(unexpected()),
                Err(error) if !is_over && self.is_transient(&error) => retries.wait().await,
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) async fn outcome(&self) -> Result<StepOutcome, Error> {
        let mut retries = self.retries();
        loop {
            match self.ask(WorkflowRequest::Await { wait_ms: POLL_MAX.as_millis() as u64 }).await {
                Ok(Reply::Outcome(Some(outcome))) => return Ok(outcome),
                Ok(Reply::Outcome(None)) => {}
                Ok(_) => return Err(unexpected()),
                Err(error) if self.is_transient(&error) => retries.wait().await,
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether a read may succeed if it is tried again.
    fn is_transient(&self, error: &Error) -> bool {
        use Reason::{MailboxFull, Moved, NoLeader, Stopped, Timeout, Unreachable};
        let Error::Call(CallError::NotDelivered((), reason)) = error else { return false };
        matches!(reason, MailboxFull | Moved | NoLeader | Stopped | Timeout | Unreachable)
            && !self.all.client.remotes.is_closed()
    }

    /// Its result as the type shows itself in JSON.
    #[cfg(feature = "http")]
    pub(crate) fn result_in_json(
        &self,
        description: &Description,
    ) -> Option<Box<serde_json::value::RawValue>> {
        let result = description.result.as_ref()?;
        let is_readable = crate::codec::value::is_readable(&result.0);
        let anew = (!is_readable).then(|| (self.spec().show_result)(result)).flatten();
        Some(anew.as_ref().unwrap_or(result).to_json())
    }

    pub(crate) async fn history(&self) -> Result<History, Error> {
        let mut events = Vec::new();
        let mut from_page = 0;
        let mut first = None;
        loop {
            let Reply::Events { run, bytes, next_page } =
                self.ask(WorkflowRequest::History { from_page }).await?
            else {
                return Err(unexpected());
            };
            if *first.get_or_insert(run) != run {
                events = Vec::new();
                from_page = 0;
                first = None;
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
        self.ask(WorkflowRequest::Cancel).await.map(drop)
    }

    pub(crate) async fn terminate(&self, reason: &str) -> Result<(), Error> {
        let reason = crate::codec::text::shorten(reason.into(), 1024);
        self.ask(WorkflowRequest::Terminate { reason }).await.map(drop)
    }

    pub(crate) async fn retry(&self) -> Result<usize, Error> {
        self.count(WorkflowRequest::Retry).await
    }

    pub(crate) async fn dismiss(&self) -> Result<usize, Error> {
        self.count(WorkflowRequest::Dismiss).await
    }

    async fn count(&self, request: WorkflowRequest) -> Result<usize, Error> {
        match self.ask(request).await? {
            Reply::Number(number) => Ok(number),
            _ => Err(unexpected()),
        }
    }
}
