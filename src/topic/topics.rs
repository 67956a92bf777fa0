//! The handle to a node's topics.

use std::{
    fmt,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{Topic, interest::Interest, limits::SUBSCRIPTIONS_MAX, state::TopicsState};
use crate::{
    membership::Membership,
    remote::Remotes,
    transport::{LinkService, Transport},
};

/// A node's topics. Clones share them and, unlike a [`Node`](crate::Node), do not keep it running.
#[derive(Clone)]
pub struct Topics(pub(super) Arc<TopicsState>);

/// One node's topics in numbers. Counts run from its start.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Subscriptions on this node.
    pub subscriptions: usize,
    /// Topics that have any of them.
    pub topics: usize,
    /// Topics that other nodes want from this one, counted once for each node.
    pub wanted: usize,
    /// Publications sent to other nodes, counted once for each node.
    pub sent: u64,
    /// Publications not sent to a node because the link to it was full.
    pub skipped: u64,
    /// Publications that arrived from other nodes.
    pub received: u64,
    /// The times that a subscription of this node was given
    /// [`Gap::Interrupted`](super::Gap::Interrupted).
    #[serde(default)]
    pub interruptions: u64,
}

impl Topics {
    /// The topic called `name`, which has 1 to 256 bytes. Topics need no creating, and one
    /// without subscribers costs nothing.
    pub fn topic<M>(&self, name: &str) -> Topic<M> {
        Topic { shared: self.0.clone(), name: name.into(), message: PhantomData }
    }

    /// This node's numbers.
    pub fn status(&self) -> Status {
        let (subscriptions, topics) = self.0.interest.lock().size();
        let interruptions = self.0.interest.lock().interruptions;
        let remote_subscribers = self.0.remote_subscribers.lock();
        Status {
            subscriptions,
            topics,
            wanted: remote_subscribers.wanted(),
            sent: remote_subscribers.sent,
            skipped: remote_subscribers.skipped,
            received: self.0.received.load(Relaxed),
            interruptions,
        }
    }

    /// Takes peers' frames from now on. Subscribing needs [`Self::run`] as well.
    pub(crate) fn serve(
        remotes: Remotes,
        transport: Transport,
        membership: Membership,
        patience: Duration,
    ) -> Self {
        let topics = Self(Arc::new(TopicsState {
            remotes,
            transport,
            membership,
            patience,
            interest: Mutex::new(Interest::new(SUBSCRIPTIONS_MAX)),
            outages: Mutex::default(),
            remote_subscribers: Mutex::default(),
            links: Mutex::default(),
            wake_driver: Notify::new(),
            received: AtomicU64::new(0),
            closed: AtomicBool::new(false),
        }));
        topics.0.transport.serve(LinkService::Topics, topics.0.clone());
        topics
    }

    /// Ends every subscription, and fails all calls, now and later.
    pub(crate) fn close(&self) {
        self.0.closed.store(true, Relaxed);
        let interest = self.0.interest.lock().close();
        interest.end();
    }
}

impl fmt::Debug for Topics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Topics").field("node", self.0.remotes.node()).finish_non_exhaustive()
    }
}
