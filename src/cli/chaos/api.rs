//! HTTP to the nodes, over connections that are kept. It tells a request that was never sent from
//! one whose answer is missing.

use std::{collections::VecDeque, net::SocketAddr, time::Duration};

use axum::http::{Method, Request, StatusCode, header::HOST};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    time::{Instant, timeout},
};

/// To each node, so that one that hangs holds up no call to another. Further calls wait their turn.
const CONNECTIONS_MAX: usize = 256;

/// Then a spare connection is closed, so that those of a burst do not count as a node's open files.
const IDLE_MAX: Duration = Duration::from_secs(1);

/// Far above the status of the largest cluster.
const ANSWER_BYTES_MAX: usize = 16 * 1024 * 1024;

/// A node waits up to a second for the others when it reports on the cluster.
const LOOK_TIMEOUT: Duration = Duration::from_secs(3);

type Connection = SendRequest<Full<Bytes>>;

pub(super) struct Api(Vec<Port>);

struct Port {
    address: SocketAddr,
    turns: Semaphore,
    /// Each with the time of its last use, oldest first.
    idle: Mutex<VecDeque<(Instant, Connection)>>,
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
        self.request(node, (Method::POST, path, body), idempotency_key, limit).await
    }

    pub(super) async fn request(
        &self,
        node: usize,
        (method, path, body): (Method, &str, String),
        idempotency_key: Option<u64>,
        limit: Duration,
    ) -> Reply {
        let request = Request::builder().method(method).uri(path);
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
        let request = request.expect("our paths are valid");
        let mut reply = Reply::NotSent;
        let exchange = async {
            let _turn = self.turns.acquire().await.ok()?;
            let mut connection = self.connection().await?;
            reply = Reply::Missing;
            let (head, body) = connection.send_request(request).await.ok()?.into_parts();
            let body = Limited::new(body, ANSWER_BYTES_MAX).collect().await.ok()?;
            reply = Reply::Got(head.status, body.to_bytes());
            let mut idle = self.idle.lock();
            while idle.pop_front_if(|(since, _)| since.elapsed() > IDLE_MAX).is_some() {}
            idle.push_back((Instant::now(), connection));
            Some(())
        };
        let _ = timeout(limit, exchange).await;
        reply
    }

    async fn connection(&self) -> Option<Connection> {
        loop {
            let Some((_, mut idle)) = self.idle.lock().pop_back() else { break };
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
