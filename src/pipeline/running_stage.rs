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
    Error, Rejection,
    gauge::{Gauge, IdleCause, StageActivity},
    item::{Item, catch_panic, describe_panic},
    stage::{AttemptError, MakeAttempt, StageRunner, StageSpec},
};
use crate::actor::{Actors, Failure, Reason};

/// Causes are users' text, and are kept in the status.
const CAUSE_CHARS_MAX: usize = 512;

/// For each position that is not settled, how many items in the pipeline stem from it.
#[derive(Default)]
pub(super) struct Unsettled(pub(super) BTreeMap<u64, usize>);

impl Unsettled {
    pub(super) fn add(&mut self, position: u64, items: usize) {
        *self.0.entry(position).or_default() += items;
    }

    pub(super) fn remove(&mut self, position: u64) {
        match self.0.get_mut(&position) {
            Some(items) if *items > 1 => *items -= 1,
            _ => _ = self.0.remove(&position),
        }
    }
}

pub(super) struct RunningStage {
    actors: Actors,
    /// The pipeline's name and the stage's.
    label: String,
    spec: StageSpec,
    call: MakeAttempt,
    gauge: Arc<Gauge>,
    patience: Duration,
    /// Items without a result, by their number, which counts arrivals.
    pending: BTreeMap<u64, PendingItem>,
    arrived: u64,
    /// Items from this number on have not been begun.
    begun: u64,
    running: FuturesUnordered<LocalBoxFuture<'static, (u64, AttemptResult)>>,
    /// Results, by their item's number, with its position. None is empty.
    ready: BTreeMap<u64, (u64, VecDeque<Item>)>,
    done: u64,
    /// What the gauge was last told.
    published: StageActivity,
}

struct PendingItem {
    position: u64,
    item: Item,
    /// Failed attempts that may have run. Only these count against the stage's limit.
    spent: u32,
    /// All failed attempts.
    failures: u32,
    /// When the first of the latest attempts that were not delivered failed.
    refused_since: Option<Instant>,
}

type AttemptResult = Result<Vec<Item>, AttemptError>;

impl RunningStage {
    pub(super) fn new(
        actors: &Actors,
        label: String,
        spec: StageSpec,
        call: MakeAttempt,
        gauge: Arc<Gauge>,
        patience: Duration,
    ) -> Self {
        Self {
            actors: actors.clone(),
            label,
            spec,
            call,
            gauge,
            patience,
            pending: BTreeMap::new(),
            arrived: 0,
            begun: 0,
            running: FuturesUnordered::new(),
            ready: BTreeMap::new(),
            done: 0,
            published: StageActivity::default(),
        }
    }

    pub(super) fn held(&self) -> usize {
        self.pending.len() + self.ready.len()
    }

    pub(super) fn has_demand(&self) -> bool {
        self.held() < self.spec.demand()
    }

