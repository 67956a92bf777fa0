//! A running producer: polled on demand, and opened again where it failed.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep};

use super::{
    item::{Item, ItemStream, catch_panic},
    producer::UntypedProducer,
};
use crate::actor::{Backoff, Retries, drop_catching_panic};

/// A producer that has stayed open for so long has recovered, even if it had nothing to give.
/// Several times what an ask takes to time out.
const RECOVERED_AFTER: Duration = Duration::from_secs(30);

pub(super) struct RunningProducer {
    pub(super) source: UntypedProducer,
    stream: Option<Box<dyn ItemStream>>,
    opened: Instant,
    pause: Option<Pin<Box<Sleep>>>,
    patience: Duration,
    /// When the first of the failures in a row was.
    failing_since: Option<Instant>,
    retries: Retries,
    pub(super) failures: u64,
    /// Set once it will give no more.
    pub(super) end: Option<Result<(), String>>,
}

impl RunningProducer {
    /// `seed` decides the jitter of its retries.
    pub(super) fn new(source: UntypedProducer, patience: Duration, seed: u64) -> Self {
        Self {
            source,
            stream: None,
            opened: Instant::now(),
            pause: None,
            patience,
            failing_since: None,
            retries: Backoff::default().retries(seed),
            failures: 0,
            end: None,
        }
    }

    /// The next item and its position, if there is one now. If not, `cx` is woken for it.
    pub(super) fn next(&mut self, cx: &mut Context<'_>) -> Option<(u64, Item)> {
        if self.end.is_some()
            || self.pause.as_mut().is_some_and(|pause| pause.as_mut().poll(cx).is_pending())
        {
            return None;
        }
        self.pause = None;
        let poll = || self.stream().map_or(Poll::Ready(None), |stream| stream.poll(cx));
        match catch_panic(poll).unwrap_or_else(|cause| Poll::Ready(Some(Err(cause)))) {
            Poll::Ready(Some(Ok(item))) => {
                let position = self.source.position;
                self.source.position = position.saturating_add(1);
                self.failing_since = None;
                return Some((position, item));
            }
            Poll::Ready(Some(Err(cause))) => {
                self.fail(cause);
                cx.waker().wake_by_ref();
            }
            Poll::Ready(None) => {
                self.end = Some(Ok(()));
                self.stream = None;
            }
            Poll::Pending => {}
        }
        None
    }

    /// Takes nothing new. An inlet still gives what it has accepted.
    pub(super) fn close(&mut self) {
        if !self.source.can_resume {
            self.stream();
        }
        if !self.stream.as_mut().is_some_and(|stream| stream.close()) {
            self.end.get_or_insert(Ok(()));
        }
    }

    /// After [`Self::close`], an item that was accepted and never taken.
    pub(super) fn leftover(&mut self) -> Option<Item> {
        self.stream.as_mut()?.leftover()
    }

    fn stream(&mut self) -> Option<&mut Box<dyn ItemStream>> {
        if self.stream.is_none() {
            self.opened = Instant::now();
            self.stream = (self.source.open)(self.source.position);
        }
        self.stream.as_mut()
    }

    fn fail(&mut self, cause: String) {
        tracing::warn!(position = self.source.position, cause, "a pipeline's producer failed");
        drop_catching_panic(self.stream.take());
        self.failures += 1;
        let now = Instant::now();
        if self.failing_since.is_none() || now - self.opened >= RECOVERED_AFTER {
            self.failing_since = None;
            self.retries.reset();
        }
        let since = *self.failing_since.get_or_insert(now);
        if self.source.can_resume && now - since < self.patience {
            self.pause = Some(Box::pin(sleep(self.retries.next_delay())));
        } else {
            self.end = Some(Err(cause));
        }
    }
}
