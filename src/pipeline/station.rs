//! A running stage: the items that it holds, from their arrival until their results are taken.
//!
//! An item stays here while a worker or another node has its clone, which is what lets the stage
//! try again whatever happens to those.

use std::{
    collections::{BTreeMap, VecDeque},
    panic::AssertUnwindSafe,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};

use super::{
    Error, Item, Rejection, describe_panic,
    driver::Ledger,
    gauge::{Gauge, Idle, Posture},
    shielded,
    stage::{Plan, Site},
    worker::{Job, Worker},
};
use crate::actor::{Actors, Address, Async, Failure, Reason};

/// Causes are users' text, and are kept in the status.
const CAUSE_CHARS_MAX: usize = 512;

pub(super) struct Station {
    actors: Actors,
    /// The pipeline's name and the stage's.
    label: String,
    plan: Plan,
    workers: Option<Address<Async<Worker>>>,
    gauge: Arc<Gauge>,
    patience: Duration,
    /// Items without a result, by their number, which counts arrivals.
    open: BTreeMap<u64, Open>,
    arrived: u64,
    /// Items from this number on have not been begun.
    begun: u64,
    running: FuturesUnordered<LocalBoxFuture<'static, (u64, Outcome)>>,
    /// Results, by their item's number, with its position. None is empty.
    ready: BTreeMap<u64, (u64, VecDeque<Item>)>,
    done: u64,
    /// What the gauge was last told.
    published: (Posture, usize, u64, u64),
}

struct Open {
    position: u64,
    item: Item,
    /// Attempts that may have run, and all attempts, that failed.
    spent: u32,
    setbacks: u32,
    /// When the first of the latest attempts that were not delivered failed.
    refused_since: Option<Instant>,
}

type Outcome = Result<Vec<Item>, Setback>;

enum Setback {
    /// The stage's code gave an error, panicked or took too long.
    Code(String),
    Call(Failure),
}

impl Station {
    pub(super) fn new(
        actors: &Actors,
        label: String,
        plan: Plan,
        workers: Option<Address<Async<Worker>>>,
        gauge: Arc<Gauge>,
        patience: Duration,
    ) -> Self {
        let (open, running, ready, published) = Default::default();
        let actors = actors.clone();
        let arrived = 0;
        let begun = 0;
        let done = 0;
        Self {
            actors,
            label,
            plan,
            workers,
            gauge,
            patience,
            open,
            arrived,
            begun,
            running,
            ready,
            done,
            published,
        }
    }

    pub(super) fn held(&self) -> usize {
        self.open.len() + self.ready.len()
    }

    pub(super) fn has_demand(&self) -> bool {
        self.held() < self.plan.demand()
    }

    pub(super) fn accept(&mut self, (position, item): (u64, Item)) {
        let open = Open { position, item, spent: 0, setbacks: 0, refused_since: None };
        self.open.insert(self.arrived, open);
        self.arrived += 1;
    }

    /// The next result that may leave, with its position.
    pub(super) fn take(&mut self) -> Option<(u64, Item)> {
        let may_leave = self.has_result();
        let mut first = self.ready.first_entry().filter(|_| may_leave)?;
        let (position, items) = first.get_mut();
        let taken = items.pop_front().map(|item| (*position, item));
        if items.is_empty() {
            first.remove();
        }
        taken
    }

