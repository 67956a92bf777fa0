//! The workloads of the cache and of workflows, as a client makes and checks them over HTTP.

use axum::http::{Method, StatusCode};
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    api::Reply,
    load::{Clients, PAUSE_MAX},
};
use crate::{
    demo::SHORT_RETENTION,
    sim::{check::Verdict, plan::Operation},
};

pub(super) const CACHE: &str = "cache_tiers";
pub(super) const SAGAS: &str = "sagas";

/// The sample application's saga that is forgotten soon, so that a long run's data levels off.
pub(super) const ORDERS: &str = "/v1/workflows/short_order";

const VALUE_BYTES: usize = 1024;

/// The answers that a client could judge. Only the first wrong one is kept.
#[derive(Default)]
pub(super) struct Tally {
    right: usize,
    wrong: usize,
    first_wrong: Option<String>,
}

impl Tally {
    fn note(&mut self, finding: Result<(), String>) {
        *if finding.is_ok() { &mut self.right } else { &mut self.wrong } += 1;
        self.first_wrong = self.first_wrong.take().or(finding.err());
    }

    /// `what` is said of the right answers.
    pub(super) fn verdict(&self, what: &str) -> Verdict {
        match (&self.first_wrong, self.right) {
            (Some(first), _) => Err(format!("{first} ({} in all)", self.wrong)),
            (None, 0) => Err(format!("no {what}")),
            (None, right) => Ok(format!("{right} {what}")),
        }
    }
}

impl Clients {
    /// One write, delete or read, which is not retried.
    pub(super) async fn use_cache(&self, operation: &Operation, mut rng: Rng) {
        let key = operation.key;
        let (method, query, body) = match rng.u8(..10) {
            0 => (Method::DELETE, "", String::new()),
            1..4 => (Method::PUT, "?ttl=30s", value(key, operation.id)),
            4..7 => (Method::GET, "?near=true", String::new()),
            _ => (Method::GET, "", String::new()),
        };
        let call = (method, &*format!("/v1/cache/{key}{query}"), body);
        if let Reply::Got(StatusCode::OK, read) = self.call(operation, operation.via, call).await {
            self.cache_reads.lock().note(judge_value(key, &read));
        }
    }

    /// Starts an order, one in four of which must fail, and follows it to its end.
    pub(super) async fn order(&self, operation: &Operation, mut rng: Rng) {
        let fail_at = rng.choice(["reserve", "charge", "fulfil"]).filter(|_| rng.u8(..4) == 0);
        let input = json!({ "fail_at": fail_at, "step_ms": rng.u32(..20) }).to_string();
        let path = format!("{ORDERS}/{}", operation.id);
        let began = Instant::now();
        let wait = format!("{path}?wait=2s");
        let mut is_started = false;
        for via in operation.via.. {
            let call = match is_started {
                false => (Method::POST, &*path, input.clone()),
                true => (Method::GET, &*wait, String::new()),
            };
            let end = match self.call(operation, via, call).await {
                // A conflict is with its own earlier attempt, whose key has expired.
                Reply::Got(StatusCode::CREATED | StatusCode::CONFLICT, _) => {
                    is_started = true;
                    continue;
                }
                Reply::Got(StatusCode::OK, body) => {
                    let description: Value = serde_json::from_slice(&body).unwrap_or_default();
                    description["status"].as_str().unwrap_or("unreadable").to_owned()
                }
                // It may have ended and been forgotten during an outage.
                Reply::Got(StatusCode::NOT_FOUND, _) if began.elapsed() >= SHORT_RETENTION => break,
                Reply::Got(StatusCode::NOT_FOUND, _) => "lost".into(),
                _ => {
                    sleep(PAUSE_MAX).await;
                    continue;
                }
            };
            if end != "running" {
                return self.orders.lock().note(judge_end(operation.id, fail_at, &end));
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

    #[test]
    fn one_wrong_answer_fails_its_check_and_so_does_none_at_all() {
        assert!(Tally::default().verdict("answers").is_err());
        for wrong in [
            judge_value(7, value(8, 1).as_bytes()),
            judge_value(7, &value(7, 1).as_bytes()[..100]),
            judge_end(1, None, "failed"),
            judge_end(1, None, "lost"),
            judge_end(1, Some("charge"), "completed"),
        ] {
            let mut tally = Tally::default();
            tally.note(judge_value(7, value(7, 1).as_bytes()));
            tally.note(judge_end(1, Some("charge"), "failed"));
            assert_eq!(tally.verdict("answers"), Ok("2 answers".into()));
            tally.note(wrong);
            tally.note(judge_end(2, None, "completed"));
            assert!(tally.verdict("answers").unwrap_err().ends_with("(1 in all)"));
        }
    }
}
