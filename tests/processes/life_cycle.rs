//! `drain`, `backup`, `restore` and `recover`.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::Command,
};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Cluster, Node, Process, greenroom};

const FEW_SHARDS: [(&str, &str); 1] = [("GREENROOM_CLUSTER_SHARDS", "12")];

/// Standard output, of a command that exits with `code` and has `says` on standard error.
#[track_caller]
fn run(command: &mut Command, code: i32, says: &str) -> String {
    let mut process = Process::start(command);
    assert_eq!(process.exit_code(), Some(code), "{command:?}");
    assert!(process.stderr().contains(says), "{command:?}");
    process.stdout()
}

fn path(node: &Node, name: &str) -> String {
    node.folder.path().join(name).to_str().unwrap().into()
}

fn names(folder: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(|it| name(it).unwrap()).collect();
    names.sort();
    names
}

#[test]
fn drain_shrinks_a_cluster_to_one_node_and_keeps_every_value() {
    let mut cluster = Cluster::start(3, &FEW_SHARDS);
    cluster.nodes[0].write_keys(0..100);
    let [a, b, c] = &mut cluster.nodes[..] else { unreachable!() };
    run(&mut a.command(&["drain", "x"]), 1, "there is no node \"x\"");
    run(&mut a.command(&["drain", "c"]), 1, "--allow-fewer-replicas");
    assert_eq!(run(&mut a.command(&["drain", "c", "--cancel"]), 0, ""), "c stays in the cluster\n");
    assert_eq!(a.client().json("GET /v1/nodes/c/drain", "")["state"], "staying");
    assert_eq!(a.client().ask("POST /v1/nodes/c%20c/drain", "").status, 400);

    // The node that is asked is the one that goes.
    let drain = ["drain", "c", "--allow-fewer-replicas"];
    let said = run(&mut c.command(&drain), 0, "leads and 12 replicas left");
    assert_eq!(said, "c is drained, and removed from the cluster\n");
    c.process().says("was drained and removed");
    assert_eq!(c.process().exit_code(), Some(0));
    run(&mut c.command(&["node"]), 1, "start it on an empty data folder");
    assert_eq!(run(&mut a.command(&drain), 0, ""), said);
    run(&mut a.command(&["drain", "c", "--cancel"]), 1, "removed already");

    let drained = run(&mut b.command(&["drain", "a", "--allow-fewer-replicas", "--json"]), 0, "");
    assert_eq!(serde_json::from_str::<Value>(&drained).unwrap()["state"], "removed");
    assert_eq!(a.process().exit_code(), Some(0));
    run(&mut b.command(&["drain", "b", "--allow-fewer-replicas"]), 1, "no live node would be left");
    assert_eq!(b.missing_keys(0..100), [""; 0]);
}

#[test]
fn a_backup_is_restored_into_a_new_cluster_and_a_bad_one_is_refused() {
    let old = Cluster::start(2, &FEW_SHARDS);
    let source = &old.nodes[0];
    let file = path(&old.nodes[0], "shop.backup");
    let said = run(&mut source.command(&["backup", "shop.backup"]), 0, "");
    assert!(said.contains("a backup of cluster \"shop\"") && said.contains("12 shards"), "{said}");
    let whole = fs::read(&file).unwrap();
    run(&mut source.command(&["backup", &file]), 1, "--overwrite");
    run(&mut source.command(&["backup", "data", "--overwrite"]), 1, "is no plain file");
    run(&mut source.command(&["backup", "nowhere/file"]), 1, "cannot write");
    assert_eq!(fs::read(&file).unwrap(), whole);
    run(&mut source.command(&["backup", &file, "--overwrite"]), 0, "");
    run(&mut source.command(&["restore", &file]), 1, "is not empty");

    let mut new = Cluster { nodes: ["x", "y", "z"].map(Node::new).into() };
    let (seeds, z): (Vec<_>, _) = (new.nodes.iter().map(|it| it.peers).collect(), &new.nodes[2]);
    z.configure(&seeds[..2], 2);
    run(&mut z.command(&["restore", &file]), 1, "cluster.seeds leaves out this node");
    new.nodes.iter().for_each(|node| node.configure(&seeds, 2));
    let changed = |at: usize| [&whole[..at], &[whole[at] ^ 4], &whole[at + 1..]].concat();
    for (bytes, cause) in [
        (whole[..whole.len() - 1].to_vec(), "is truncated"),
        (changed(whole.len() / 2), "is corrupt"),
        (changed(15), "run a newer release"),
        (b"[cluster]".to_vec(), "is no Greenroom archive"),
    ] {
        fs::write(path(z, "bad"), bytes).unwrap();
        run(&mut z.command(&["restore", "bad"]), 1, cause);
    }
    assert_eq!(names(z.folder.path()), ["bad", "node.toml"]);

    run(&mut z.command(&["restore", &file]), 0, "now holds a new cluster");
    new.nodes.iter_mut().for_each(|node| node.start(&[]));
    new.settle();
    assert_eq!(new.nodes[0].status().shards.len(), 12);
}

#[test]
fn a_backup_that_is_cut_short_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = server.local_addr().unwrap().to_string();
    for (length, interrupt, cause) in
        [(99, false, "broke off"), (12, false, "is truncated"), (99, true, "interrupted")]
    {
        let mut command = greenroom(&["backup", "file", "--url", &url]);
        let mut process = Process::start(command.current_dir(folder.path()));
        let (mut stream, _) = server.accept().unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\ngreenroom-ar").unwrap();
        if interrupt {
            process.end_with(Signal::INT);
        }
        drop(stream);
        assert_eq!(process.exit_code(), Some(1));
        process.says(cause);
        assert_eq!(names(folder.path()), [""; 0]);
    }
}

#[test]
fn recover_brings_back_a_lone_survivor_and_shuts_out_the_lost() {
    let mut cluster = Cluster::start(3, &FEW_SHARDS);
    let [a, b, c] = &mut cluster.nodes[..] else { unreachable!() };
    a.process().end_with(Signal::KILL);
    b.process().end_with(Signal::KILL);
    c.process().says("greenroom recover");
    let data = path(c, "data");
    let file = path(c, "c.dump");
    let dump = |folder: &str| greenroom(&["recover", "dump", folder, &file]);
    run(&mut dump(&data), 1, "is in use");
    assert_eq!(c.process().end_with(Signal::TERM), Some(0));
    run(&mut dump(&path(c, "nowhere")), 1, "is no data folder");
    run(&mut dump(&data), 0, "");

    let rebuild = ["recover", "rebuild", &file];
    run(c.command(&rebuild).arg("--yes"), 1, "is not empty");
    fs::rename(&data, path(c, "old")).unwrap();
    run(&mut c.command(&["restore", &file]), 1, "use `greenroom recover`");
    let plan = run(&mut c.command(&rebuild), 2, "nothing was written; pass --yes");
    assert!(plan.contains("take 12 shards") && plan.contains("without a dump: a, b"), "{plan}");
    assert_eq!(names(c.folder.path()), ["c.dump", "node.toml", "old"]);
    run(c.command(&rebuild).arg("--yes"), 0, "now holds a new cluster");

    c.start(&[]);
    run(&mut a.command(&["node"]), 1, "another cluster of the same name");
    for lost in [a, b] {
        fs::remove_dir_all(path(lost, "data")).unwrap();
        lost.start(&[]);
    }
    cluster.settle();
    assert_eq!(cluster.nodes[0].status().shards.len(), 12);
}
