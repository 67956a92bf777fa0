//! What clients ask of a shard's workflows.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    records::{Head, OpenStep, head_key, key_in},
    runs::missing,
    state::{Engine, Run},
    turns::query_reply,
};
use crate::{
    actor::Failure,
    shard::{Table, after, prefix_end},
    workflow::{
        ActivityState, Description, ErrorKind, Event, EventKind, Filter, OpenActivity, Status,
        Warning, WorkflowError,
        payload::Payload,
        wire::{Refusal, Reply, WorkflowRequest},
    },
};

/// A reply gets no further page of a history once it has this many bytes.
const HISTORY_BYTES: usize = 1024 * 1024;

/// Heads that are read for one reply to a list.
const LISTED_AT_ONCE: usize = 128;

/// They are read this many at a time, and no further ones after so many bytes of results and steps.
const HEADS_PER_READ: usize = 32;
const LISTED_BYTES: usize = 512 * 1024;

type Response = Result<Reply, Refusal>;

impl Engine<'_> {
    /// Replies to the callers that have waited as long as they asked to.
    pub(super) fn answer_overdue_waiters(&mut self, now: Instant) {
        while let Some((key, waiter)) = self.waiters.take_due(now) {
            let report =
                |this: &mut Self, run: &mut Run| Ok(this.report(run, waiter.wants_description));
            // If the workflow cannot be read, dropping the call tells its caller.
            if let Ok(reply) = self.with_run(&key, report) {
                self.transaction.reply_after_commit(waiter.call, &reply.ok_or(Refusal::NotFound));
            }
        }
    }

    /// `starter` is the call's internal request key.
    pub(super) async fn respond(
        &mut self,
        key: &Arc<str>,
        request: WorkflowRequest,
        starter: Option<(u64, u64)>,
    ) -> Result<Response, Failure> {
        let request = match request {
            WorkflowRequest::Report { token, report } => return self.handle_report(token, report),
            WorkflowRequest::List { filter, after, limit } => {
                return self.list(&filter, after, limit).map(Ok);
            }
            WorkflowRequest::Count { queue } => {
                let partition = self.task_queues.get(&queue);
                let status = partition.map(|it| it.status(self.transaction)).transpose()?;
                let unknown = || Refusal::Unknown(format!("there is no task queue {queue:?}"));
                return Ok(status.map(Reply::Counted).ok_or_else(unknown));
            }
            request => request,
        };
        let (mut run, is_new) = match (self.check_out(key)?, &request) {
            (Some(run), _) => (run, false),
            (
                None,
                WorkflowRequest::Start { input, .. }
                | WorkflowRequest::Signal { input: Some(input), .. },
            ) => {
                if !self.admits_start(key)? {
                    return Ok(Err(Refusal::Behind));
                }
                let mut run = self.create(key, input.clone());
                run.head.starter = starter;
                (run, true)
            }
            (None, _) => return Ok(Err(Refusal::NotFound)),
        };
        let wants_outcome = matches!(request, WorkflowRequest::Start { wait_ms: 1.., .. });
        let response = match request {
            WorkflowRequest::Start { .. } if !is_new && run.head.starter != starter => {
                Err(Refusal::AlreadyStarted)
            }
            WorkflowRequest::Start { .. } => {
                self.advance(&mut run)?;
                Ok(Reply::Outcome(None))
            }
            WorkflowRequest::Signal { name, value, .. } => {
                self.signal_from_client(&mut run, &name, value).await?.map(|()| Reply::Flag(is_new))
            }
            WorkflowRequest::Query { name, argument } => {
                return self.query(run, name, argument).await;
            }
            request => self.act(&mut run, request)?,
        };
        self.check_in(run);
        if !wants_outcome || response.is_err() {
            return Ok(response);
        }
        self.run_code().await?;
        let reply = self.with_run(key, |this, run| Ok(this.report(run, false)))?;
        Ok(reply.ok_or(Refusal::NotFound))
    }

    fn act(&mut self, run: &mut Run, request: WorkflowRequest) -> Result<Response, Failure> {
        Ok(Ok(match request {
            WorkflowRequest::Await { .. } => self.report(run, false),
            WorkflowRequest::History { from_page } => self.history(run, from_page)?,
            WorkflowRequest::Cancel | WorkflowRequest::Terminate { .. }
                if run.head.end.is_some() =>
            {
                return Ok(Err(Refusal::Ended));
            }
            WorkflowRequest::Cancel => self.request_cancel(run).map(|()| Reply::Done)?,
            WorkflowRequest::Terminate { reason } => {
                let reason = if reason.is_empty() { reason } else { format!(": {reason}") };
                let error =
                    WorkflowError::of(ErrorKind::Terminated, format!("it was terminated{reason}"));
                let event = Event::new(EventKind::Terminated, 0, "");
                self.record(
                    run,
                    [&Event { time: self.now(), error: Some(error.clone()), ..event }],
                );
                self.finish(run, Status::Cancelled, Err(error)).map(|()| Reply::Done)?
            }
            WorkflowRequest::Retry => {
                let count = self.retry_compensations(run)?;
                if let Some((_, instance)) = &mut run.head.blocked {
                    // As if another instance had blocked it, so that this one tries it again.
                    *instance = !self.instance;
                }
                self.advance(run).map(|()| Reply::Number(count))?
            }
            WorkflowRequest::Dismiss => {
                let failed = run.head.failed_steps();
                failed.iter().for_each(|step| self.dismiss_compensation(run, *step));
                Reply::Number(failed.len())
            }
            _ => {
                // With no event and no deadline, nothing else would bring this to light.
                self.block_if_stranded(run);
                self.complete_calls(run);
                if run.head.needs_replay() {
                    self.advance(run)?;
                }
                self.report(run, true)
            }
        }))
    }

    pub(super) fn report(&self, run: &Run, wants_description: bool) -> Reply {
        let head = &run.head;
        let outcome = head.end.as_ref().map(|end| end.outcome.clone());
        if !wants_description {
            return Reply::Outcome(outcome);
        }
        let activities = head.jobs().map(|(step, job)| {
            let id = head.job_id(self.transaction.lease().shard(), step, job.round);
            let state = match job.outside_until {
                _ if job.has_failed => ActivityState::Failed,
                Some(_) => ActivityState::Outside,
                None if self.task_queues.is_claimed(&job.queue, id) => ActivityState::Running,
                None => ActivityState::Waiting,
            };
            let name = job.name.clone();
            let queue = job.queue.clone();
            let error = job.error.clone();
            OpenActivity { step, name, queue, state, attempt: job.attempt, error }
        });
        let timers = head.steps.values().filter(|it| matches!(it, OpenStep::Timer(_)));
        let held_back = (head.rests > 0 && head.end.is_none()).then_some(Warning::HeldBack);
        Reply::Described(Box::new(Description {
            summary: head.summary(&run.key),
            result: outcome.clone().and_then(Result::ok),
            error: outcome.and_then(Result::err),
            blockage: head.blocked.as_ref().map(|(blockage, _)| (**blockage).clone()),
            run: head.run,
            events: head.events,
            is_cancel_requested: head.is_cancel_requested,
            activities: activities.collect(),
            calls: run.open_calls(),
            wakes_ms: timers.filter_map(OpenStep::due).min(),
            signals_waiting: head.signals_waiting(),
            warnings: head.warnings.iter().copied().chain(held_back).collect(),
        }))
    }

    async fn query(
        &mut self,
        mut run: Box<Run>,
        name: String,
        argument: Payload,
    ) -> Result<Response, Failure> {
        let key = run.key.clone();
        self.advance(&mut run)?;
        if run.is_due {
            self.check_in(run);
            self.run_code().await?;
            run = self.check_out(&key)?.ok_or_else(|| missing(&key, "its head"))?;
        }
        let answer = match &run.head.blocked {
            Some((blockage, _)) => Some(Err(Refusal::Blocked(blockage.clone()))),
            // It has given way with events left, which the answer would not show.
            None if run.head.resume_at.is_some() => None,
            None => self.consult(&mut run, Some((name, argument))).await?,
        };
        self.check_in(run);
        Ok(query_reply(answer))
    }

    fn history(&mut self, run: &Run, from_page: u32) -> Result<Reply, Failure> {
        let mut bytes = Vec::new();
        let mut page = from_page;
        while page < run.head.pages && bytes.len() < HISTORY_BYTES {
            bytes.extend_from_slice(&self.page(run, page)?.0);
            page += 1;
        }
        let next_page = (page < run.head.pages).then_some(page);
        if next_page.is_none() {
            bytes.extend_from_slice(&run.head.tail);
        }
        Ok(Reply::Events { run: (run.head.birth[0], run.head.run), bytes: bytes.into(), next_page })
    }

    fn list(
        &mut self,
        filter: &Filter,
        last: Option<String>,
        limit: usize,
    ) -> Result<Reply, Failure> {
        let narrowed = filter.kind.as_ref().map(|kind| format!("{kind}/{}", filter.id_prefix));
        let prefix = head_key(&narrowed.unwrap_or_default());
        let mut from = last.map(|it| after(&head_key(&it))).unwrap_or_default().max(prefix.clone());
        let to = prefix_end(&prefix);
        let mut found = Vec::new();
        let mut count = 0;
        let mut bytes = 0;
        loop {
            let heads = self.transaction.range::<Head>(Table::Heads, &from, &to, HEADS_PER_READ)?;
            for (key, head) in &heads {
                let key = key_in(key, head_key);
                found.extend(Some(head.summary(&key)).filter(|it| filter.matches(it)));
                count += 1;
                bytes += head.weight();
                if found.len() >= limit || count == LISTED_AT_ONCE || bytes >= LISTED_BYTES {
                    return Ok(Reply::Listed(found, Some(key)));
                }
            }
            match heads.get(HEADS_PER_READ - 1) {
                Some((last, _)) => from = after(last),
                None => return Ok(Reply::Listed(found, None)),
            }
        }
    }
}
