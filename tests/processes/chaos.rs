//! `greenroom chaos`: what it finds, what it admits, and what it leaves behind.

use std::{fs, net::TcpStream};

use greenroom::{Config, sim::Report};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{Process, greenroom};

/// Its limits are far off, so that a busy machine cannot miss them.
const SCENARIO: &str = r#"
duration = "6s"
settings.cluster.shards = 8
expect = { recovery = "120s", convergence = "120s" }
workload = [
    { kind = "counter", rate = 20, keys = 4 },
    { kind = "room", rate = 5 },
    { kind = "jobs", rate = 5 },
    { kind = "cache_tiers", rate = 20, keys = 2 },
    { kind = "sagas", rate = 3 },
]
fault = [
    { at = "500ms", kind = "panic", nodes = ["c"] },
    { at = "1s", kind = "crash", nodes = ["a"], for = "1s" },
    { at = "2s", kind = "clock_skew", nodes = ["b"], by = "1m" },
    { at = "3s", kind = "partition", nodes = ["b"] },
]
"#;

/// The run keeps its nodes' folders under `temporary`.
fn chaos(scenario: &str, temporary: &TempDir) -> Process {
    let file = temporary.path().join("short.toml");
    fs::write(&file, scenario).unwrap();
    let mut command = greenroom(&["chaos", "--seed", "1", "--json"]);
    command.arg("--html").arg(temporary.path().join("report.html"));
    // A child that took this over would refuse to start.
    command.env("GREENROOM_CLUSTER_REPLICAS", "0");
    Process::start(command.arg(file).env("TMPDIR", temporary.path()))
}

fn folders(temporary: &TempDir) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(temporary).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| path.is_dir()).collect()
}

#[test]
fn counters_survive_real_faults_and_the_run_admits_what_it_left_out() {
    let temporary = TempDir::new().unwrap();
    let mut run = chaos(SCENARIO, &temporary);
    assert_eq!(run.exit_code(), Some(0), "{}", run.stdout());
    let report: Report = serde_json::from_str(&run.stdout()).unwrap();
    let checks: Vec<_> = report.checks.iter().map(|check| &*check.name).collect();
    assert_eq!(
        checks.join(" "),
        "no_panic linearizable writes_once progress recovery convergence cache_values saga_ends"
    );
    let json = serde_json::to_value(&report).unwrap();
    let faults = json["timeline"]["faults"].as_array().unwrap().iter();
    let faults: Vec<_> = faults.map(|fault| fault["kind"].as_str().unwrap()).collect();
    assert_eq!(faults, ["panic", "crash", "partition"]);
    let (said, limits) = (run.stderr(), report.limits.join("\n"));
    let (up_front, _) = said.split_once("starting 3 nodes").unwrap();
    for limit in ["not injected: clock_skew b", "not checked: one_activation, sender_order"] {
        assert!(up_front.contains(limit) && limits.contains(limit), "{limits}");
    }
    let page = fs::read_to_string(temporary.path().join("report.html")).unwrap();
    assert!(page.contains(run.stdout().trim()));
    assert_eq!(folders(&temporary).len(), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn usage_is_read_from_the_processes_and_proves_nothing_if_all_were_killed() {
    let scenario = "duration = '4s'\nsettings.cluster.shards = 4\ncluster.nodes = 2\n\
                    expect = { level_after = '0s', recovery = '120s', convergence = '120s' }\n\
                    fault = [{ at = '1s', kind = 'crash', nodes = ['a', 'b'], for = '100ms' }]";
    let temporary = TempDir::new().unwrap();
    let mut run = chaos(scenario, &temporary);
    assert_eq!(run.exit_code(), Some(1), "{}", run.stdout());
    let report: Report = serde_json::from_str(&run.stdout()).unwrap();
    let check = report.checks.iter().find(|check| check.name == "levels_off").unwrap();
    assert!(!check.passed && check.detail.starts_with("memory: UNKNOWN"), "{check:?}");
    let json: serde_json::Value = serde_json::from_str(&run.stdout()).unwrap();
    for resource in ["memory_bytes", "disk_bytes", "open_files"] {
        assert!(json["usage"][0][resource]["median"].as_u64() > Some(0), "{}", json["usage"]);
    }
}

#[test]
fn an_interrupted_run_leaves_no_process_and_no_folder() {
    let scenario = "duration = '1h'\nsettings.cluster.shards = 4\ncluster.nodes = 2\n\
                    fault = [{ at = '0s', kind = 'pause', nodes = ['a'] }]";
    for signal in [Signal::INT, Signal::TERM] {
        let temporary = TempDir::new().unwrap();
        let mut run = chaos(scenario, &temporary);
        run.says("pause a");
        let ports = ["a", "b"].map(|name| {
            let file = folders(&temporary)[0].join(name).join("node.toml");
            Config::load(Some(&file)).unwrap().http.listen
        });
        assert!(ports.iter().all(|port| TcpStream::connect(port).is_ok()));
        assert_eq!(run.end_with(signal), Some(1));
        assert!(ports.iter().all(|port| TcpStream::connect(port).is_err()));
        assert_eq!(folders(&temporary).len(), 0);
    }
}
