//! Takes connections up to a limit, and stops without cutting off an answer.

mod connection;
mod revocable;
#[cfg(test)]
mod tests;

use std::{
    io,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Extension, Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
};
use futures_util::{FutureExt, future::join};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use self::connection::{ConnectionSettings, ONE_ANSWER_TIMEOUT};
use super::{body, problem::Problem, tls};
use crate::{actor::Backoff, config::HttpConfig, env::files, transport::LogThrottle};

/// Connections past the limit that are taken for one answer: a health route's, or a refusal.
/// Further ones wait in the kernel's queue.
const SURPLUS_MAX: usize = 256;

/// How long such a connection may be silent before a newer one can take its place. A client's first
/// bytes travel right behind its TCP handshake.
const SILENCE_GRACE: Duration = Duration::from_millis(20);

/// Connections are scarce once only one in so many is free.
const CROWDED_RESERVE: usize = 16;

/// A burst of connections that overflows the kernel's queue is held up for a second or more.
const QUEUE_LENGTH: u32 = 4096;

/// Twice the default deadline of a call, and a third of the 30 s that a process is commonly given
/// to stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// A bound HTTP port, with the TLS and the limit on connections that the settings ask for.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    connections_max: usize,
}

/// Why a [`Server`] could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BindError {
    /// The certificate or its key cannot be used. The text names the setting and the file.
    #[error("{0}")]
    Tls(String),
    /// The address cannot be listened on.
    #[error(
        "cannot listen for HTTP on {0}: {1}; stop what uses it, or set http.listen to another port"
    )]
    Listen(SocketAddr, io::Error),
}

impl Server {
    /// Reads the certificate, if there is one, and listens at `config.listen`.
    ///
    /// # Errors
    /// Names the file or the address that cannot be used.
    pub async fn bind(config: &HttpConfig) -> Result<Self, BindError> {
        let tls = tls::acceptor(config).map_err(BindError::Tls)?;
        let bound = listen(config.listen).and_then(|it| Ok((it.local_addr()?, it)));
        let (address, listener) = bound.map_err(|cause| BindError::Listen(config.listen, cause))?;
        let connections_max = within_file_limit(config.connections_max);
        if connections_max < config.connections_max {
            tracing::warn!(connections_max, "the limit on open files lowers http.connections_max");
        }
        Ok(Self { listener, address, tls, connections_max })
    }

    /// On a listener of the caller's: without TLS, and with the default limit on connections.
    ///
    /// # Errors
    /// If the listener cannot tell its address.
    pub fn from_listener(listener: TcpListener) -> io::Result<Self> {
        let connections_max = within_file_limit(HttpConfig::default().connections_max);
        Ok(Self { address: listener.local_addr()?, listener, tls: None, connections_max })
    }

