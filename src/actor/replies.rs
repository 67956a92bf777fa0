//! Replies that a handler deferred.
//!
//! actix gives a handler's response a channel, and drops it without a word when things go wrong.
//! Holding the other end tells us when a worker is free, when an actor may stop, and why a reply
//! will never come.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::sync::oneshot::{Receiver, error::TryRecvError};

use super::{Failure, Reason};

/// A reply that a handler owes. It calls `finish` exactly once, even if it is dropped.
pub(super) struct PendingReply<R, F: FnOnce(Result<R, Failure>)> {
    finish: Option<F>,
    reply: Receiver<R>,
}

impl<R, F: FnOnce(Result<R, Failure>)> PendingReply<R, F> {
    pub(super) fn new(reply: Receiver<R>, finish: F) -> Self {
        Self { finish: Some(finish), reply }
    }

    /// Calls `finish` with the reply, or else with why it was `lost`. Says whether there was one.
    fn complete(&mut self, reply: Option<R>, lost: &Reason) -> bool {
        let replied = reply.is_some();
        if let Some(finish) = self.finish.take() {
            finish(reply.ok_or_else(|| Failure::OutcomeUnknown(lost.clone())));
        }
        replied
    }
}

impl<R, F: FnOnce(Result<R, Failure>)> Drop for PendingReply<R, F> {
    fn drop(&mut self) {
        if self.finish.is_some() {
            let lost = if std::thread::panicking() { Reason::Panicked } else { Reason::Stopped };
            let reply = self.reply.try_recv().ok();
            self.complete(reply, &lost);
        }
    }
}

impl<R, F: FnOnce(Result<R, Failure>)> Unpin for PendingReply<R, F> {}

impl<R, F: FnOnce(Result<R, Failure>)> Future for PendingReply<R, F> {
    type Output = bool;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<bool> {
        let reply = std::task::ready!(Pin::new(&mut self.reply).poll(cx));
        // While its actor lives, only a panic in a detached future drops the channel.
        Poll::Ready(self.complete(reply.ok(), &Reason::Panicked))
    }
}

/// A [`PendingReply`] without its types. Its output is whether there was a reply.
trait AnyPendingReply: Future<Output = bool> + Unpin {
    /// Whether there was a reply, if that is known by now.
    fn check(&mut self, lost: &Reason) -> Option<bool>;
}

impl<R, F: FnOnce(Result<R, Failure>)> AnyPendingReply for PendingReply<R, F> {
    #[inline]
    fn check(&mut self, lost: &Reason) -> Option<bool> {
        match self.reply.try_recv() {
            Err(TryRecvError::Empty) => None,
            reply => Some(self.complete(reply.ok(), lost)),
        }
    }
}

/// The replies that one actor owes. Costs an actor that never defers a reply one word.
#[derive(Default)]
pub(super) struct Replies(Option<Box<Deferred>>);

#[derive(Default)]
struct Deferred {
    /// Most are ready before the next message is taken, and never need a waker.
    newest: Option<Box<dyn AnyPendingReply>>,
    older: FuturesUnordered<Box<dyn AnyPendingReply>>,
    lost_one: bool,
}

impl Replies {
    /// Passes the reply on now if it is there, and otherwise later.
    #[inline]
    pub(super) fn expect<R: 'static>(
        &mut self,
        mut pending: PendingReply<R, impl FnOnce(Result<R, Failure>) + 'static>,
    ) {
        if pending.check(&Reason::Stopped).is_none() {
            let deferred = self.0.get_or_insert_default();
            deferred.older.extend(deferred.newest.replace(Box::new(pending)));
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |it| it.older.len() + usize::from(it.newest.is_some()))
    }

    #[inline]
    pub(super) fn check_newest(&mut self) {
        if let Some(deferred) = &mut self.0
            && let Some(newest) = &mut deferred.newest
            && let Some(replied) = newest.check(&Reason::Panicked)
        {
            deferred.newest = None;
            deferred.lost_one |= !replied;
        }
    }

    /// Passes on the replies that are ready. The others will wake the actor.
    #[inline]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) {
        if self.len() == 0 {
            return;
        }
        self.check_newest();
        let Some(deferred) = &mut self.0 else { return };
        deferred.older.extend(deferred.newest.take());
        while let Poll::Ready(Some(replied)) = deferred.older.poll_next_unpin(cx) {
            deferred.lost_one |= !replied;
        }
    }

    /// Fails those that went down with an instance. Detached futures may still reply.
    pub(super) fn instance_gone(&mut self, lost: &Reason) {
        let Some(deferred) = &mut self.0 else { return };
        for mut pending in mem::take(&mut deferred.older).into_iter().chain(deferred.newest.take())
        {
            match pending.check(lost) {
                Some(replied) => deferred.lost_one |= !replied,
                None => deferred.older.push(pending),
            }
        }
    }

    /// Whether a reply was lost since the last call.
    pub(super) fn take_loss(&mut self) -> bool {
        self.0.as_mut().is_some_and(|deferred| mem::take(&mut deferred.lost_one))
    }
}
