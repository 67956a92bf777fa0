//! The two programs of `examples/releases`, rolled forwards and back under load.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Client, Node, Process, until};

const ACCOUNTS: u64 = 16;

/// Orders that have been started and are not paid yet, at any time.
const IN_FLIGHT: u64 = 24;

/// Cargo builds examples for a whole `cargo test`, but not for a single test target, and does not
/// say where they are. So it is asked, which mostly finds nothing to do.
pub fn programs<const N: usize>(names: [&str; N]) -> [PathBuf; N] {
    let Some(cargo) = std::env::var_os("CARGO") else {
        // The test was started by hand, and takes them as they were last built.
        let examples = Path::new(env!("CARGO_BIN_EXE_greenroom")).with_file_name("examples");
        return names.map(|name| examples.join(name));
    };
    let mut cargo = Command::new(cargo);
    cargo.args(["build", "--offline", "--message-format=json"]);
    cargo.args(names.iter().flat_map(|&name| ["--example", name]));
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    // Build scripts watch the variables that describe a package, and would run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let messages: Vec<_> = messages.map(Result::unwrap).collect();
    names.map(|name| {
        let built = messages.iter().filter(|it| it["target"]["name"] == name);
        built.filter_map(|it| it["executable"].as_str()).next_back().unwrap().into()
    })
}

pub fn launch(program: &Path, node: &Node, variables: &[(&str, &str)]) -> Process {
    let mut command = Command::new(program);
    command.args(["node", "--config", "node.toml"]).current_dir(node.folder.path());
    command.env_clear().env("GREENROOM_CLUSTER_SHARDS", "12").envs(variables.iter().copied());
    Process::start(command.stdin(Stdio::null()))
}

pub fn await_ready(node: &Node, process: &mut Process) {
    process.says("listening");
    until(|| {
        process.assert_running();
        let answer = node.client().ask("GET /readyz", "");
        (answer.status == 200).then_some(()).ok_or(answer.text())
    });
}

/// Asks until the answer is no passing failure. Nothing may have to wait for an upgrade.
fn insist(client: &mut Client, head: &str, body: &str) -> Value {
    until(|| {
        let answer = client.ask(head, body);
        let is_passing = [503, 504].contains(&answer.status) && !answer.text().contains("upgrade");
        assert!(answer.status < 300 || is_passing, "{head}: {}", answer.text());
        let json = serde_json::from_slice(&answer.body).unwrap_or_default();
        (!is_passing).then_some(json).ok_or(answer.text())
    })
}

fn pay(client: &mut Client, order: u64) {
    let head = format!("POST /v1/workflows/order/{order}/signals/paid\nIdempotency-Key: pay");
    insist(client, &head, "null");
}

/// In each round it makes a deposit, starts an order, and pays an earlier one.
struct Load {
    rounds: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Load {
    fn start(through: SocketAddr) -> Self {
        let rounds = Arc::new(AtomicU64::new(0));
        let stop = Arc::new(AtomicBool::new(false));
        let done = rounds.clone();
        let is_stopped = stop.clone();
        let thread = thread::spawn(move || {
            let mut client = Client::connect(through);
            for round in (0_u64..).take_while(|_| !is_stopped.load(SeqCst)) {
                let account = round % ACCOUNTS;
                let key = format!("Idempotency-Key: {round}");
                let head = format!("POST /v1/entities/account/{account}/deposit\n{key}");
                assert_eq!(insist(&mut client, &head, "1"), round / ACCOUNTS + 1);
                let head = format!("POST /v1/workflows/order/{round}\n{key}");
                insist(&mut client, &head, &round.to_string());
                round.checked_sub(IN_FLIGHT).into_iter().for_each(|it| pay(&mut client, it));
                done.store(round + 1, SeqCst);
            }
        });
        Self { rounds, stop, thread }
    }

    fn goes_on_for(&self, rounds: u64) {
        let goal = self.rounds.load(SeqCst) + rounds;
        until(|| {
            assert!(!self.thread.is_finished(), "the load has failed");
            (self.rounds.load(SeqCst) >= goal).then_some(()).ok_or("the load is stuck".into())
        });
    }

    fn finish(self) -> u64 {
        self.stop.store(true, SeqCst);
        self.thread.join().unwrap();
        self.rounds.load(SeqCst)
    }
}

struct Shop {
    nodes: [Node; 3],
    processes: [Process; 3],
    load: Load,
}

impl Shop {
    fn replace(&mut self, at: usize, program: &Path) {
        assert_eq!(self.processes[at].end_with(Signal::TERM), Some(0));
        self.processes[at] = launch(program, &self.nodes[at], &[]);
        await_ready(&self.nodes[at], &mut self.processes[at]);
        until(|| {
            let leads = self.nodes[at].leads();
            leads.contains_key(&self.nodes[at].name).then_some(()).ok_or(format!("{leads:?}"))
        });
        self.load.goes_on_for(ACCOUNTS);
    }

