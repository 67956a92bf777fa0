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
    Identity, Keyring, Lane, Link, Peer, Receiver, Refusal, Service, Stranger, Throttle, Trust,
    dial::Route,
    handshake::{self, Hello, Party},
    is_client,
    request::Requests,
};
use crate::{
    env::SharedEnv,
    ids::{ClusterId, Generation, NodeName},
};

/// Bounds what strangers and stale addresses can make us keep; far above any cluster we expect.
const PEERS_MAX: usize = 1024;

pub(super) type Receivers = [Option<Arc<dyn Receiver>>; Service::ALL.len()];

pub(super) struct Hub {
    pub(super) env: SharedEnv,
    pub(super) identity: Identity,
    pub(super) keyring: Keyring,
    pub(super) local_address: SocketAddr,
    pub(super) silence: Duration,
    pub(super) requests: Arc<Requests>,
    pub(super) log: Throttle,
    pub(super) trust: Trust,
    /// Cancelled only under the lock of `state`.
    pub(super) closed: CancellationToken,
    numbers: AtomicU64,
    /// Lets each connection keep its own copy of the receivers.
    receivers_version: AtomicU64,
    /// Carries each route once, so [`PEERS_MAX`] bounds it.
    new_routes: mpsc::UnboundedSender<Arc<Route>>,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    cluster: Option<ClusterId>,
    book: BTreeMap<NodeName, Peer>,
    routes: BTreeMap<NodeName, [Option<Arc<Route>>; Lane::COUNT]>,
    links: BTreeMap<u64, Link>,
    /// The newest link from each peer and lane, with its dialer's number for it.
    accepted: BTreeMap<(NodeName, Lane), (u64, Link)>,
    receivers: Receivers,
}

/// A link that was accepted, and the one that it replaces.
pub(super) struct Admitted {
    pub(super) link: Link,
    pub(super) older: Option<Link>,
}

impl Hub {
    pub(super) fn new(
        env: SharedEnv,
        identity: Identity,
        keyring: Keyring,
        local_address: SocketAddr,
        silence: Duration,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Arc<Route>>) {
        let (new_routes, routes) = mpsc::unbounded_channel();
        let hub = Self {
            env,
            identity,
            keyring,
            local_address,
            silence,
            requests: Arc::default(),
            log: Throttle::default(),
            trust: Trust::new(),
            closed: CancellationToken::new(),
            numbers: AtomicU64::new(1),
            receivers_version: AtomicU64::new(0),
            new_routes,
            state: RwLock::default(),
        };
        (Arc::new(hub), routes)
    }

    /// Higher at every call.
    pub(super) fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn party(&self) -> Party {
        Party { identity: self.identity.clone(), cluster: self.cluster() }
    }

    pub(super) fn cluster(&self) -> Option<ClusterId> {
        self.state.read().cluster
    }

    pub(super) fn trusts(&self, cluster: ClusterId) -> bool {
        self.cluster().map_or_else(|| self.trust.includes(cluster), |ours| ours == cluster)
    }

    pub(super) fn hears(&self, caller: Stranger, generation: Generation) -> bool {
        let is_trusted = self.trusts(caller.cluster);
        // A client may have outlived its cluster.
        if !is_trusted && !is_client(generation) {
            self.trust.note(caller);
        }
        is_trusted
    }

    pub(super) fn set_cluster(&self, cluster: ClusterId) {
        let mut state = self.state.write();
        if state.cluster.replace(cluster) != Some(cluster) {
            state.links.values().for_each(|link| link.announce(cluster));
        }
    }

    pub(super) fn set_peers(&self, book: BTreeMap<NodeName, Peer>) {
        if self.state.read().book == book {
            return;
        }
        let mut state = self.state.write();
        for link in state.links.values() {
            let entry = book.get(&link.peer().name);
            if entry != state.book.get(&link.peer().name) && is_superseded(link, entry) {
                link.close();
            }
        }
        for (name, routes) in &state.routes {
            routes.iter().flatten().for_each(|route| route.set_peer(book.get(name).copied()));
        }
        state.book = book;
    }

