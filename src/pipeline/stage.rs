//! The description of a transformer or a consumer.

use std::{
    any::type_name,
    convert::Infallible,
    fmt::{self, Display},
    marker::PhantomData,
    sync::Arc,
    time::Duration,
};

use actix::{Actor, Handler, Message};
use futures_util::{Sink, future::LocalBoxFuture};

use super::{
    Rejection,
    item::{Item, TYPED, unwrap_item},
    worker::{FunctionCode, MakeStageCode, SinkCode, StageCode},
};
use crate::actor::{Address, Backoff, CallError, Failure};

/// As many as one node may have on their way to one remote actor, several times over.
const CONCURRENCY_MAX: usize = 4096;

/// A stage's items are all in memory: a larger demand is a slip.
const DEMAND_MAX: usize = 1 << 20;

/// Enough to hide the passing of items between threads.
const DEMAND_LEAST_DEFAULT: usize = 16;

/// A step that turns an `I` into an `O`. One whose output is `()` is a consumer.
///
/// It keeps an item until it has the result, and gives each attempt a clone.
#[must_use]
pub struct Stage<I, O> {
    pub(super) spec: StageSpec,
    types: PhantomData<fn(I) -> O>,
}

/// A stage without its types.
pub(super) struct StageSpec {
    pub(super) name: String,
    pub(super) runner: StageRunner,
    pub(super) min: usize,
    pub(super) max: usize,
    demand: Option<usize>,
    pub(super) attempts: u32,
    pub(super) backoff: Backoff,
    pub(super) timeout: Option<Duration>,
    pub(super) is_ordered: bool,
    pub(super) input_type: &'static str,
    pub(super) clone: fn(&Item) -> Item,
    /// Makes the items for the next stage of one result.
    pub(super) spread: fn(Item) -> Vec<Item>,
    pub(super) on_reject: Option<Box<dyn FnMut(Item, Rejection) + Send>>,
}

/// Who runs a stage's attempts.
pub(super) enum StageRunner {
    Workers(MakeStageCode),
    Address(MakeAttempt),
}

/// Makes one attempt at an item, within the stage's timeout if it has one.
pub(super) type MakeAttempt = Arc<dyn Fn(Item, Option<Duration>) -> Attempt + Send + Sync>;

type Attempt = LocalBoxFuture<'static, Result<Item, AttemptError>>;

pub(super) enum AttemptError {
    /// The stage's code gave an error, panicked or took too long.
    Code(String),
    Ask(Failure),
}

impl<M> From<CallError<M>> for AttemptError {
    fn from(error: CallError<M>) -> Self {
        Self::Ask(error.into())
    }
}

impl<I: Clone + Send + 'static, O: Send + 'static> Stage<I, O> {
    /// A stage that runs `code` on workers of its own, on this node's schedulers.
    pub fn new(name: impl AsRef<str>, code: impl AsyncFn(I) -> O + Send + Sync + 'static) -> Self {
        Self::fallible(name, async move |item| Ok::<O, Infallible>(code(item).await))
    }

