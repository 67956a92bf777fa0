//! What clients ask of a shard's workflows.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    director::{Answer, Director, encoded},
    mail::Origin,
    records::{Head, Open, head_key, key_in},
    runs::Run,
};
use crate::{
    actor::{Failure, Reason},
    codec::cbor,
    entity::Receipt,
    remote::Envelope,
    shard::{Table, after, prefix_end},
    workflow::{
        ActivityState, Description, ErrorKind, Event, EventKind, Filter, OpenActivity, Status,
        WorkflowError,
        payload::Payload,
        wire::{KIND, Order, Refusal, Reply},
    },
};

/// A reply gets no further page of a history once it has this many bytes.
const HISTORY_BYTES: usize = 1024 * 1024;

/// Heads that are read for one reply to a list.
const LISTED_AT_ONCE: usize = 128;

type Response = Result<Reply, Refusal>;

impl Director {
    pub(super) fn order(&mut self, key: &Arc<str>, envelope: &Envelope) -> Result<Answer, Failure> {
        let order: Order =
            cbor::decode(&envelope.body).map_err(|it| Failure::NotDelivered(it.into()))?;
        let is_keyed = envelope.request.as_ref().is_some_and(|it| it.key.is_some());
        // A workflow's head knows the call that started it, which saves a record for each.
        let (wait_ms, needs_receipt) = match &order {
            Order::Start { .. } if is_keyed => (0, true),
            Order::Start { wait_ms, .. }
            | Order::Await { wait_ms }
            | Order::Describe { wait_ms } => (*wait_ms, false),
            order => (0, !Order::is_read(order)),
        };
        // A key holds for one workflow, or for one activity.
        let scope = match &order {
            Order::Report { token, .. } => &token.to_string().into(),
            _ => key,
        };
        let compared = is_keyed.then(|| Envelope {
            body: encoded(&order.clone().fingerprinted()),
            ..envelope.clone()
        });
        let compared = compared.as_ref().unwrap_or(envelope);
        let receipt = needs_receipt.then(|| Receipt::of(compared, KIND, scope)).flatten();
        let first = match self.recall(receipt.as_ref()) {
            // Format 1 recorded a hash of the call as it came.
            Err(Failure::NotDelivered(Reason::KeyReused)) => {
                self.recall(Receipt::of(envelope, KIND, scope).as_ref())
            }
            first => first,
        };
        if let Some(first) = first? {
            return Ok(Answer::Now(first));
        }
        let starter = envelope.request.as_ref().map(|it| (it.caller, it.number));
        let response = self.respond(key, order, starter)?;
        let wait = Duration::from_millis(wait_ms);
        let is_full = matches!(response, Err(Refusal::Full));
        match &response {
            Ok(Reply::Outcome(None)) if wait_ms > 0 => {
                return Ok(Answer::Later { wait, in_full: false });
            }
            Ok(Reply::Described(it)) if wait_ms > 0 && !it.summary.status.has_ended() => {
                return Ok(Answer::Later { wait, in_full: true });
            }
            _ => {}
        }
        let reply = encoded(&response);
        // What was refused for want of room may be accepted later, under the same key.
        if let Some(receipt) = receipt.filter(|_| !(is_full && is_keyed)) {
            self.annex.record(receipt, reply.clone());
        }
        Ok(Answer::Now(reply))
    }

    fn recall(&mut self, receipt: Option<&Receipt>) -> Result<Option<Bytes>, Failure> {
        receipt.map_or(Ok(None), |receipt| self.annex.recall(receipt))
    }

    fn respond(
        &mut self,
        key: &Arc<str>,
        order: Order,
        starter: Option<(u64, u64)>,
    ) -> Result<Response, Failure> {
        let order = match order {
            Order::Report { token, verdict } => return self.hear_verdict(token, verdict),
            Order::List { filter, after, limit } => {
                return self.list(&filter, after, limit).map(Ok);
            }
            Order::Count { queue } => {
                let status = self.yard.status(&self.annex, &queue)?;
                let unknown = || Refusal::Unknown(format!("there is no task queue {queue:?}"));
                return Ok(status.map(Reply::Counted).ok_or_else(unknown));
            }
            order => order,
        };
        let (mut run, is_new) = match (self.check_out(key)?, &order) {
            (Some(run), _) => (run, false),
            (None, Order::Start { input, .. } | Order::Signal { input: Some(input), .. }) => {
                if self.yard.is_full() {
                    return Err(Failure::NotDelivered(Reason::MailboxFull));
                }
                let mut run = self.create(key, input.clone());
                run.head.starter = starter;
                (run, true)
            }
            (None, _) => return Ok(Err(Refusal::NotFound)),
        };
        let response = match order {
            Order::Start { .. } if !is_new && run.head.starter != starter => {
                Err(Refusal::AlreadyStarted)
            }
            Order::Start { .. } => {
                self.advance(&mut run)?;
                Ok(self.report(&run, false))
            }
            Order::Signal { name, value, .. } => {
                self.signal(&mut run, &name, value, Origin::Client)?.map(|()| Reply::Flag(is_new))
            }
            order => self.act(&mut run, order)?,
        };
        self.check_in(run);
        Ok(response)
    }

