//! What waits for a person shows on every node, and can be repaired there.

use axum::{body::Body, http::Request};
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};

use super::*;
use crate::workflow::{Activity, ActivityError, Workflow, WorkflowError};

const BROKEN: Workflow<(), ()> = Workflow::new("broken");
const REGRETTED: Workflow<(), ()> = Workflow::new("regretted");
const ACT: Activity<(), ()> = Activity::new("act");
const UNDO: Activity<(), ()> = Activity::new("undo");

/// The sample application, a workflow that panics, and one whose compensation fails.
fn three_nodes() -> Cluster {
    Cluster::new(1, 3, |mut config| {
        config.cluster.shards = 6;
        let regretted = REGRETTED.runs(async |ctx, ()| {
            ctx.saga(async |saga| {
                saga.step(ACT, UNDO, &()).await?;
                Err(WorkflowError::new("regret"))
            })
            .await
        });
        crate::demo::describe(Node::builder(config))
            .workflow(BROKEN.runs(async |_, ()| crate::sim::inject_panic()))
            .workflow(regretted)
            .activity(ACT, async |_, ()| Ok(()))
            .activity(UNDO, async |_, ()| Err(ActivityError::fatal("no way back")))
    })
}

impl Cluster {
    /// `line` is a method and a path, and may end in an idempotency key.
    fn request_text(&mut self, node: usize, line: &str, body: Value) -> (u16, String) {
        let words: Vec<_> = line.split(' ').collect();
        let mut request = Request::builder().method(words[0]).uri(words[1]);
        if let Some(key) = words.get(2) {
            request = request.header("idempotency-key", *key);
        }
        let body = if body.is_null() { Body::empty() } else { body.to_string().into() };
        let answer = self.on(node, async move |node| {
            let api = TowerToHyperService::new(crate::http::router(node));
            let answer = api.call(request.body(body).unwrap()).await.unwrap();
            (answer.status().as_u16(), answer.into_body().collect().await.unwrap().to_bytes())
        });
        (answer.0, String::from_utf8_lossy(&answer.1).into())
    }

    fn request_json(&mut self, line: &str, body: Value) -> (u16, Value) {
        let (status, text) = self.request_text(self.running()[0], line, body);
        (status, serde_json::from_str(&text).unwrap_or_default())
    }

    #[track_caller]
    fn call_account(&mut self, path: &str, body: Value) -> Value {
        let (status, reply) = self.request_json(&format!("POST /v1/entities/account/{path}"), body);
        assert_eq!(status, 200, "{path}: {reply}");
        reply
    }

    /// Over the nodes that run.
    fn gauge_sum(&mut self, name: &str) -> f64 {
        let series = format!("greenroom_{name} ");
        let read = |node| {
            let (_, text) = self.request_text(node, "GET /metrics?queues=false", Value::Null);
            let value = text.lines().find_map(|line| line.strip_prefix(&series));
            value.unwrap_or_else(|| panic!("there is no {name}")).parse::<f64>().unwrap()
        };
        (0..3).map(read).sum()
    }

    /// What every node that runs says, in its status and in its health, less the times.
    fn attention(&mut self) -> Vec<String> {
        let timeless = |text: &String| match text.split_once(", waiting for up to ") {
            Some((count, rest)) => count.to_owned() + &rest[rest.find([';', '(']).unwrap()..],
            None => text.replace(" (", "("),
        };
        let mut views = Vec::<Vec<_>>::new();
        for node in self.running() {
            let (_, health) = self.request_text(node, "GET /v1/health", Value::Null);
            let health: crate::cluster::health::Health = serde_json::from_str(&health).unwrap();
            let both = [health.attention, self.status(node).attention];
            views.extend(both.map(|texts| texts.iter().map(timeless).collect()));
        }
        assert!(views.iter().all(|view| *view == views[0]), "{views:#?}");
        views.remove(0)
    }
}

