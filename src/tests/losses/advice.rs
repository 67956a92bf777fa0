//! What the HTTP API says of repeating a request.

use serde_json::Value;

use super::*;
use crate::{
    entity::{Command, Durable, Effects, State},
    pool::PoolSpec,
};

const TALLY: &str = "POST /v1/entities/tally/k/misbehave";
const POOL: &str = "POST /v1/pools/tallies/misbehave";
const SUM: &str = "POST /v1/entities/sum/k/add";
const BRIEF: &str = r#"{"Sleep": {"secs": 0, "nanos": 0}}"#;
const TOO_LONG: &str = r#"{"Sleep": {"secs": 6, "nanos": 0}}"#;

#[derive(Default, Serialize, Deserialize)]
struct Sum(u64);

impl State for Sum {}

impl Command<Add> for Sum {
    fn handle(&mut self, Add(number): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += number;
        self.0
    }
}

fn start(seed: u64) -> Cluster {
    let witness = Witness::default();
    let application = application(&witness, |config| config.actors.ask_timeout = secs(1));
    let mut cluster = Cluster::new(seed, 2, move |config| {
        application(config).entity(Durable::<Sum>::named("sum").command::<Add>("add"))
    });
    cluster.on(0, async move |node| {
        let spec = PoolSpec::new("tallies", move || Tally::new("worker", &name(0), &witness));
        node.pools().spawn(spec).await.unwrap();
    });
    cluster
}

/// The `retry` of a request whose outcome is unknown, and whether its text advises the same key.
fn advice(answer: axum::http::Response<String>) -> (String, bool) {
    assert_eq!(answer.status(), 504, "{answer:?}");
    let problem: Value = serde_json::from_str(answer.body()).unwrap();
    let advises_key =
        problem["detail"].as_str().unwrap().contains("under the same Idempotency-Key");
    (problem["retry"].as_str().unwrap_or("no advice").into(), advises_key)
}

#[test]
fn a_timeout_advises_the_same_key_only_where_that_makes_a_repeat_safe() {
    let mut cluster = start(1);
    let if_harmless = ("if_harmless".to_owned(), false);
    assert_eq!(advice(cluster.request(0, TALLY, Some("1"), TOO_LONG)), if_harmless);
    assert_eq!(advice(cluster.request(0, POOL, Some("1"), TOO_LONG)), if_harmless);

    (0..2).for_each(|node| cluster.disk(node).set_sync_latency(millis(1500)));
    assert_eq!(advice(cluster.request(0, SUM, Some("1"), "5")), ("same_key".to_owned(), true));
    assert_eq!(advice(cluster.request(0, SUM, None, "1")), if_harmless);
    (0..2).for_each(|node| cluster.disk(node).set_sync_latency(millis(1)));
    cluster.run_for(secs(10));
    assert_eq!(cluster.request(0, SUM, Some("1"), "5").body(), "5");

    let other = 1 - cluster.leader_of("k");
    cluster.request(other, "PUT /v1/cache/k", None, "first");
    cluster.pause(1 - other);
    assert_eq!(advice(cluster.request(other, "PUT /v1/cache/k", Some("1"), "next")), if_harmless);
}

#[test]
fn a_write_whose_idempotency_key_has_no_effect_says_so() {
    let mut cluster = start(2);
    for (line, key, body, is_ignored) in [
        (TALLY, Some("1"), BRIEF, true),
        (POOL, Some("1"), BRIEF, true),
        ("PUT /v1/cache/k", Some("1"), "value", true),
        ("GET /v1/cache/k", Some("1"), "", false),
        ("DELETE /v1/cache/k", Some("1"), "", true),
        (TALLY, None, BRIEF, false),
        (SUM, Some("1"), "5", false),
    ] {
        let answer = cluster.request(0, line, key, body);
        assert!(answer.status().is_success(), "{line}: {answer:?}");
        assert_eq!(answer.headers().contains_key("idempotency-key-ignored"), is_ignored, "{line}");
    }
}
