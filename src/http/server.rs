//! Takes connections, bounds what each may hold, and stops without cutting off an answer.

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
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{Problem, body, tls};
use crate::node::HttpConfig;

/// Connections past the limit that are taken for one answer: a health route's, or a refusal.
/// Further ones wait in the kernel's queue.
const SURPLUS_MAX: usize = 256;

/// The whole life of such a connection: a handshake and a request from far away.
const SURPLUS_TIMEOUT: Duration = Duration::from_secs(2);

/// A burst of connections that overflows the kernel's queue is held up for a second or more.
const QUEUE_LENGTH: u32 = 4096;

/// Several round trips on the worst of links.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// The wait for a request's head, and so also the life of an idle connection. It outlasts the
/// 60 s for which load balancers commonly reuse one.
const HEAD_TIMEOUT: Duration = Duration::from_secs(65);

/// Room for the longest key, fully escaped, among large headers. It is also the most that a
/// connection buffers.
const HEAD_BYTES_MAX: usize = 64 * 1024;

/// How long a client may take nothing of its answer.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// Twice the default deadline of a call, and a third of the 30 s that a process is commonly given
/// to stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// After a failed accept, such as for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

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
        let connections_max = affordable(config.connections_max);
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
        let connections_max = affordable(HttpConfig::default().connections_max);
        Ok(Self { address: listener.local_addr()?, listener, tls: None, connections_max })
    }

    /// Where it listens, with the port that was picked for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves `router` over HTTP/1.1 until `stop` resolves. It then closes the port and idle
    /// connections, and gives requests that are under way ten seconds to be answered.
    pub async fn serve(self, router: Router, stop: impl Future<Output = ()>) {
        accept(self.listener, self.tls, self.connections_max, router, stop).await;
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
    socket.bind(address)?;
    socket.listen(QUEUE_LENGTH)
}

/// Clients get at most half of the process's files, since the store and the peers need some too.
fn affordable(connections: usize) -> usize {
    #[cfg(unix)]
    if let Some(files) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return connections.min(usize::try_from(files / 2).unwrap_or(usize::MAX));
    }
    connections
}

async fn accept(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    connections_max: usize,
    router: Router,
    stop: impl Future<Output = ()>,
) {
    let (mut stop, stopping) = (pin!(stop), CancellationToken::new());
    let (mut connections, mut surplus) = (JoinSet::new(), JoinSet::new());
    let surplus_max = SURPLUS_MAX.min(affordable(usize::MAX) / 4);
    let refusals = Refusals::default();
    let router = router.layer(Extension(refusals.clone()));
    let regular = Terms { router: router.clone(), keeps_alive: true, stopping: stopping.clone() };
    let brief = Terms {
        router: router.layer(from_fn_with_state(refusals, only_health)),
        keeps_alive: false,
        ..regular.clone()
    };
    loop {
        let is_full = connections.len() >= connections_max;
        tokio::select! {
            biased;
            () = &mut stop => break,
            Some(_) = connections.join_next() => {}
            Some(_) = surplus.join_next() => {}
            accepted = listener.accept(), if !is_full || surplus.len() < surplus_max => {
                match accepted {
                    Ok((stream, _)) if is_full => {
                        let served = welcome(stream, tls.clone(), brief.clone());
                        surplus.spawn(timeout(SURPLUS_TIMEOUT, served));
                    }
                    Ok((stream, _)) => {
                        connections.spawn(welcome(stream, tls.clone(), regular.clone()));
                    }
                    Err(cause) => {
                        tracing::warn!(%cause, "cannot accept an HTTP connection");
                        sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        }
    }
    drop(listener);
    stopping.cancel();
    let drained = async { while connections.join_next().await.is_some() {} };
    if timeout(DRAIN_TIMEOUT, drained).await.is_err() {
        tracing::warn!(requests = connections.len(), "cutting off unfinished HTTP requests");
        connections.shutdown().await;
    }
    surplus.shutdown().await;
}

/// Requests that were refused before they reached the router. Each that does reach it has this.
#[derive(Clone, Default)]
pub(super) struct Refusals(Arc<AtomicU64>);

impl Refusals {
    /// Those since the last call.
    pub(super) fn take(&self) -> u64 {
        if self.0.load(Relaxed) > 0 { self.0.swap(0, Relaxed) } else { 0 }
    }
}

/// How a connection is served.
#[derive(Clone)]
struct Terms {
    router: Router,
    keeps_alive: bool,
    stopping: CancellationToken,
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
    let detail = "the node has all the connections that it takes (http.connections_max)";
    Err(Problem::unavailable("too_many_connections", detail))
}

async fn without_tls(request: Request) -> Problem {
    body::ignore(request);
    Problem::bad_request("tls_required", "this port speaks TLS: use https://")
}

async fn welcome(stream: TcpStream, tls: Option<TlsAcceptor>, terms: Terms) {
    // It fails only on a connection that is gone already.
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return converse(stream, terms).await };
    let mut first = [0];
    let spoke = timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first));
    let Some(Ok(Ok(1))) = terms.stopping.run_until_cancelled(spoke).await else { return };
    if first != [TLS_HANDSHAKE] {
        let terms =
            Terms { router: Router::new().fallback(without_tls), keeps_alive: false, ..terms };
        let _ = timeout(SURPLUS_TIMEOUT, converse(stream, terms)).await;
        return;
    }
    // Boxed, so that a plain connection's task is not as large as one with TLS.
    Box::pin(converse_in_tls(stream, tls, terms)).await;
}

