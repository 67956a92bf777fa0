//! The HTTP APIs of a run's nodes, by the nodes' numbers.

use std::{io, net::SocketAddr, time::Duration};

use axum::http::{self, Method, StatusCode};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use crate::cli::client::{HttpClient, HttpError, trust::Trust};

/// To each node, so that one that hangs holds up no call to another. Further calls wait their turn.
const CONNECTIONS_MAX: usize = 256;

/// A node waits up to a second for the others when it reports on the cluster.
const GET_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) type Reply = Result<(StatusCode, Bytes), HttpError>;

pub(super) struct Api {
    http: HttpClient,
    nodes: Vec<(SocketAddr, Semaphore)>,
}

#[derive(Default)]
pub(super) struct ApiRequest {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) body: String,
    pub(super) idempotency_key: Option<u64>,
}

impl ApiRequest {
    pub(super) fn get(path: String) -> Self {
        Self { path, ..Self::default() }
    }

    pub(super) fn post(path: String, body: impl ToString) -> Self {
        Self { method: Method::POST, path, body: body.to_string(), idempotency_key: None }
    }
}

impl Api {
    pub(super) fn new(addresses: &[SocketAddr]) -> io::Result<Self> {
        Ok(Self {
            http: HttpClient::new(&Trust::Nobody).map_err(io::Error::other)?,
            nodes: addresses.iter().map(|&it| (it, Semaphore::new(CONNECTIONS_MAX))).collect(),
        })
    }

    /// The body, if the answer is a success.
    pub(super) async fn get(&self, node: usize, path: &str) -> Option<Bytes> {
        let (status, body) =
            self.send(node, ApiRequest::get(path.into()), GET_TIMEOUT).await.ok()?;
        (status == StatusCode::OK).then_some(body)
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, node: usize, path: &str) -> Option<T> {
        serde_json::from_slice(&self.get(node, path).await?).ok()
    }

    pub(super) async fn send(&self, node: usize, request: ApiRequest, limit: Duration) -> Reply {
        let (address, turns) = &self.nodes[node];
        let began = Instant::now();
        let Ok(_turn) = timeout(limit, turns.acquire()).await else {
            return Err(HttpError::Unreachable("all connections are busy".into()));
        };
        let uri = format!("http://{address}{}", request.path);
        let mut head = http::Request::builder().method(request.method).uri(uri);
        if let Some(key) = request.idempotency_key {
            head = head.header("idempotency-key", key);
        }
        let request = head.body(request.body.into()).expect("our paths are valid");
        let response = self.http.send(request, limit.saturating_sub(began.elapsed())).await?;
        Ok((response.status(), response.into_body()))
    }
}
