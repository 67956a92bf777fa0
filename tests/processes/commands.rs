//! The commands that operate a cluster.

use std::{
    fs::{self, File},
    process::{Command, Output},
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Client, Cluster, Node, greenroom, until};

#[track_caller]
fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(command.arg("--json"))).unwrap()
}

#[track_caller]
fn assert_fails(command: &mut Command, code: i32, cause: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert_eq!((status.code(), &*stdout), (Some(code), &b""[..]), "{command:?}: {stderr}");
    assert!(stderr.contains(cause), "{command:?}: {stderr}");
}

#[test]
fn status_has_a_table_for_people_and_json_for_programs() {
    let cluster = Cluster::start(2, &[("GREENROOM_NODE_ZONE", "west")]);
    let node = &cluster.nodes[1];
    let url = format!("http://{}/", cluster.nodes[1].http);
    let text = stdout(&mut node.command(&["status", "--shards"]));
    assert!(text.contains(": 2 of 2 nodes up, all connected; 64 of 64 shards"), "{text}");
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.split_whitespace().collect()).collect();
    for start in [&["b", "up", "west"][..], &["jobs", "a", "2", "0", "0"], &["63"]] {
        assert!(rows.iter().any(|row| row.starts_with(start)), "{start:?} is not in {text}");
    }
    assert_eq!(json(&mut greenroom(&["status", "--url", &url]))["node_count"], 2);
    assert_eq!(json(greenroom(&["status"]).env("GREENROOM_URL", &url))["node_count"], 2);
    let listen = ("GREENROOM_HTTP_LISTEN", node.http.to_string());
    assert_eq!(json(greenroom(&["status"]).envs([listen]))["nodes"][0]["name"], "a");
}

#[test]
fn cache_commands_carry_any_key_and_any_bytes() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let cache = |arguments: &[&str]| node.command(&[&["cache"], arguments].concat());
    for key in ["plain", "../a b/?ttl=1#%2F", "東京\n", "."] {
        assert_eq!(stdout(&mut cache(&["set", key, "-1.5", "--ttl", "1h 30m"])), "");
        assert_eq!(stdout(&mut cache(&["get", key])), "-1.5");
        assert_eq!(stdout(&mut cache(&["get", key, "--near"])), "-1.5");
        assert_eq!(stdout(&mut cache(&["delete", key])), "");
        assert_fails(&mut cache(&["get", key, "--near"]), 1, "has no value");
        assert_fails(&mut cache(&["get", key]), 1, "has no value");
    }
    let metrics = node.client().ask("GET /metrics", "").text();
    assert!(metrics.contains("\ngreenroom_near_cache_misses_total 8\n"), "{metrics}");

    let file = node.folder.path().join("value");
    let bytes = [0, 255, b'\n', 27];
    fs::write(&file, bytes).unwrap();
    let written = json(cache(&["set", "k", "--if-absent"]).stdin(File::open(file).unwrap()));
    let version = written["version"].as_str().unwrap();
    assert_eq!(cache(&["get", "k"]).output().unwrap().stdout, bytes);
    assert_eq!(
        json(&mut cache(&["get", "k"])),
        json!({"key": "k", "version": version, "bytes": bytes})
    );

    assert_fails(&mut cache(&["set", "k", "lost", "--if-absent"]), 1, version);
    stdout(&mut cache(&["set", "k", "won", "--if-version", version]));
    assert_fails(&mut cache(&["set", "k", "lost", "--if-version", version]), 1, "wrong_version");
    assert_eq!(json(&mut cache(&["get", "k"]))["value"], "won");
    assert_fails(&mut cache(&["set", "k", "v", "--ttl", "30"]), 2, "30s");
    assert_fails(&mut cache(&["get", ""]), 2, "the key is empty");
}

