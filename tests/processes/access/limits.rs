//! Past each limit comes a clear refusal, and the node stays in order.

use serde_json::{Value, json};

use super::{outcome, start};
use crate::harness::{Client, Node, until};

const MIB: usize = 1024 * 1024;

#[track_caller]
fn until_it_gets(client: &mut Client, (head, body): (&str, &[u8]), expected: &str) {
    until(|| {
        let got = outcome(client, head, body);
        (got == expected).then_some(()).ok_or(got)
    });
}

/// Sends `json` and 64 MiB of spaces, all before it reads. A node that cut them off would apply it.
fn send_huge(node: &Node, head: &str, json: &str, is_chunked: bool) -> u16 {
    let mut client = node.client();
    let spaces = vec![b' '; MIB];
    let framing = match is_chunked {
        true => "Transfer-Encoding: chunked".to_owned(),
        false => format!("Connection: close\nContent-Length: {}", json.len() + 64 * MIB),
    };
    client.send(client.compose(&format!("{head}\n{framing}")).as_bytes());
    for part in [json.as_bytes()].into_iter().chain([&spaces[..]; 64]).chain([&[][..]]) {
        match is_chunked {
            true => {
                client.send(&[format!("{:x}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat())
            }
            false => client.send(part),
        }
    }
    client.receive().status
}

#[test]
fn a_huge_body_deep_nesting_and_a_wrong_type_are_refused_with_no_effect() {
    let node = start(&[]);
    let mut client = node.client();
    let waiting = "/v1/workflows/approval/waiting";
    assert_eq!(
        outcome(&mut client, &format!("POST {waiting}"), r#"{"timeout_ms": 600000}"#),
        "201"
    );
    let activity = format!("/v1/activities/{}", "0".repeat(64));
    // A route, a body that it would take, and one of a wrong type if it has a type.
    let routes = [
        ("POST /v1/pools/jobs/run".into(), "{}", Some(r#"{"sleep_ms": "1"}"#)),
        ("POST /v1/entities/counter/1/add".into(), r#"{"n": 1}"#, Some(r#"{"n": "1"}"#)),
        ("POST /v1/entities/room/1/play".into(), "{}", Some("7")),
        ("POST /v1/workflows/order/1".into(), "{}", Some(r#"{"step_ms": []}"#)),
        (
            "POST /v1/workflows/approval/2/signal-with-start/decision".into(),
            r#"{"input": {"timeout_ms": 1}}"#,
            Some(r#"{"input": {"timeout_ms": "1"}}"#),
        ),
        (format!("POST {waiting}/signals/decision"), "1", None),
        (format!("POST {waiting}/queries/any"), "1", None),
        (format!("POST {waiting}/terminate"), "{}", Some(r#"["a reason"]"#)),
        (format!("POST {activity}/complete"), "1", None),
        (format!("POST {activity}/heartbeat"), "1", None),
        (format!("POST {activity}/fail"), r#"{"error": "no"}"#, Some(r#"{"error": 1}"#)),
        ("PATCH /v1/queues/any".into(), "{}", Some(r#"{"paused": "yes"}"#)),
    ];
    let document = client.json("GET /v1/openapi.json", "");
    let operations = document["paths"].as_object().unwrap().values();
    let takes_json = |it: &&Value| it["requestBody"]["content"]["application/json"].is_object();
    let all = operations.flat_map(|item| item.as_object().unwrap().values()).filter(takes_json);
    assert_eq!(all.count() + 1, routes.len(), "each is here, and that of entities twice");

    let open = "[".repeat(100_000);
    let closed = open.clone() + &"]".repeat(100_000);
    let in_a_field = format!(r#"{{"n": 1, "other": {closed}}}"#);
    for (head, good, wrong) in &routes {
        for is_chunked in [false, true] {
            assert_eq!(send_huge(&node, head, good, is_chunked), 413, "{head}");
        }
        for deep in [&open, &closed, &in_a_field] {
            assert_eq!(outcome(&mut client, head, deep), "400 too_deep", "{head}");
        }
        if let Some(wrong) = wrong {
            assert_eq!(outcome(&mut client, head, wrong), "422 bad_message", "{head}");
        }
    }

    assert_eq!(client.json("POST /v1/entities/counter/1/get", ""), json!({"value": 0}));
    assert_eq!(client.json("POST /v1/entities/room/1/get", "")["moves"], 0);
    let workflows = client.json("GET /v1/workflows", "")["workflows"].take();
    assert_eq!((&workflows[0]["status"], &workflows[1]), (&json!("running"), &Value::Null));
    let metrics = client.ask("GET /metrics", "").text();
    assert!(
        metrics.contains("greenroom_pool_completed_jobs_total{pool=\"jobs\"} 0\n"),
        "{metrics}"
    );

    // The first signal that it gets is this one, which is as deep as one may be.
    let deepest = "[".repeat(100) + &"]".repeat(100);
    assert_eq!(outcome(&mut client, &routes[5].0, &deepest), "202");
    assert_eq!(client.json(&format!("GET {waiting}?wait=2m"), "")["result"].to_string(), deepest);
}

#[test]
fn past_the_limit_on_connections_only_the_health_routes_answer() {
    let node = start(&[("GREENROOM_HTTP_CONNECTIONS_MAX", "3")]);
    // Each has a request under way, or it would soon be closed to make room.
    let mut held: Vec<_> = (0..3).map(|_| node.client()).collect();
    for client in &mut held {
        assert_eq!(outcome(client, "GET /v1/scaling", ""), "200");
        client.send(client.compose("PUT /v1/cache/slow\nContent-Length: 1").as_bytes());
    }

    for head in ["PUT /v1/cache/k", "GET /v1/cache/healthz", "POST /v1/workflows/order/healthz"] {
        assert_eq!(outcome(&mut node.client(), head, "v"), "503 too_many_connections");
    }
    for head in ["GET /healthz", "GET /readyz"] {
        let answer = node.client().ask(head, "");
        assert_eq!((answer.status, &*answer.headers["connection"]), (200, "close"));
    }
    assert_eq!(held[0].exchange(b"v").status, 204);
    let metrics = held[0].ask("GET /metrics", "").text();
    let refused = r#"status="503"} 3"#;
    assert!(metrics.lines().any(|it| it.contains("seconds_count") && it.ends_with(refused)));
    held.pop();
    until(|| {
        let got = outcome(&mut node.client(), "GET /v1/cache/k", "");
        (got == "404 no_value").then_some(()).ok_or(got)
    });
}

#[test]
fn past_the_limit_on_requests_work_is_refused_and_the_node_can_still_be_watched() {
    let node =
        start(&[("GREENROOM_HTTP_REQUESTS_MAX", "2"), ("GREENROOM_ACTORS_ASK_TIMEOUT", "5m")]);
    let mut client = node.client();
    let begin = |head: &str, body: &str| {
        let mut client = node.client();
        client.send((client.compose(head) + body).as_bytes());
        client
    };
    // Neither a wait for a workflow nor a body that is still to come takes a place.
    let approval = "/v1/workflows/approval/1";
    assert_eq!(
        outcome(&mut client, &format!("POST {approval}"), r#"{"timeout_ms": 600000}"#),
        "201"
    );
    let _waiting = [(); 2].map(|()| begin(&format!("GET {approval}?wait=5m"), ""));
    let _slow = [(); 2].map(|()| begin("PUT /v1/cache/slow\nContent-Length: 2", "v"));
    let job = r#"{"sleep_ms": 600000}"#;
    let run = format!("POST /v1/pools/jobs/run\nContent-Length: {}", job.len());
    let working = [(); 2].map(|()| begin(&run, job));
    until(|| (node.jobs()["busy"] == 2).then_some(()).ok_or("the jobs have not begun".into()));

    assert_eq!(outcome(&mut client, "POST /v1/pools/jobs/run", "{}"), "503 too_many_requests");
    assert_eq!(outcome(&mut client, "PUT /v1/cache/k", "v"), "204");
    for head in ["GET /healthz", "GET /readyz", "GET /metrics", "GET /v1/cluster"] {
        assert_eq!(outcome(&mut client, head, ""), "200");
    }
    for command in ["status", "scaling"] {
        let output = node.command(&[command]).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
    }
    drop(working);
    // The workers still sleep. A body is decoded only once its request has a place.
    until_it_gets(
        &mut client,
        ("POST /v1/pools/jobs/run", br#"{"sleep_ms": []}"#),
        "422 bad_message",
    );
}

#[test]
fn slow_clients_hold_no_more_memory_than_the_limit_and_small_calls_go_on() {
    let node = start(&[("GREENROOM_HTTP_BODY_MEMORY_LIMIT", "2MiB")]);
    let mut client = node.client();
    let large = vec![b'v'; MIB];
    assert_eq!(outcome(&mut client, "PUT /v1/cache/large", &large), "204");
    let stall = || {
        let mut slow = node.client();
        slow.send(slow.compose(&format!("PUT /v1/cache/slow\nContent-Length: {MIB}")).as_bytes());
        slow.send(&large[1..]);
        slow
    };
    let mut stalled = Vec::new();
    until(|| {
        stalled.push(stall());
        let read = outcome(&mut client, "GET /v1/cache/large", "");
        let got = [read, outcome(&mut client, "PUT /v1/cache/large", &large)];
        (got == ["503 too_many_bytes"; 2]).then_some(()).ok_or(got.join(", "))
    });
    assert_eq!(outcome(&mut client, "PUT /v1/cache/small", "v"), "204");
    drop(stalled);
    until_it_gets(&mut client, ("PUT /v1/cache/large", &large), "204");

    // These ask for more than their sockets hold, and read none of it.
    let mut deaf = Vec::new();
    until(|| {
        let mut slow = node.client();
        slow.send(slow.compose("GET /v1/cache/large").repeat(32).as_bytes());
        deaf.push(slow);
        let got = outcome(&mut client, "GET /v1/cache/large", "");
        (got == "503 too_many_bytes").then_some(()).ok_or(got)
    });
    drop(deaf);
    until_it_gets(&mut client, ("GET /v1/cache/large", b""), "200");
}

#[test]
fn what_is_past_the_rate_limit_is_not_applied() {
    let node = start(&[("GREENROOM_HTTP_RATE_LIMIT", "2")]);
    let mut client = node.client();
    let mut added = 0;
    until(|| match &*outcome(&mut client, "POST /v1/entities/counter/1/add", r#"{"n": 1}"#) {
        "429 rate_limited" => Ok(()),
        other => {
            assert_eq!(other, "200");
            added += 1;
            Err("none was refused".into())
        }
    });
    assert_eq!(outcome(&mut client, "GET /healthz", ""), "200");
    let read = until(|| {
        let answer = client.ask("POST /v1/entities/counter/1/get", "");
        (answer.status == 200).then(|| answer.text()).ok_or(answer.text())
    });
    assert_eq!(read, json!({"value": added}).to_string());
}

/// Begins calls, without waiting for them, until one is refused with this status and text.
fn assert_is_refused(
    node: &Node,
    head: fn(usize) -> String,
    body: &str,
    (status, text): (u16, &str),
) {
    let mut callers = Vec::new();
    until(|| {
        for _ in 0..8 {
            let head = format!("{}\nContent-Length: {}", head(callers.len()), body.len());
            let mut caller = node.client();
            caller.send((caller.compose(&head) + body).as_bytes());
            callers.push(caller);
        }
        let metrics = node.client().ask("GET /metrics", "").text();
        metrics
            .contains(&format!(r#"status="{status}""#))
            .then_some(())
            .ok_or("none was refused".into())
    });
    assert!(callers.iter_mut().any(|it| it.receive().text().contains(text)));
}

#[test]
fn a_pool_whose_calls_run_out_of_time_is_given_fewer() {
    let node =
        start(&[("GREENROOM_ACTORS_ASK_TIMEOUT", "500ms"), ("GREENROOM_ARCHITECT_MODE", "off")]);
    let head = |_| "POST /v1/pools/jobs/run".into();
    assert_is_refused(&node, head, r#"{"sleep_ms": 600000}"#, (429, r#""code":"overloaded""#));
}

#[test]
fn calls_that_wait_for_a_leader_have_few_places_though_each_entity_has_only_one() {
    let mut node = Node::new("a");
    node.configure(&[], 3);
    node.start(&[("GREENROOM_ACTORS_ASK_TIMEOUT", "2s"), ("GREENROOM_HTTP_REQUESTS_MAX", "2")]);
    let head = |id| format!("POST /v1/entities/counter/{id}/get");
    assert_is_refused(&node, head, "{}", (503, "many calls wait for one"));
}
