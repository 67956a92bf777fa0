//! Serves one connection, and bounds the time and the memory that its client can take.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    body::HttpBody,
    extract::Request,
    http::{
        HeaderValue,
        header::{CONNECTION, CONTENT_LENGTH, RETRY_AFTER},
    },
    response::Response,
};
use futures_util::TryFutureExt;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::TcpStream,
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::revocable::{Revocable, Stream};
use crate::http::{body, problem::Problem};

/// The whole life of a connection that gets one answer: a handshake and a request from far away.
pub(super) const ONE_ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// Several round trips on the worst of links.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// The wait for a request's head, and so also the life of an idle connection. It outlasts the
/// 60 s for which load balancers commonly reuse one.
const HEAD_TIMEOUT: Duration = Duration::from_secs(65);

/// The life of an idle connection while connections are scarce.
const CROWDED_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Room for the longest key, fully escaped, among large headers. It is also the most that a
/// connection buffers.
const HEAD_BYTES_MAX: usize = 64 * 1024;

/// How long a client may take nothing of its answer.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long an answer of unknown length may go on once the server stops. It may have no end, and
/// the node hands nothing over until it has.
const STREAM_TIMEOUT: Duration = Duration::from_secs(2);

/// How a connection is served.
#[derive(Clone)]
pub(super) struct ConnectionSettings {
    pub(super) router: Router,
    pub(super) keeps_alive: bool,
    /// Few connections are left. One whose request is shed then makes room for another.
    pub(super) is_crowded: Arc<AtomicBool>,
    /// A connection has come while few were left, so idle ones are to make room.
    pub(super) room_wanted: Arc<Notify>,
    pub(super) stopping: CancellationToken,
}

async fn without_tls(request: Request) -> Problem {
    body::ignore(request);
    Problem::bad_request("tls_required", "this port speaks TLS: use https://")
}

pub(super) async fn serve(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    settings: ConnectionSettings,
) {
    // It fails only on a connection that is gone already.
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return serve_stream(stream, settings).await };
    let mut first = [0];
    let first_byte = timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first));
    let Some(Ok(Ok(1))) = settings.stopping.run_until_cancelled(first_byte).await else { return };
    if first != [TLS_HANDSHAKE] {
        let settings = ConnectionSettings {
            router: Router::new().fallback(without_tls),
            keeps_alive: false,
            ..settings
        };
        let _ = timeout(ONE_ANSWER_TIMEOUT, serve_stream(stream, settings)).await;
        return;
    }
    // Boxed, so that a plain connection's task is not as large as one with TLS.
    Box::pin(serve_tls(stream, tls, settings)).await;
}

async fn serve_tls(stream: impl Stream + Unpin, tls: TlsAcceptor, settings: ConnectionSettings) {
    let handshake = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream));
    let handshake = settings.stopping.run_until_cancelled(handshake).await;
    match handshake.map(|it| it.unwrap_or_else(|elapsed| Err(elapsed.into()))) {
        Some(Ok(stream)) => serve_stream(stream, settings).await,
        Some(Err(cause)) => tracing::debug!(%cause, "a TLS handshake failed"),
        None => {}
    }
}

/// Lasts as long as the stream does, so that a WebSocket still counts as a connection.
pub(super) async fn serve_stream(stream: impl Stream, settings: ConnectionSettings) {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(WRITE_TIMEOUT));
    let (stream, mut grant) = Revocable::new(stream);
    if let Err(cause) = answer_requests(stream, &settings).await {
        tracing::debug!(%cause, "an HTTP connection failed");
    }
    settings.stopping.run_until_cancelled(grant.closed()).await;
}