async fn converse_in_tls(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    tls: TlsAcceptor,
    terms: Terms,
) {
    let handshake = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream));
    let shaken = terms.stopping.run_until_cancelled(handshake).await;
    match shaken.map(|it| it.unwrap_or_else(|elapsed| Err(elapsed.into()))) {
        Some(Ok(stream)) => converse(stream, terms).await,
        Some(Err(cause)) => tracing::debug!(%cause, "a TLS handshake failed"),
        None => {}
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    Terms { router, keeps_alive, stopping }: Terms,
) {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(WRITE_TIMEOUT));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .keep_alive(keeps_alive)
        .header_read_timeout(HEAD_TIMEOUT)
        .max_header_size(HEAD_BYTES_MAX)
        .max_buf_size(HEAD_BYTES_MAX)
        // Otherwise hyper may copy an answer, and the copy would count against no limit.
        .writev(true)
        .serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router));
    let mut connection = pin!(connection);
    let ended = tokio::select! {
        biased;
        ended = &mut connection => ended,
        () = stopping.cancelled() => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(cause) = ended {
        tracing::debug!(%cause, "an HTTP connection failed");
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::{
        io::{AsyncWriteExt, duplex},
        time::Instant,
    };

    use super::*;

    fn terms() -> Terms {
        let router = Router::new().route("/", get(async || vec![0_u8; 1 << 20]));
        Terms { router, keeps_alive: true, stopping: CancellationToken::new() }
    }

    /// The time until the server lets go of a client that sends `request` and then does nothing.
    async fn patience(request: &str) -> Duration {
        let ((mut client, server), start) = (duplex(4096), Instant::now());
        client.write_all(request.as_bytes()).await.unwrap();
        let served = converse(server, terms());
        timeout(Duration::from_secs(3600), served).await.expect("the wait has a bound");
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_cannot_keep_its_connection() {
        assert_eq!(patience("").await.as_secs(), HEAD_TIMEOUT.as_secs());
        assert_eq!(patience("GET / HTTP/1.1\r\nHo").await.as_secs(), HEAD_TIMEOUT.as_secs());
        assert_eq!(patience("GET / HTTP/1.1\r\n\r\n").await.as_secs(), WRITE_TIMEOUT.as_secs());
    }

    #[tokio::test(start_paused = true)]
    async fn a_handshake_that_stalls_is_given_up() {
        let (folder, made) =
            (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["a".to_owned()]));
        let (file, made) = (folder.path().join("both.pem"), made.unwrap());
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        let config = HttpConfig {
            tls_certificate_file: Some(file.clone()),
            tls_key_file: Some(file),
            ..HttpConfig::default()
        };
        let ((mut client, server), start) = (duplex(4096), Instant::now());
        client.write_all(&[TLS_HANDSHAKE]).await.unwrap();
        let served = converse_in_tls(server, tls::acceptor(&config).unwrap().unwrap(), terms());
        timeout(Duration::from_secs(3600), served).await.expect("the wait has a bound");
        assert_eq!(start.elapsed().as_secs(), HANDSHAKE_TIMEOUT.as_secs());
    }
}