#[test]
fn call_reaches_pools_and_sharded_actors() {
    let cluster = Cluster::start(1, &[]);
    let call = |arguments: &[&str]| cluster.nodes[0].command(&[&["call"], arguments].concat());
    assert_eq!(stdout(&mut call(&["jobs", "run", r#"{"spin_ms": 1}"#])), "{\"node\":\"a\"}\n");
    for (room, message, moves) in
        [("room/a/b c", "play", 1), ("room/a/b c", "play", 2), ("room/a", "get", 0)]
    {
        assert_eq!(json(&mut call(&[room, message])), json!({"moves": moves, "node": "a"}));
    }
    let piped = |bytes: &[u8]| {
        let file = cluster.nodes[0].folder.path().join("job.json");
        fs::write(&file, bytes).unwrap();
        let mut command = call(&["jobs", "run", "-"]);
        command.stdin(File::open(file).unwrap());
        command
    };
    assert_eq!(stdout(&mut piped(b"\xff\xfe{\0}\0")), "{\"node\":\"a\"}\n");
    assert_fails(&mut piped(b"\n\"caf\xe9\""), 2, "line 2: the text is not UTF-8");
    assert_fails(&mut call(&["jobs", "run", r#"{"panic": true}"#]), 1, "panicked");
    assert_fails(&mut call(&["job", "run"]), 1, "the pools are: jobs");
    assert_fails(&mut call(&["jobs", "run", "{"]), 2, "no JSON");
    assert_fails(&mut call(&["room/", "get"]), 2, "TYPE/ID");
    let slow = ["jobs", "run", r#"{"sleep_ms": 600000}"#, "--timeout", "300ms"];
    assert_fails(&mut call(&slow), 1, "may have been applied");
}

#[test]
fn a_node_that_cannot_be_reached_is_explained() {
    let mut node = Node::new("a");
    let unreachable = format!("cannot reach a node at http://{}", node.http);
    for arguments in [&["status"][..], &["cache", "get", "k"], &["call", "jobs", "run"]] {
        assert_fails(&mut node.command(arguments), 1, &unreachable);
    }
    node.start(&[]);
    let peer_port = node.peers.to_string();
    assert_fails(&mut greenroom(&["status", "--url", &peer_port]), 1, "not its http.listen");
    assert_fails(&mut greenroom(&["status", "--url", &format!("ftp://{peer_port}")]), 2, "http");
}

#[test]
fn bad_usage_exits_2_and_help_exits_0() {
    assert_fails(&mut greenroom(&[]), 2, "Usage");
    assert_fails(&mut greenroom(&["stats"]), 2, "status");
    assert_fails(&mut greenroom(&["cache", "get"]), 2, "<KEY>");
    assert!(stdout(&mut greenroom(&["--help"])).contains("demo"));
    assert!(stdout(&mut greenroom(&["--version"])).contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn config_check_prints_a_file_that_means_the_same() {
    let node = Node::new("a");
    let printed = stdout(node.command(&["config", "check"]).env("GREENROOM_CLUSTER_LEASE", "2s"));
    let file = node.folder.path().join("printed.toml");
    fs::write(&file, &printed).unwrap();
    assert_eq!(stdout(greenroom(&["config", "check"]).arg(&file)), printed);
    let config = json(greenroom(&["config", "check"]).arg(&file));
    assert_eq!((&config["cluster"]["lease"], &config["node"]["name"]), (&json!("2s"), &json!("a")));
}

#[test]
fn an_empty_file_does_not_pass_in_silence() {
    let node = Node::new("a");
    let warns = || {
        let output = node.command(&["config", "check"]).output().unwrap();
        assert!(output.status.success());
        String::from_utf8_lossy(&output.stderr).contains("warning: node.toml changes no setting")
    };
    assert!(!warns());
    fs::write(node.folder.path().join("node.toml"), "").unwrap();
    assert!(warns());
}

#[test]
fn a_closed_pipe_is_no_panic() {
    let cluster = Cluster::start(1, &[]);
    let closed = || std::io::pipe().unwrap().1;
    for arguments in [&["status"][..], &["call", "jobs", "run"], &["config", "check"], &["--help"]]
    {
        let output = cluster.nodes[0].command(arguments).stdout(closed()).output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {output:?}");
    }
    let absent = cluster.nodes[0].command(&["cache", "get", "k"]).stderr(closed()).status();
    assert_eq!(absent.unwrap().code(), Some(1));
}

#[test]
fn a_node_logs_the_ports_that_it_really_has_and_no_more_than_it_is_asked_to() {
    let mut node = Node::new("a");
    node.start(&[
        ("GREENROOM_NODE_LISTEN", "127.0.0.1:0"),
        ("GREENROOM_HTTP_LISTEN", "127.0.0.1:0"),
    ]);
    node.process().says("the node is ready");
    let log = node.process().stderr();
    let address = |field| log.split_whitespace().find_map(|it| it.strip_prefix(field)).unwrap();
    let mut client = Client::connect(address("http=").parse().unwrap());
    until(|| (client.ask("GET /readyz", "").status == 200).then_some(()).ok_or("unready".into()));
    assert!(std::net::TcpStream::connect(address("peers=")).is_ok());
    assert!(log.lines().all(|line| line.contains(" INFO greenroom::")), "{log}");
    assert_eq!((node.process().end_with(Signal::TERM), &*node.process().stdout()), (Some(0), ""));

    let mut quiet = Node::new("b");
    quiet.start(&[("RUST_LOG", "greenroom::cli=info")]);
    quiet.process().says("the node is ready");
    assert!(log.contains("founded") && !quiet.process().stderr().contains("founded"), "{log}");
}
