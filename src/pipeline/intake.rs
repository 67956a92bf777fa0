//! A running producer: polled on demand, and opened again where it failed.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep};

use super::{
    Item,
    producer::{Feed, Source},
    shielded,
};
use crate::{actor::Backoff, env::SharedEnv};

/// A producer that has stayed open for so long has recovered, even if it had nothing to give.
/// Several times what an ask takes to time out.
const RECOVERED_AFTER: Duration = Duration::from_secs(30);

pub(super) struct Intake {
    env: SharedEnv,
    source: Box<dyn Source>,
    feed: Option<Box<dyn Feed>>,
    opened: Instant,
    pause: Option<Pin<Box<Sleep>>>,
    patience: Duration,
    /// Of the failures in a row: when the first was, and how many there were.
    failing: Option<(Instant, u32)>,
    /// The position of the next item.
    pub(super) position: u64,
    pub(super) failures: u64,
    /// Set once it will give no more.
    pub(super) end: Option<Result<(), String>>,
}

impl Intake {
    pub(super) fn new(
        env: SharedEnv,
        source: Box<dyn Source>,
        position: u64,
        patience: Duration,
    ) -> Self {
        let feed = None;
        let pause = None;
        let failing = None;
        let failures = 0;
        let end = None;
        let opened = Instant::now();
        Self { env, source, feed, opened, pause, patience, failing, position, failures, end }
    }

    /// The next item and its position, if there is one now. If not, `cx` is woken for it.
    pub(super) fn next(&mut self, cx: &mut Context<'_>) -> Option<(u64, Item)> {
        if self.end.is_some()
            || self.pause.as_mut().is_some_and(|pause| pause.as_mut().poll(cx).is_pending())
        {
            return None;
        }
        self.pause = None;
        let poll = || self.feed().map_or(Poll::Ready(None), |feed| feed.poll(cx));
        match shielded(poll).unwrap_or_else(|cause| Poll::Ready(Some(Err(cause)))) {
            Poll::Ready(Some(Ok(item))) => {
                let position = self.position;
                (self.position, self.failing) = (position.saturating_add(1), None);
                return Some((position, item));
            }
            Poll::Ready(Some(Err(cause))) => {
                self.fail(cause);
                cx.waker().wake_by_ref();
            }
            Poll::Ready(None) => (self.end, self.feed) = (Some(Ok(())), None),
            Poll::Pending => {}
        }
        None
    }

    /// Takes nothing new. An inlet still gives what it has accepted.
    pub(super) fn close(&mut self) {
        if !self.source.can_resume() {
            self.feed();
        }
        if !self.feed.as_mut().is_some_and(|feed| feed.close()) {
            self.end.get_or_insert(Ok(()));
        }
    }

    /// After [`Self::close`], an item that was accepted and never taken.
    pub(super) fn leftover(&mut self) -> Option<Item> {
        self.feed.as_mut()?.leftover()
    }

    fn feed(&mut self) -> Option<&mut Box<dyn Feed>> {
        if self.feed.is_none() {
            self.opened = Instant::now();
            self.feed = self.source.open(self.position);
        }
        self.feed.as_mut()
    }

    fn fail(&mut self, cause: String) {
        tracing::warn!(position = self.position, cause, "a pipeline's producer failed");
        let broken = self.feed.take();
        let _ = shielded(move || drop(broken));
        self.failures += 1;
        let now = Instant::now();
        let in_a_row = self.failing.filter(|_| now - self.opened < RECOVERED_AFTER);
        let (since, count) = in_a_row.unwrap_or((now, 0));
        if self.source.can_resume() && now - since < self.patience {
            self.failing = Some((since, count.saturating_add(1)));
            self.pause = Some(Box::pin(sleep(Backoff::default().delay(count, self.env.random()))));
        } else {
            self.end = Some(Err(cause));
        }
    }
}