    fn act(&mut self, run: &mut Run, order: Order) -> Result<Response, Failure> {
        Ok(Ok(match order {
            Order::Query { name, argument } => return self.query(run, &name, &argument),
            Order::Await { .. } => self.report(run, false),
            Order::History { from_page } => self.history(run, from_page)?,
            Order::Cancel | Order::Terminate { .. } if run.head.end.is_some() => {
                return Ok(Err(Refusal::Ended));
            }
            Order::Cancel => self.request_cancel(run).map(|()| Reply::Done)?,
            Order::Terminate { reason } => {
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
            Order::Retry => {
                let count = self.retry_compensations(run)?;
                run.head.blocked.iter_mut().for_each(|(_, director)| *director = !self.number);
                self.advance(run).map(|()| Reply::Number(count))?
            }
            Order::Dismiss => {
                let failed = run.head.failed_steps();
                failed.iter().for_each(|step| self.dismiss_compensation(run, *step));
                Reply::Number(failed.len())
            }
            _ => {
                // With no event and no deadline, nothing else would bring this to light.
                self.block_if_stranded(run);
                self.report(run, true)
            }
        }))
    }

    pub(super) fn report(&self, run: &Run, in_full: bool) -> Reply {
        let head = &run.head;
        let outcome = head.end.as_ref().map(|end| end.outcome.clone());
        if !in_full {
            return Reply::Outcome(outcome);
        }
        let activities = head.jobs().map(|(step, job)| {
            let id = head.job_id(self.annex.lease().shard(), step, job.round);
            let state = match job.outside_until {
                _ if job.has_failed => ActivityState::Failed,
                Some(_) => ActivityState::Outside,
                None if self.yard.is_claimed(&job.queue, id) => ActivityState::Running,
                None => ActivityState::Waiting,
            };
            let name = job.name.clone();
            let queue = job.queue.clone();
            let error = job.error.clone();
            OpenActivity { step, name, queue, state, attempt: job.attempt, error }
        });
        let timers = head.steps.values().filter(|it| matches!(it, Open::Timer(_)));
        Reply::Described(Box::new(Description {
            summary: head.summary(&run.key),
            result: outcome.clone().and_then(Result::ok),
            error: outcome.and_then(Result::err),
            blockage: head.blocked.as_ref().map(|(blockage, _)| (**blockage).clone()),
            run: head.run,
            events: head.events,
            is_cancel_requested: head.is_cancel_requested,
            activities: activities.collect(),
            wakes_ms: timers.filter_map(Open::due).min(),
            signals_waiting: head.signals_waiting(),
            warnings: head.warnings.clone(),
        }))
    }

    fn query(
        &mut self,
        run: &mut Run,
        name: &str,
        argument: &Payload,
    ) -> Result<Response, Failure> {
        self.advance(run)?;
        if let Some((blockage, _)) = &run.head.blocked {
            return Ok(Err(Refusal::Blocked(blockage.clone())));
        }
        // It has given way with events left, which the answer would not show. The client waits.
        if run.head.resume_at.is_some() {
            return Ok(Ok(Reply::Done));
        }
        if let Err(blockage) = self.revive(run) {
            self.block(run, blockage.clone());
            return Ok(Err(Refusal::Blocked(Box::new(blockage))));
        }
        let machine = run.machine.as_ref().expect("it has been revived");
        Ok(match machine.query(name, argument) {
            Some(Ok(answer)) => answer.map(Reply::Answer).map_err(Refusal::Invalid),
            Some(Err(cause)) => {
                run.machine = None;
                Err(Refusal::Query(cause))
            }
            None => {
                let known = machine.queries().join(", ");
                Err(Refusal::Unknown(format!(
                    "the workflow has no query {name:?}; it has: {known}"
                )))
            }
        })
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
        let from = last.map(|last| after(&head_key(&last))).unwrap_or_default().max(prefix.clone());
        let heads = self.annex.table(Table::Heads);
        let heads = heads.range::<Head>(&from, &prefix_end(&prefix), LISTED_AT_ONCE)?;
        let mut found = Vec::new();
        for (at, (key, head)) in heads.iter().enumerate() {
            let key = key_in(key, head_key);
            found.extend(Some(head.summary(&key)).filter(|it| filter.matches(it)));
            if found.len() >= limit || at + 1 == LISTED_AT_ONCE {
                return Ok(Reply::Listed(found, Some(key)));
            }
        }
        Ok(Reply::Listed(found, None))
    }
}
