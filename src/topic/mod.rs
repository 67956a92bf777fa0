//! Publish and subscribe across the cluster.
//!
//! A node tells each peer directly which topics it wants, and publishers send straight to the
//! nodes that asked. Neither gossip nor a shard carries any of it, so no majority is needed.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let config = greenroom::Config::standalone(&folder);
//! # let node = greenroom::Node::builder(config).start().await?;
//! let prices = node.topic::<u32>("prices/tea");
//! let mut subscription = prices.subscribe().await?;
//! prices.publish(&420).await?;
//! assert_eq!(subscription.recv().await, Some(Ok(420)));
//! # node.shutdown().await?;
//! # Ok(())
//! # }
//! ```

mod audience;
mod driver;
mod error;
mod handle;
mod interest;
mod outages;
mod queue;
mod subscription;
mod wire;

use std::{
    collections::BTreeMap,
    fmt,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use self::{audience::Audience, interest::Interest, outages::Outages, queue::Queue};
pub use self::{
    error::{Error, Gap},
    handle::Topic,
    subscription::Subscription,
};
use crate::{
    membership::Membership,
    remote::Remotes,
    transport::{Link, Service, Transport},
};

/// A name travels with every publication, and every node keeps the names that its peers want.
const NAME_BYTES_MAX: usize = 256;

/// A subscription's queue holds at least sixteen of the largest messages.
const MESSAGE_BYTES_MAX: usize = queue::BYTES_MAX / 16;

/// On one node. This also bounds the names that each peer keeps for it.
const SUBSCRIPTIONS_MAX: usize = 1_000_000;

/// A node's topics. Clones share them and, unlike a [`Node`](crate::Node), do not keep it running.
#[derive(Clone)]
pub struct Topics(Arc<Shared>);

struct Shared {
    remotes: Remotes,
    transport: Transport,
    membership: Membership,
    /// How long a peer that seems to be up may take to accept a link.
    patience: Duration,
    interest: Mutex<Interest>,
    outages: Mutex<Outages>,
    audience: Mutex<Audience>,
    /// Every open link of every lane, by id: any of them shows that its peer is connected.
    links: Mutex<BTreeMap<u64, Link>>,
    /// Gives the driver a turn.
    news: Notify,
    received: AtomicU64,
    closed: AtomicBool,
}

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
    /// The times that a subscription of this node was given [`Gap::Interrupted`].
    #[serde(default)]
    pub interruptions: u64,
}

impl Topics {
    /// The topic called `name`, which has 1 to 256 bytes. Topics need no creating, and one
    /// without subscribers costs nothing.
    pub fn topic<M>(&self, name: &str) -> Topic<M> {
        Topic { topics: self.clone(), name: name.into(), message: PhantomData }
    }

    /// This node's numbers.
    pub fn status(&self) -> Status {
        let (subscriptions, topics) = self.0.interest.lock().size();
        let interruptions = self.0.interest.lock().interruptions;
        let audience = self.0.audience.lock();
        Status {
            subscriptions,
            topics,
            wanted: audience.wanted(),
            sent: audience.sent,
            skipped: audience.skipped,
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
        let topics = Self(Arc::new(Shared {
            remotes,
            transport,
            membership,
            patience,
            interest: Mutex::new(Interest::new(SUBSCRIPTIONS_MAX)),
            outages: Mutex::default(),
            audience: Mutex::default(),
            links: Mutex::default(),
            news: Notify::new(),
            received: AtomicU64::new(0),
            closed: AtomicBool::new(false),
        }));
        topics.0.transport.serve(Service::Topics, topics.0.clone());
        topics
    }

    /// Ends every subscription, and fails all calls, now and later.
    pub(crate) fn close(&self) {
        self.0.closed.store(true, Relaxed);
        let interest = self.0.interest.lock().close();
        interest.end();
    }
}

impl Shared {
    /// Does `change` to the queue of each of this node's subscribers.
    fn deliver(&self, topic: &str, change: impl Fn(&Queue) -> Option<Waker>) {
        // Woken outside the lock, because waking a dying task may drop its subscription.
        let sleepers: Vec<_> = self.interest.lock().queues(topic).filter_map(change).collect();
        sleepers.into_iter().for_each(Waker::wake);
    }
}

impl fmt::Debug for Topics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Topics").field("node", self.0.remotes.node()).finish_non_exhaustive()
    }
}
