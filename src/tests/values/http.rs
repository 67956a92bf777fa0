//! Values are shown as JSON would show them.

use axum::{body::Body, http::Request};
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use super::*;
use crate::{jobs::JobError, workflow::History};

/// `line` is a method, a path below `/v1`, and perhaps an idempotency key.
async fn ask(node: &Node, line: &str, body: &str) -> String {
    let words: Vec<_> = line.split(' ').collect();
    let request = Request::builder().method(words[0]).uri(format!("/v1{}", words[1]));
    let request = words[2..].iter().fold(request, |it, key| it.header("idempotency-key", *key));
    let request = request.body(Body::from(body.to_owned())).unwrap();
    let router = TowerToHyperService::new(crate::http::router(node.clone()));
    let answer = router.call(request).await.unwrap();
    let status = answer.status();
    let body = answer.into_body().collect().await.unwrap().to_bytes();
    let body = String::from_utf8(body.into()).unwrap();
    assert!(status.is_success(), "{line}: {body}");
    body
}

#[test]
fn doubles_that_come_over_http_stay_exact() {
    site().on(0, async |node| {
        let mut rng = fastrand::Rng::with_seed(1);
        let doubles = (0..1000).map(|_| rng.f64() * 100.0).chain([94.95886283158103]);
        let shape = Shape::List(doubles.map(|it| Shape::Double(Double(it))).collect());
        let json = serde_json::to_string(&shape).unwrap();
        ask(&node, "POST /workflows/relay/1", &json).await;
        ask(&node, "POST /workflows/relay/1/signals/go", &json).await;
        assert!(node.workflow(RELAY, "1").result().await.unwrap() == vec![shape; 3]);
        assert!(ask(&node, "GET /workflows/relay/1", "").await.contains(&json));
    });
}

#[test]
fn wide_numbers_and_ids_are_shown_as_json_would_show_them() {
    site().on(0, async |node| {
        let shape = Shape::List(vec![
            Shape::Unsigned(u128::MAX),
            Shape::Signed(i128::MIN),
            Shape::Id(Id(7)),
            Shape::Ip([10, 0, 0, 7].into()),
            Shape::Numbers(1, -1, 0.1),
        ]);
        let json = serde_json::to_string(&shape).unwrap();
        let queue = node.queue("shapes").unwrap();
        let flow = node.workflow(RELAY, "1");
        queue.work(async |_, _| Err(JobError::fatal("no"))).await.unwrap();
        queue.enqueue(&shape).await.unwrap();
        flow.start(&shape).await.unwrap();
        let spaced = serde_json::to_string_pretty(&shape).unwrap();
        ask(&node, "POST /workflows/relay/1/signals/go", &spaced).await;
        sleep(secs(2)).await;

        let state = ask(&node, "GET /workflows/relay/1", "").await;
        assert!(state.contains(&format!(r#""result":[{json},{json},{json}]"#)), "{state}");
        assert_eq!(ask(&node, "POST /workflows/relay/1/queries/mirror", &json).await, json);
        let dead = ask(&node, "GET /queues/shapes/dead", "").await;
        assert!(dead.contains(&format!(r#""job":{json}"#)), "{dead}");
        // The start, the activity's input and result, and the signal.
        let history = ask(&node, "GET /workflows/relay/1/history", "").await;
        assert_eq!(history.matches(&format!(r#""value":{json}"#)).count(), 4, "{history}");
        assert_eq!(RELAY.runs(relay).replay(&History::from_json(&history).unwrap()), Ok(()));
    });
}

#[test]
fn json_with_its_fields_in_another_order_is_the_same_request() {
    site().on(0, async |node| {
        let first = r#"{"ByText":{"a":"Empty","b":{"Text":"é"}}}"#;
        let second = r#"{"ByText": {"b": {"Text": "\u00e9"}, "a": "Empty"}}"#;
        for line in ["POST /workflows/relay/1 start", "POST /workflows/relay/1/signals/go signal"] {
            ask(&node, line, first).await;
            ask(&node, line, second).await;
        }
    });
}
