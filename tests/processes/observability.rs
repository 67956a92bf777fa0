//! Metrics, logs and the health check.

use std::{collections::BTreeSet, process::Command};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Cluster, Node, Process, until};

/// The exit code, standard output and standard error.
fn run(command: &mut Command) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

fn check(node: &Node, options: &str) -> Command {
    let options = ["status", "--check"].into_iter().chain(options.split_whitespace());
    node.command(&options.collect::<Vec<_>>())
}

#[track_caller]
fn passes(node: &Node, options: &str) -> String {
    let (code, stdout, stderr) = run(&mut check(node, &format!("--wait 2m {options}")));
    assert_eq!(code, Some(0), "{stdout}{stderr}");
    stdout
}

/// Waits until the check fails for `reason`, and gives what it printed.
#[track_caller]
fn fails(node: &Node, options: &str, reason: &str) -> String {
    until(|| match run(&mut check(node, options)) {
        (Some(1), stdout, stderr) if stderr.contains(reason) => Ok(stdout),
        other => Err(format!("{other:?}")),
    })
}

#[test]
fn the_check_follows_a_cluster_from_its_founding_through_the_loss_of_nodes() {
    let mut nodes = ["a", "b", "c"].map(Node::new);
    let seeds = nodes.each_ref().map(|it| it.peers);
    let few = [("GREENROOM_CLUSTER_SHARDS", "6")];
    nodes.iter().for_each(|node| node.configure(&seeds, 3));
    let [a, b, c] = &mut nodes;
    let outcome: Value = serde_json::from_str(&fails(a, "--json", "cannot reach")).unwrap();
    assert_eq!(outcome["check"]["passed"], false);
    let mut gate = Process::start(&mut check(a, "--wait 2m"));
    a.start(&few);
    fails(a, "--max-p99 1s", "there is no cluster yet");
    fails(a, "--max-p99 1s", "the limits cannot be judged");
    gate.assert_running();
    b.start(&few);
    c.start(&few);
    assert_eq!(gate.exit_code(), Some(0));
    assert!(gate.stdout().starts_with("healthy: 3 of 3 nodes up"), "{}", gate.stdout());

    c.process().end_with(Signal::KILL);
    fails(a, "--wait 1s", "failed for 1s");
    let text = fails(a, "", "6 of 6 shards are short of replicas");
    assert!(text.starts_with("degraded: ") && text.contains("\n  - node c is "), "{text}");
    assert_eq!(run(&mut a.command(&["status"])).0, Some(0), "only a check fails");
    let closed = check(a, "").stdout(std::io::pipe().unwrap().1).output().unwrap();
    assert_eq!(closed.status.code(), Some(1));

    b.process().end_with(Signal::KILL);
    let outcome = fails(a, "--json", "6 of 6 shards have no leader");
    let outcome: Value = serde_json::from_str(&outcome).unwrap();
    assert_eq!(outcome["health"]["verdict"], "unavailable");
    assert_eq!(outcome["check"]["reasons"][0], "6 of 6 shards have no leader");
    b.start(&few);
    c.start(&few);
    let outcome: Value = serde_json::from_str(&passes(a, "--json")).unwrap();
    assert_eq!((&outcome["check"]["passed"], &outcome["node_count"]), (&true.into(), &3.into()));
}

#[test]
fn the_check_holds_recent_requests_to_its_limits_and_probes_an_idle_cluster() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    assert!(passes(node, "").contains("last 60s: no requests\n"));
    let text = passes(node, "--max-p99 1m --max-errors 0%");
    assert!(text.contains("no requests, so 64 shards were probed, 0 failed"), "{text}");
    fails(node, "--max-p99 1us", "the p99 of 64 probes");

    let mut client = node.client();
    for job in ["{}", "{}", r#"{"sleep_ms": 300}"#, r#"{"panic": true}"#] {
        client.ask("POST /v1/pools/jobs/run", job);
    }
    let text = passes(node, "--window 10m --max-p99 1m --max-errors 25%");
    assert!(text.contains("last 600s: 4 requests, 1 failed (25.00%)"), "{text}");
    fails(node, "--window 10m --max-p99 250ms", "over --max-p99 250ms");
    fails(node, "--window 10m --max-errors 1%", "1 of 4 requests failed (25.00%)");
    passes(node, "--window 1s --max-errors 1%");

    for (mut command, cause) in [
        (check(node, "--max-errors 0.5"), "percent sign"),
        (check(node, "--max-p99 250"), "has no unit"),
        (check(node, "--window 1h --wait 1h"), "`window`"),
        (node.command(&["status", "--max-p99", "1s"]), "--check"),
    ] {
        let (code, _, stderr) = run(&mut command);
        assert!(code == Some(2) && stderr.contains(cause), "{code:?}: {stderr}");
    }
}

