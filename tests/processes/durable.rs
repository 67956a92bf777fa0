//! Durable entities through the life of a cluster. `simulations/` has them under faults.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use rustix::process::Signal;

use crate::harness::{Client, Cluster, Node, Process, greenroom, until};

const FEW_SHARDS: [(&str, &str); 1] = [("GREENROOM_CLUSTER_SHARDS", "12")];
const KEYS: u64 = 12;

/// Sends a command under `key` until it has an answer.
fn command(client: &mut Client, path: &str, key: &str, body: &str) -> serde_json::Value {
    until(|| {
        let answer = client.ask(&format!("POST /v1/entities/{path}\nIdempotency-Key: {key}"), body);
        assert!(matches!(answer.status, 200 | 503 | 504), "{}", answer.text());
        (answer.status == 200)
            .then(|| serde_json::from_slice(&answer.body).unwrap())
            .ok_or(answer.text())
    })
}

/// The sum of `field` over the entities 0 to [`KEYS`].
fn sum(node: &Node, kind: &str, field: &str) -> u64 {
    let mut client = node.client();
    let mut read = |key| {
        let answer = client.ask(&format!("POST /v1/entities/{kind}/{key}/get"), "");
        let reply = serde_json::from_slice::<serde_json::Value>(&answer.body).unwrap();
        reply[field].as_u64().ok_or(answer.text())
    };
    (0..KEYS).map(|key| until(|| read(key))).sum()
}

/// Runs `story` while `call` is made again and again with a rising number. Returns the calls made.
fn under_load(
    mut client: Client,
    call: fn(&mut Client, u64),
    story: impl FnOnce(&AtomicU64),
) -> u64 {
    let made = AtomicU64::new(0);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                call(&mut client, made.load(SeqCst));
                made.fetch_add(1, SeqCst);
                // Paces the load, so that it leaves the machine to the nodes.
                thread::sleep(Duration::from_millis(2));
            }
        });
        let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| story(&made)));
        is_over.store(true, SeqCst);
        ended.unwrap();
    });
    made.into_inner()
}

