//! The operator's routes.

use axum::{body::Body, http::Request};
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};

use super::*;

/// `line` is a method and a path below `/v1/queues`.
fn ask(cluster: &mut Cluster, line: &str, body: &'static str) -> (u16, Value) {
    let (method, path) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(format!("/v1/queues{path}"));
    cluster.on(1, async move |node| {
        let api = TowerToHyperService::new(crate::http::router(node));
        let answer = api.call(request.body(Body::from(body)).unwrap()).await.unwrap();
        let status = answer.status().as_u16();
        let body = answer.into_body().collect().await.unwrap().to_bytes();
        (status, serde_json::from_slice(&body).unwrap_or_default())
    })
}

#[test]
fn an_operator_reads_the_load_and_the_dead_letters_and_acts_on_them() {
    let (mut cluster, log) = working(1, |spec| spec);
    let ids = Vec::from_iter(cluster.enqueue_many(4, Chore::FailForGood));
    cluster.work_off();
    let cluster = &mut cluster;
    let (_, page) = ask(cluster, &format!("GET /chores/dead?after={}&limit=2", ids[0]), "");
    assert_eq!((page.as_array().unwrap().len(), &page[0]["id"]), (2, &json!(ids[1])));
    assert_eq!((&page[0]["job"], &page[0]["error"]), (&json!("FailForGood"), &json!("no hope")));

    log.is_cured.store(true, Relaxed);
    assert_eq!(ask(cluster, "PATCH /chores", r#"{"paused": true, "capacity": 60}"#).0, 204);
    assert_eq!(ask(cluster, &format!("POST /chores/dead/{}/retry", ids[0]), "").0, 204);
    assert_eq!(ask(cluster, &format!("DELETE /chores/dead/{}", ids[1]), "").0, 204);
    assert_eq!(ask(cluster, "POST /chores/dead/retry", ""), (200, json!({"jobs": 2})));
    assert_eq!(ask(cluster, "DELETE /chores/dead", ""), (200, json!({"jobs": 0})));
    let (_, all) = ask(cluster, "GET ", "");
    let fields = ["name", "ready", "dead", "capacity", "paused"].map(|field| &all[0][field]);
    assert_eq!(json!(fields), json!(["chores", 3, 0, 60, true]));
    assert_eq!(ask(cluster, "PATCH /chores", r#"{"paused": false, "capacity": null}"#).0, 204);
    cluster.work_off();
    let (_, one) = ask(cluster, "GET /chores", "");
    assert_eq!((&one["finished"], &one["capacity"]), (&json!(3), &json!(1_000_002)));

    for (line, body, status, code) in [
        ("GET /nothing", "", 404, "unknown_name"),
        ("GET /chores/dead?limit=0", "", 400, "bad_query"),
        ("GET /chores/dead?after=7", "", 400, "bad_query"),
        ("POST /chores/dead/7/retry", "", 400, "bad_path"),
        (&format!("POST /chores/dead/{}/retry", ids[0]), "", 404, "no_dead_letter"),
        (&format!("DELETE /chores/dead/{}", "f".repeat(32)), "", 404, "no_dead_letter"),
        ("PATCH /chores", "{", 400, "bad_json"),
        ("PATCH /chores", r#"{"pause": true}"#, 422, "bad_message"),
        ("PATCH /chores", r#"{"capacity": 0}"#, 422, "bad_setting"),
    ] {
        let (answer, problem) = ask(cluster, line, body);
        assert_eq!((answer, &problem["code"]), (status, &json!(code)), "{line}");
    }
}
