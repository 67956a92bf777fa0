//! The actor that runs a local stage's code. A stage has a pool of them.

use std::{fmt::Display, marker::PhantomData, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use actix::Message;
use futures_util::{FutureExt, Sink, SinkExt, future::LocalBoxFuture};

use super::{Item, describe_panic, unwrap_item};
use crate::actor::{AsyncActor, AsyncHandler, Ctx};

/// One worker's state and code.
pub(super) trait Work {
    fn run(&mut self, item: Item) -> LocalBoxFuture<'_, Result<Item, String>>;

    fn close(&mut self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

pub(super) type MakeWork = Arc<dyn Fn() -> Box<dyn Work> + Send + Sync>;

pub(super) struct Worker {
    /// `None` once it has been cut off in the middle of an item.
    work: Option<Box<dyn Work>>,
    timeout: Option<Duration>,
}

#[derive(Message)]
#[rtype("Result<Item, String>")]
pub(super) struct Job(pub(super) Item);

impl Worker {
    pub(super) fn new(work: Box<dyn Work>, timeout: Option<Duration>) -> Self {
        Self { work: Some(work), timeout }
    }
}

impl AsyncActor for Worker {
    async fn stopped(&mut self, _: &mut Ctx<Self>) {
        if let Some(work) = &mut self.work {
            work.close().await;
        }
    }
}

impl AsyncHandler<Job> for Worker {
    /// A panic is caught here, and not by the pool, so that its message reaches the stage.
    async fn handle(&mut self, Job(item): Job, ctx: &mut Ctx<Self>) -> Result<Item, String> {
        let work = self.work.as_mut().ok_or("its worker was stopping")?;
        let run =
            AssertUnwindSafe(work.run(item)).catch_unwind().map(|it| it.map_err(describe_panic));
        let ended = match self.timeout {
            None => run.await,
            Some(limit) => tokio::time::timeout(limit, run)
                .await
                .unwrap_or_else(|_| Err(format!("it took longer than {limit:?}"))),
        };
        ended.unwrap_or_else(|cause| {
            // Its state may be half changed. The pool makes another.
            self.work = None;
            ctx.stop();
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

    fn close(&mut self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async move {
            if let Some(mut sink) = self.sink.take()
                && let Err(error) = sink.close().await
            {
                tracing::warn!(error = error.to_string(), "a pipeline's sink failed to close");
            }
        })
    }
}