fn add_one(client: &mut Client, n: u64) {
    let reply =
        command(client, &format!("counter/{}/add", n % KEYS), &n.to_string(), r#"{"n": 1}"#);
    assert_eq!(reply["value"], n / KEYS + 1);
}

fn more_calls(made: &AtomicU64, count: u64) {
    let goal = made.load(SeqCst) + count;
    until(|| (made.load(SeqCst) >= goal).then_some(()).ok_or("the calls have stalled".into()));
}

#[track_caller]
fn succeeds(command: &mut std::process::Command) {
    assert_eq!(Process::start(command).exit_code(), Some(0), "{command:?}");
}

#[test]
fn a_repeated_key_gets_the_first_answer_even_after_a_kill() {
    let mut cluster = Cluster::start(1, &FEW_SHARDS);
    for _ in 0..2 {
        let mut client = cluster.nodes[0].client();
        assert_eq!(command(&mut client, "counter/k/add", "one", r#"{"n": 5}"#)["value"], 5);
        assert_eq!(command(&mut client, "counter/k/add", "\"one\"", r#"{ "n":5 }"#)["value"], 5);
        for (key, status, code) in
            [("one", 422, "key_reused"), ("\"\"", 400, "bad_idempotency_key")]
        {
            let answer = client.ask(
                &format!("POST /v1/entities/counter/k/add\nIdempotency-Key: {key}"),
                r#"{"n": 6}"#,
            );
            assert!(answer.status == status && answer.text().contains(code), "{}", answer.text());
        }
        succeeds(&mut cluster.nodes[0].command(&[
            "call",
            "counter/k",
            "add",
            r#"{"n": 5}"#,
            "--key",
            "one",
        ]));
        assert_eq!(client.json("POST /v1/entities/counter/k/get", "")["value"], 5);
        cluster.nodes[0].process().end_with(Signal::KILL);
        cluster.nodes[0].start(&[]);
        cluster.settle();
    }
}

#[test]
fn a_backup_taken_while_money_moves_restores_with_the_total_intact() {
    let old = Cluster::start(3, &FEW_SHARDS);
    for key in 0..KEYS {
        command(
            &mut old.nodes[0].client(),
            &format!("account/{key}/deposit"),
            "open",
            r#"{"amount": 1000}"#,
        );
    }
    let pay = |client: &mut Client, n: u64| {
        let body = format!(r#"{{"to": "{}", "amount": {}}}"#, n / 2 * 7 % KEYS, n % 9 + 1);
        command(client, &format!("account/{}/pay", n % KEYS), &n.to_string(), &body);
    };
    let files = ["first", "second"].map(|name| old.nodes[1].folder.path().join(name));
    under_load(old.nodes[0].client(), pay, |made| {
        for file in &files {
            more_calls(made, 100);
            succeeds(old.nodes[1].command(&["backup"]).arg(file));
        }
    });
    for file in files {
        let mut new = Cluster { nodes: vec![Node::new("x")] };
        succeeds(new.nodes[0].command(&["restore"]).arg(file));
        new.nodes[0].start(&[]);
        // Money that was on its way arrives once the new cluster runs. Payments from every account
        // to every other follow it down the same outboxes, and are too large to be overlooked.
        let mut client = new.nodes[0].client();
        for (from, to) in (0..KEYS).flat_map(|from| (0..KEYS).map(move |to| (from, to))) {
            command(
                &mut client,
                &format!("account/{from}/deposit"),
                &format!("d{to}"),
                r#"{"amount": 100000}"#,
            );
            command(
                &mut client,
                &format!("account/{from}/pay"),
                &format!("p{to}"),
                &format!(r#"{{"to": "{to}", "amount": 100000}}"#),
            );
        }
        let added = KEYS * KEYS * 100_000;
        until(|| {
            (sum(&new.nodes[0], "account", "balance") >= added)
                .then_some(())
                .ok_or("money is on its way".into())
        });
        assert_eq!(sum(&new.nodes[0], "account", "balance") - added, KEYS * 1000);
    }
}

#[test]
fn a_cluster_grows_from_one_node_to_six_and_back_and_keeps_every_write() {
    let mut cluster = Cluster::start(1, &FEW_SHARDS);
    let seed = cluster.nodes[0].peers;
    // The load goes to the second node, which is the one that stays.
    let join = |cluster: &mut Cluster, name| {
        let mut node = Node::new(name);
        node.configure(&[seed], 1);
        node.start(&FEW_SHARDS);
        cluster.nodes.push(node);
    };
    (0..KEYS).for_each(|key| {
        _ = command(
            &mut cluster.nodes[0].client(),
            &format!("account/{key}/deposit"),
            "k",
            r#"{"amount": 1}"#,
        )
    });
    join(&mut cluster, "b");
    let made = under_load(cluster.nodes[1].client(), add_one, |made| {
        ["c", "d", "e", "f"].into_iter().for_each(|name| join(&mut cluster, name));
        until(|| {
            let status = cluster.nodes[1].status();
            let hosts = |name| status.shards.iter().any(|it| it.replicas.contains(name));
            let hosting = status.nodes.iter().filter(|node| hosts(&node.name)).count();
            (hosting == 6).then_some(()).ok_or(format!("{hosting} nodes have replicas"))
        });
        for at in [5, 4, 3, 2, 0] {
            more_calls(made, 12);
            succeeds(&mut cluster.nodes[1].command(&[
                "drain",
                &cluster.nodes[at].name,
                "--allow-fewer-replicas",
            ]));
            assert_eq!(cluster.nodes[at].process().exit_code(), Some(0));
        }
    });
    let last = &cluster.nodes[1];
    assert_eq!(
        (sum(last, "counter", "value"), sum(last, "account", "balance"), last.status().node_count),
        (made, KEYS, 1)
    );
}

#[test]
fn recovery_from_a_lost_majority_keeps_every_write_that_the_survivor_has() {
    let mut cluster = Cluster::start(3, &FEW_SHARDS);
    let [a, b, c] = &mut cluster.nodes[..] else { unreachable!() };
    // With one node down, every acknowledged write is on both of the others.
    a.process().end_with(Signal::KILL);
    let made = under_load(c.client(), add_one, |made| more_calls(made, 100));
    b.process().end_with(Signal::KILL);
    c.process().end_with(Signal::KILL);

    let mut heir = Node::new("x");
    let dump = c.folder.path().join("dump");
    succeeds(greenroom(&["recover", "dump"]).arg(c.folder.path().join("data")).arg(&dump));
    succeeds(heir.command(&["recover", "rebuild", "--yes"]).arg(&dump));
    heir.start(&[]);
    // Its keys have come along too.
    add_one(&mut heir.client(), made - 1);
    assert_eq!(sum(&heir, "counter", "value"), made);
}
