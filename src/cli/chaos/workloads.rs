//! Plays a plan's operations on real processes. Those of the cache and of workflows are simpler
//! than in the simulator, since they are made and checked over HTTP.

use std::sync::Arc;

use axum::http::{Method, StatusCode};
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{api::ApiRequest, clients::Clients};
use crate::{
    actor::Backoff,
    demo::SHORT_RETENTION,
    sim::{
        client::Client,
        plan::{OperationKind, PlannedOperation},
    },
};

pub(super) const CACHE: &str = "cache_tiers";
pub(super) const SAGAS: &str = "sagas";

/// The sample application's saga that is forgotten soon, so that a long run's data levels off.
pub(super) const ORDERS: &str = "/v1/workflows/short_order";

const VALUE_BYTES: usize = 1024;

impl Clients {
    /// Begins each operation on time, and returns when all have ended.
    pub(super) async fn play(self: Arc<Self>, operations: Vec<PlannedOperation>) {
        let mut open = JoinSet::new();
        for operation in operations {
            sleep_until(self.start + operation.at).await;
            open.spawn(self.clone().operate(operation));
            while let Some(ended) = open.try_join_next() {
                ended.expect("a client does not panic");
            }
        }
        open.join_all().await;
    }

    async fn operate(self: Arc<Self>, operation: PlannedOperation) {
        // Its delays grow long enough that an outage does not multiply the load.
        let client = Client::new(operation, Backoff::PEER);
        match client.operation.kind {
            OperationKind::Custom { ref workload, seed } => match &**workload {
                CACHE => self.use_cache(client, Rng::with_seed(seed)).await,
                SAGAS => self.order(client, Rng::with_seed(seed)).await,
                _ => unreachable!("the others were taken out of the plan"),
            },
            _ => self.complete(client).await,
        }
    }

    /// One write, delete or read, which is not retried.
    async fn use_cache(&self, client: Client, mut rng: Rng) {
        let PlannedOperation { id, key, .. } = client.operation;
        let (method, query, body) = match rng.u8(..10) {
            0 => (Method::DELETE, "", String::new()),
            1..4 => (Method::PUT, "?ttl=30s", value(key, id)),
            4..7 => (Method::GET, "?near=true", String::new()),
            _ => (Method::GET, "", String::new()),
        };
        let path = format!("/v1/cache/{key}{query}");
        let request = ApiRequest { method, path, body, idempotency_key: None };
        if let (_, Ok((StatusCode::OK, read))) = self.attempt(&client, request).await {
            self.cache_reads.lock().note(judge_value(key, &read));
        }
    }

    /// Starts an order, one in four of which must fail, and follows it to its end.
    async fn order(&self, mut client: Client, mut rng: Rng) {
        let id = client.operation.id;
        let fail_at = rng.choice(["reserve", "charge", "fulfil"]).filter(|_| rng.u8(..4) == 0);
        let input = json!({ "fail_at": fail_at, "step_ms": rng.u32(..20) }).to_string();
        let path = format!("{ORDERS}/{id}");
        let began = Instant::now();
        let mut retries = Backoff::PEER.retries(id);
        let mut is_started = false;
        loop {
            let request = match is_started {
                false => ApiRequest {
                    idempotency_key: Some(id),
                    ..ApiRequest::post(path.clone(), &input)
                },
                true => ApiRequest::get(format!("{path}?wait=2s")),
            };
            let (_, reply) = self.attempt(&client, request).await;
            client.operation.via += 1;
            let end = match reply {
                // A conflict is with its own earlier attempt, whose key has expired.
                Ok((StatusCode::CREATED | StatusCode::CONFLICT, _)) => {
                    is_started = true;
                    continue;
                }
                Ok((StatusCode::OK, body)) => {
                    let description: Value = serde_json::from_slice(&body).unwrap_or_default();
                    description["status"].as_str().unwrap_or("unreadable").to_owned()
                }
                // It may have ended and been forgotten during an outage.
                Ok((StatusCode::NOT_FOUND, _)) if began.elapsed() >= SHORT_RETENTION => break,
                Ok((StatusCode::NOT_FOUND, _)) => "lost".into(),
                _ => {
                    retries.wait().await;
                    continue;
                }
            };
            if end != "running" {
                return self.orders.lock().note(judge_end(id, fail_at, &end));
            }
        }
    }
}

fn value(key: usize, write: u64) -> String {
    format!("{key} {write} ").chars().cycle().take(VALUE_BYTES).collect()
}

/// A crash may undo a write, so any of the key's values will do.
fn judge_value(key: usize, read: &[u8]) -> Result<(), String> {
    let text = String::from_utf8_lossy(read);
    match text.split(' ').nth(1).and_then(|write| write.parse().ok()) {
        Some(write) if text == value(key, write) => Ok(()),
        _ => Err(format!("the key {key} gave {} bytes that were not written to it", read.len())),
    }
}

fn judge_end(id: u64, fail_at: Option<&str>, end: &str) -> Result<(), String> {
    let due = if fail_at.is_some() { "failed" } else { "completed" };
    if end == due { Ok(()) } else { Err(format!("the order {id} is {end}, not {due}")) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::check::Findings;

    #[test]
    fn one_wrong_answer_fails_its_check_and_so_does_none_at_all() {
        assert!(Findings::default().verdict("answers").is_err());
        for wrong in [
            judge_value(7, value(8, 1).as_bytes()),
            judge_value(7, &value(7, 1).as_bytes()[..100]),
            judge_end(1, None, "failed"),
            judge_end(1, None, "lost"),
            judge_end(1, Some("charge"), "completed"),
        ] {
            let mut tally = Findings::default();
            tally.note(judge_value(7, value(7, 1).as_bytes()));
            tally.note(judge_end(1, Some("charge"), "failed"));
            assert_eq!(tally.verdict("answers"), Ok("2 answers".into()));
            tally.note(wrong);
            tally.note(judge_end(2, None, "completed"));
            assert!(tally.verdict("answers").unwrap_err().ends_with("(1 in all)"));
        }
    }
}
