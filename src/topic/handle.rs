//! One topic, with the type of its messages.

use std::{
    fmt,
    marker::PhantomData,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Error, Subscription,
    limits::{CAPACITY_DEFAULT, CAPACITY_MAX, MESSAGE_BYTES_MAX, NAME_BYTES_MAX},
    queue::SubscriberQueue,
    remote_subscribers::Unsent,
    state::TopicsState,
};
use crate::codec::value;

/// `subscribe` waits this many times as long as a link may be silent: enough for a link to die,
/// for a dial to fail, and for all interest to be told again.
const CONFIRMATION_PATIENCE: u32 = 5;

/// A named channel across the cluster.
///
/// Each subscriber gets a message at most once, and those of one publisher in order. The name
/// alone identifies the topic; `M` is only how this handle writes and reads it.
pub struct Topic<M> {
    pub(super) shared: Arc<TopicsState>,
    pub(super) name: Arc<str>,
    pub(super) message: PhantomData<fn(M) -> M>,
}

impl<M> Topic<M> {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn check(&self) -> Result<(), Error> {
        match self.name.len() {
            _ if self.shared.closed.load(Relaxed) => Err(Error::Stopped),
            1..=NAME_BYTES_MAX => Ok(()),
            bytes => Err(Error::Name { bytes }),
        }
    }

    fn send(&self, body: Bytes) -> Result<Option<Unsent<'_>>, Error> {
        self.check()?;
        let unsent =
            Unsent::after_sending(&self.shared.remote_subscribers, &self.name, body.clone())?;
        self.shared.deliver(&self.name, |queue| queue.push(body.clone()));
        Ok(unsent)
    }
}

impl<M: Serialize> Topic<M> {
    /// Sends `message` to the topic's present subscribers, if there are any.
    ///
    /// It never waits for a subscriber. It waits up to a second for room on a full link; after
    /// that, or if the future is dropped, the subscribers behind that link are told
    /// [`Gap::Missed`](super::Gap::Missed). It does not wait for a link that has kept filling for a
    /// second while another node's subscribers keep up.
    ///
    /// # Errors
    /// If the name or the message is unfit, or the node has stopped. Nobody gets the message.
    pub fn publish(&self, message: &M) -> impl Future<Output = Result<(), Error>> + Send + use<M> {
        let topic = self.clone();
        let body = self.encode(message);
        async move {
            // Or a loop of publications would starve the subscribers on its own thread.
            tokio::task::coop::consume_budget().await;
            if let Some(unsent) = topic.send(body?)? {
                unsent.send_when_there_is_room().await;
            }
            Ok(())
        }
    }

    /// Like [`publish`](Self::publish), but never waits: the subscribers behind a full link miss
    /// the message, and are told so.
    ///
    /// # Errors
    /// If the name or the message is unfit, or the node has stopped. Nobody gets the message.
    pub fn publish_now(&self, message: &M) -> Result<(), Error> {
        self.send(self.encode(message)?).map(drop)
    }

    fn encode(&self, message: &M) -> Result<Bytes, Error> {
        let encode = || value::encode_unchecked_within(message, MESSAGE_BYTES_MAX);
        match self.shared.remotes.scope(encode) {
            Ok(body) if body.len() <= MESSAGE_BYTES_MAX => Ok(body),
            Ok(body) => Err(Error::TooLarge { bytes: body.len() }),
            Err(cause) => Err(Error::Encoding(cause.to_string())),
        }
    }
}

impl<M: DeserializeOwned> Topic<M> {
    /// Subscribes, with room for 1,024 unread messages. Once this has returned, what any
    /// connected node publishes reaches the subscription.
    ///
    /// # Errors
    /// If the name is unfit, the node has too many subscriptions or has stopped, or a connected
    /// node does not confirm in time.
    pub fn subscribe(
        &self,
    ) -> impl Future<Output = Result<Subscription<M>, Error>> + Send + use<M> {
        self.subscribe_with_capacity(CAPACITY_DEFAULT)
    }

    /// Like [`subscribe`](Self::subscribe), with room for `capacity` unread messages, of 16 MiB
    /// together. With 1, a subscriber sees only the latest.
    ///
    /// # Errors
    /// The same, and if `capacity` is not from 1 to 1,048,576.
    pub fn subscribe_with_capacity(
        &self,
        capacity: usize,
    ) -> impl Future<Output = Result<Subscription<M>, Error>> + Send + use<M> {
        let topic = self.clone();
        async move {
            topic.check()?;
            if !(1..=CAPACITY_MAX).contains(&capacity) {
                return Err(Error::Capacity { capacity });
            }
            let shared = &topic.shared;
            let queue = Arc::new(SubscriberQueue::new(topic.name, capacity));
            let (key, confirmed) = shared.interest.lock().add(queue.clone())?;
            // Made before the wait, so that giving up ends the interest.
            let subscription =
                Subscription { shared: shared.clone(), key, queue, message: PhantomData };
            shared.wake_driver.notify_one();
            let limit = shared.patience.saturating_mul(CONFIRMATION_PATIENCE);
            match tokio::time::timeout(limit, confirmed).await {
                Ok(Ok(())) => Ok(subscription),
                Ok(Err(_)) => Err(Error::Stopped),
                Err(_) => Err(Error::Unconfirmed(shared.interest.lock().unconfirmed(key))),
            }
        }
    }
}

impl<M> Clone for Topic<M> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), name: self.name.clone(), message: PhantomData }
    }
}

impl<M> fmt::Debug for Topic<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Topic").field(&self.name).finish()
    }
}
