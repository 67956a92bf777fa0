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

use super::{Item, describe_panic, shielded, unwrap_item};
use crate::actor::{AsyncActor, AsyncHandler, Ctx};

/// One worker's state and code.
pub(super) trait Work {
    fn run(&mut self, item: Item) -> LocalBoxFuture<'_, Result<Item, String>>;

    /// `None` if it has nothing to close.
    fn close(&mut self) -> Option<LocalBoxFuture<'_, Result<(), String>>> {
        None
    }
}

pub(super) type MakeWork = Arc<dyn Fn() -> Box<dyn Work> + Send + Sync>;

/// What the workers of one stage have in common.
pub(super) struct Workshop {
    make: MakeWork,
    timeout: Option<Duration>,
    /// Set once the first workers have started.
    is_open: AtomicBool,
    /// Sinks that have begun to close. One whose worker is killed meanwhile stays counted.
    closing: AtomicUsize,
    close_failure: Mutex<Option<String>>,
}

pub(super) struct Worker {
    workshop: Arc<Workshop>,
    /// `None` if it could not be made, or was cut off in the middle of an item.
    work: Option<Box<dyn Work>>,
}

#[derive(Message)]
#[rtype("Result<Item, String>")]
pub(super) struct Job(pub(super) Item);

impl Workshop {
    pub(super) fn new(make: MakeWork, timeout: Option<Duration>) -> Self {
        let (is_open, closing, close_failure) = Default::default();
        Self { make, timeout, is_open, closing, close_failure }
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
    pub(super) fn new(workshop: Arc<Workshop>) -> Self {
        let make = &*workshop.make;
        let work = if workshop.is_open.load(Relaxed) { shielded(make).ok() } else { Some(make()) };
        Self { workshop, work }
    }
}

impl AsyncActor for Worker {
    async fn stopped(&mut self, _: &mut Ctx<Self>) {
        let Some(close) = self.work.as_mut().and_then(|work| work.close()) else { return };
        self.workshop.closing.fetch_add(1, Relaxed);
        let closed = AssertUnwindSafe(close).catch_unwind().await;
        if let Err(cause) = closed.unwrap_or_else(|panic| Err(describe_panic(panic))) {
            tracing::warn!(cause, "a pipeline's sink failed to close");
            self.workshop.close_failure.lock().get_or_insert(cause);
        }
        self.workshop.closing.fetch_sub(1, Relaxed);
    }
}

impl AsyncHandler<Job> for Worker {
    /// A panic is caught here, and not by the pool, so that its message reaches the stage.
    async fn handle(&mut self, Job(item): Job, _: &mut Ctx<Self>) -> Result<Item, String> {
        let Workshop { make, timeout, .. } = &*self.workshop;
        let work = &mut self.work;
        let run = async move { work.get_or_insert_with(&**make).run(item).await };
        let run = AssertUnwindSafe(run).catch_unwind().map(|it| it.map_err(describe_panic));
        let ended = match *timeout {
            None => run.await,
            Some(limit) => tokio::time::timeout(limit, run)
                .await
                .unwrap_or_else(|_| Err(format!("it took longer than {limit:?}"))),
        };
        ended.unwrap_or_else(|cause| {
            // Its state may be half changed. The next attempt makes another.
            let _ = shielded(|| drop(self.work.take()));
            Err(cause)
        })
    }
}

pub(super) struct Function<S, F, I> {
    pub(super) state: S,
    pub(super) code: Arc<F>,
    pub(super) input: PhantomData<fn(I)>,
}

impl<S, F, I, O, E> Work for Function<S, F, I>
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

/// A sink that has failed takes nothing more, so it is made anew.
pub(super) struct Drain<K, F, I> {
    pub(super) sink: Option<std::pin::Pin<Box<K>>>,
    pub(super) make: Arc<F>,
    pub(super) input: PhantomData<fn(I)>,
}

impl<K: Sink<I, Error: Display>, F: Fn() -> K, I: 'static> Work for Drain<K, F, I> {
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
