//! The HTTP API, on the wire.

use std::thread;

use serde_json::{Value, json};

use crate::harness::{Client, Cluster, Node, until};

/// The request gets a whole problem document, with a detail that has `hint`.
#[track_caller]
fn assert_problem(client: &mut Client, (head, body): (&str, &str), expected: (u16, &str, &str)) {
    let answer = client.ask(head, body);
    let (status, code, hint) = expected;
    assert_eq!(answer.status, status, "{head}: {}", answer.text());
    assert_eq!(answer.headers["content-type"], "application/problem+json", "{head}");
    assert_eq!(answer.headers.contains_key("retry-after"), matches!(status, 429 | 503), "{head}");
    let problem: Value = serde_json::from_slice(&answer.body).unwrap();
    assert_eq!((&problem["status"], &problem["code"]), (&json!(status), &json!(code)), "{head}");
    assert!(problem["detail"].as_str().unwrap().contains(hint), "{head}: {problem}");
}

#[test]
fn every_bad_request_gets_a_problem_that_names_the_cause() {
    let cluster = Cluster::start(1, &[]);
    let mut client = cluster.nodes[0].client();
    let long = "k".repeat(1025);
    let huge = "x".repeat(5 << 20);
    let long_key = format!("GET /v1/cache/{long}");
    let long_id = format!("POST /v1/entities/room/{long}/get");
    let run = "POST /v1/pools/jobs/run";
    for (request, expected) in [
        (("GET /v2/cluster", ""), (404, "no_route", "/v2/cluster")),
        (("POST /v1/cluster", "{}"), (405, "wrong_method", "POST")),
        (("GET /v1/pools/jobs/run", ""), (405, "wrong_method", "GET")),
        (("POST /metrics", ""), (405, "wrong_method", "POST")),
        (("GET /v1/pools?node=a", ""), (400, "bad_query", "node=a")),
        (("GET /v1/cache/absent", ""), (404, "no_value", "absent")),
        (("PUT /v1/cache/", "v"), (400, "bad_key", "empty")),
        ((&long_key, ""), (400, "bad_key", "1024")),
        (("GET /v1/cache/%ff", ""), (400, "bad_path", "UTF-8")),
        (("PUT /v1/cache/k?ttl=soon", "v"), (400, "bad_query", "soon")),
        (("PUT /v1/cache/k?ttl=30", "v"), (400, "bad_query", "30s")),
        (("PUT /v1/cache/k?ttl=0s", "v"), (400, "bad_query", "above zero")),
        (("PUT /v1/cache/k?tll=30s", "v"), (400, "bad_query", "tll")),
        (("PUT /v1/cache/k?ttl=1s&ttl=2s", "v"), (400, "bad_query", "duplicate")),
        (("PUT /v1/cache/k\nIf-Match: 1.1", "v"), (400, "bad_condition", "quotes")),
        (("DELETE /v1/cache/k\nIf-Match: *", ""), (400, "bad_condition", "nothing was deleted")),
        (("PUT /v1/cache/k", &huge), (413, "too_large", "http.body_limit")),
        (("POST /v1/pools/job/run", ""), (404, "unknown_name", "jobs")),
        (("POST /v1/pools/jobs/walk", ""), (404, "unknown_name", "run")),
        (("POST /v1/entities/hall/1/get", ""), (404, "unknown_name", "room")),
        (("POST /v1/entities/greenroom.cache/1/op", ""), (404, "unknown_name", "room")),
        ((&long_id, ""), (400, "bad_key", "1024")),
        ((run, "{sleep_ms: 1}"), (400, "bad_json", "column 2")),
        ((run, r#"{"sleep_ms": "1"}"#), (422, "bad_message", "invalid type")),
        ((run, r#"{"sleep": 1}"#), (422, "bad_message", "sleep_ms")),
        ((run, r#"{"spin_ms": 999999999}"#), (422, "bad_message", "limit")),
        ((run, r#"{"panic": true}"#), (500, "handler_failed", "panicked")),
        // None of the refused writes has left anything.
        (("GET /v1/cache/k", ""), (404, "no_value", "\"k\"")),
    ] {
        assert_problem(&mut client, request, expected);
    }
    assert_eq!(client.ask("DELETE /healthz", "").headers["allow"], "GET,HEAD");
    assert_eq!(client.json(run, ""), json!({"node": "a"}));

    let asks_first = "PUT /v1/cache/k HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2000000";
    assert_eq!(client.exchange(format!("{asks_first}\r\n\r\n").as_bytes()).status, 413);
}

#[test]
fn an_overloaded_pool_says_which_calls_may_have_run() {
    let settings =
        [("GREENROOM_ACTORS_ASK_TIMEOUT", "100ms"), ("GREENROOM_ACTORS_MAILBOX_CAPACITY", "1")];
    let cluster = Cluster::start(1, &settings);
    let node = &cluster.nodes[0];
    let long_job = ("POST /v1/pools/jobs/run", r#"{"sleep_ms": 600000}"#);
    let mut statuses = Vec::new();
    until(|| {
        thread::scope(|scope| {
            let call = || node.client().ask(long_job.0, long_job.1);
            let calls: Vec<_> = (0..16).map(|_| scope.spawn(call)).collect();
            for answer in calls.into_iter().map(|call| call.join().unwrap()) {
                assert!(matches!(answer.status, 429 | 503 | 504), "{}", answer.text());
                assert_eq!(answer.headers.contains_key("retry-after"), answer.status != 504);
                statuses.push(answer.status);
            }
        });
        let has_both = statuses.contains(&429) && statuses.contains(&504);
        has_both.then_some(()).ok_or(format!("{statuses:?}"))
    });
    let running = node.jobs()["busy"].as_u64().unwrap();
    assert!(running <= statuses.iter().filter(|&&it| it == 504).count() as u64, "{statuses:?}");
}

#[test]
fn a_node_without_its_cluster_is_alive_but_not_ready_and_its_pools_work() {
    let mut node = Node::new("a");
    node.configure(&[], 3);
    node.start(&[("GREENROOM_ACTORS_ASK_TIMEOUT", "1s")]);
    let mut client = node.client();
    assert_eq!(client.ask("GET /healthz", "").status, 200);
    assert_problem(&mut client, ("GET /readyz", ""), (503, "not_ready", "no cluster yet"));
    assert_problem(&mut client, ("PUT /v1/cache/k", "v"), (503, "no_leader", "not delivered"));
    assert_eq!(client.json("POST /v1/pools/jobs/run", ""), json!({"node": "a"}));
    assert_eq!(client.json("GET /v1/cluster", "")["nodes"][0]["state"], "joining");
}

#[test]
fn the_cache_keeps_any_bytes_under_any_key_for_as_long_as_it_is_told() {
    let cluster = Cluster::start(2, &[]);
    let mut a = cluster.nodes[0].client();
    let mut b = cluster.nodes[1].client();
    let mut value: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    for (written, read) in
        [("a/b//c/", "a%2Fb%2F%2Fc%2F"), ("%E6%9D%B1%20%3F%00", "%e6%9d%b1%20%3f%00"), ("/", "%2F")]
    {
        value.rotate_left(1);
        assert_eq!(
            a.ask(&format!("PUT /v1/cache/{written}\nIdempotency-Key: 1"), &value).status,
            204
        );
        let answer = b.ask(&format!("GET /v1/cache/{read}"), "");
        assert!(answer.body == value, "{written}: {}", answer.status);
        assert_eq!(answer.headers["content-type"], "application/octet-stream");
        for _ in 0..2 {
            assert_eq!(b.ask(&format!("DELETE /v1/cache/{written}"), "").status, 204);
        }
        assert_eq!(a.ask(&format!("GET /v1/cache/{read}"), "").status, 404);
    }

    assert_eq!(a.ask("PUT /v1/cache/empty?ttl=1h", "").status, 204);
    assert_eq!(a.ask("PUT /v1/cache/brief?ttl=50ms", "v").status, 204);
    until(|| (b.ask("GET /v1/cache/brief", "").status == 404).then_some(()).ok_or("kept".into()));
    assert_eq!(b.ask("GET /v1/cache/empty", "").status, 200);
}

#[test]
fn conditional_writes_lose_no_update() {
    let cluster = Cluster::start(2, &[]);
    let mut client = cluster.nodes[0].client();
    let refused = (412, "wrong_version", "the key has");
    assert_problem(&mut client, ("PUT /v1/cache/n\nIf-Match: *", "9"), refused);
    let first = client.ask("PUT /v1/cache/n\nIf-None-Match: *", "0").headers["etag"].clone();
    assert_problem(&mut client, ("PUT /v1/cache/n\nIf-None-Match: *", "9"), refused);
    assert_problem(&mut client, (&format!("PUT /v1/cache/n\nIf-Match: W/{first}"), "9"), refused);
    let revalidate = format!("GET /v1/cache/n\nIf-None-Match: \"0.0\", W/{first}");
    assert_eq!(client.ask(&revalidate, "").status, 304);

    let add_25 = |mut client: Client| {
        let attempts = std::iter::repeat_with(|| {
            let read = client.ask("GET /v1/cache/n", "");
            let next = read.text().parse::<u32>().unwrap() + 1;
            let head = format!("PUT /v1/cache/n\nIf-Match: {}", read.headers["etag"]);
            client.ask(&head, next.to_string()).status
        });
        attempts.filter(|&status| status != 412).take(25).for_each(|it| assert_eq!(it, 204));
    };
    thread::scope(|scope| {
        for node in cluster.nodes.iter().cycle().take(4) {
            scope.spawn(|| add_25(node.client()));
        }
    });
    assert_eq!(client.ask(&revalidate, "").text(), "100");
}

#[test]
fn any_node_reports_on_the_whole_cluster_and_a_surge_shows_in_decisions_and_metrics() {
    let cluster = Cluster::start(2, &[]);
    let a = &cluster.nodes[0];
    let mut b = cluster.nodes[1].client();
    let status = b.json("GET /v1/cluster", "");
    assert_eq!((&status["node_count"], &status["all_connected"]), (&json!(2), &json!(true)));
    assert_eq!(status["shards"][63]["replicas"], json!(["a", "b"]));
    let sum = |key| [0, 1].map(|at| status["nodes"][at][key].as_u64().unwrap()).iter().sum::<u64>();
    assert!(status["total_actors"] == sum("actors") && sum("actors") >= 4, "{status}");
    assert!(status["total_memory_bytes"] == sum("memory_bytes") && sum("memory_bytes") > 0);

    let job = || a.client().json("POST /v1/pools/jobs/run", r#"{"sleep_ms": 200}"#);
    let mut jobs = 0;
    let decision = until(|| {
        thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(job))));
        jobs += 16;
        let decisions = b.json("GET /v1/scaling/decisions", "");
        let verified = decisions.as_array().unwrap().iter().find(|it| it["outcome"] == "verified");
        verified.cloned().ok_or(decisions.to_string())
    });
    assert_eq!((&decision["action"], &decision["target"]), (&json!("add_workers"), &json!("jobs")));
    assert_eq!(decision["predicted"]["workers"], decision["observed"]["workers"]);
    // The jobs come in bursts, so the mailbox may be empty just then, but they have waited.
    let evidence = |name: &str| decision["evidence"][name].as_f64();
    assert!(evidence("mailbox_depth") > Some(0.0) || evidence("wait_ms") > Some(0.0), "{decision}");
    let mut pools = b.json("GET /v1/pools", "");
    pools.as_array_mut().unwrap().retain(|pool| pool["name"] == "jobs");
    assert!(pools[0]["node"] == "a" && pools[0]["workers"].as_u64().unwrap() > 2, "{pools}");
    assert_eq!(
        pools[1],
        json!({"name": "jobs", "node": "b", "workers": 2, "busy": 0, "queued": 0})
    );

    let mut client = a.client();
    for head in ["GET /v1/cache/private", "GET /private", "PRIVATE /healthz"] {
        client.ask(head, "");
    }
    let metrics = client.ask("GET /metrics", "").text();
    let route = r#"{route="/v1/pools/{pool}/{message}",status="200"}"#;
    let count = format!("greenroom_http_request_seconds_count{route} {jobs}\n");
    for expected in ["\ngreenroom_mailbox_depth ", "\ngreenroom_live_nodes 2\n", &count] {
        assert!(metrics.contains(expected), "{expected} is not in {metrics}");
    }
    assert!(!metrics.to_lowercase().contains("private"), "{metrics}");
}
