//! The tour.

use std::path::Path;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{Client, Process, greenroom, until};

fn demo(arguments: &[&str], folder: &Path) -> Process {
    Process::start(greenroom(&["demo"]).args(arguments).env("TMPDIR", folder).current_dir(folder))
}

fn files(folder: &TempDir) -> usize {
    folder.path().read_dir().unwrap().count()
}

#[test]
fn the_tour_passes_and_the_cluster_that_stays_bears_it_out() {
    let folder = TempDir::new().unwrap();
    let mut demo = demo(&["--stay"], folder.path());
    (1..=5).for_each(|step| demo.says(&format!("[{step}/5]")));
    demo.says("/ for the dashboard");
    demo.says("stays up");
    let summary = demo.stdout();
    for observed in ["workers 2 → ", "moves kept", "300 of 300 keys", "d has 64 replicas"] {
        assert!(summary.contains(observed), "{summary}");
    }
    assert!(!demo.stderr().contains(['\r', '\u{1b}']), "progress in a file is plain lines");

    let addresses: Vec<_> = summary.lines().filter_map(|it| it.split_once("http://")).collect();
    assert_eq!(addresses.len(), 3, "{summary}");
    for (_, address) in addresses {
        let mut client = Client::connect(address.parse().unwrap());
        assert_eq!(client.ask("GET /v1/cache/key-300", "").text(), "value-300");
        until(|| {
            let decisions = client.json("GET /v1/scaling/decisions", "").to_string();
            decisions.contains("replace_node").then_some(()).ok_or(decisions)
        });
    }
    assert_eq!((demo.end_with(Signal::TERM), files(&folder)), (Some(0), 0));
}

#[test]
fn ctrl_c_fails_the_tour_and_leaves_nothing_behind() {
    let folder = TempDir::new().unwrap();
    let mut demo = demo(&[], folder.path());
    demo.says("node a listens");
    assert_eq!(files(&folder), 1);
    assert_eq!((demo.end_with(Signal::INT), files(&folder)), (Some(1), 0));
    assert!(demo.stderr().contains("interrupted") && demo.stdout().is_empty());
}