#[test]
fn payments_to_a_jammed_account_show_and_an_operator_repairs_them() {
    let cluster = &mut three_nodes();
    cluster.call_account("shop/jam", json!({"on": true}));
    cluster.call_account("ann/deposit", json!({"amount": 10}));
    for amount in [1, 2, 4] {
        cluster.call_account("ann/pay", json!({"to": "shop", "amount": amount}));
    }
    cluster.run_for(secs(1));
    assert_eq!(cluster.attention(), [""; 0], "a retry may yet deliver them");
    cluster.run_for(secs(30));
    assert_eq!(cluster.attention(), ["parked messages: 3; see `greenroom parked list`"]);
    assert_eq!(cluster.request_json("GET /v1/health", Value::Null).1["verdict"], "healthy");
    let gauges = ["parked_messages", "inbox_messages", "outbox_messages", "inbox_age_seconds"];
    assert_eq!(gauges.map(|name| cluster.gauge_sum(name)), [3.0, 0.0, 0.0, 0.0]);
    assert!((31.0..35.0).contains(&cluster.gauge_sum("parked_age_seconds")));
    assert!(cluster.gauge_sum("parked_bytes") > 0.0);

    let (_, page) = cluster.request_json("GET /v1/parked?limit=2", Value::Null);
    let first = &page["messages"][0];
    let fields = ["to", "from", "message", "body"].map(|field| &first[field]);
    assert_eq!(json!(fields), json!(["account/shop", "account/ann", "deposit", {"amount": 1}]));
    assert!(first["attempts"].as_u64() > Some(1) && page["messages"][1]["attempts"] == 0, "{page}");
    assert!(first["error"].as_str().unwrap().contains("the account is jammed"), "{first}");
    let line = format!("GET /v1/parked?after={}", page["next"].as_str().unwrap());
    let (_, rest) = cluster.request_json(&line, Value::Null);
    assert_eq!((&rest["messages"][0]["body"]["amount"], &rest["next"]), (&json!(4), &Value::Null));

    let [first, second] = [0, 1].map(|at| page["messages"][at]["id"].as_str().unwrap());
    for (line, status, code) in [
        (&*format!("DELETE /v1/parked/{second} once"), 204, Value::Null),
        (&format!("DELETE /v1/parked/{second} once"), 204, Value::Null),
        (&format!("DELETE /v1/parked/{second}"), 404, json!("not_parked")),
        (&format!("POST /v1/parked/{second}/retry"), 404, json!("not_parked")),
        ("POST /v1/parked/nonsense/retry", 404, json!("not_parked")),
        ("GET /v1/parked?after=nonsense", 400, json!("bad_query")),
        ("GET /v1/parked?limit=0", 400, json!("bad_query")),
    ] {
        let (answer, problem) = cluster.request_json(line, Value::Null);
        assert_eq!((answer, &problem["code"]), (status, &code), "{line}");
    }
    cluster.call_account("shop/jam", json!({"on": false}));
    assert_eq!(cluster.request_json(&format!("POST /v1/parked/{first}/retry"), Value::Null).0, 204);
    cluster.run_for(millis(200));
    assert_eq!(cluster.call_account("shop/get", json!({})), json!({"balance": 5}));
    assert_eq!(cluster.attention(), [""; 0]);
    assert_eq!(cluster.gauge_sum("parked_messages") + cluster.gauge_sum("parked_age_seconds"), 0.0);
    assert!(cluster.panics().iter().all(|it| it.contains("the account is jammed")));
}

#[test]
fn blocked_workflows_and_failed_compensations_are_named_until_they_are_dealt_with() {
    let cluster = &mut three_nodes();
    cluster.on(0, async |node| {
        node.workflow(BROKEN, "7").start(&()).await.unwrap();
        node.workflow(REGRETTED, "8").start(&()).await.unwrap();
    });
    cluster.run_for(secs(5));
    let both = [
        r#"blocked workflows: 1("broken/7"); see `greenroom workflow list --status blocked`"#,
        r#"workflows with failed compensations: 1("regretted/8"); see `greenroom workflow list --failed-compensations`"#,
    ];
    assert_eq!(cluster.attention(), both);
    let gauges = ["blocked_workflows", "workflows_with_failed_compensations"];
    assert_eq!(gauges.map(|name| cluster.gauge_sum(name)), [1.0; 2]);
    assert!((4.0..7.0).contains(&cluster.gauge_sum("blocked_workflows_age_seconds")));

    let leader = cluster.leader_of("broken/7");
    cluster.crash(leader);
    cluster.run_for(secs(10));
    assert_eq!(cluster.attention(), both, "the next leader finds them");

    cluster.on(cluster.running()[0], async |node| {
        node.workflow(BROKEN, "7").terminate("no hope").await.unwrap();
        node.workflow(REGRETTED, "8").dismiss_compensations().await.unwrap();
    });
    cluster.run_for(secs(1));
    assert_eq!(cluster.attention(), [""; 0]);
}
