//! The actor that runs a local stage's code. A stage has a pool of them.

use std::{
    fmt::Display,
    marker::PhantomData,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::Message;
use futures_util::{FutureExt, Sink, SinkExt, future::LocalBoxFuture};
use parking_lot::Mutex;

use super::item::{Item, catch_panic, describe_panic, unwrap_item};
use crate::actor::{AsyncActor, AsyncHandler, Ctx, drop_catching_panic};

/// One worker's state and code.
pub(super) trait StageCode {
    fn run(&mut self, item: Item) -> LocalBoxFuture<'_, Result<Item, String>>;

    /// `None` if it has nothing to close.
    fn close(&mut self) -> Option<LocalBoxFuture<'_, Result<(), String>>> {
        None
    }
}

pub(super) type MakeStageCode = Arc<dyn Fn() -> Box<dyn StageCode> + Send + Sync>;

/// What the workers of one stage have in common.
pub(super) struct WorkerShared {
    make: MakeStageCode,
    timeout: Option<Duration>,
    /// Set once the first workers have started.
    is_open: AtomicBool,
    /// Sinks that have begun to close. One whose worker is killed meanwhile stays counted.
    closing: AtomicUsize,
    close_failure: Mutex<Option<String>>,
}

pub(super) struct Worker {
    shared: Arc<WorkerShared>,
    /// `None` if it could not be made, or was cut off in the middle of an item.
    code: Option<Box<dyn StageCode>>,
}

#[derive(Message)]
#[rtype("Result<Item, String>")]
pub(super) struct ProcessItem(pub(super) Item);

impl WorkerShared {
    pub(super) fn new(make: MakeStageCode, timeout: Option<Duration>) -> Self {
        Self { make, timeout, is_open: false.into(), closing: 0.into(), close_failure: None.into() }
    }

    pub(super) fn open(&self) {
        self.is_open.store(true, Relaxed);
    }

    /// Once the workers have ended: why a sink was not closed, if one was not.
    pub(super) fn close_failure(&self) -> Option<String> {
        let is_late = self.closing.load(Relaxed) > 0;
        self.close_failure.lock().clone().or_else(|| is_late.then(|| "it took too long".into()))
    }
}

impl Worker {
    /// Only the first workers may fail to start. Items would wait for a later one without end, so
    /// it starts anyway, and makes its state within an attempt.
    pub(super) fn new(shared: Arc<WorkerShared>) -> Self {
        let make = &*shared.make;
        let code = if shared.is_open.load(Relaxed) { catch_panic(make).ok() } else { Some(make()) };
        Self { shared, code }
    }
}

impl AsyncActor for Worker {
    async fn stopped(&mut self, _: &mut Ctx<Self>) {
        let Some(close) = self.code.as_mut().and_then(|code| code.close()) else { return };
        self.shared.closing.fetch_add(1, Relaxed);
        let closed = AssertUnwindSafe(close).catch_unwind().await;
        if let Err(cause) = closed.unwrap_or_else(|panic| Err(describe_panic(panic))) {
            tracing::warn!(cause, "a pipeline's sink failed to close");
            self.shared.close_failure.lock().get_or_insert(cause);
        }
        self.shared.closing.fetch_sub(1, Relaxed);
    }
}

impl AsyncHandler<ProcessItem> for Worker {
    /// A panic is caught here, and not by the pool, so that its message reaches the stage.
    async fn handle(&mut self, job: ProcessItem, _: &mut Ctx<Self>) -> Result<Item, String> {
        let WorkerShared { make, timeout, .. } = &*self.shared;
        let code = &mut self.code;
        let run = async move { code.get_or_insert_with(&**make).run(job.0).await };
        let run = AssertUnwindSafe(run).catch_unwind().map(|it| it.map_err(describe_panic));
        let ended = match *timeout {
            None => run.await,
            Some(limit) => tokio::time::timeout(limit, run)
                .await
                .unwrap_or_else(|_| Err(format!("it took longer than {limit:?}"))),
        };
        ended.unwrap_or_else(|cause| {
            // Its state may be half changed. The next attempt makes another.
            drop_catching_panic(self.code.take());
            Err(cause)
        })
    }
}

/// A stage's async function, with one worker's state.
pub(super) struct FunctionCode<S, F, I> {
    pub(super) state: S,
    pub(super) code: Arc<F>,
    pub(super) input: PhantomData<fn(I)>,
}

impl<S, F, I, O, E> StageCode for FunctionCode<S, F, I>
where
    F: AsyncFn(&mut S, I) -> Result<O, E>,
    I: 'static,
    O: Send + 'static,
    E: Display,
{
    fn run(&mut self, item: Item) -> LocalBoxFuture<'_, Result<Item, String>> {
        Box::pin(async move {
            match (self.code)(&mut self.state, unwrap_item(item)).await {
                Ok(output) => Ok(Box::new(output) as Item),
                Err(error) => Err(error.to_string()),
            }
        })
    }
}

/// One worker's sink. One that has failed takes nothing more, so it is made anew.
pub(super) struct SinkCode<K, F, I> {
    pub(super) sink: Option<std::pin::Pin<Box<K>>>,
    pub(super) make: Arc<F>,
    pub(super) input: PhantomData<fn(I)>,
}

impl<K: Sink<I, Error: Display>, F: Fn() -> K, I: 'static> StageCode for SinkCode<K, F, I> {
    fn run(&mut self, item: Item) -> LocalBoxFuture<'_, Result<Item, String>> {
        Box::pin(async move {
            let mut sink = self.sink.take().unwrap_or_else(|| Box::pin((self.make)()));
            sink.send(unwrap_item::<I>(item)).await.map_err(|error| error.to_string())?;
            self.sink = Some(sink);
            Ok(Box::new(()) as Item)
        })
    }

    fn close(&mut self) -> Option<LocalBoxFuture<'_, Result<(), String>>> {
        Some(Box::pin(async move {
            let Some(mut sink) = self.sink.take() else { return Ok(()) };
            sink.close().await.map_err(|error| error.to_string())
        }))
    }
}
