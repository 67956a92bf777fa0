//! Makes calls through the nodes' HTTP API, and records every attempt.

use std::time::Duration;

use axum::http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::api::{Api, ApiRequest, Reply};
use crate::{
    actor::Backoff,
    cli::client::HttpError,
    sim::{
        check::Findings,
        client::{Client, pick_node},
        history::{CallOutcome, CallRecord},
        names::node_name,
        plan::{OperationKind, PlannedOperation},
    },
};

/// Twice a failover, in leases. Then a counter's client gives up on a node, and tries the next.
const ATTEMPT_LEASES: u32 = 2;

pub(super) const RUN_JOB: &str = "/v1/pools/jobs/run";

pub(super) struct Clients {
    pub(super) api: Api,
    /// The moment from which the run's times count.
    pub(super) start: Instant,
    pub(super) lease: Duration,
    pub(super) ask_timeout: Duration,
    /// The nodes that have a process.
    pub(super) running: Mutex<Vec<usize>>,
    pub(super) calls: Mutex<Vec<CallRecord>>,
    pub(super) cache_reads: Mutex<Findings>,
    pub(super) orders: Mutex<Findings>,
}

impl Clients {
    /// Takes an operation of a basic workload to its end.
    pub(super) async fn complete(&self, mut client: Client) {
        loop {
            let (answer, _) = self.attempt(&client, api_request(&client.operation)).await;
            let Some(delay) = client.end_attempt(answer) else { return };
            sleep(delay).await;
        }
    }

    /// Sends one request to the node that `client` picks, and records it.
    pub(super) async fn attempt(
        &self,
        client: &Client,
        request: ApiRequest,
    ) -> (CallOutcome, Reply) {
        let call = client.begin_attempt(&self.running.lock(), self.start.elapsed());
        let limit = match call.kind.is_for_counter() {
            true => self.lease * ATTEMPT_LEASES,
            false => self.ask_timeout + self.lease,
        };
        let reply = self.api.send(call.via, request, limit).await;
        let answer = answer(&call.kind, &reply);
        self.calls.lock().push(CallRecord { ended: self.start.elapsed(), answer, ..call });
        (answer, reply)
    }

    /// Asks for the drain until some node has accepted it.
    pub(super) async fn drain(&self, node: usize) -> Result<(), String> {
        let path = format!("/v1/nodes/{}/drain?allow_fewer_replicas=true", node_name(node));
        let mut retries = Backoff::PEER.retries(node as u64);
        for attempt in 0.. {
            let via = pick_node(attempt, &self.running.lock());
            match self.api.send(via, ApiRequest::post(path.clone(), ""), self.ask_timeout).await {
                Ok((StatusCode::ACCEPTED, _)) => break,
                Ok((StatusCode::CONFLICT, body)) => {
                    let problem: Value = serde_json::from_slice(&body).unwrap_or_default();
                    if problem["code"] == "already_removed" {
                        break;
                    }
                    return Err(format!("a drain was refused: {}", problem["detail"]));
                }
                _ => retries.wait().await,
            }
        }
        Ok(())
    }

    /// Makes a worker of the node panic, as soon as the node can be reached.
    pub(super) async fn panic(&self, node: usize) -> Result<(), String> {
        let mut retries = Backoff::PEER.retries(node as u64);
        loop {
            let request = ApiRequest::post(RUN_JOB.into(), json!({ "panic": true }));
            match self.api.send(node, request, self.ask_timeout).await {
                Ok((StatusCode::INTERNAL_SERVER_ERROR, _)) => return Ok(()),
                Ok((status, _)) if status.is_success() => {
                    return Err(format!("a worker of {} would not panic", node_name(node)));
                }
                _ => retries.wait().await,
            }
        }
    }
}

fn api_request(&PlannedOperation { id, key, ref kind, .. }: &PlannedOperation) -> ApiRequest {
    let to_entity = |kind, command, body| {
        ApiRequest::post(format!("/v1/entities/{kind}/{key}/{command}"), body)
    };
    match *kind {
        OperationKind::Add { n, .. } => ApiRequest {
            idempotency_key: Some(id),
            ..to_entity("counter", "add", json!({ "n": n }))
        },
        OperationKind::Get => to_entity("counter", "get", json!({})),
        OperationKind::Play { spin_ms } => to_entity("room", "play", json!({ "spin_ms": spin_ms })),
        OperationKind::Run { sleep_ms, spin_ms } => {
            ApiRequest::post(RUN_JOB.into(), json!({ "sleep_ms": sleep_ms, "spin_ms": spin_ms }))
        }
        OperationKind::Custom { .. } => unreachable!("the other workloads make their own requests"),
    }
}

fn answer(kind: &OperationKind, reply: &Reply) -> CallOutcome {
    match reply {
        Ok((StatusCode::OK, body)) if kind.is_for_counter() => {
            let reply: Value = serde_json::from_slice(body).unwrap_or_default();
            reply["value"].as_u64().map_or(CallOutcome::Unknown, CallOutcome::Value)
        }
        Ok((status, _)) if status.is_success() => CallOutcome::Done,
        // A miss of the cache.
        Ok((StatusCode::NOT_FOUND, _)) if matches!(kind, OperationKind::Custom { .. }) => {
            CallOutcome::Done
        }
        Ok((StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE, _))
        | Err(HttpError::Unreachable(_) | HttpError::Handshake { .. }) => CallOutcome::Refused,
        Ok(_) | Err(_) => CallOutcome::Unknown,
    }
}
