//! The dialing side: keeps one link up for each peer and lane that was asked for.

use std::{io, mem::discriminant, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    io::AsyncWriteExt,
    sync::mpsc,
    task::spawn_local,
    time::{Instant, sleep, timeout},
};

use super::{
    DialError, DialRefusal, Peer, PeerInfo,
    connection::Connection,
    handshake::{self, Hello, HelloReply, LinkRequest, VERSIONS},
    noise,
    route::PeerRoute,
    state::TransportState,
};
use crate::{actor::Backoff, env::Stream};

/// Nothing shortens this pause, so that no peer and no caller can make the dialer spin.
const DIAL_INTERVAL_MIN: Duration = Duration::from_millis(25);

/// A link that has lasted this long counts as a success, and the delays between dials start afresh.
const STABLE_AFTER: Duration = Duration::from_millis(500);

/// How long a route waits for gossip to tell of its peer.
const UNKNOWN_PEER_WAIT: Duration = Duration::from_secs(30);

/// Starts a task for each new route; routes are made on any thread, tasks only on this one.
pub(super) async fn run(
    transport: Arc<TransportState>,
    mut routes: mpsc::UnboundedReceiver<Arc<PeerRoute>>,
) {
    while let Some(Some(route)) = transport.closed.run_until_cancelled(routes.recv()).await {
        let transport = transport.clone();
        spawn_local(async move {
            transport.closed.run_until_cancelled(keep_linked(&transport, &route)).await
        });
    }
}

async fn keep_linked(transport: &Arc<TransportState>, route: &PeerRoute) {
    let mut address_book = route.peer.subscribe();
    let mut retries = Backoff::PEER.retries(transport.env.random());
    loop {
        let entry = *address_book.borrow_and_update();
        let Some(peer) = entry else {
            if timeout(UNKNOWN_PEER_WAIT, address_book.changed()).await.is_err()
                && transport.retire(&route.name, route.lane)
            {
                route.latest.send_replace(Some(Err("no such node is known".into())));
                return;
            }
            continue;
        };
        // This dial answers every request to dial soon so far.
        route.dial_soon.notified().now_or_never();
        let wanted = LinkRequest {
            name: route.name.clone(),
            lane: route.lane,
            dial: transport.next_number(),
        };
        let moved = |now: &Option<Peer>| {
            now.is_none_or(|now| (now.address, now.generation) != (peer.address, peer.generation))
        };
        let dialed = tokio::select! {
            biased;
            _ = address_book.wait_for(moved) => continue,
            dialed = connect(transport, peer.address, Some(wanted)) => dialed,
        };
        match dialed {
            Ok((stream, peer_info)) => {
                let link = transport.dialed(peer_info, route.lane);
                let opened = Instant::now();
                let connection =
                    Connection::new(transport.clone(), link.clone(), stream, Vec::new());
                let latest = route.latest.clone();
                // A task of its own, so that a receiver's panic costs the link and not the route.
                let running = spawn_local(async move {
                    // In the turn in which receivers greet, so that no task here sends before them.
                    latest.send_replace(Some(Ok(link)));
                    connection.run().await;
                });
                let _ = running.await;
                if opened.elapsed() > STABLE_AFTER {
                    retries.reset();
                }
            }
            Err(DialError::TimedOut) => {}
            Err(cause) => {
                route.latest.send_replace(Some(Err(format!("{}: {cause}", peer.address))));
            }
        }
        sleep(DIAL_INTERVAL_MIN).await;
        let rest = retries.next_delay().saturating_sub(DIAL_INTERVAL_MIN);
        if timeout(rest, route.dial_soon.notified()).await.is_ok() {
            retries.reset();
        }
    }
}

/// Connects and shakes hands, in bounded time.
pub(super) async fn connect(
    transport: &TransportState,
    address: SocketAddr,
    wants: Option<LinkRequest>,
) -> Result<(Box<dyn Stream>, PeerInfo), DialError> {
    let outcome = timeout(transport.silence, shake_hands(transport, address, wants)).await;
    if let Ok(Err(DialError::Refused(cause))) = &outcome
        && transport.log.allows(discriminant(cause), address.ip())
    {
        match cause {
            // Also a step of an ordinary join.
            DialRefusal::Unvouched(_) => tracing::info!(%address, %cause, "a dial was turned away"),
            _ => tracing::error!(%address, %cause, "a node that this one dialed refused it"),
        }
    }
    if let Ok(Err(DialError::Io(cause))) = &outcome
        && cause.kind() == io::ErrorKind::InvalidData
        && transport.log.allows("malformed answer", address.ip())
    {
        tracing::warn!(%address, %cause, "giving up a dial");
    }
    outcome.unwrap_or(Err(DialError::TimedOut))
}

/// Everything between `connect` and the link.
async fn shake_hands(
    transport: &TransportState,
    address: SocketAddr,
    wants: Option<LinkRequest>,
) -> Result<(Box<dyn Stream>, PeerInfo), DialError> {
    let mut stream = transport.env.connect(address).await?;
    if let Some(key) = transport.keyring.current() {
        stream = noise::dial(&transport.env, key, stream).await?;
    }
    let hello = Hello { from: transport.peer_info(), wants };
    stream.write_all(&handshake::encode(VERSIONS, &hello)).await?;
    stream.flush().await?;
    let peer = match handshake::read::<HelloReply>(&mut stream).await? {
        Ok(answer) => answer?,
        Err(listener) => return Err(DialRefusal::Version { dialer: VERSIONS, listener }.into()),
    };
    handshake::check(&hello.from, &peer, hello.wants.as_ref())?;
    // A probe is how a fresh node learns whom to trust.
    if let Some(cluster) = peer.cluster.filter(|it| hello.wants.is_some() && !transport.trusts(*it))
    {
        return Err(DialRefusal::Unvouched(cluster).into());
    }
    Ok((stream, peer))
}
