//! The clients: they make a plan's operations through the HTTP API, and record every attempt.

use std::{sync::Arc, time::Duration};

use axum::http::{Method, StatusCode};
use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::{
    api::{Api, Reply},
    parts::{self, Tally},
};
use crate::sim::{
    history::{Answer, Call},
    plan::{Operation, Request, node_name},
};

/// Twice a failover, in leases. Then a client gives up on a node, and tries the next.
const ATTEMPT_LEASES: u32 = 2;

/// The pause before a retry doubles between these, so that an outage does not multiply the load.
const PAUSE_MIN: Duration = Duration::from_millis(10);
pub(super) const PAUSE_MAX: Duration = Duration::from_millis(500);

pub(super) struct Clients {
    pub(super) api: Api,
    /// The moment from which the run's times count.
    pub(super) start: Instant,
    pub(super) lease: Duration,
    pub(super) ask_timeout: Duration,
    /// The nodes that have a process.
    pub(super) running: Mutex<Vec<usize>>,
    pub(super) calls: Mutex<Vec<Call>>,
    pub(super) cache_reads: Mutex<Tally>,
    pub(super) orders: Mutex<Tally>,
}

impl Clients {
    /// Begins each operation on time, and returns when all have ended.
    pub(super) async fn play(self: Arc<Self>, operations: Vec<Operation>) {
        let mut open = JoinSet::new();
        for operation in operations {
            sleep_until(self.start + operation.at).await;
            let clients = self.clone();
            open.spawn(async move { clients.operate(&operation).await });
            while let Some(ended) = open.try_join_next() {
                ended.expect("a client does not panic");
            }
        }
        open.join_all().await;
    }

    pub(super) async fn operate(&self, operation: &Operation) {
        let (mut answers_due, is_retried) = match operation.request {
            Request::Add { repeat, .. } => (1 + usize::from(repeat), true),
            Request::Get => (1, true),
            Request::Play { .. } | Request::Run { .. } => (1, false),
            Request::Custom { ref workload, seed } => {
                return match &**workload {
                    parts::CACHE => self.use_cache(operation, Rng::with_seed(seed)).await,
                    parts::SAGAS => self.order(operation, Rng::with_seed(seed)).await,
                    _ => unreachable!("the others were taken out of the plan"),
                };
            }
        };
        let mut via = operation.via;
        let mut pause = PAUSE_MIN;
        while answers_due > 0 {
            if self.attempt(operation, self.pick(via)).await || !is_retried {
                answers_due -= 1;
            } else {
                sleep(pause).await;
                pause = PAUSE_MAX.min(pause * 2);
            }
            via += 1;
        }
    }

    /// Makes a call through one node, until that answers.
    pub(super) async fn insist(&self, id: u64, (key, request): (usize, Request), node: usize) {
        let call = Operation { id, at: Duration::ZERO, via: node, key, request };
        while !self.attempt(&call, node).await {
            sleep(PAUSE_MIN * 5).await;
        }
    }

    /// Asks for the drain until some node has accepted it.
    pub(super) async fn drain(&self, node: usize) -> Result<(), String> {
        let path = format!("/v1/nodes/{}/drain?allow_fewer_replicas=true", node_name(node));
        for via in 0.. {
            let call = (&*path, String::new());
            match self.api.post(self.pick(via), call, None, self.ask_timeout).await {
                Reply::Got(StatusCode::ACCEPTED, _) => break,
                Reply::Got(StatusCode::CONFLICT, body) => {
                    let problem: Value = serde_json::from_slice(&body).unwrap_or_default();
                    if problem["code"] == "already_removed" {
                        break;
                    }
                    return Err(format!("a drain was refused: {}", problem["detail"]));
                }
                _ => sleep(PAUSE_MAX).await,
            }
        }
        Ok(())
    }

    /// Makes a worker of the node panic, as soon as the node can be reached.
    pub(super) async fn panic(&self, node: usize) -> Result<(), String> {
        loop {
            let call = ("/v1/pools/jobs/run", json!({ "panic": true }).to_string());
            match self.api.post(node, call, None, self.ask_timeout).await {
                Reply::Got(StatusCode::INTERNAL_SERVER_ERROR, _) => return Ok(()),
                Reply::Got(status, _) if status.is_success() => {
                    return Err(format!("a worker of {} would not panic", node_name(node)));
                }
                _ => sleep(PAUSE_MAX).await,
            }
        }
    }

    /// One attempt, for an operation that makes its own requests.
    pub(super) async fn call(
        &self,
        operation: &Operation,
        via: usize,
        call: (Method, &str, String),
    ) -> Reply {
        let via = self.pick(via);
        let began = self.start.elapsed();
        let key = (call.0 == Method::POST).then_some(operation.id);
        let reply = self.api.request(via, call, key, self.ask_timeout + self.lease).await;
        self.record(operation, via, began, &reply);
        reply
    }

    /// While no node runs, a call goes to the first one's closed port.
    fn pick(&self, via: usize) -> usize {
        let running = self.running.lock();
        via.checked_rem(running.len()).map_or(0, |at| running[at])
    }

    async fn attempt(&self, operation: &Operation, via: usize) -> bool {
        let &Operation { id, key, ref request, .. } = operation;
        let retried = self.lease * ATTEMPT_LEASES;
        let once = self.ask_timeout + self.lease;
        let (path, body, limit) = match *request {
            Request::Add { n, .. } => {
                (format!("/v1/entities/counter/{key}/add"), json!({ "n": n }), retried)
            }
            Request::Get => (format!("/v1/entities/counter/{key}/get"), json!({}), retried),
            Request::Play { spin_ms } => {
                (format!("/v1/entities/room/{key}/play"), json!({ "spin_ms": spin_ms }), once)
            }
            Request::Run { sleep_ms, spin_ms } => {
                let job = json!({ "sleep_ms": sleep_ms, "spin_ms": spin_ms });
                ("/v1/pools/jobs/run".into(), job, once)
            }
            Request::Custom { .. } => unreachable!("they make their own requests"),
        };
        let idempotency_key = matches!(request, Request::Add { .. }).then_some(id);
        let began = self.start.elapsed();
        let reply = self.api.post(via, (&path, body.to_string()), idempotency_key, limit).await;
        self.record(operation, via, began, &reply)
    }

    /// Returns whether the attempt succeeded.
    fn record(&self, operation: &Operation, via: usize, began: Duration, reply: &Reply) -> bool {
        let &Operation { id, key, ref request, .. } = operation;
        let ended = self.start.elapsed();
        let answer = answer(request, reply);
        let request = request.clone();
        self.calls.lock().push(Call { operation: id, via, key, request, began, ended, answer });
        answer.is_success()
    }
}

fn answer(request: &Request, reply: &Reply) -> Answer {
    match (reply, request) {
        (Reply::Got(StatusCode::OK, body), Request::Add { .. } | Request::Get) => {
            let reply: Value = serde_json::from_slice(body).unwrap_or_default();
            reply["value"].as_u64().map_or(Answer::Unknown, Answer::Value)
        }
        (Reply::Got(status, _), _) if status.is_success() => Answer::Done,
        // A miss of the cache.
        (Reply::Got(StatusCode::NOT_FOUND, _), Request::Custom { .. }) => Answer::Done,
        (Reply::Got(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE, _), _)
        | (Reply::NotSent, _) => Answer::Refused,
        (Reply::Got(..) | Reply::Missing, _) => Answer::Unknown,
    }
}