#[test]
fn the_alerts_name_only_metrics_that_exist_and_the_manual_names_them_all() {
    let cluster = Cluster::start(1, &[]);
    let scrape = cluster.nodes[0].client().ask("GET /metrics", "").text();
    let types = scrape.lines().filter_map(|it| it.strip_prefix("# TYPE greenroom_"));
    let types: Vec<_> = types.filter_map(|it| it.split_once(' ')).collect();
    let samples = types.iter().flat_map(|&(name, kind)| {
        let endings = if kind == "histogram" { &["_bucket", "_count", "_sum"][..] } else { &[""] };
        endings.iter().map(move |ending| format!("{name}{ending}"))
    });
    let samples: BTreeSet<_> = samples.collect();

    let words = |text: &'static str| text.split(|c: char| !c.is_alphanumeric() && c != '_');
    let alerts = words(include_str!("../../cluster-config/alerts.yml"));
    let named: BTreeSet<_> = alerts.filter_map(|it| it.strip_prefix("greenroom_")).collect();
    let unknown: Vec<_> = named.iter().filter(|it| !samples.contains(**it)).collect();
    assert!(named.len() > 15 && unknown.is_empty(), "{unknown:?} of {named:?}");

    let manual = include_str!("../../docs/observability.md");
    let section = manual.split("\n## ").find(|it| it.starts_with("Metrics")).unwrap();
    let cells = section.lines().filter(|it| it.starts_with("| `"));
    let listed = cells.flat_map(|row| words(row.split('|').nth(1).unwrap()));
    let listed: BTreeSet<_> = listed.filter(|it| !it.is_empty()).collect();
    assert_eq!(listed, types.iter().map(|(name, _)| *name).collect());
}

#[test]
fn every_line_of_a_json_log_is_one_object_with_panics_and_the_last_error() {
    let json = ("GREENROOM_LOG_FORMAT", "json");
    let objects = |log: String| -> Vec<Value> {
        log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    };
    let mut node = Node::new("a");
    node.start(&[json, ("RUST_LOG", "a=b=c"), ("RUST_BACKTRACE", "0")]);
    node.client().ask("POST /v1/pools/jobs/run", r#"{"panic": true}"#);

    let (code, _, stderr) = run(node.command(&["node"]).envs([json]));
    let last = objects(stderr).pop().unwrap();
    assert_eq!((code, &last["level"]), (Some(1), &"ERROR".into()));
    assert!(last["message"].as_str().unwrap().starts_with("cannot listen"), "{last}");

    assert_eq!(node.process().end_with(Signal::TERM), Some(0));
    let lines = objects(node.process().stderr());
    let find = |start: &str| {
        let found = lines.iter().find(|it| it["message"].as_str().unwrap().starts_with(start));
        found.unwrap_or_else(|| panic!("no line begins with {start:?}"))
    };
    assert_eq!(find("listening")["http"], node.http.to_string());
    assert_eq!(find("a thread panicked")["cause"], "the job was asked to panic");
    assert_eq!(find("ignoring RUST_LOG")["level"], "WARN");
}

#[test]
fn the_filter_is_a_setting_and_a_misspelt_one_is_refused() {
    let mut node = Node::new("a");
    node.start(&[("GREENROOM_LOG_FILTER", "error, greenroom::cli=info")]);
    node.process().says("the node is ready");
    let log = node.process().stderr();
    assert!(log.lines().all(|line| line.contains(" greenroom::cli::")), "{log}");
    for filter in ["inof", "greenroom=loud", "=info", ","] {
        let mut command = node.command(&["config", "check"]);
        let (code, _, stderr) = run(command.env("GREENROOM_LOG_FILTER", filter));
        assert!(code == Some(2) && stderr.contains("the levels are"), "{filter}: {stderr}");
    }
}
