//! Finding other nodes by name.

use std::net::{Ipv6Addr, UdpSocket};

use crate::harness::{Cluster, Node, until};

/// Two nodes, whose seeds are on `host` and which each have one more variable.
fn form(host: &str, variable: impl Fn(u16) -> (&'static str, String)) {
    let mut nodes = vec![Node::new("a"), Node::new("b")];
    let seeds: Vec<_> = nodes.iter().map(|it| format!("{host}:{}", it.peers.port())).collect();
    for node in &mut nodes {
        let (name, value) = variable(node.peers.port());
        node.configure(&[], 2);
        node.start(&[
            ("GREENROOM_CLUSTER_SEEDS", &seeds.join(",")),
            ("GREENROOM_CLUSTER_SHARDS", "8"),
            (name, &value),
        ]);
    }
    let mut cluster = Cluster { nodes };
    cluster.settle();
    cluster.nodes[0].write_keys(0..16);
    assert_eq!(cluster.nodes[1].missing_keys(0..16), [""; 0]);
}

#[test]
fn seeds_and_the_advertised_address_can_be_names() {
    form("localhost", |_| ("GREENROOM_NODE_ADVERTISE", "localhost".into()));
}

#[test]
fn a_cluster_forms_over_ipv6() {
    if UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_err() {
        return eprintln!("skipped: this machine has no IPv6");
    }
    form("[::1]", |port| ("GREENROOM_NODE_LISTEN", format!("[::1]:{port}")));
}

#[test]
fn ready_fails_with_the_reason_until_the_last_seed_has_come() {
    let [mut a, mut b] = ["a", "b"].map(Node::new);
    let seeds = [a.peers, b.peers];
    let few_shards = [("GREENROOM_CLUSTER_SHARDS", "8")];
    let ready = |node: &Node, code, reason: &str| {
        until(|| {
            let output = node.command(&["ready"]).output().unwrap();
            let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            (output.status.code() == Some(code) && said.contains(reason)).then_some(()).ok_or(said)
        });
    };
    [&a, &b].into_iter().for_each(|node| node.configure(&seeds, 2));
    ready(&a, 1, "cannot reach a node");
    a.start(&few_shards);
    ready(&a, 1, &format!("seed {} has not answered", b.peers));
    b.start(&few_shards);
    ready(&a, 0, "ready");
}
