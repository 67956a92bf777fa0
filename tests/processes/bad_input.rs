//! A node that cannot run says why and exits, and what ran before it goes on.

use std::{
    fs,
    net::{TcpListener, UdpSocket},
    process::Command,
};

use rustix::process::Signal;

use crate::harness::{Cluster, Node, Process};

#[track_caller]
fn assert_refused(command: &mut Command, code: i32, causes: &[&str]) {
    let mut process = Process::start(command);
    assert_eq!(process.exit_code(), Some(code));
    let stderr = process.stderr();
    let (_, error) = stderr.split_once("error: ").expect("it names an error");
    causes.iter().for_each(|cause| assert!(error.contains(cause), "{cause:?} is not named"));
    assert_eq!(process.stdout(), "");
}

fn cluster_with_keys(nodes: usize) -> Cluster {
    let cluster = Cluster::start(nodes, &[]);
    cluster.nodes[0].write_keys(0..20);
    cluster
}

fn assert_unharmed(mut cluster: Cluster) {
    cluster.settle();
    assert_eq!(cluster.nodes[0].status().node_count, cluster.nodes.len());
    assert_eq!(cluster.nodes[0].missing_keys(0..20), [""; 0]);
}

#[test]
fn a_wrong_key_type_or_value_is_refused_with_file_line_and_suggestion() {
    let node = Node::new("a");
    let file = node.folder.path().join("node.toml");
    let good = fs::read_to_string(&file).unwrap();
    for (line, suggestion) in [
        ("replcas = 3", "`replicas`"),
        ("replicas = 'three'", "expected usize"),
        ("replicas = 0", "use 1 to 9"),
        ("lease = 2", "\"2s\""),
    ] {
        fs::write(&file, good.replacen('\n', &format!("\n{line}\n"), 1)).unwrap();
        for command in [&["node"][..], &["config", "check"], &["status"]] {
            assert_refused(&mut node.command(command), 2, &["node.toml:2", line, suggestion]);
        }
    }
    fs::remove_file(file).unwrap();
    assert_refused(&mut node.command(&["node"]), 2, &["node.toml"]);
    assert!(!node.folder.path().join("data").exists());
}

#[test]
fn a_wrong_variable_is_refused_by_its_name() {
    let node = Node::new("a");
    for (variable, value, hint) in [
        ("GREENROOM_CLUSTER_REPLICA", "3", "`replicas`"),
        ("GREENROOM_ACTORS_MAILBOX_CAPACITY", "0", "actors.mailbox_capacity"),
        ("GREENROOM_HTTP_LISTEN", "0.0.0.0:8101", "loopback"),
    ] {
        let mut check = node.command(&["config", "check"]);
        assert_refused(check.env(variable, value), 2, &[variable, hint]);
    }
}

#[test]
fn a_port_in_use_is_named_and_the_node_joins_nothing() {
    let cluster = cluster_with_keys(1);
    let node = cluster.newcomer("b");
    let http = node.http.to_string();
    let peers = node.peers.to_string();

    let taken = TcpListener::bind(node.http).unwrap();
    assert_refused(&mut node.command(&["node"]), 1, &[&http, "in use", "http.listen"]);
    assert!(!node.folder.path().join("data").exists());
    drop(taken);
    let taken = TcpListener::bind(node.peers).unwrap();
    assert_refused(&mut node.command(&["node"]), 1, &[&peers, "in use"]);
    drop(taken);
    let _taken = UdpSocket::bind(node.peers).unwrap();
    assert_refused(&mut node.command(&["node"]), 1, &[&peers, "UDP", "in use"]);
    assert_unharmed(cluster);
}

#[test]
fn a_folder_serves_one_process_and_one_node() {
    let mut cluster = cluster_with_keys(1);
    let second = cluster.newcomer("b");
    let folder = cluster.nodes[0].folder.path().join("data");
    let mut intruder = second.command(&["node"]);
    intruder.env("GREENROOM_NODE_DATA_DIR", &folder);

    assert_refused(&mut intruder, 1, &[folder.to_str().unwrap(), "in use by another process"]);
    assert_eq!(cluster.nodes[0].missing_keys(0..20), [""; 0]);
    assert_eq!(cluster.nodes[0].process().end_with(Signal::TERM), Some(0));
    assert_refused(&mut intruder, 1, &["belongs to node \"a\"", "node.data_dir"]);

    cluster.nodes[0].start(&[]);
    cluster.settle();
}

#[test]
fn a_second_node_with_a_live_nodes_name_is_refused() {
    let cluster = cluster_with_keys(2);
    let twin = cluster.newcomer("b");
    let holder = cluster.nodes[1].peers.to_string();
    assert_refused(&mut twin.command(&["node"]), 1, &["\"b\" is in use", &holder]);
    assert_unharmed(cluster);
}

#[test]
fn a_node_of_a_cluster_with_another_name_is_refused_and_both_sides_say_so() {
    let mut cluster = cluster_with_keys(1);
    let stranger = cluster.newcomer("b");
    let mut command = stranger.command(&["node"]);
    command.env("GREENROOM_CLUSTER_NAME", "bank");
    assert_refused(&mut command, 1, &["another cluster", "\"bank\"", "\"shop\""]);
    cluster.nodes[0].process().says("another cluster");
    assert_unharmed(cluster);
}

#[test]
fn a_node_of_another_cluster_with_the_same_name_is_refused_by_its_id() {
    let cluster = cluster_with_keys(1);
    let mut stranger = Node::new("b");
    stranger.start(&[]);
    stranger.process().says("the node is ready");
    assert_eq!(stranger.process().end_with(Signal::TERM), Some(0));

    stranger.configure(&[cluster.nodes[0].peers], 1);
    assert_refused(&mut stranger.command(&["node"]), 1, &["another cluster of the same name"]);
    assert_unharmed(cluster);
}
