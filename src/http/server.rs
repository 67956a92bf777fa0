//! Takes connections, bounds what each may hold, and stops without cutting off an answer.

use std::{pin::pin, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_util::sync::CancellationToken;

/// Each can hold one body in memory. Further ones wait in the kernel's queue.
const CONNECTIONS_MAX: usize = 4096;

/// The wait for a request's head, and so also the life of an idle connection. It outlasts the
/// 60 s for which load balancers commonly reuse one.
const HEAD_TIMEOUT: Duration = Duration::from_secs(65);

/// Room for the longest key, fully escaped, among large headers.
const HEAD_BYTES_MAX: usize = 64 * 1024;

/// How long a client may take nothing of its answer.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// Twice the default deadline of a call, and a third of the 30 s that a process is commonly given
/// to stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// After a failed accept, such as for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

/// Serves `router` over HTTP/1.1 until `stop` resolves. It then closes the port and idle
/// connections, and gives requests that are under way ten seconds to be answered.
pub async fn serve(listener: TcpListener, router: Router, stop: impl Future<Output = ()>) {
    let (mut stop, stopping) = (pin!(stop), CancellationToken::new());
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            () = &mut stop => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < CONNECTIONS_MAX => match accepted {
                Ok((stream, _)) => {
                    // It fails only on a connection that is gone already.
                    let _ = stream.set_nodelay(true);
                    connections.spawn(converse(stream, router.clone(), stopping.clone()));
                }
                Err(cause) => {
                    tracing::warn!(%cause, "cannot accept an HTTP connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
        }
    }
    drop(listener);
    stopping.cancel();
    let drained = async { while connections.join_next().await.is_some() {} };
    if timeout(DRAIN_TIMEOUT, drained).await.is_err() {
        tracing::warn!(requests = connections.len(), "cutting off unfinished HTTP requests");
        connections.shutdown().await;
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    router: Router,
    stopping: CancellationToken,
) {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(WRITE_TIMEOUT));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_header_size(HEAD_BYTES_MAX)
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

    /// The time until the server lets go of a client that sends `request` and then does nothing.
    async fn patience(request: &str) -> Duration {
        let router = Router::new().route("/", get(async || vec![0_u8; 1 << 20]));
        let ((mut client, server), start) = (duplex(4096), Instant::now());
        client.write_all(request.as_bytes()).await.unwrap();
        let served = converse(server, router, CancellationToken::new());
        timeout(Duration::from_secs(3600), served).await.expect("the wait has a bound");
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_cannot_keep_its_connection() {
        assert_eq!(patience("").await.as_secs(), HEAD_TIMEOUT.as_secs());
        assert_eq!(patience("GET / HTTP/1.1\r\nHo").await.as_secs(), HEAD_TIMEOUT.as_secs());
        assert_eq!(patience("GET / HTTP/1.1\r\n\r\n").await.as_secs(), WRITE_TIMEOUT.as_secs());
    }
}
