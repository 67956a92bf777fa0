//! `scaling`, its routes, and the provisioner that starts local processes.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use serde_json::Value;

use crate::harness::{Cluster, Node, Process, until};

/// Its exit code, its standard output and its standard error.
fn scaling(node: &Node, arguments: &[&str]) -> (Option<i32>, String, String) {
    let mut process = Process::start(&mut node.command(&[&["scaling"], arguments].concat()));
    (process.exit_code(), process.stdout(), process.stderr())
}

#[track_caller]
fn decided(node: &Node, action: &str, outcomes: &[&str]) -> Value {
    until(|| {
        let all = node.client().json("GET /v1/scaling/decisions", "");
        let is_it = |it: &&Value| {
            it["action"] == action && outcomes.iter().any(|outcome| it["outcome"] == *outcome)
        };
        all.as_array().unwrap().iter().find(is_it).cloned().ok_or(all.to_string())
    })
}

/// Runs `watch` while callers send jobs.
fn under<T>(node: &Node, callers: usize, job: &str, watch: impl FnOnce() -> T) -> T {
    struct Ending<'a>(&'a AtomicBool);

    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let is_over = AtomicBool::new(false);
    let caller = || {
        let mut client = node.client();
        while !is_over.load(Relaxed) {
            client.ask("POST /v1/pools/jobs/run", job);
        }
    };
    thread::scope(|scope| {
        let _ending = Ending(&is_over);
        (0..callers).for_each(|_| _ = scope.spawn(caller));
        watch()
    })
}

#[test]
fn an_operator_reads_and_approves_a_recommendation_and_finds_it_after_a_kill() {
    let mut cluster = Cluster::start(1, &[("GREENROOM_ARCHITECT_RECOMMEND", "add_workers")]);
    let node = &cluster.nodes[0];
    let reference = under(node, 16, r#"{"sleep_ms": 200}"#, || {
        let id = &decided(node, "add_workers", &["recommended"])["id"];
        let reference = format!("a/{id}");
        let advice = scaling(node, &["advice"]).1;
        for words in
            [r#"grow pool "jobs" from 2 to "#, "; expect ", &format!("scaling approve {reference}")]
        {
            assert!(advice.contains(words), "{advice}");
        }
        assert_eq!(node.jobs()["workers"], 2);
        assert_eq!(scaling(node, &["approve", &reference]).0, Some(0));
        assert_eq!(decided(node, "add_workers", &["verified", "reverted"])["id"], *id);
        reference
    });
    let (code, _, complaint) = scaling(node, &["approve", "a/999"]);
    assert!(code == Some(1) && complaint.contains("no decision 999"), "{complaint}");
    assert_eq!(scaling(node, &["approve", "17"]).0, Some(2));
    assert_eq!(node.client().ask("POST /v1/scaling/decisions/a/x/approve", "").status, 400);
    assert!(node.client().ask("GET /metrics", "").text().contains("\ngreenroom_desired_nodes 1\n"));

    // A write that is acknowledged was synced after the decision.
    node.client().json("POST /v1/entities/counter/1/add", r#"{"n": 1}"#);
    let node = &mut cluster.nodes[0];
    node.process().end_with(Signal::KILL);
    node.start(&[]);
    let listed = scaling(node, &[]).1;
    assert!(listed.contains(&format!(" {reference} ")) && listed.contains(". Then "), "{listed}");
    let (code, _, complaint) = scaling(node, &["approve", &reference]);
    assert!(code == Some(1) && complaint.contains("only a recommendation"), "{complaint}");
    let latest: Vec<Value> =
        serde_json::from_str(&scaling(node, &["--json", "--last", "1"]).1).unwrap();
    assert_eq!(latest.len(), 1);
}

/// The folder of the provisioner `local`. Its processes end with the test, however that goes.
struct ProvisionedNodes(PathBuf);

impl ProvisionedNodes {
    fn pids(&self) -> Vec<Pid> {
        let pid = |folder: &Path| {
            Pid::from_raw(fs::read_to_string(folder.join("pid")).ok()?.parse().ok()?)
        };
        fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|it| pid(&it.path()))
            .collect()
    }
}

impl Drop for ProvisionedNodes {
    fn drop(&mut self) {
        self.pids().into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
    }
}

#[test]
fn the_local_provisioner_starts_a_process_under_load_and_drains_it_after() {
    let variables = [
        ("GREENROOM_CLUSTER_REPLICAS", "1"),
        ("GREENROOM_CLUSTER_SHARDS", "8"),
        ("GREENROOM_ACTORS_SCHEDULERS", "1"),
        ("GREENROOM_ARCHITECT_PROVISIONER", "local"),
        ("GREENROOM_ARCHITECT_SUSTAIN", "2s"),
        ("GREENROOM_ARCHITECT_NODES_MAX", "2"),
    ];
    let cluster = Cluster::start(1, &variables);
    let node = &cluster.nodes[0];
    let provisioned = ProvisionedNodes(node.folder.path().join("data.nodes"));
    let count = |key: &str| {
        node.client().json(&format!("POST /v1/entities/counter/{key}/add"), r#"{"n": 1}"#)["value"]
            .clone()
    };
    let keys = ["a", "b", "c", "d", "e", "f", "g", "h"];
    assert!(keys.iter().all(|key| count(key) == 1));

    under(node, 8, r#"{"spin_ms": 20}"#, || {
        until(|| Some(node.leads()).filter(|leads| leads.len() == 2).ok_or("one node leads".into()))
    });
    let pid = provisioned.pids()[0];
    decided(node, "add_node", &["verified"]);
    until(|| provisioned.pids().is_empty().then_some(()).ok_or("its folder is still there".into()));
    until(|| test_kill_process(pid).is_err().then_some(()).ok_or("it still runs".into()));
    decided(node, "remove_node", &["verified"]);
    assert!(node.status().node_count == 1 && keys.iter().all(|key| count(key) == 2));
}