/// Ends with the connection, or when an upgrade gives that to a handler.
async fn answer_requests(
    stream: Revocable,
    ConnectionSettings { router, keeps_alive, is_crowded, room_wanted, stopping }: &ConnectionSettings,
) -> hyper::Result<()> {
    let router = TowerToHyperService::new(router.clone());
    let is_streaming = watch::Sender::new(false);
    // Odd while a request has no answer.
    let requests_and_answers = AtomicU64::new(0);
    let service = service_fn(|request| {
        requests_and_answers.fetch_add(1, Relaxed);
        is_streaming.send_if_modified(std::mem::take);
        router.call(request).map_ok(|mut answer| {
            requests_and_answers.fetch_add(1, Relaxed);
            if !has_known_length(&answer) {
                is_streaming.send_replace(true);
            }
            if is_crowded.load(Relaxed) && answer.headers().contains_key(RETRY_AFTER) {
                answer.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            answer
        })
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .keep_alive(*keeps_alive)
        .header_read_timeout(HEAD_TIMEOUT)
        .max_header_size(HEAD_BYTES_MAX)
        .max_buf_size(HEAD_BYTES_MAX)
        // Otherwise hyper may copy an answer, and the copy would count against no limit.
        .writev(true)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let mut connection = pin!(connection);
    let in_the_way = async {
        loop {
            room_wanted.notified().await;
            let before = requests_and_answers.load(Relaxed);
            sleep(CROWDED_IDLE_TIMEOUT).await;
            let is_idle = before.is_multiple_of(2) && requests_and_answers.load(Relaxed) == before;
            if is_idle && !*is_streaming.borrow() && is_crowded.load(Relaxed) {
                break;
            }
        }
    };
    tokio::select! {
        biased;
        ended = &mut connection => return ended,
        () = in_the_way => connection.as_mut().graceful_shutdown(),
        () = stopping.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    let overdue = async {
        let _ = is_streaming.subscribe().wait_for(|is_streaming| *is_streaming).await;
        sleep(STREAM_TIMEOUT).await;
    };
    tokio::select! {
        biased;
        ended = connection => ended,
        () = overdue => Ok(()),
    }
}

fn has_known_length(answer: &Response) -> bool {
    answer.body().size_hint().exact().is_some() || answer.headers().contains_key(CONTENT_LENGTH)
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::{
        io::{AsyncWriteExt, duplex},
        time::Instant,
    };

    use super::*;
    use crate::{config::HttpConfig, http::tls};

    fn settings() -> ConnectionSettings {
        let router = Router::new().route("/", get(async || vec![0_u8; 1 << 20]));
        ConnectionSettings {
            router,
            keeps_alive: true,
            is_crowded: Arc::default(),
            room_wanted: Arc::default(),
            stopping: CancellationToken::new(),
        }
    }

    /// The time until the server lets go of a client that sends `request` and then does nothing.
    async fn time_until_closed(request: &str) -> Duration {
        let (mut client, server) = duplex(4096);
        let start = Instant::now();
        client.write_all(request.as_bytes()).await.unwrap();
        let served = serve_stream(server, settings());
        timeout(Duration::from_secs(3600), served).await.expect("the wait has a bound");
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_cannot_keep_its_connection() {
        assert_eq!(time_until_closed("").await.as_secs(), HEAD_TIMEOUT.as_secs());
        assert_eq!(
            time_until_closed("GET / HTTP/1.1\r\nHo").await.as_secs(),
            HEAD_TIMEOUT.as_secs()
        );
        assert_eq!(
            time_until_closed("GET / HTTP/1.1\r\n\r\n").await.as_secs(),
            WRITE_TIMEOUT.as_secs()
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_handshake_that_stalls_is_given_up() {
        let folder = tempfile::tempdir().unwrap();
        let made = rcgen::generate_simple_self_signed(["a".to_owned()]);
        let file = folder.path().join("both.pem");
        let made = made.unwrap();
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        let config = HttpConfig {
            tls_certificate_file: Some(file.clone()),
            tls_key_file: Some(file),
            ..HttpConfig::default()
        };
        let (mut client, server) = duplex(4096);
        let start = Instant::now();
        client.write_all(&[TLS_HANDSHAKE]).await.unwrap();
        let served = serve_tls(server, tls::acceptor(&config).unwrap().unwrap(), settings());
        timeout(Duration::from_secs(3600), served).await.expect("the wait has a bound");
        assert_eq!(start.elapsed().as_secs(), HANDSHAKE_TIMEOUT.as_secs());
    }
}
