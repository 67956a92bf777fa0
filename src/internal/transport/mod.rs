//! Framed connections between nodes.
//!
//! A [`Link`] is one TCP connection, for one lane, dialer and peer. Both ends send on it. Messages
//! of one flow on one link arrive in order, as a prefix of what was sent; nothing is sent again on
//! the next link. With a cluster secret, a link is authenticated and encrypted before anything on
//! it is decoded. The formats are in `docs/wire.md`.
//!
//! All tasks run on the thread that called [`Transport::bind`], and end with it. Handles may be
//! used from any thread.

mod accept;
mod connection;
mod dial;
mod frame;
mod handshake;
mod hub;
mod identity;
mod inbox;
mod keyring;
mod link;
mod outbox;
mod record;
mod request;
mod secure;
mod socket;
#[cfg(test)]
pub(crate) mod tests;
mod throttle;
mod trust;

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;

use self::hub::Hub;
pub(crate) use self::{
    frame::MESSAGE_BYTES_MAX,
    handshake::{DialError, Party, Refusal, WAY_TO_UPGRADE},
    identity::{Identity, Lane, Peer, Service, client_generation, is_client},
    keyring::Keyring,
    link::{Link, SendError},
    outbox::JOINED_BYTES_MAX,
    request::{CallError, Request},
    throttle::Throttle,
    trust::{Caller, Stranger, Trust},
};
use crate::{
    codec,
    env::SharedEnv,
    ids::{ClusterId, Generation, NodeName},
};

/// A refusal quotes two cluster names, and must fit in a handshake.
const CLUSTER_NAME_BYTES_MAX: usize = 256;

/// Why a node cannot take connections from its peers.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The TCP port is taken, or the address is not this machine's.
    #[error("cannot listen for peers on {address} (TCP): {cause}")]
    Listen {
        /// The configured address.
        address: SocketAddr,
        /// What the operating system said.
        cause: io::Error,
    },
    /// The cluster's name has this many bytes, which is too many.
    #[error("the cluster's name has {0} bytes; use at most {CLUSTER_NAME_BYTES_MAX}")]
    ClusterNameTooLong(usize),
}

/// Takes the messages of one [`Service`]. It is called on the transport's thread with no lock of
/// the transport held, never from inside a send, and must not block.
pub(crate) trait Receiver: Send + Sync + 'static {
    /// Keeping `payload` pins at most 2 KiB beside it. An error closes this link only.
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error>;

    /// Called for every link, in both directions, before its first message; also for links that
    /// were open before this receiver was served.
    fn opened(&self, _link: &Link) {}

    /// Called once, after the link's last message and before the link that replaces it is opened.
    /// It may be called while the thread ends, so it must not spawn.
    fn closed(&self, _link: &Link) {}
}

/// A node's connections to its peers.
#[derive(Clone)]
pub(crate) struct Transport {
    hub: Arc<Hub>,
}

impl Transport {
    /// Listens on `listen`. If the advertised port is 0, it becomes the port that was bound.
    ///
    /// A link closes after `silence` without a byte, and a dial or a handshake gets as long.
    pub(crate) async fn bind(
        env: SharedEnv,
        listen: SocketAddr,
        mut identity: Identity,
        silence: Duration,
        keyring: Keyring,
    ) -> Result<Self, Error> {
        if identity.cluster_name.len() > CLUSTER_NAME_BYTES_MAX {
            return Err(Error::ClusterNameTooLong(identity.cluster_name.len()));
        }
        let failed = |cause| Error::Listen { address: listen, cause };
        let listener = env.listen(listen).await.map_err(failed)?;
        let local_address = listener.local_address().map_err(failed)?;
        if identity.address.port() == 0 {
            identity.address.set_port(local_address.port());
        }
        let (hub, routes) = Hub::new(env, identity, keyring, local_address, silence);
        hub.serve(Service::Requests, hub.requests.clone());
        tokio::task::spawn_local(accept::run(hub.clone(), listener));
        tokio::task::spawn_local(dial::run(hub.clone(), routes));
        Ok(Self { hub })
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.hub.identity
    }

    pub(crate) fn keyring(&self) -> &Keyring {
        &self.hub.keyring
    }

    pub(crate) fn env(&self) -> &SharedEnv {
        &self.hub.env
    }

    /// The address that was bound.
    pub(crate) fn local_address(&self) -> SocketAddr {
        self.hub.local_address
    }

    /// `None` until the node has founded or joined a cluster.
    pub(crate) fn cluster(&self) -> Option<ClusterId> {
        self.hub.cluster()
    }

    /// From now on nodes with another id are refused, and their links are closed.
    pub(crate) fn set_cluster(&self, cluster: ClusterId) {
        self.hub.set_cluster(cluster);
    }

    /// Stands in for the cluster's id, until there is one.
    pub(crate) fn trust(&self) -> &Trust {
        &self.hub.trust
    }

    /// Whether this node may talk to the nodes of `cluster`.
    pub(crate) fn trusts(&self, cluster: ClusterId) -> bool {
        self.hub.trusts(cluster)
    }

    /// The same, for a node that has called. A host that is turned away is noted as a [`Stranger`].
    pub(crate) fn hears(&self, caller: Stranger, generation: Generation) -> bool {
        self.hub.hears(caller, generation)
    }

    /// Replaces the address book, and closes links to incarnations that it supersedes.
    pub(crate) fn set_peers(&self, peers: BTreeMap<NodeName, Peer>) {
        self.hub.set_peers(peers);
    }

    /// Our outgoing link, if it is open. If not, it is dialed in the background, and from then on
    /// kept up while the peer is in the address book.
    pub(crate) fn link(&self, peer: &NodeName, lane: Lane) -> Option<Link> {
        self.hub.with_route(peer, lane, |route| route.link()).flatten()
    }

    /// Until a service is served, a message for it closes its link.
    pub(crate) fn serve(&self, service: Service, receiver: Arc<dyn Receiver>) {
        self.hub.serve(service, receiver);
    }

    /// Asks who listens at `address`, and whether it would have us, without opening a link.
    pub(crate) async fn probe(&self, address: SocketAddr) -> Result<Party, DialError> {
        dial::connect(&self.hub, address, None).await.map(|(_, peer)| peer)
    }

    /// Stops listening, closes every link, and drops receivers and handlers, which may hold this
    /// transport. The end of the transport's thread does the same.
    pub(crate) fn close(&self) {
        self.hub.close();
    }
}
