//! The subscriber's end of a queue. Messages are decoded here, on the subscriber's thread.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{Stream, StreamExt};
use serde::de::DeserializeOwned;

use super::{Gap, interest::SubscriptionKey, queue::SubscriberQueue, state::TopicsState};
use crate::codec::value;

/// A stream of a topic's messages, which an actor can give to `ctx.add_stream`. Dropping it
/// unsubscribes. It ends when the node has stopped and what it holds has been read.
///
/// When it is full it drops its oldest messages, and yields [`Gap::Missed`] in their place. It
/// yields [`Gap::Interrupted`] when a publisher's node goes out of reach, and again when that ends.
#[must_use = "dropping a subscription unsubscribes"]
pub struct Subscription<M> {
    pub(super) shared: Arc<TopicsState>,
    pub(super) key: SubscriptionKey,
    pub(super) queue: Arc<SubscriberQueue>,
    pub(super) message: PhantomData<fn() -> M>,
}

impl<M: DeserializeOwned> Subscription<M> {
    /// The stream's next item. Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Option<Result<M, Gap>> {
        self.next().await
    }
}

impl<M: DeserializeOwned> Stream for Subscription<M> {
    type Item = Result<M, Gap>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(ready!(self.queue.poll(cx.waker())).map(|body| {
            let body = body?;
            let message = self.shared.remotes.scope(|| value::decode(&body));
            message.map_err(|cause| Gap::Undecodable(cause.to_string()))
        }))
    }
}

impl<M> Drop for Subscription<M> {
    fn drop(&mut self) {
        self.shared.interest.lock().remove(self.key);
        self.shared.wake_driver.notify_one();
    }
}

impl<M> fmt::Debug for Subscription<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscription").field(&self.queue.topic).finish()
    }
}