    /// Begins what may be begun, and takes the outcomes. Says whether there was one.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context<'_>,
        ledger: &mut Ledger,
    ) -> Result<bool, Error> {
        let limit = match (self.gauge.concurrency(), &self.workers) {
            // Each worker has its next item at hand, and need not wait for the driver's turn.
            (several @ 2.., Some(_)) => several * 2,
            (concurrency, _) => concurrency,
        };
        while self.running.len() < limit && self.begun < self.arrived {
            self.begin(self.begun, Duration::ZERO);
            self.begun += 1;
        }
        // An attempt can fail at once, and its successor too. Others must get their turn.
        let mut outcomes = 0;
        while outcomes < limit
            && let Poll::Ready(Some((number, outcome))) = self.running.poll_next_unpin(cx)
        {
            outcomes += 1;
            match outcome {
                Ok(items) => self.complete(number, items, ledger),
                Err(setback) => self.set_back(number, setback, ledger)?,
            }
        }
        Ok(outcomes > 0)
    }

    /// `expects_more` is whether an item may yet come.
    pub(super) fn publish(&mut self, expects_more: bool) {
        let idle = match (self.has_demand(), self.has_result()) {
            (false, true) => Idle::Blocked,
            (true, _) if expects_more => Idle::Starved,
            _ => Idle::Otherwise,
        };
        let now =
            (Posture { running: self.running.len(), idle }, self.held(), self.arrived, self.done);
        if std::mem::replace(&mut self.published, now) != now {
            self.gauge.update(|books| {
                let status = &mut books.status;
                (books.posture, status.held, status.arrived, status.done) = now;
            });
        }
    }

    /// Rejects its open items and then `inherited`, and returns its results in their order.
    pub(super) fn close(&mut self, inherited: Vec<(u64, Item)>) -> Vec<(u64, Item)> {
        self.running.clear();
        let open = std::mem::take(&mut self.open).into_values().map(|open| open.item);
        for item in open.chain(inherited.into_iter().map(|(_, item)| item)) {
            self.reject(item, Rejection::Unfinished, Failure::OutcomeUnknown(Reason::Stopped));
        }
        let results = std::iter::from_fn(|| self.take()).collect();
        self.publish(false);
        results
    }

    fn has_result(&self) -> bool {
        let Some(first) = self.ready.keys().next() else { return false };
        !self.plan.is_ordered || self.open.keys().next().is_none_or(|open| open > first)
    }

    fn begin(&mut self, number: u64, delay: Duration) {
        let Plan { clone, spread, timeout, .. } = self.plan;
        let call = shielded(|| clone(&self.open[&number].item)).map(|item| {
            match (&self.plan.site, &self.workers) {
                (Site::Address(call), _) => {
                    call(item, timeout).map(|reply| reply.map_err(Setback::Call)).boxed_local()
                }
                (Site::Workers(_), workers) => {
                    let workers = workers.as_ref().expect("a local stage has its pool");
                    // The worker keeps the time, so that the wait for one does not count.
                    let asked = workers.ask_within(Job(item), Duration::MAX);
                    let result = asked.map(|reply| match reply {
                        Ok(result) => result.map_err(Setback::Code),
                        Err(error) => Err(Setback::Call(error.into())),
                    });
                    result.boxed_local()
                }
            }
        });
        let attempt = async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            call.map_err(Setback::Code)?.await.map(spread)
        };
        self.running.push(Box::pin(AssertUnwindSafe(attempt).catch_unwind().map(move |outcome| {
            (number, outcome.unwrap_or_else(|panic| Err(Setback::Code(describe_panic(panic)))))
        })));
    }

    fn complete(&mut self, number: u64, items: Vec<Item>, ledger: &mut Ledger) {
        let Open { position, .. } = self.open.remove(&number).expect("it was running");
        ledger.add(position, items.len());
        ledger.remove(position);
        self.done += 1;
        if !items.is_empty() {
            self.ready.insert(number, (position, items.into()));
        }
    }

    fn set_back(
        &mut self,
        number: u64,
        setback: Setback,
        ledger: &mut Ledger,
    ) -> Result<(), Error> {
        let (cause, failure) = match setback {
            Setback::Code(cause) => (cause, Failure::OutcomeUnknown(Reason::Panicked)),
            Setback::Call(failure) => (failure.clone().with_message(()).to_string(), failure),
        };
        let cause: String = cause.chars().take(CAUSE_CHARS_MAX).collect();
        tracing::debug!(stage = self.label, cause, "an attempt failed");
        self.gauge.update(|books| books.status.last_failure = Some(cause.clone()));

        let open = self.open.get_mut(&number).expect("it was running");
        match &failure {
            // These are the item's own fault, and no other attempt will fare better.
            Failure::NotDelivered(Reason::Encoding(_) | Reason::TooLarge) => open.spent = u32::MAX,
            Failure::NotDelivered(reason) => {
                if open.refused_since.get_or_insert_with(Instant::now).elapsed() >= self.patience {
                    let stage = self.plan.name.clone();
                    let reason = reason.clone();
                    return Err(Error::Unreachable { stage, reason });
                }
            }
            Failure::OutcomeUnknown(_) => (open.spent, open.refused_since) = (open.spent + 1, None),
        }
        if open.spent < self.plan.attempts {
            let delay = self.plan.backoff.delay(open.setbacks, self.actors.env().random());
            open.setbacks = open.setbacks.saturating_add(1);
            self.gauge.update(|books| books.status.retries += 1);
            self.begin(number, delay);
        } else if let Some(Open { position, item, .. }) = self.open.remove(&number) {
            tracing::warn!(stage = self.label, position, cause, "gave up on an item");
            self.reject(item, Rejection::Failed(cause), failure);
            ledger.remove(position);
        }
        Ok(())
    }

    fn reject(&mut self, item: Item, why: Rejection, failure: Failure) {
        self.gauge.update(|books| books.status.rejected += 1);
        let on_reject = self.plan.on_reject.as_mut();
        if shielded(move || on_reject.map(|take| take(item, why))) != Ok(Some(())) {
            self.actors.dead_letter(&self.label, self.plan.input_type, failure);
        }
    }
}