    fn roll(&mut self, program: &Path) {
        (0..3).for_each(|at| self.replace(at, program));
    }
}

#[test]
fn a_shop_is_upgraded_rolled_back_and_upgraded_for_good_and_loses_nothing() {
    const REDEEM: &str = "POST /v1/entities/coupon/spring/redeem\nIdempotency-Key: first";
    let [v1, v2] = programs(["shop-v1", "shop-v2"]);
    let nodes = ["a", "b", "c"].map(Node::new);
    let front = Node::new("front");
    let seeds = nodes.each_ref().map(|node| node.peers);
    nodes.iter().chain([&front]).for_each(|node| node.configure(&seeds, 3));
    let mut processes = nodes.each_ref().map(|node| launch(&v1, node, &[]));
    let mut caller = launch(&v1, &front, &[("GREENROOM_NODE_CLIENT", "true")]);
    nodes.iter().zip(&mut processes).for_each(|(node, process)| await_ready(node, process));
    await_ready(&front, &mut caller);
    let mut shop = Shop { nodes, processes, load: Load::start(front.http) };
    shop.load.goes_on_for(IN_FLIGHT);

    shop.replace(0, &v2);
    for node in &shop.nodes[..2] {
        until(|| {
            let answer = node.client().ask(REDEEM, "");
            assert_ne!(answer.status, 200);
            let text = answer.text();
            let is_named = text.contains("entity:coupon") && text.contains("lack it: b, c");
            let is_retryable = answer.status == 503 && answer.headers.contains_key("retry-after");
            (is_named && is_retryable).then_some(()).ok_or(text)
        });
    }
    let status = shop.nodes[0].command(&["status"]).output().unwrap();
    let status = String::from_utf8_lossy(&status.stdout);
    for row in [&["front", "client"][..], &["entity:coupon", "-", "1", "b", "c"]] {
        let is_row = |line: &str| line.split_whitespace().take(row.len()).eq(row.iter().copied());
        assert!(status.lines().any(is_row), "{status}");
    }
    (1..3).for_each(|at| shop.replace(at, &v2));
    shop.roll(&v1);
    shop.roll(&v2);

    let redeemed = until(|| {
        let answer = shop.nodes[0].client().ask(REDEEM, "");
        (answer.status == 200).then(|| answer.text()).ok_or(answer.text())
    });
    assert_eq!(redeemed, "1");
    assert_eq!(shop.processes[2].end_with(Signal::TERM), Some(0));
    let mut refused = launch(&v1, &shop.nodes[2], &[]);
    assert_eq!(refused.exit_code(), Some(1));
    let reason = "too old for the cluster, which has put to use entity:coupon";
    assert!(refused.stderr().contains(reason), "{}", refused.stderr());
    shop.load.goes_on_for(ACCOUNTS);
    shop.processes[2] = launch(&v2, &shop.nodes[2], &[]);
    await_ready(&shop.nodes[2], &mut shop.processes[2]);

    let rounds = shop.load.finish();
    let mut client = front.client();
    (rounds - IN_FLIGHT..rounds).for_each(|order| pay(&mut client, order));
    for order in 0..rounds {
        let ended = until(|| {
            let state =
                insist(&mut client, &format!("GET /v1/workflows/order/{order}?wait=5s"), "");
            if state["status"] == "running" { Err(state.to_string()) } else { Ok(state) }
        });
        assert_eq!(ended["result"], format!("goods for {order}"), "{ended}");
    }
    let mut balance =
        |key: &str| insist(&mut client, &format!("POST /v1/entities/account/{key}/deposit"), "0");
    assert_eq!(balance("shop"), (0..rounds).sum::<u64>());
    let deposits = (0..ACCOUNTS).map(|it| balance(&it.to_string()).as_u64().unwrap());
    assert_eq!(deposits.sum::<u64>(), rounds);
    assert!(!front.folder.path().join("data").exists());
    eprintln!("{rounds} deposits and orders");
}