    /// Where it listens, with the port that was picked for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves `router` over HTTP/1.1 until `stop` resolves. It then closes the port, idle
    /// connections and WebSockets. Requests that are under way get ten seconds to be answered, and
    /// answers of unknown length get two to end.
    pub async fn serve(self, router: Router, stop: impl Future<Output = ()>) {
        let stopping = CancellationToken::new();
        let signal = async {
            stop.await;
            stopping.cancel();
        };
        join(signal, accept(self, router, &stopping)).await;
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows it would let another program take the port.
    socket.set_reuseaddr(cfg!(unix))?;
    // Connections inherit it. Nothing else ends a silent WebSocket whose client has vanished.
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(QUEUE_LENGTH)
}

/// Clients get at most half of the process's files, since the store and the peers need some too.
fn within_file_limit(connections: usize) -> usize {
    connections.min(files::limit() / 2)
}

/// Serves a connection past the limit. Until it sends something, `evict` can close it.
async fn answer_once(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    settings: ConnectionSettings,
    evict: Arc<Notify>,
) {
    let evicted = async {
        sleep(SILENCE_GRACE).await;
        evict.notified().await;
    };
    let answered = async {
        // Not `readable`, which tokio assumes of a connection that it has just accepted.
        let mut first = [0];
        tokio::select! {
            biased;
            _ = stream.peek(&mut first) => {}
            () = evicted => return,
        }
        connection::serve(stream, tls, settings).await;
    };
    let _ = timeout(ONE_ANSWER_TIMEOUT, answered).await;
}

async fn accept(server: Server, router: Router, stopping: &CancellationToken) {
    let Server { listener, tls, connections_max, .. } = server;
    let mut stop = pin!(stopping.cancelled());
    let mut retries = Backoff::PEER.retries(fastrand::u64(..));
    let mut connections = JoinSet::new();
    let mut surplus = JoinSet::new();
    let surplus_max = SURPLUS_MAX.min(files::unadmitted_max());
    let evict = Arc::new(Notify::new());
    // However many files the rest of the process has open, a few clients are served.
    let connections_min = files::unadmitted_max();
    let crowded_at = connections_max - connections_max / CROWDED_RESERVE;
    let log = LogThrottle::default();
    let refusals = Refusals::default();
    let router = router.layer(Extension(refusals.clone()));
    let settings = ConnectionSettings {
        router: router.clone(),
        keeps_alive: true,
        is_crowded: Arc::default(),
        room_wanted: Arc::default(),
        stopping: stopping.clone(),
    };
    let surplus_settings = ConnectionSettings {
        router: router.layer(from_fn_with_state(refusals, only_health)),
        keeps_alive: false,
        ..settings.clone()
    };
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut stop => break,
            Some(_) = connections.join_next() => {
                settings.is_crowded.store(connections.len() >= crowded_at, Relaxed);
                continue;
            }
            Some(_) = surplus.join_next() => {
                // A place is free, so an eviction that has found nobody yet is called off.
                evict.notified().now_or_never();
                continue;
            }
            accepted = listener.accept(), if surplus.len() < surplus_max => accepted,
        };
        let (stream, from) = match accepted {
            Ok(accepted) => accepted,
            // Such as for want of file descriptors.
            Err(cause) => {
                tracing::warn!(%cause, "cannot accept an HTTP connection");
                retries.wait().await;
                continue;
            }
        };
        retries.reset();
        let has_room = connections.len() < connections_max
            && (connections.len() < connections_min || files::leaves_room_for_peers(&stream));
        let is_crowded = !has_room || connections.len() + 1 >= crowded_at;
        settings.is_crowded.store(is_crowded, Relaxed);
        if is_crowded {
            settings.room_wanted.notify_waiters();
        }
        if let Err(cause) = files::check_room_for_store(&stream) {
            if log.allows("files", from.ip()) {
                tracing::warn!(%cause, "closing an HTTP connection");
            }
        } else if has_room {
            connections.spawn(connection::serve(stream, tls.clone(), settings.clone()).boxed());
        } else {
            surplus.spawn(
                answer_once(stream, tls.clone(), surplus_settings.clone(), evict.clone()).boxed(),
            );
            // The oldest silent one makes room, so that a probe does not queue behind idle ones.
            if surplus.len() == surplus_max {
                evict.notify_one();
            }
        }
    }
    drop(listener);
    let drained = async { while connections.join_next().await.is_some() {} };
    if timeout(DRAIN_TIMEOUT, drained).await.is_err() {
        tracing::warn!(requests = connections.len(), "cutting off unfinished HTTP requests");
        connections.shutdown().await;
    }
    surplus.shutdown().await;
}

/// Counts the requests that were refused before they reached the router. Every other request has it
/// among its extensions, so that the metrics can add them.
#[derive(Clone, Default)]
pub(super) struct Refusals(Arc<AtomicU64>);

impl Refusals {
    /// Those since the last call.
    pub(super) fn take(&self) -> u64 {
        if self.0.load(Relaxed) > 0 { self.0.swap(0, Relaxed) } else { 0 }
    }
}

/// A node that is only busy must not fail its probes, and be restarted for it.
async fn only_health(
    State(refusals): State<Refusals>,
    request: Request,
    next: Next,
) -> Result<axum::response::Response, Problem> {
    // The routes may be under a prefix, which a cache key such as "healthz" must not pass for.
    let path = request.uri().path();
    let is_probe = ["/healthz", "/readyz"].iter().any(|end| path.ends_with(end));
    if is_probe && request.method().is_safe() && !path.contains("/v1/") {
        return Ok(next.run(request).await);
    }
    refusals.0.fetch_add(1, Relaxed);
    body::ignore(request);
    let detail =
        "the node has all the connections that it takes (http.connections_max, or ulimit -n)";
    Err(Problem::unavailable("too_many_connections", detail))
}
