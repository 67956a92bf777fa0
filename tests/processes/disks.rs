//! Data folders that are harmed, under running nodes and stopped ones.

use std::{fs, path::PathBuf};

use rustix::process::Signal;

use crate::harness::{Cluster, Node, Process, greenroom, until};

const FEW_SHARDS: [(&str, &str); 1] = [("GREENROOM_CLUSTER_SHARDS", "12")];
const COUNTERS: u64 = 24;

fn path(node: &Node, name: &str) -> PathBuf {
    node.folder.path().join(name)
}

/// Adds 1 to every counter under the key `round`, and checks that each then has that value.
fn add_to_all(node: &Node, round: u64) {
    let mut client = node.client();
    for counter in 0..COUNTERS {
        let head = format!("POST /v1/entities/counter/{counter}/add\nIdempotency-Key: {round}");
        let reply = until(|| {
            let answer = client.ask(&head, r#"{"n": 1}"#);
            assert!(matches!(answer.status, 200 | 503 | 504), "{}", answer.text());
            if answer.status == 200 { Ok(answer.text()) } else { Err(answer.text()) }
        });
        assert_eq!(serde_json::from_str::<serde_json::Value>(&reply).unwrap()["value"], round);
    }
}

/// Dumps the folder `data`, founds a new cluster on that dump, and returns what `dump` printed.
fn recover(node: &mut Node) -> String {
    let mut command = greenroom(&["recover", "dump", "data", "dump"]);
    let mut dump = Process::start(command.current_dir(node.folder.path()));
    assert_eq!(dump.exit_code(), Some(0));
    fs::rename(path(node, "data"), path(node, "old")).unwrap();
    let mut rebuild = Process::start(&mut node.command(&["recover", "rebuild", "dump", "--yes"]));
    assert_eq!(rebuild.exit_code(), Some(0));
    assert!(rebuild.stdout().contains("damage: "), "{}", rebuild.stdout());
    node.start(&[]);
    dump.stdout()
}

#[test]
fn a_lone_node_whose_mark_was_damaged_is_salvaged_from_what_it_set_aside() {
    let mut node = Node::new("a");
    node.start(&FEW_SHARDS);
    add_to_all(&node, 1);
    assert_eq!(node.process().end_with(Signal::TERM), Some(0));
    let mut mark = fs::read(path(&node, "data/greenroom.mark")).unwrap();
    mark[20] ^= 1;
    fs::write(path(&node, "data/greenroom.mark"), mark).unwrap();
    node.start(&FEW_SHARDS);
    node.process().says("greenroom recover");
    node.process().end_with(Signal::TERM);

    let said = recover(&mut node);
    assert!(said.contains("greenroom.mark") && said.contains("damaged-1"), "{said}");
    add_to_all(&node, 2);
}

#[test]
fn a_node_whose_folder_is_deleted_stops_with_that_cause_and_is_rebuilt() {
    let mut cluster = Cluster::start(3, &FEW_SHARDS);
    let [a, b, _] = &mut cluster.nodes[..] else { unreachable!() };
    add_to_all(b, 1);
    fs::rename(path(a, "data"), path(a, "gone")).unwrap();
    fs::remove_dir_all(path(a, "gone")).unwrap();
    add_to_all(b, 2);
    a.process().says("was deleted, moved or replaced");
    assert_eq!(a.process().exit_code(), Some(1));
    a.start(&FEW_SHARDS);
    cluster.settle();
    add_to_all(&cluster.nodes[0], 3);
}
