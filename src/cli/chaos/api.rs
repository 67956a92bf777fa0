//! HTTP to the nodes, over connections that are kept. It tells a request that was never sent from
//! one whose answer is missing.

use std::{net::SocketAddr, time::Duration};

use axum::http::{Method, Request, StatusCode, header::HOST};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{net::TcpStream, sync::Semaphore, time::timeout};

/// To each node, so that one that hangs holds up no call to another. Further calls wait their turn.
const CONNECTIONS_MAX: usize = 256;

/// Far above the status of the largest cluster.
const ANSWER_BYTES_MAX: usize = 16 * 1024 * 1024;

/// A node waits up to a second for the others when it reports on the cluster.
const LOOK_TIMEOUT: Duration = Duration::from_secs(3);

type Connection = SendRequest<Full<Bytes>>;

pub(super) struct Api(Vec<Port>);

struct Port {
    address: SocketAddr,
    turns: Semaphore,
    idle: Mutex<Vec<Connection>>,
}

pub(super) enum Reply {
    NotSent,
    Missing,
    Got(StatusCode, Bytes),
}

impl Api {
    /// `addresses` are by node.
    pub(super) fn new(addresses: &[SocketAddr]) -> Self {
        let port = |&address| Port {
            address,
            turns: Semaphore::new(CONNECTIONS_MAX),
            idle: Mutex::default(),
        };
        Self(addresses.iter().map(port).collect())
    }

    /// The body, if the answer is a success.
    pub(super) async fn get(&self, node: usize, path: &str) -> Option<Bytes> {
        let request = Request::builder().uri(path);
        match self.0[node].send(request, String::new(), LOOK_TIMEOUT).await {
            Reply::Got(StatusCode::OK, body) => Some(body),
            _ => None,
        }
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, node: usize, path: &str) -> Option<T> {
        serde_json::from_slice(&self.get(node, path).await?).ok()
    }

    pub(super) async fn post(
        &self,
        node: usize,
        (path, body): (&str, String),
        idempotency_key: Option<u64>,
        limit: Duration,
    ) -> Reply {
        let request = Request::builder().method(Method::POST).uri(path);
        let keyed =
            |request: axum::http::request::Builder, key| request.header("idempotency-key", key);
        self.0[node].send(idempotency_key.into_iter().fold(request, keyed), body, limit).await
    }
}

impl Port {
    async fn send(
        &self,
        request: axum::http::request::Builder,
        body: String,
        limit: Duration,
    ) -> Reply {
        let request = request.header(HOST, self.address.to_string()).body(Full::from(body));
        let (request, mut reply) = (request.expect("our paths are valid"), Reply::NotSent);
        let exchange = async {
            let _turn = self.turns.acquire().await.ok()?;
            let mut connection = self.connection().await?;
            reply = Reply::Missing;
            let (head, body) = connection.send_request(request).await.ok()?.into_parts();
            let body = Limited::new(body, ANSWER_BYTES_MAX).collect().await.ok()?;
            reply = Reply::Got(head.status, body.to_bytes());
            self.idle.lock().push(connection);
            Some(())
        };
        let _ = timeout(limit, exchange).await;
        reply
    }

    async fn connection(&self) -> Option<Connection> {
        loop {
            let Some(mut idle) = self.idle.lock().pop() else { break };
            if idle.ready().await.is_ok() {
                return Some(idle);
            }
        }
        let stream = TcpStream::connect(self.address).await.ok()?;
        stream.set_nodelay(true).ok()?;
        let (connection, driver) = handshake(TokioIo::new(stream)).await.ok()?;
        tokio::spawn(driver);
        Some(connection)
    }
}
