//! The Compose file of cluster-config/, on a real Docker engine, with this build's binary.
#![cfg(target_os = "linux")]

mod load;
mod project;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use greenroom::cluster::{ClusterStatus, NodeState};

use self::{
    load::{Load, Ports},
    project::Project,
};

const NODES: [&str; 3] = ["a", "b", "c"];

/// Far beyond any wait that ends at all, even in a debug build on a busy machine.
const PATIENCE: Duration = Duration::from_secs(150);

/// Tries until `look` succeeds. Its error says how things stand.
#[track_caller]
fn until<T>(mut look: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Ok(found) => return found,
            Err(state) => assert!(start.elapsed() < PATIENCE, "waited in vain: {state}"),
        }
        sleep(Duration::from_millis(200));
    }
}

/// Waits until every node is ready, sees all up and connected, and sees every shard whole and led.
#[track_caller]
fn settle(project: &Project, ports: &Ports) {
    for node in NODES {
        ports.open(node, until(|| project.port(node)));
    }
    until(|| {
        NODES.into_iter().try_for_each(|node| {
            ports.ask(node, "GET /readyz", "", "")?;
            let status = ports.ask(node, "GET /v1/cluster", "", "")?;
            let ClusterStatus { nodes, shards, all_connected, .. } =
                serde_json::from_str(&status).unwrap();
            let up = nodes.iter().filter(|it| it.state == NodeState::Up).count();
            let whole = shards.iter().filter(|it| it.leader.is_some() && it.replicas.len() == 3);
            match (up, whole.count(), all_connected) {
                (3, 64, true) => Ok(()),
                seen => Err(format!("{node} sees (up, whole, connected) = {seen:?}")),
            }
        })
    });
}

#[test]
fn a_compose_cluster_loses_nothing_to_kills_cuts_new_addresses_and_restarts() {
    let began = Instant::now();
    let project = Project::up();
    let ports = Ports::new(project.token());
    settle(&project, &ports);
    for node in NODES {
        until(|| match &*project.inspect(node, "{{.State.Health.Status}}") {
            "healthy" => Ok(()),
            health => Err(format!("{node} is {health}")),
        });
    }
    assert_eq!(project.inspect("a", "{{.Config.User}}"), "65532:65532");
    assert!(project.exec("a", &["status"]).unwrap().contains("3 of 3 nodes up"));
    let stranger = Ports::new("wrong".into());
    stranger.open("a", project.port("a").unwrap());
    let refusal = stranger.ask("a", "GET /v1/cluster", "", "").unwrap_err();
    assert!(refusal.contains("HTTP/1.1 401"), "{refusal}");

    let load = Load::start(&ports);
    let passed = |step: &str| {
        settle(&project, &ports);
        load.write_to_every_counter();
        let (seconds, writes) = (began.elapsed().as_secs(), load.acknowledged());
        eprintln!("{seconds:>4} s, {writes:>6} writes: {step}");
    };
    passed("formed by DNS");

    ports.close("a");
    project.container(&["kill"], "a");
    load.write_to_every_counter();
    project.container(&["start"], "a");
    passed("a was killed");

    ports.close("b");
    project.network("disconnect", "b");
    until(|| project.exec("b", &["ready"]).err().ok_or("b is still ready".into()));
    let refusal = project.exec("b", &["call", "counter/alone", "add", r#"{"n": 1}"#]).unwrap_err();
    assert!(
        ["no_leader", "unreachable", "timeout"].iter().any(|it| refusal.contains(it)),
        "{refusal}"
    );
    load.write_to_every_counter();
    project.network("connect", "b");
    passed("b was cut off");

    let old = project.address("c");
    ports.close("c");
    project.container(&["kill"], "c");
    project.take_an_address("first-squatter");
    project.container(&["start"], "c");
    assert_ne!(project.address("c"), old);
    passed("c came back on a new address");

    let old = project.address("a");
    ports.close("a");
    project.network("disconnect", "a");
    project.take_an_address("second-squatter");
    project.network("connect", "a");
    until(|| match &*project.inspect("a", "{{.RestartCount}} {{.State.Status}}") {
        "1 running" => Ok(()),
        state => Err(format!("a has not started itself again: {state}")),
    });
    assert_ne!(project.address("a"), old);
    passed("a's address changed while it ran");

    for node in NODES {
        ports.close(node);
        project.container(&["stop"], node);
        assert_eq!(project.inspect(node, "{{.State.ExitCode}}"), "0");
        project.container(&["start"], node);
        passed(&format!("{node} was restarted"));
    }

    NODES.into_iter().for_each(|node| ports.close(node));
    project.compose(&["kill", "a", "b", "c"]);
    project.compose(&["down"]);
    project.compose(&["up", "-d", "c", "b", "a"]);
    passed("all were killed, and replaced by new containers on a new network");

    let written = load.finish();
    for node in NODES {
        for (counter, count) in written.iter().enumerate() {
            let path = format!("POST /v1/entities/counter/{counter}/get");
            let value = load::value(&until(|| ports.ask(node, &path, "", "{}")));
            assert_eq!(value, *count, "counter {counter}, through {node}");
        }
    }
    eprintln!("all {} acknowledged writes are there, once each", written.iter().sum::<u64>());
    assert_eq!(project.remove(), "", "something is left behind");
}
