//! The sample workflows on real processes, and `greenroom workflow`.

use std::process::Output;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Client, Cluster, Node, until};

const FEW_SHARDS: [(&str, &str); 1] = [("GREENROOM_CLUSTER_SHARDS", "12")];

/// Asks until the answer is no passing failure.
fn insist(client: &mut Client, head: &str, body: &str, status: u16) -> Value {
    until(|| {
        let answer = client.ask(head, body);
        assert!([status, 503, 504].contains(&answer.status), "{head}: {}", answer.text());
        let json = serde_json::from_slice(&answer.body).unwrap_or_default();
        (answer.status == status).then_some(json).ok_or(answer.text())
    })
}

#[test]
fn three_hundred_orders_end_rightly_while_each_node_in_turn_is_killed() {
    let mut cluster = Cluster::start(3, &FEW_SHARDS);
    let fails_at = |order: usize| ["reserve", "charge", "fulfil"].get(order % 9).copied();
    for victim in 0..3 {
        let mut client = cluster.nodes[(victim + 1) % 3].client();
        for order in victim * 100..(victim + 1) * 100 {
            let head = format!("POST /v1/workflows/order/{order}\nIdempotency-Key: {order}");
            let input = json!({"fail_at": fails_at(order), "step_ms": 400});
            insist(&mut client, &head, &input.to_string(), 201);
        }
        cluster.nodes[victim].process().end_with(Signal::KILL);
        // The others go on without it.
        let last = format!("GET /v1/workflows/order/{}?wait=5s", victim * 100 + 99);
        until(|| {
            Some(insist(&mut client, &last, "", 200))
                .filter(|it| it["status"] != "running")
                .ok_or(last.clone())
        });
        cluster.nodes[victim].start(&FEW_SHARDS);
        cluster.settle();
    }

    let mut client = cluster.nodes[0].client();
    for order in 0..300 {
        let path = format!("GET /v1/workflows/order/{order}");
        let state = until(|| {
            let state = insist(&mut client, &format!("{path}?wait=5s"), "", 200);
            if state["status"] == "running" { Err(state.to_string()) } else { Ok(state) }
        });
        let (status, expected) = match fails_at(order) {
            None => ("completed", &["reserve", "charge", "fulfil"][..]),
            Some("reserve") => ("failed", &["release"][..]),
            Some("charge") => ("failed", &["reserve", "refund", "release"][..]),
            Some(_) => {
                ("failed", &["reserve", "charge", "cancel_fulfilment", "refund", "release"][..])
            }
        };
        let history = insist(&mut client, &format!("{path}/history"), "", 200);
        let done =
            history.as_array().unwrap().iter().filter(|it| it["event"] == "activity_completed");
        let done: Vec<_> = done.map(|it| it["name"].as_str().unwrap()).collect();
        assert_eq!(
            (state["status"].as_str(), &done[..]),
            (Some(status), expected),
            "order {order}"
        );
    }
}

/// Runs `greenroom workflow` with these words, and gives its standard output and standard error.
#[track_caller]
fn workflow(node: &Node, words: &str, code: i32) -> (String, String) {
    let words: Vec<_> = ["workflow"].into_iter().chain(words.split(' ')).collect();
    let Output { status, stdout, stderr } = node.command(&words).output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(status.code(), Some(code), "{words:?}: {stdout}{stderr}");
    (stdout, stderr)
}

#[test]
fn the_command_starts_signals_awaits_lists_and_stops_workflows() {
    let cluster = Cluster::start(1, &FEW_SHARDS);
    let node = &cluster.nodes[0];
    let out = |words| workflow(node, words, 0).0;
    let err = |words, code| workflow(node, words, code).1;
    assert_eq!(out("start order a/1 --wait"), "\"fulfilled\"\n");
    assert!(err("start order a/1", 1).contains("already_started"));
    assert!(
        err(r#"start order 2 {"fail_at":"charge"} --wait"#, 1).contains("charge failed, as asked")
    );
    assert!(err(r#"start order 3 {"fail":1}"#, 2).contains("unknown field"));
    assert!(
        out("history order 2")
            .lines()
            .any(|it| it.contains("activity_completed") && it.contains("refund"))
    );
    let export = greenroom::workflow::History::from_json(&out("history order 2 --json")).unwrap();
    assert_eq!(export.events().len(), 10);

    for start in
        [r#"start approval 1 {"timeout_ms":600000}"#, r#"start approval 2 {"timeout_ms":600000}"#]
    {
        assert_eq!(out(start), "");
    }
    assert!(out("show approval 1").starts_with("approval \"1\": running\n"));
    assert!(err("wait approval 1 --within 50ms", 1).contains("still running"));
    assert!(err("query approval 1 state", 1).contains("no query"));
    out("cancel approval 1");
    out("terminate approval 2 --reason stale");
    assert!(err("wait approval 2", 1).contains("terminated: stale"));
    out(r#"signal approval 3 decision "yes" --or-start {"timeout_ms":600000}"#);
    assert_eq!(out("wait approval 3"), "\"yes\"\n");
    assert!(err("signal approval 4 decision", 1).contains("no_workflow"));
    assert_eq!(out("retry order 2"), "failed compensations retried: 0\n");

    assert_eq!(out("list --since 1h").lines().count(), 1 + 5);
    let cancelled: Value =
        serde_json::from_str(&out("list --type approval --status cancelled --json")).unwrap();
    assert_eq!(cancelled.as_array().unwrap().len(), 2);
    assert!(workflow(node, "list --limit 2", 0).1.contains("there may be more"));
}

#[test]
fn a_closed_pipe_does_not_make_a_failed_workflow_look_completed() {
    let cluster = Cluster::start(1, &FEW_SHARDS);
    let node = &cluster.nodes[0];
    workflow(node, r#"start order 1 {"fail_at":"reserve"}"#, 0);
    let mut wait = node.command(&["workflow", "wait", "order", "1", "--json"]);
    let output = wait.stdout(std::io::pipe().unwrap().1).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("reserve failed"), "{output:?}");
}

#[test]
fn a_signal_that_starts_its_workflow_is_recorded_as_it_was_written() {
    let cluster = Cluster::start(1, &FEW_SHARDS);
    let node = &cluster.nodes[0];
    let large = u128::MAX.to_string();
    let signal = |id, input| format!("signal approval {id} decision {large} --or-start {input}");
    workflow(node, &signal(1, r#"{"timeout_ms":600000}"#), 0);
    workflow(node, "wait approval 1", 0);
    let (history, _) = workflow(node, "history approval 1 --json", 0);
    // `raw` is in hex, where the digit 7 is 37.
    let raw: String = large.chars().flat_map(|digit| ['3', digit]).collect();
    assert!(history.contains(&raw), "{history}");

    let (_, refusal) = workflow(node, &signal(2, r#"{"timeout_ms":1,"timeout_ms":2}"#), 2);
    assert!(refusal.contains("duplicate field"), "{refusal}");
}
