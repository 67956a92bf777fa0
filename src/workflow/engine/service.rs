//! The service of one shard's workflows: what it keeps in memory, and where each kind of step begins.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    census::Census,
    intake::Intake,
    kept_runs::KeptRuns,
    records::blocked_key,
    state::Engine,
    turns::Turns,
    waiters::{Waiter, Waiters},
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor,
    jobs::{Partitions, wire::TASK_WORKERS_ADDRESS},
    remote::Envelope,
    runtime::{Answer, DurableMessage, RequestId, Service, ServiceCall, Transaction},
    workflow::{
        Registry,
        threads::CodeThreads,
        wire::{ADDRESS, KIND, Refusal, Reply, WorkflowRequest},
    },
};

/// How often idle workflows are dropped from memory, and withdrawn tasks from their queues.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The time between two steps of the search for blocked workflows.
const SEARCH_INTERVAL: Duration = Duration::from_millis(50);

/// See [`Engine`] for the fields that it borrows.
pub(in crate::workflow) struct WorkflowService {
    registry: Arc<Registry>,
    task_queues: Partitions,
    runs: KeptRuns,
    waiters: Waiters,
    turns: Turns,
    intake: Intake,
    census: Census,
    instance: u64,
    /// Where the search for blocked workflows goes on.
    blocked_from: Option<Vec<u8>>,
    next_sweep: Instant,
    /// Whether tasks may have been withdrawn since the last sweep.
    has_written: bool,
}

impl WorkflowService {
    /// `instance` is a random number.
    pub(in crate::workflow) fn new(
        registry: Arc<Registry>,
        task_queues: Partitions,
        threads: Arc<CodeThreads>,
        instance: u64,
    ) -> Self {
        Self {
            census: Census::new(registry.clone(), instance),
            registry,
            task_queues,
            runs: KeptRuns::default(),
            waiters: Waiters::default(),
            turns: Turns::new(threads),
            intake: Intake::default(),
            instance,
            blocked_from: Some(blocked_key("")),
            next_sweep: Instant::now(),
            has_written: false,
        }
    }

    fn engine<'a>(&'a mut self, transaction: &'a mut Transaction) -> Engine<'a> {
        let Self { registry, task_queues, runs, waiters, turns, intake, census, instance, .. } =
            self;
        Engine {
            transaction,
            registry,
            task_queues,
            runs,
            waiters,
            turns,
            intake,
            census,
            instance: *instance,
        }
    }
}

impl Service for WorkflowService {
    const KIND: &'static str = KIND;