    /// Starts the route if there is none. `None` if the transport is closed or has too many.
    pub(super) fn with_route<T>(
        &self,
        name: &NodeName,
        lane: Lane,
        then: impl FnOnce(&Arc<Route>) -> T,
    ) -> Option<T> {
        if let Some(Some(route)) = self.state.read().routes.get(name).map(|r| &r[lane as usize]) {
            return Some(then(route));
        }
        let mut state = self.state.write();
        let peer = state.book.get(name).copied();
        if self.closed.is_cancelled() || (peer.is_none() && state.routes.len() >= PEERS_MAX) {
            return None;
        }
        let routes = state.routes.entry(name.clone()).or_default();
        Some(then(routes[lane as usize].get_or_insert_with(|| {
            let route = Arc::new(Route::new(name.clone(), lane, peer));
            // Fails only once the thread has ended, and then nothing should be dialed.
            let _ = self.new_routes.send(route.clone());
            route
        })))
    }

    /// Removes a route, unless its peer has come back into the address book.
    pub(super) fn retire(&self, name: &NodeName, lane: Lane) -> bool {
        let mut state = self.state.write();
        if state.book.contains_key(name) {
            return false;
        }
        if let Some(routes) = state.routes.get_mut(name) {
            routes[lane as usize] = None;
            if routes.iter().all(Option::is_none) {
                state.routes.remove(name);
            }
        }
        true
    }

    /// Judges a dialer. Unless it only probes, it gets a link, and its older one is closed.
    pub(super) fn admit(&self, hello: Hello) -> Result<Option<Admitted>, Refusal> {
        handshake::check(&hello.from, &self.party(), hello.wants.as_ref())?;
        let from = &hello.from.identity;
        if let Some(cluster) = hello.from.cluster
            && !self.hears(Stranger { cluster, address: from.address }, from.generation)
        {
            return Err(Refusal::Unvouched(cluster));
        }
        let mut state = self.state.write();
        if let Some(holder) = state.book.get(&from.name)
            && holder.live
            && holder.address != from.address
        {
            return Err(Refusal::NameInUse { name: from.name.clone(), holder: holder.address });
        }
        state.routes.get(&from.name).into_iter().flatten().flatten().for_each(|r| r.hurry());
        let Some(wanted) = hello.wants else { return Ok(None) };
        let key = (from.name.clone(), wanted.lane);
        match state.accepted.get(&key) {
            // Generations of different stores say nothing about which came later.
            Some((dial, known))
                if known.peer().store == from.store
                    && (known.peer().generation, *dial) >= (from.generation, wanted.dial) =>
            {
                return Err(Refusal::Superseded);
            }
            Some((_, older)) => older.close(),
            None if state.accepted.len() >= PEERS_MAX * Lane::COUNT => {
                return Err(Refusal::Crowded);
            }
            None => {}
        }
        let link = self.register(&mut state, hello.from, wanted.lane, false);
        let older = state.accepted.insert(key, (wanted.dial, link.clone())).map(|(_, link)| link);
        Ok(Some(Admitted { link, older }))
    }

    pub(super) fn dialed(&self, peer: Party, lane: Lane) -> Link {
        self.register(&mut self.state.write(), peer, lane, true)
    }

    fn register(&self, state: &mut State, peer: Party, lane: Lane, outgoing: bool) -> Link {
        let link = Link::new(self.env.clone(), self.next_number(), peer, lane, outgoing);
        // The id may have been set, or the transport closed, while the handshake was under way.
        if let Some(cluster) = state.cluster {
            link.announce(cluster);
        }
        if self.closed.is_cancelled() {
            link.close();
        }
        state.links.insert(link.id(), link.clone());
        link
    }

    pub(super) fn forget(&self, link: &Link) {
        let mut state = self.state.write();
        state.links.remove(&link.id());
        let key = (link.peer().name.clone(), link.lane());
        if state.accepted.get(&key).is_some_and(|(_, newest)| newest.id() == link.id()) {
            state.accepted.remove(&key);
        }
    }

    pub(super) fn serve(&self, service: Service, receiver: Arc<dyn Receiver>) {
        let mut state = self.state.write();
        if !self.closed.is_cancelled() {
            let slot = &mut state.receivers[service as usize];
            assert!(slot.is_none(), "{service:?} is served twice");
            *slot = Some(receiver);
            self.receivers_version.fetch_add(1, Ordering::SeqCst);
            state.links.values().for_each(Link::wake);
        }
    }

    pub(super) fn receivers(&self) -> Receivers {
        self.state.read().receivers.clone()
    }

    pub(super) fn receivers_version(&self) -> u64 {
        self.receivers_version.load(Ordering::SeqCst)
    }

    pub(super) fn close(&self) {
        let mut state = self.state.write();
        self.closed.cancel();
        state.links.values().for_each(Link::close);
        state.routes.clear();
        // Dropped outside the lock, because their destructors may call the transport.
        let _receivers = mem::take(&mut state.receivers);
        drop(state);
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
