//! Who is in the cluster, and who seems alive: chitchat's gossip, and the search for seeds.
//!
//! Liveness is a hint, never ownership. All tasks run on the thread that called
//! [`Membership::start`], and end with it. Handles may be used from any thread.

mod datagram;
mod gossip;
mod record;
mod seal;
mod seeds;
mod socket;
#[cfg(test)]
mod tests;
mod tracker;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

pub(crate) use self::view::{Listing, Liveness, Member, Seed, View};
use self::{
    gossip::Gossip,
    record::{Own, Phase},
    seeds::Seeds,
};
pub(crate) use crate::transport::{client_generation, is_client};
use crate::{
    env::SharedEnv,
    ids::{ClusterId, NodeName},
    transport::Transport,
};

#[derive(Debug, Clone)]
pub(crate) struct Config {
    /// Each is `host:port`.
    pub(crate) seeds: Vec<String>,
    /// Port 0 stands for the transport's port.
    pub(crate) listen: SocketAddr,
    pub(crate) zone: Option<String>,
    pub(crate) region: Option<String>,
    pub(crate) capabilities: BTreeSet<String>,
    /// The first [`Member::values`], which nobody sees this node without.
    pub(crate) values: BTreeMap<String, String>,
    /// A node is suspected after about five of these without news. 250 ms suits a data centre.
    pub(crate) gossip_interval: Duration,
}

/// Why a node cannot be, or stay, a member.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Error {
    /// The UDP port is taken, or the address is not this machine's.
    #[error("cannot listen for gossip on {address} (UDP): {cause}")]
    Listen {
        /// The configured address.
        address: SocketAddr,
        /// What the operating system said.
        cause: String,
    },
    /// A seed belongs to another cluster or speaks another protocol, and no other seed accepted.
    #[error("seed {seed:?} refused this node, the dialer: {cause}")]
    Refused {
        /// The seed, as configured.
        seed: String,
        /// What the seed said.
        cause: String,
    },
    /// Another live node had this node's name first.
    #[error(
        "the name {name:?} is in use by the live node at {holder}; give each node its own name"
    )]
    NameInUse {
        /// This node's name.
        name: NodeName,
        /// Where the other node listens.
        holder: SocketAddr,
    },
    /// Gossip could not start, or ended by itself.
    #[error("gossip has stopped: {0}")]
    Stopped(String),
}

/// This node's part in gossip.
#[derive(Clone)]
pub(crate) struct Membership {
    shared: Arc<Shared>,
}

struct Shared {
    transport: Transport,
    own: Mutex<Own>,
    remembered: watch::Sender<Vec<SocketAddr>>,
    /// Tells the gossip task that the view may be out of date.
    news: Notify,
    view: watch::Sender<Arc<View>>,
    /// How gossip ended: `Ok` after a leave.
    ended: watch::Sender<Option<Result<(), Error>>>,
}

impl Membership {
    /// Asks the seeds whether they would have this node, and then starts to gossip. Silent seeds
    /// delay it by a second. If the cluster's id is stored, set it on `transport` first.
    pub(crate) async fn start(
        env: SharedEnv,
        transport: Transport,
        mut config: Config,
    ) -> Result<Self, Error> {
        if config.listen.port() == 0 {
            config.listen.set_port(transport.local_address().port());
        }
        let datagrams = env
            .bind_datagrams(config.listen)
            .await
            .map_err(|cause| Error::Listen { address: config.listen, cause: cause.to_string() })?;
        let shared = Arc::new(Shared {
            transport,
            own: Mutex::default(),
            remembered: watch::Sender::default(),
            news: Notify::new(),
            view: watch::Sender::default(),
            ended: watch::Sender::default(),
        });
        for (key, value) in std::mem::take(&mut config.values) {
            shared.own.lock().publish(&key, value);
        }
        let seeds = Seeds::start(&env, &shared, &config.seeds);
        seeds.admission(config.gossip_interval).await?;
        let gossip = Gossip::start(shared.clone(), datagrams, seeds, config).await?;
        tokio::task::spawn_local(gossip.run());
        Ok(Self { shared })
    }

    /// Includes this node. Its own changes show a moment after the call that made them.
    pub(crate) fn view(&self) -> Arc<View> {
        self.shared.view.borrow().clone()
    }

    /// Fires at every change, and at least once a gossip interval.
    pub(crate) fn changes(&self) -> watch::Receiver<Arc<View>> {
        self.shared.view.subscribe()
    }

    /// Sets one of this node's [`Member::values`]. One that is over the limits of `docs/wire.md` is
    /// logged, and leaves its key unset.
    pub(crate) fn publish(&self, key: &str, value: String) {
        self.change(|own| own.publish(key, value));
    }

    pub(crate) fn retract(&self, key: &str) {
        self.change(|own| own.retract(key));
    }

    /// From now on gossip and the transport shut out nodes with another id.
    pub(crate) fn set_cluster(&self, cluster: ClusterId) {
        self.shared.transport.set_cluster(cluster);
        self.shared.news.notify_one();
    }

    /// Replaces the addresses that are sought like seeds, but not listed among them.
    pub(crate) fn remember(&self, addresses: Vec<SocketAddr>) {
        self.shared.remembered.send_if_modified(|remembered| {
            let changed = *remembered != addresses;
            *remembered = addresses;
            changed
        });
    }

    /// Sets [`Member::leaving`].
    pub(crate) fn begin_leave(&self) {
        self.change(|own| own.advance(Phase::Leaving));
    }

    /// Tells the live members that this node has left, waits briefly until they know, and stops.
    pub(crate) async fn leave(&self) {
        self.change(|own| own.advance(Phase::Left));
        // Gossip that has failed is just as stopped.
        let _ = self.ended().await;
    }

    /// Resolves if gossip ends other than by [`Self::leave`]. The node must then stop.
    pub(crate) async fn failed(&self) -> Error {
        match self.ended().await {
            Ok(()) => pending().await,
            Err(error) => error,
        }
    }

    fn change(&self, changes: impl FnOnce(&mut Own) -> bool) {
        if changes(&mut self.shared.own.lock()) {
            self.shared.news.notify_one();
        }
    }

    async fn ended(&self) -> Result<(), Error> {
        let mut ended = self.shared.ended.subscribe();
        let outcome = ended.wait_for(Option::is_some).await.expect("this handle holds the sender");
        outcome.clone().expect("that is what was waited for")
    }
}