    /// As [`Stage::new`]. An error is a failed attempt.
    pub fn fallible<E: Display + 'static>(
        name: impl AsRef<str>,
        code: impl AsyncFn(I) -> Result<O, E> + Send + Sync + 'static,
    ) -> Self {
        Self::with_state(name, || (), async move |_: &mut (), item| code(item).await)
    }

    /// As [`Stage::fallible`], where each worker has a state, such as a connection. `state` makes
    /// it for each new worker, and after a panic or a timeout. A panic in `state` fails the start
    /// of the pipeline, or later the attempt that needed the state.
    pub fn with_state<S: 'static, E: Display + 'static>(
        name: impl AsRef<str>,
        state: impl Fn() -> S + Send + Sync + 'static,
        code: impl AsyncFn(&mut S, I) -> Result<O, E> + Send + Sync + 'static,
    ) -> Self {
        let code = Arc::new(code);
        let make = move || -> Box<dyn StageCode> {
            Box::new(FunctionCode { state: state(), code: code.clone(), input: PhantomData })
        };
        Self::of(name.as_ref().into(), StageRunner::Workers(Arc::new(make)))
    }

    /// A stage that asks `address` with each item, and passes on the reply. With a remote, sharded
    /// or [routed](crate::routing) address, it runs on other nodes.
    pub fn at<A>(name: impl AsRef<str>, address: Address<A>) -> Self
    where
        A: Actor + Handler<I>,
        I: Message<Result = O>,
    {
        let call: MakeAttempt = Arc::new(move |item, timeout| {
            let asked = address.clone().call(unwrap_item::<I>(item), timeout);
            Box::pin(async move { Ok(Box::new(asked.await?) as Item) })
        });
        Self::of(name.as_ref().into(), StageRunner::Address(call))
    }

    /// It works on `min` items at once, which can be raised up to `max` while it runs. The default
    /// is one at a time, and so in order; on its own workers, even across failed attempts.
    pub fn concurrency(mut self, min: usize, max: usize) -> Self {
        self.spec.min = min;
        self.spec.max = max;
        self
    }

    /// The most items that it holds: waiting, in work, or done and not yet taken. The default is
    /// twice the greatest concurrency, and at least 16.
    pub fn demand(mut self, items: usize) -> Self {
        self.spec.demand = Some(items);
        self
    }

    /// How often an item may be begun before it is rejected; by default 5 times. With 1, no item is
    /// handled twice.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.spec.attempts = attempts;
        self
    }

    /// The delays between an item's attempts.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.spec.backoff = backoff;
        self
    }

    /// How long one attempt may take. By default a worker has any time, and an address has the
    /// node's `ask_timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.timeout = Some(timeout);
        self
    }

    /// Passes results on as they come, and not in the order in which the items arrived.
    pub fn unordered(mut self) -> Self {
        self.spec.is_ordered = false;
        self
    }

    /// Takes the items that the stage gives up on, which are otherwise dead letters. It runs on the
    /// pipeline's scheduler, and must not block.
    pub fn on_reject(mut self, mut take: impl FnMut(I, Rejection) + Send + 'static) -> Self {
        self.spec.on_reject = Some(Box::new(move |item, why| take(unwrap_item(item), why)));
        self
    }

    fn of(name: String, runner: StageRunner) -> Self {
        let spec = StageSpec {
            name,
            runner,
            min: 1,
            max: 1,
            demand: None,
            attempts: 5,
            backoff: Backoff::default(),
            timeout: None,
            is_ordered: true,
            input_type: type_name::<I>(),
            clone: |item| Box::new(I::clone((**item).downcast_ref().expect(TYPED))),
            spread: |result| vec![result],
            on_reject: None,
        };
        Self { spec, types: PhantomData }
    }
}

impl<I: Clone + Send + 'static> Stage<I, ()> {
    /// A consumer that sends each item into a sink and flushes it. Each worker has a sink from
    /// `make`, gets another after an error, and closes it at the end. If that fails, so does the
    /// pipeline.
    pub fn sink<K: Sink<I, Error: Display> + 'static>(
        name: impl AsRef<str>,
        make: impl Fn() -> K + Send + Sync + 'static,
    ) -> Self {
        let make = Arc::new(make);
        let work = move || -> Box<dyn StageCode> {
            let sink = Some(Box::pin(make()));
            Box::new(SinkCode { sink, make: make.clone(), input: PhantomData::<fn(I)> })
        };
        Self::of(name.as_ref().into(), StageRunner::Workers(Arc::new(work)))
    }
}

impl StageSpec {
    pub(super) fn demand(&self) -> usize {
        self.demand.unwrap_or(self.max.saturating_mul(2).max(DEMAND_LEAST_DEFAULT))
    }

    /// What keeps it from working, if anything does.
    pub(super) fn fault(&self) -> Option<String> {
        let &Self { min, max, .. } = self;
        let demand = self.demand();
        Some(if self.name.is_empty() || self.name.contains(char::is_control) {
            "needs a name, without control characters".into()
        } else if !(1 <= min && min <= max && max <= CONCURRENCY_MAX) {
            format!(
                "cannot have a concurrency of {min} to {max}: it needs 1 <= min <= max <= \
                 {CONCURRENCY_MAX}"
            )
        } else if !(max..=DEMAND_MAX).contains(&demand) {
            format!(
                "cannot have a demand of {demand}: it needs from {max}, its greatest concurrency, \
                 to {DEMAND_MAX}"
            )
        } else if self.attempts == 0 {
            "needs at least one attempt".into()
        } else if self.timeout == Some(Duration::ZERO) {
            "needs a timeout of more than zero".into()
        } else {
            return None;
        })
    }
}

impl<I, O> fmt::Debug for Stage<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stage({:?}, {} to {} at once)", self.spec.name, self.spec.min, self.spec.max)
    }
}
