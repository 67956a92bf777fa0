//! The HTTP client of all commands. It keeps connections open, and tells a request that was never
//! sent from one whose answer is missing.

use std::{error::Error, io, time::Duration};

use axum::http::{Request, Response};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::{
        self,
        connect::{HttpConnector, capture_connection},
    },
    rt::{TokioExecutor, TokioTimer},
};
use tokio::time::{Instant, timeout, timeout_at};

use super::trust::Trust;

/// A node that is up accepts at once.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Then a spare connection is closed: long before a node closes it under a request, and so that
/// those of a burst do not count as the node's open files.
const IDLE_MAX: Duration = Duration::from_secs(1);

/// Four times the largest message between nodes, since JSON is wordier than CBOR.
const ANSWER_BYTES_MAX: usize = 64 * 1024 * 1024;

pub(crate) struct HttpClient(legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

pub(crate) enum HttpError {
    /// There was no connection, so nothing was sent.
    Unreachable(String),
    /// The TLS handshake failed, so nothing was sent.
    Handshake(String),
    /// The answer broke off, was too large or was no HTTP. The request may have been applied.
    Broken(String),
    /// The request may have been applied.
    TimedOut,
}

impl HttpClient {
    pub(crate) fn new(trust: &Trust) -> Result<Self, String> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let client = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_MAX)
            .build(HttpsConnector::from((tcp, trust.tls_config()?)));
        Ok(Self(client))
    }

    /// The whole answer, whatever its status. The request's URI must have a scheme and a host.
    pub(crate) async fn send(
        &self,
        request: Request<Full<Bytes>>,
        limit: Duration,
    ) -> Result<Response<Bytes>, HttpError> {
        let deadline = Instant::now() + limit;
        let (head, body) = self.open(request, limit).await?.into_parts();
        Ok(Response::from_parts(head, read_to_end(body, deadline).await?))
    }

    /// Returns once the head of the answer has come.
    pub(super) async fn open(
        &self,
        mut request: Request<Full<Bytes>>,
        limit: Duration,
    ) -> Result<Response<Incoming>, HttpError> {
        let deadline = Instant::now() + limit;
        let connection = capture_connection(&mut request);
        let mut answer = self.0.request(request);
        let answer = match timeout(CONNECT_TIMEOUT.min(limit), &mut answer).await {
            Ok(answer) => answer,
            Err(_) if connection.connection_metadata().is_none() => {
                return Err(HttpError::Unreachable("timed out".into()));
            }
            Err(_) => timeout_at(deadline, answer).await.map_err(|_| HttpError::TimedOut)?,
        };
        answer.map_err(|error| {
            // hyper-util's errors name only the step that failed. Their sources have the cause.
            let cause = error.source().unwrap_or(&error);
            match cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
                _ if !error.is_connect() => HttpError::Broken(cause.to_string()),
                Some(tls) => HttpError::Handshake(tls.to_string()),
                None => HttpError::Unreachable(cause.source().unwrap_or(cause).to_string()),
            }
        })
    }
}

pub(super) async fn read_to_end(body: Incoming, deadline: Instant) -> Result<Bytes, HttpError> {
    match timeout_at(deadline, Limited::new(body, ANSWER_BYTES_MAX).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) => Err(HttpError::Broken(error.to_string())),
        Err(_) => Err(HttpError::TimedOut),
    }
}
