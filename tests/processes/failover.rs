//! Nodes die, stop, return and join, and the cluster keeps its values.

use std::{net::TcpStream, ops::Range, thread};

use greenroom::cluster::NodeState;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Node, until};

const KEYS: Range<usize> = 0..300;
const NONE: [String; 0] = [];

fn wait_for_copies(node: &Node) {
    until(|| {
        let held: Vec<_> = node.status().nodes.iter().map(|it| it.cache.entries).collect();
        held.iter().all(|&it| it == KEYS.len()).then_some(()).ok_or(format!("they hold {held:?}"))
    });
}

#[test]
fn after_kill_9_every_key_answers_and_the_node_leads_again_once_restarted() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.nodes[0].write_keys(KEYS);
    wait_for_copies(&cluster.nodes[0]);
    assert!(cluster.nodes[0].leads()["a"] > 0);

    assert_eq!(cluster.nodes[0].process().end_with(Signal::KILL), None);
    assert_eq!(cluster.nodes[1].missing_keys(KEYS), NONE);
    let status = cluster.nodes[1].status();
    assert!(status.nodes[0].state != NodeState::Up && !status.all_connected, "{status:?}");

    cluster.nodes[0].start(&[]);
    cluster.settle();
    assert!(cluster.nodes[1].leads()["a"] > 0);
    wait_for_copies(&cluster.nodes[1]);
    assert_eq!(cluster.nodes[0].missing_keys(KEYS), NONE);
    let log = cluster.nodes[1].process().stderr();
    assert!(log.lines().all(|line| line.contains(" greenroom::")), "other crates chatter");
}

#[test]
fn sigterm_hands_over_values_and_games_and_exits_0() {
    let mut cluster = Cluster::start(3, &[]);
    let mut client = cluster.nodes[1].client();
    let mut rooms = (0..1000).map(|room| format!("POST /v1/entities/room/{room}/play"));
    let play = rooms.find(|play| client.json(play, "")["node"] == "a").expect("a leads shards");
    // Nothing waits for the copies here: that is the hand-over's job.
    cluster.nodes[0].write_keys(KEYS);

    assert_eq!(cluster.nodes[0].process().end_with(Signal::TERM), Some(0));
    assert_eq!(cluster.nodes[1].missing_keys(KEYS), NONE);
    let score = client.json(&play, "");
    assert!(score["moves"] == 2 && score["node"] != "a", "{score}");
}

#[test]
fn a_stopping_node_answers_the_request_under_way_and_waits_for_no_idle_client() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    let mut caller = node.client();
    let mut idle = node.client();
    let job = thread::spawn(move || caller.json("POST /v1/pools/jobs/run", r#"{"sleep_ms":1500}"#));
    assert_eq!(idle.ask("GET /healthz", "").status, 200);
    until(|| match node.jobs()["busy"] == 1 || job.is_finished() {
        true => Ok(()),
        false => Err("the job has not begun".into()),
    });

    assert_eq!(node.process().end_with(Signal::INT), Some(0));
    assert_eq!(job.join().unwrap(), json!({"node": "a"}));
    let log = node.process().stderr();
    assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
    assert!(TcpStream::connect(node.http).is_err());
}

#[test]
fn a_fourth_node_takes_its_share_and_no_value_is_lost() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.nodes[0].write_keys(KEYS);
    let mut fourth = cluster.newcomer("d");
    fourth.start(&[]);
    cluster.nodes.push(fourth);

    cluster.settle();
    assert!(cluster.nodes[0].leads()["d"] > 0);
    assert_eq!(cluster.nodes[3].missing_keys(KEYS), NONE);
}