    pub(super) fn accept(&mut self, position: u64, item: Item) {
        let pending = PendingItem { position, item, spent: 0, failures: 0, refused_since: None };
        self.pending.insert(self.arrived, pending);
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
        unsettled: &mut Unsettled,
    ) -> Result<bool, Error> {
        let limit = match (self.gauge.concurrency(), &self.spec.runner) {
            // Each worker has its next item at hand, and need not wait for the driver's turn.
            (several @ 2.., StageRunner::Workers(_)) => several * 2,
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
                Ok(items) => self.complete(number, items, unsettled),
                Err(error) => self.retry_or_reject(number, error, unsettled)?,
            }
        }
        Ok(outcomes > 0)
    }

    /// `expects_more` is whether an item may yet come.
    pub(super) fn publish(&mut self, expects_more: bool) {
        let idle = match (self.has_demand(), self.has_result()) {
            (false, true) => IdleCause::Blocked,
            (true, _) if expects_more => IdleCause::Starved,
            _ => IdleCause::Otherwise,
        };
        let Self { arrived, done, .. } = *self;
        let now =
            StageActivity { running: self.running.len(), idle, held: self.held(), arrived, done };
        if std::mem::replace(&mut self.published, now) != now {
            self.gauge.update(|state| state.set_activity(now));
        }
    }

    /// Rejects its pending items and then `inherited`, and returns its results in their order.
    pub(super) fn close(&mut self, inherited: Vec<(u64, Item)>) -> Vec<(u64, Item)> {
        self.running.clear();
        let pending = std::mem::take(&mut self.pending).into_values().map(|pending| pending.item);
        for item in pending.chain(inherited.into_iter().map(|(_, item)| item)) {
            self.reject(item, Rejection::Unfinished, Failure::OutcomeUnknown(Reason::Stopped));
        }
        let results = std::iter::from_fn(|| self.take()).collect();
        self.publish(false);
        results
    }

    fn has_result(&self) -> bool {
        let Some(first) = self.ready.keys().next() else { return false };
        !self.spec.is_ordered || self.pending.keys().next().is_none_or(|pending| pending > first)
    }

    fn begin(&mut self, number: u64, delay: Duration) {
        let StageSpec { clone, spread, timeout, .. } = self.spec;
        let call = catch_panic(|| clone(&self.pending[&number].item))
            .map(|item| (self.call)(item, timeout));
        let attempt = async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            call.map_err(AttemptError::Code)?.await.map(spread)
        };
        self.running.push(Box::pin(AssertUnwindSafe(attempt).catch_unwind().map(move |outcome| {
            (number, outcome.unwrap_or_else(|panic| Err(AttemptError::Code(describe_panic(panic)))))
        })));
    }

    fn complete(&mut self, number: u64, items: Vec<Item>, unsettled: &mut Unsettled) {
        let PendingItem { position, .. } = self.pending.remove(&number).expect("it was running");
        unsettled.add(position, items.len());
        unsettled.remove(position);
        self.done += 1;
        if !items.is_empty() {
            self.ready.insert(number, (position, items.into()));
        }
    }

    fn retry_or_reject(
        &mut self,
        number: u64,
        error: AttemptError,
        unsettled: &mut Unsettled,
    ) -> Result<(), Error> {
        let (cause, failure) = match error {
            AttemptError::Code(cause) => (cause, Failure::OutcomeUnknown(Reason::Panicked)),
            AttemptError::Ask(failure) => (failure.clone().with_message(()).to_string(), failure),
        };
        let cause: String = cause.chars().take(CAUSE_CHARS_MAX).collect();
        tracing::debug!(stage = self.label, cause, "an attempt failed");
        self.gauge.update(|state| state.status.last_failure = Some(cause.clone()));

        let pending = self.pending.get_mut(&number).expect("it was running");
        match &failure {
            // These are the item's own fault, and no other attempt will fare better.
            Failure::NotDelivered(Reason::Encoding(_) | Reason::TooLarge) => {
                pending.spent = u32::MAX
            }
            Failure::NotDelivered(reason) => {
                if pending.refused_since.get_or_insert_with(Instant::now).elapsed() >= self.patience
                {
                    let stage = self.spec.name.clone();
                    let reason = reason.clone();
                    return Err(Error::Unreachable { stage, reason });
                }
            }
            Failure::OutcomeUnknown(_) => {
                pending.spent += 1;
                pending.refused_since = None;
            }
        }
        if pending.spent < self.spec.attempts {
            let delay = self.spec.backoff.delay(pending.failures, self.actors.env().random());
            pending.failures = pending.failures.saturating_add(1);
            self.gauge.update(|state| state.status.retries += 1);
            self.begin(number, delay);
        } else if let Some(PendingItem { position, item, .. }) = self.pending.remove(&number) {
            tracing::warn!(stage = self.label, position, cause, "gave up on an item");
            self.reject(item, Rejection::Failed(cause), failure);
            unsettled.remove(position);
        }
        Ok(())
    }

    fn reject(&mut self, item: Item, why: Rejection, failure: Failure) {
        self.gauge.update(|state| state.status.rejected += 1);
        let on_reject = self.spec.on_reject.as_mut();
        if catch_panic(move || on_reject.map(|take| take(item, why))) != Ok(Some(())) {
            self.actors.dead_letter(&self.label, self.spec.input_type, failure);
        }
    }
}
