//! The routes, on the sample application.

use axum::{body::Body, http::Request};
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};

use super::*;

/// `line` is a method, a path below `/v1`, and perhaps an idempotency key.
fn ask(cluster: &mut Cluster, line: &str, body: &str) -> (u16, Value) {
    let words: Vec<_> = line.split(' ').collect();
    let request = Request::builder().method(words[0]).uri(format!("/v1{}", words[1]));
    let request = words[2..].iter().fold(request, |it, key| it.header("idempotency-key", *key));
    let request = request.body(Body::from(body.to_owned())).unwrap();
    cluster.on(1, async move |node| {
        let answer =
            TowerToHyperService::new(crate::http::router(node)).call(request).await.unwrap();
        let status = answer.status().as_u16();
        let body = answer.into_body().collect().await.unwrap().to_bytes();
        (status, serde_json::from_slice(&body).unwrap_or_default())
    })
}

fn ended(cluster: &mut Cluster, path: &str) -> Value {
    let (_, state) = ask(cluster, &format!("GET /workflows/{path}?wait=20s"), "");
    json!([state["status"], state["result"], state["error"]])
}

#[test]
fn orders_and_approvals_are_started_signalled_awaited_and_stopped() {
    let cluster = &mut site(|node, _| crate::demo::describe(node)).0;
    for (line, body, status) in [
        ("POST /workflows/order/good", "", 201),
        ("POST /workflows/order/a%2Fb first", r#"{"fail_at": "fulfil"}"#, 201),
        ("POST /workflows/order/a%2Fb first", r#"{"fail_at": "fulfil"}"#, 201),
        ("POST /workflows/order/slow", r#"{"step_ms": 2000}"#, 201),
        ("POST /workflows/order/slow/cancel", "", 202),
        ("POST /workflows/approval/yes", r#"{"timeout_ms": 60000}"#, 201),
        ("POST /workflows/approval/yes/signals/decision k", r#"{"ok": 1.5}"#, 202),
        ("POST /workflows/approval/yes/signals/decision k", r#"{"ok": 1.5}"#, 202),
        ("POST /workflows/approval/late", r#"{"timeout_ms": 7000}"#, 201),
        (
            "POST /workflows/approval/both/signal-with-start/decision",
            r#"{"signal": 7, "input": {"timeout_ms": 9}}"#,
            201,
        ),
        ("POST /workflows/approval/never", r#"{"timeout_ms": 18446744073709551615}"#, 201),
    ] {
        assert_eq!(ask(cluster, line, body).0, status, "{line}");
    }
    assert_eq!(ask(cluster, "GET /workflows/approval/never?wait=100ms", "").1["status"], "running");
    assert_eq!(
        ask(cluster, "POST /workflows/approval/never/terminate", r#"{"reason": "no"}"#).0,
        202
    );
    for (path, end) in [
        ("approval/late", json!(["completed", "escalated", null])),
        ("approval/yes", json!(["completed", {"ok": 1.5}, null])),
        ("approval/both", json!(["completed", 7, null])),
        ("approval/never", json!(["cancelled", null, "it was terminated: no"])),
        ("order/good", json!(["completed", "fulfilled", null])),
        ("order/a%2Fb", json!(["failed", null, "fulfil failed, as asked"])),
        ("order/slow", json!(["cancelled", null, "it was cancelled"])),
    ] {
        assert_eq!(ended(cluster, path), end, "{path}");
    }
    let (_, history) = ask(cluster, "GET /workflows/order/a%2Fb/history", "");
    let done = history.as_array().unwrap().iter().filter(|it| it["event"] == "activity_completed");
    let names = ["reserve", "charge", "cancel_fulfilment", "refund", "release"];
    assert_eq!(Vec::from_iter(done.map(|it| it["name"].clone())), names);
    let (_, page) = ask(cluster, "GET /workflows?type=order&status=failed", "");
    assert_eq!((&page["workflows"][0]["id"], &page["next"]), (&json!("a/b"), &Value::Null));

    let large = json!("x".repeat(300_000)).to_string();
    let long = format!("GET /workflows/order/{}", "x".repeat(513));
    let no_activity = format!("POST /activities/{}/complete", "f".repeat(64));
    for (line, body, status, code) in [
        ("POST /workflows/order/good", "", 409, "already_started"),
        ("POST /workflows/order/a%2Fb first", "{}", 422, "key_reused"),
        ("POST /workflows/order/x", "{", 400, "bad_json"),
        ("POST /workflows/order/x", r#"{"fail_at": "never"}"#, 422, "bad_message"),
        ("POST /workflows/approval/x", "", 422, "bad_message"),
        ("POST /workflows/nothing/x", "", 404, "unknown_name"),
        ("GET /workflows/order/x", "", 404, "no_workflow"),
        (&long, "", 400, "bad_key"),
        ("GET /workflows/order/good?wait=soon", "", 400, "bad_query"),
        ("GET /workflows/order/good?wait=1h", "", 400, "bad_query"),
        ("GET /workflows?status=asleep", "", 400, "bad_query"),
        ("GET /workflows?type=nothing", "", 404, "unknown_name"),
        ("POST /workflows/approval/yes/signals/decision", "1", 409, "ended"),
        ("POST /workflows/approval/yes/signals/decisoin", "1", 404, "unknown_name"),
        ("POST /workflows/approval/yes/signals/decision", &large, 413, "too_large"),
        ("GET /workflows/approval/yes/queries/any", "", 404, "unknown_name"),
        ("POST /workflows/order/good/cancel", "", 409, "ended"),
        ("POST /activities/7/complete", "", 400, "bad_path"),
        (&no_activity, "", 404, "no_activity"),
    ] {
        let (answer, problem) = ask(cluster, line, body);
        assert_eq!((answer, &problem["code"]), (status, &json!(code)), "{line}: {problem}");
    }
}

#[test]
fn a_webhook_ends_an_activity_and_an_operator_queries_and_dismisses() {
    let (mut cluster, log) = running(async |ctx, _| {
        ctx.on_query(Query::new("twice"), |number: f64| number * 2.0);
        ctx.saga(async |saga| {
            saga.compensate(ACT, &chore("undo", Chore::FailForGood))?;
            let first = ctx.activity(ACT, &chore("a", Chore::Defer)).await?;
            ctx.activity(ACT, &chore(&first, Chore::Defer)).await
        })
        .await
    });
    let cluster = &mut cluster;
    assert_eq!(ask(cluster, "POST /workflows/flow/1/queries/twice", "2"), (200, json!(4.0)));
    assert_eq!(ask(cluster, "POST /workflows/flow/1/queries/twice", "[]").0, 422);
    cluster.await_story(&log, "-a");
    let route = |at: usize, verb| format!("POST /activities/{}/{verb}", log.runs()[at].token);
    assert_eq!(ask(cluster, &route(0, "heartbeat"), "1"), (200, json!({"cancelled": false})));
    assert_eq!(ask(cluster, &route(0, "complete"), "7").0, 422);
    let statuses = ["complete k", "complete k", "complete"]
        .map(|it| ask(cluster, &route(0, it), r#""paid""#).0);
    assert_eq!(statuses, [202, 202, 404]);
    cluster.await_story(&log, "-paid");
    assert_eq!(ask(cluster, &route(1, "fail"), r#"{"error": "declined"}"#).0, 202);
    assert_eq!(ended(cluster, "flow/1"), json!(["failed", null, "declined"]));
    assert_eq!(ask(cluster, "GET /workflows/flow/1", "").1["activities"][0]["state"], "failed");
    assert_eq!(
        ask(cluster, "DELETE /workflows/flow/1/compensations", "").1,
        json!({"compensations": 1})
    );
    assert_eq!(ask(cluster, "POST /workflows/flow/1/retry", "").1, json!({"compensations": 0}));
}
