//! The dialing side: keeps one link up for each peer and lane that was asked for.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    io::AsyncWriteExt,
    sync::{Notify, mpsc, watch},
    task::spawn_local,
    time::{Instant, sleep, timeout},
};

use super::{
    DialError, Lane, Link, Peer, Refusal,
    connection::Connection,
    handshake::{self, Answer, Hello, Party, VERSIONS, Wanted},
    hub::Hub,
    secure,
};
use crate::{env::Stream, ids::NodeName};

/// Nothing shortens this pause, so that no peer and no caller can make the dialer spin.
const BACKOFF_MIN: Duration = Duration::from_millis(25);

/// Half a lease, so that a peer that is back is reached before it is missed again.
const BACKOFF_MAX: Duration = Duration::from_millis(500);

/// How long a route waits for gossip to tell of its peer.
const UNKNOWN_PEER_WAIT: Duration = Duration::from_secs(30);

/// The way to one peer on one lane, across the links that come and go.
pub(super) struct Route {
    name: NodeName,
    lane: Lane,
    peer: watch::Sender<Option<Peer>>,
    /// The outcome of the latest dial that did not time out.
    latest: watch::Sender<Option<Result<Link, String>>>,
    hurry: Notify,
}

impl Route {
    pub(super) fn new(name: NodeName, lane: Lane, peer: Option<Peer>) -> Self {
        let peer = watch::Sender::new(peer);
        let latest = watch::Sender::new(None);
        Self { name, lane, peer, latest, hurry: Notify::new() }
    }

    pub(super) fn link(&self) -> Option<Link> {
        self.latest.borrow().as_ref()?.as_ref().ok().filter(|link| link.is_open()).cloned()
    }

    /// The open link, or the outcome of the next dial.
    pub(super) async fn linked(&self) -> Result<Link, String> {
        let mut latest = self.latest.subscribe();
        loop {
            if let Some(link) = self.link() {
                return Ok(link);
            }
            self.hurry();
            latest.changed().await.expect("this route holds the sender");
            if let Some(Err(cause)) = &*latest.borrow_and_update() {
                return Err(cause.clone());
            }
        }
    }

    /// Ends the backoff, because there is reason to think that a dial will work.
    pub(super) fn hurry(&self) {
        self.hurry.notify_one();
    }

    pub(super) fn set_peer(&self, peer: Option<Peer>) {
        let old = *self.peer.borrow();
        if old != peer {
            self.peer.send_replace(peer);
            self.hurry();
        }
    }
}

/// Starts a task for each new route; routes are made on any thread, tasks only on this one.
pub(super) async fn run(hub: Arc<Hub>, mut routes: mpsc::UnboundedReceiver<Arc<Route>>) {
    while let Some(Some(route)) = hub.closed.run_until_cancelled(routes.recv()).await {
        let hub = hub.clone();
        spawn_local(async move { hub.closed.run_until_cancelled(keep_up(&hub, &route)).await });
    }
}

async fn keep_up(hub: &Arc<Hub>, route: &Route) {
    let mut book = route.peer.subscribe();
    let mut backoff = BACKOFF_MIN;
    loop {
        let entry = *book.borrow_and_update();
        let Some(peer) = entry else {
            if timeout(UNKNOWN_PEER_WAIT, book.changed()).await.is_err()
                && hub.retire(&route.name, route.lane)
            {
                route.latest.send_replace(Some(Err("no such node is known".into())));
                return;
            }
            continue;
        };
        // This dial answers every reason to hurry so far.
        route.hurry.notified().now_or_never();
        let wanted = Wanted { name: route.name.clone(), lane: route.lane, dial: hub.next_number() };
        let moved = |now: &Option<Peer>| {
            now.is_none_or(|now| (now.address, now.generation) != (peer.address, peer.generation))
        };
        let dialed = tokio::select! {
            biased;
            _ = book.wait_for(moved) => continue,
            dialed = connect(hub, peer.address, Some(wanted)) => dialed,
        };
        match dialed {
            Ok((stream, party)) => {
                let link = hub.dialed(party, route.lane);
                let opened = Instant::now();
                let connection = Connection::new(hub.clone(), link.clone(), stream, Vec::new());
                let latest = route.latest.clone();
                // A task of its own, so that a receiver's panic costs the link and not the route.
                let running = spawn_local(async move {
                    // In the turn in which receivers greet, so that no task here sends before them.
                    latest.send_replace(Some(Ok(link)));
                    connection.run().await;
                });
                let _ = running.await;
                if opened.elapsed() > BACKOFF_MAX {
                    backoff = BACKOFF_MIN;
                }
            }
            Err(DialError::TimedOut) => {}
            Err(cause) => {
                route.latest.send_replace(Some(Err(format!("{}: {cause}", peer.address))));
            }
        }
        sleep(BACKOFF_MIN).await;
        // Up to a quarter less, so that the dialers of one peer spread out.
        let rest = (backoff - BACKOFF_MIN).mul_f64(1.0 - (hub.env.random() % 256) as f64 / 1024.0);
        backoff = match timeout(rest, route.hurry.notified()).await {
            Ok(()) => BACKOFF_MIN,
            Err(_) => BACKOFF_MAX.min(backoff * 2),
        };
    }
}

/// Connects and shakes hands, in bounded time.
pub(super) async fn connect(
    hub: &Hub,
    address: SocketAddr,
    wants: Option<Wanted>,
) -> Result<(Box<dyn Stream>, Party), DialError> {
    let outcome = timeout(hub.silence, shake_hands(hub, address, wants)).await;
    if let Ok(Err(DialError::Refused(cause))) = &outcome
        && hub.log.allows(cause.kind(), address.ip())
    {
        match cause {
            // Also a step of an ordinary join.
            Refusal::Unvouched(_) => tracing::info!(%address, %cause, "a dial was turned away"),
            _ => tracing::error!(%address, %cause, "a node that this one dialed refused it"),
        }
    }
    if let Ok(Err(DialError::Io(cause))) = &outcome
        && cause.kind() == io::ErrorKind::InvalidData
        && hub.log.allows("malformed answer", address.ip())
    {
        tracing::warn!(%address, %cause, "giving up a dial");
    }
    outcome.unwrap_or(Err(DialError::TimedOut))
}

/// Everything between `connect` and the link.
async fn shake_hands(
    hub: &Hub,
    address: SocketAddr,
    wants: Option<Wanted>,
) -> Result<(Box<dyn Stream>, Party), DialError> {
    let mut stream = hub.env.connect(address).await?;
    if let Some(key) = hub.keyring.current() {
        stream = secure::dial(&hub.env, key, stream).await?;
    }
    let hello = Hello { from: hub.party(), wants };
    stream.write_all(&handshake::encode(VERSIONS, &hello)).await?;
    stream.flush().await?;
    let peer = match handshake::read::<Answer>(&mut stream).await? {
        Ok(answer) => answer?,
        Err(listener) => return Err(Refusal::Version { dialer: VERSIONS, listener }.into()),
    };
    handshake::check(&hello.from, &peer, hello.wants.as_ref())?;
    // A probe is how a fresh node learns whom to trust.
    if let Some(cluster) = peer.cluster.filter(|it| hello.wants.is_some() && !hub.trusts(*it)) {
        return Err(Refusal::Unvouched(cluster).into());
    }
    Ok((stream, peer))
}