    const ADDRESSES: &'static [&'static str] = &[ADDRESS, TASK_WORKERS_ADDRESS];

    type Request = WorkflowRequest;

    fn load(&mut self, transaction: &mut Transaction) -> Result<(), Failure> {
        self.runs = KeptRuns::default();
        self.turns.clear();
        self.intake = Intake::default();
        self.census.is_stale = true;
        self.task_queues.reload_all(transaction)
    }

    fn request_id(call: &ServiceCall<'_, WorkflowRequest>) -> Option<RequestId> {
        let is_keyed = call.envelope.request.as_ref().is_some_and(|it| it.key.is_some());
        let owner = match &call.request {
            // A workflow's head knows the call that started it, which saves a record for each.
            WorkflowRequest::Start { .. } if !is_keyed => return None,
            WorkflowRequest::Poll(_) => return None,
            request if request.is_read() => return None,
            // A key holds for one activity, or else for one workflow.
            WorkflowRequest::Report { token, .. } => Self::owner(token.to_string().into()),
            _ => Self::owner(call.key.clone()),
        };
        if !is_keyed {
            return RequestId::of(call.envelope, &owner);
        }
        let body = cbor::encode(&call.request.clone().fingerprinted()).expect("it is plain data");
        RequestId::of(&Envelope { body, ..call.envelope.clone() }, &owner)
    }

    async fn handle(
        &mut self,
        call: ServiceCall<'_, WorkflowRequest>,
        transaction: &mut Transaction,
    ) -> Result<Answer<Self>, Failure> {
        let mut engine = self.engine(transaction);
        let request_key = call.envelope.request.as_ref();
        let is_keyed = request_key.is_some_and(|it| it.key.is_some());
        let wait = match call.request {
            WorkflowRequest::Poll(poll) => return Ok(Answer::now(&engine.poll(poll).await?)),
            // Its reply is recorded with the start, so it cannot wait for the end.
            WorkflowRequest::Start { .. } if is_keyed => Duration::ZERO,
            ref request => request.wait(),
        };
        let starter = request_key.map(|it| (it.caller, it.number));
        let is_first_start =
            matches!(call.request, WorkflowRequest::Start { .. }) && !call.envelope.is_repeat();
        let response = engine.respond(call.key, call.request, starter).await?;
        match response {
            Err(Refusal::Behind) if is_first_start => {
                return Ok(Answer::final_if(false, &response));
            }
            // As a failure, it leaves the outcome of an earlier attempt unknown.
            Err(Refusal::Behind) => return Err(Failure::NotDelivered(Reason::MailboxFull)),
            _ => {}
        }
        engine.run_code().await?;
        let wants_description = match &response {
            _ if engine.turns.wants_caller(call.key) => {
                let key = call.key.clone();
                return Ok(Answer::Later(Box::new(move |service: &mut Self, call| {
                    service.turns.keep_caller(&key, call);
                })));
            }
            Ok(Reply::Outcome(None)) if !wait.is_zero() => false,
            Ok(Reply::Described(it)) if !wait.is_zero() && !it.summary.status.has_ended() => true,
            // What was refused for want of room may be accepted later, under the same key.
            Err(Refusal::Full) => return Ok(Answer::final_if(!is_keyed, &response)),
            _ => return Ok(Answer::now(&response)),
        };
        let key = call.key.clone();
        Ok(Answer::Later(Box::new(move |service: &mut Self, call| {
            service.waiters.add(key, wait, Waiter { call, wants_description });
        })))
    }

    async fn on_message(
        &mut self,
        message: DurableMessage,
        transaction: &mut Transaction,
    ) -> Result<(), Failure> {
        let mut engine = self.engine(transaction);
        engine.handle_message(message)?;
        engine.run_code().await
    }

    async fn on_timer(
        &mut self,
        key: &Arc<str>,
        transaction: &mut Transaction,
    ) -> Result<(), Failure> {
        let mut engine = self.engine(transaction);
        engine.handle_timers(key)?;
        engine.run_code().await
    }

    async fn tick(&mut self, transaction: &mut Transaction) -> Result<Option<Instant>, Failure> {
        let now = Instant::now();
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.has_written = false;
            self.task_queues.all().try_for_each(|partition| partition.sweep(transaction))?;
            self.engine(transaction).evict_idle(now)?;
            self.turns.threads.trim();
        }
        if let Some(from) = self.blocked_from.take() {
            self.blocked_from = self.engine(transaction).wake_blocked(&from)?;
        }
        let mut engine = self.engine(transaction);
        engine.retry_lost_attempts().await?;
        engine.check_late_jobs(now).await?;
        engine.run_code().await?;
        engine.answer_overdue_waiters(now);
        let next_census = self.census.tick(transaction, now);
        let needs_sweep = self.has_written || !transaction.is_empty() || !self.runs.is_empty();
        let next_sweep = needs_sweep.then_some(self.next_sweep);
        let next_search = self.blocked_from.as_ref().map(|_| now + SEARCH_INTERVAL);
        let next_task = self.task_queues.tick(transaction).await?;
        Ok([
            next_sweep,
            next_search,
            next_task,
            next_census,
            self.turns.next_check,
            self.waiters.next_due(),
        ]
        .into_iter()
        .flatten()
        .min())
    }

    fn save(&mut self, transaction: &mut Transaction) {
        self.engine(transaction).save_due_runs();
        self.has_written |= !transaction.is_empty();
        self.task_queues.save(transaction);
    }
}
