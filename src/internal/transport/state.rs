//! The state that a transport's handles and tasks share: address book, routes, links, receivers.

use std::{
    collections::BTreeMap,
    mem,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::RwLock;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{
    DialRefusal, Identity, Keyring, Lane, Link, LinkService, LogThrottle, Peer, PeerInfo, Receiver,
    Stranger,
    handshake::{self, Hello},
    is_client,
    request::Requests,
    route::PeerRoute,
    trust::Trust,
};
use crate::{
    collections::VecMap,
    env::SharedEnv,
    ids::{ClusterId, Generation, NodeName},
};

/// Bounds what strangers and stale addresses can make us keep; far above any cluster we expect.
const PEERS_MAX: usize = 1024;

pub(super) type Receivers = [Option<Arc<dyn Receiver>>; LinkService::ALL.len()];

pub(crate) struct TransportState {
    pub(super) env: SharedEnv,
    pub(super) identity: Identity,
    pub(crate) keyring: Keyring,
    /// The address that was bound.
    pub(crate) local_address: SocketAddr,
    /// After this long without a byte a link closes.
    pub(super) silence: Duration,
    pub(super) requests: Arc<Requests>,
    pub(super) log: LogThrottle,
    pub(super) trust: Trust,
    /// Cancelled only under the lock of `tables`.
    pub(super) closed: CancellationToken,
    numbers: AtomicU64,
    /// Lets each connection keep its own copy of the receivers.
    receivers_version: AtomicU64,
    /// Carries each route once, so [`PEERS_MAX`] bounds it.
    new_routes: mpsc::UnboundedSender<Arc<PeerRoute>>,
    tables: RwLock<Tables>,
}

#[derive(Default)]
struct Tables {
    cluster: Option<ClusterId>,
    address_book: BTreeMap<NodeName, Peer>,
    /// To the peers that this node dials, by lane.
    routes: VecMap<NodeName, [Option<Arc<PeerRoute>>; Lane::COUNT]>,
    links: VecMap<u64, Link>,
    /// The newest link from each peer and lane, with its dialer's number for it.
    accepted: VecMap<(NodeName, Lane), (u64, Link)>,
    receivers: Receivers,
}

/// A link that was accepted, and the one that it replaces.
pub(super) struct AcceptedLink {
    pub(super) link: Link,
    pub(super) older: Option<Link>,
}

impl TransportState {
    pub(super) fn new(
        env: SharedEnv,
        identity: Identity,
        keyring: Keyring,
        local_address: SocketAddr,
        silence: Duration,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Arc<PeerRoute>>) {
        let (new_routes, routes) = mpsc::unbounded_channel();
        let transport = Self {
            env,
            identity,
            keyring,
            local_address,
            silence,
            requests: Arc::default(),
            log: LogThrottle::default(),
            trust: Trust::new(),
            closed: CancellationToken::new(),
            numbers: AtomicU64::new(1),
            receivers_version: AtomicU64::new(0),
            new_routes,
            tables: RwLock::default(),
        };
        (Arc::new(transport), routes)
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn env(&self) -> &SharedEnv {
        &self.env
    }

    /// Stands in for the cluster's id, until there is one.
    pub(crate) fn trust(&self) -> &Trust {
        &self.trust
    }

    /// Our outgoing link, if it is open. If not, it is dialed in the background, and from then on
    /// kept up while the peer is in the address book.
    pub(crate) fn link(&self, peer: &NodeName, lane: Lane) -> Option<Link> {
        self.with_route(peer, lane, |route| route.link()).flatten()
    }

    /// Higher at every call.
    pub(super) fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn peer_info(&self) -> PeerInfo {
        PeerInfo { identity: self.identity.clone(), cluster: self.cluster() }
    }

    /// `None` until the node has founded or joined a cluster.
    pub(crate) fn cluster(&self) -> Option<ClusterId> {
        self.tables.read().cluster
    }

    /// Whether this node may talk to the nodes of `cluster`.
    pub(crate) fn trusts(&self, cluster: ClusterId) -> bool {
        self.cluster().map_or_else(|| self.trust.includes(cluster), |ours| ours == cluster)
    }

    /// The same, for a node that has called. A host that is turned away is noted as a [`Stranger`].
    pub(crate) fn admits_caller(&self, caller: Stranger, generation: Generation) -> bool {
        let is_trusted = self.trusts(caller.cluster);
        // A client may have outlived its cluster.
        if !is_trusted && !is_client(generation) {
            self.trust.note(caller);
        }
        is_trusted
    }

    /// From now on nodes with another id are refused, and their links are closed.
    pub(crate) fn set_cluster(&self, cluster: ClusterId) {
        let mut tables = self.tables.write();
        if tables.cluster.replace(cluster) != Some(cluster) {
            tables.links.values().for_each(|link| link.announce(cluster));
        }
    }

    /// Replaces the address book, and closes links to incarnations that it supersedes.
    pub(crate) fn set_peers(&self, address_book: BTreeMap<NodeName, Peer>) {
        if self.tables.read().address_book == address_book {
            return;
        }
        let mut tables = self.tables.write();
        for link in tables.links.values() {
            let entry = address_book.get(&link.peer().name);
            if entry != tables.address_book.get(&link.peer().name) && is_superseded(link, entry) {
                link.close();
            }
        }
        for (name, routes) in &tables.routes {
            routes
                .iter()
                .flatten()
                .for_each(|route| route.set_peer(address_book.get(name).copied()));
        }
        tables.address_book = address_book;
    }

    /// Starts the route if there is none. `None` if the transport is closed or has too many.
    pub(super) fn with_route<T>(
        &self,
        name: &NodeName,
        lane: Lane,
        then: impl FnOnce(&Arc<PeerRoute>) -> T,
    ) -> Option<T> {
        if let Some(Some(route)) = self.tables.read().routes.get(name).map(|r| &r[lane as usize]) {
            return Some(then(route));
        }
        let mut tables = self.tables.write();
        let peer = tables.address_book.get(name).copied();
        if self.closed.is_cancelled() || (peer.is_none() && tables.routes.len() >= PEERS_MAX) {
            return None;
        }
        let routes = tables.routes.entry(name.clone()).or_default();
        Some(then(routes[lane as usize].get_or_insert_with(|| {
            let route = Arc::new(PeerRoute::new(name.clone(), lane, peer));
            // Fails only once the thread has ended, and then nothing should be dialed.
            let _ = self.new_routes.send(route.clone());
            route
        })))
    }

    /// Removes a route, unless its peer has come back into the address book.
    pub(super) fn retire(&self, name: &NodeName, lane: Lane) -> bool {
        let mut tables = self.tables.write();
        if tables.address_book.contains_key(name) {
            return false;
        }
        if let Some(routes) = tables.routes.get_mut(name) {
            routes[lane as usize] = None;
            if routes.iter().all(Option::is_none) {
                tables.routes.remove(name);
            }
        }
        true
    }

    /// Judges a dialer. Unless it only probes, it gets a link, and its older one is closed.
    pub(super) fn admit(&self, hello: Hello) -> Result<Option<AcceptedLink>, DialRefusal> {
        handshake::check(&hello.from, &self.peer_info(), hello.wants.as_ref())?;
        let from = &hello.from.identity;
        if let Some(cluster) = hello.from.cluster
            && !self.admits_caller(Stranger { cluster, address: from.address }, from.generation)
        {
            return Err(DialRefusal::Unvouched(cluster));
        }
        let mut tables = self.tables.write();
        if let Some(holder) = tables.address_book.get(&from.name)
            && holder.live
            && holder.address != from.address
        {
            return Err(DialRefusal::NameInUse { name: from.name.clone(), holder: holder.address });
        }
        tables.routes.get(&from.name).into_iter().flatten().flatten().for_each(|r| r.dial_soon());
        let Some(wanted) = hello.wants else { return Ok(None) };
        let key = (from.name.clone(), wanted.lane);
        match tables.accepted.get(&key) {
            // Generations of different stores say nothing about which came later.
            Some((dial, known))
                if known.peer().store == from.store
                    && (known.peer().generation, *dial) >= (from.generation, wanted.dial) =>
            {
                return Err(DialRefusal::Superseded);
            }
            Some((_, older)) => older.close(),
            None if tables.accepted.len() >= PEERS_MAX * Lane::COUNT => {
                return Err(DialRefusal::Crowded);
            }
            None => {}
        }
        let link = self.register(&mut tables, hello.from, wanted.lane, false);
        let older = tables.accepted.insert(key, (wanted.dial, link.clone())).map(|(_, link)| link);
        Ok(Some(AcceptedLink { link, older }))
    }

    pub(super) fn dialed(&self, peer: PeerInfo, lane: Lane) -> Link {
        self.register(&mut self.tables.write(), peer, lane, true)
    }

    fn register(&self, tables: &mut Tables, peer: PeerInfo, lane: Lane, outgoing: bool) -> Link {
        let link = Link::new(self.env.clone(), self.next_number(), peer, lane, outgoing);
        // The id may have been set, or the transport closed, while the handshake was under way.
        if let Some(cluster) = tables.cluster {
            link.announce(cluster);
        }
        if self.closed.is_cancelled() {
            link.close();
        }
        tables.links.insert(link.id(), link.clone());
        link
    }

    pub(super) fn forget(&self, link: &Link) {
        let mut tables = self.tables.write();
        tables.links.remove(&link.id());
        let key = (link.peer().name.clone(), link.lane());
        if tables.accepted.get(&key).is_some_and(|(_, newest)| newest.id() == link.id()) {
            tables.accepted.remove(&key);
        }
    }

    /// Until a service is served, a message for it closes its link.
    pub(crate) fn serve(&self, service: LinkService, receiver: Arc<dyn Receiver>) {
        let mut tables = self.tables.write();
        if !self.closed.is_cancelled() {
            let slot = &mut tables.receivers[service as usize];
            assert!(slot.is_none(), "{service:?} is served twice");
            *slot = Some(receiver);
            self.receivers_version.fetch_add(1, Ordering::SeqCst);
            tables.links.values().for_each(Link::wake);
        }
    }

    pub(super) fn receivers(&self) -> Receivers {
        self.tables.read().receivers.clone()
    }

    pub(super) fn receivers_version(&self) -> u64 {
        self.receivers_version.load(Ordering::SeqCst)
    }

    /// Stops listening, closes every link, and drops receivers and handlers, which may hold this
    /// transport. The end of the transport's thread does the same.
    pub(crate) fn close(&self) {
        let mut tables = self.tables.write();
        self.closed.cancel();
        tables.links.values().for_each(Link::close);
        tables.routes.clear();
        // Dropped outside the lock, because their destructors may call the transport.
        let _receivers = mem::take(&mut tables.receivers);
        drop(tables);
        self.requests.close();
    }
}

/// Whether the address book's `entry` says that this link leads to the wrong incarnation.
fn is_superseded(link: &Link, entry: Option<&Peer>) -> bool {
    let peer = link.peer();
    match entry {
        None => link.is_outgoing(),
        Some(entry) if entry.address == peer.address => entry.generation > peer.generation,
        // A node that moved may dial us before gossip tells of it.
        Some(entry) => link.is_outgoing() || entry.live,
    }
}
