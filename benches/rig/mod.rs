//! The processes of one measurement, on loopback, and the orders that they take. It needs Linux.

#![allow(dead_code, unused_imports, reason = "each benchmark uses a part")]

mod cluster;
pub mod load;
pub mod node;
mod process;
pub mod work;

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    net::{Ipv4Addr, TcpListener, UdpSocket},
    path::Path,
    process::Command,
    sync::Mutex,
    time::{Duration, Instant},
};

use tempfile::TempDir;

pub use self::{cluster::ClusterSpec, process::Process};

/// Far beyond any order that ends at all, even in a debug build on a busy machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// How often a rig that waits for an answer looks whether a process has died.
const WATCH: Duration = Duration::from_millis(200);

pub struct Rig {
    /// Those that take orders.
    pub callers: Vec<Process>,
    /// A peer's servers, which its callers drive.
    pub servers: Vec<Process>,
    /// The durable writes that have been acknowledged.
    pub written: f64,
    answers: BTreeMap<String, Vec<f64>>,
    folder: TempDir,
}

/// What the callers of all processes did together. A percentile is that of the worst process.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    pub count: f64,
    pub per_second: f64,
    pub p50_micros: f64,
    pub p99_micros: f64,
    pub longest_micros: f64,
}

impl Calls {
    pub fn of(answers: &[Vec<f64>]) -> Self {
        let most =
            |at: usize| answers.iter().filter_map(|it| it.get(at).copied()).fold(0.0, f64::max);
        let count: f64 = answers.iter().map(|it| it[0]).sum();
        let (p50_micros, p99_micros, longest_micros) = (most(2), most(3), most(4));
        Self { count, per_second: count / most(1), p50_micros, p99_micros, longest_micros }
    }
}

impl Rig {
    /// Its folder is beside the build, since the system's may be in memory, where a sync is free.
    pub fn empty() -> Self {
        std::fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self::under(env!("CARGO_TARGET_TMPDIR"))
    }

    pub fn under(parent: &str) -> Self {
        let folder = TempDir::new_in(parent).unwrap();
        Self {
            callers: Vec::new(),
            servers: Vec::new(),
            written: 0.0,
            answers: Default::default(),
            folder,
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Orders the first caller.
    pub fn ask(&mut self, order: &str) -> Vec<f64> {
        self.ask_each(vec![order.into()]).remove(0)
    }

    /// The same, for an order with figures for several rows: it is carried out only once.
    pub fn ask_once(&mut self, order: &str) -> Vec<f64> {
        if !self.answers.contains_key(order) {
            let answer = self.ask(order);
            self.answers.insert(order.into(), answer);
        }
        self.answers[order].clone()
    }

    pub fn ask_all(&mut self, order: &str) -> Vec<Vec<f64>> {
        self.ask_each(vec![order.into(); self.callers.len()])
    }

    /// Divides the callers, or the rate, of a `closed` or `open` order among the first `processes`.
    pub fn load(&mut self, processes: usize, work: &str, total: u64, millis: u64) -> Calls {
        let count = (processes.min(self.callers.len()) as u64).min(total);
        let orders = (0..count).map(|at| format!("{work} {} {millis}", (total + at) / count));
        Calls::of(&self.ask_each(orders.collect()))
    }

    /// A load of durable writes from all processes. `how` is `closed`, `closed keyed` or `open`.
    pub fn write(&mut self, how: &str, keys: u64, total: u64, millis: u64) -> Calls {
        if self.written == 0.0 {
            self.ask(&format!("fill items {keys}"));
            self.written = keys as f64;
        }
        let calls = self.load(usize::MAX, &format!("{how} items {keys}"), total, millis);
        self.written += calls.count;
        calls
    }

    /// Checks that every acknowledged write was applied, and only once.
    pub fn check_writes(&mut self, keys: u64) {
        let total: f64 = self.ask(&format!("count items {keys}")).iter().sum();
        assert_eq!(total, self.written, "the keys have not taken the acknowledged writes");
    }

    fn ask_each(&mut self, orders: Vec<String>) -> Vec<Vec<f64>> {
        for (caller, order) in self.callers.iter_mut().zip(&orders) {
            caller.order(order);
        }
        let began = Instant::now();
        let wait = |(at, order): (usize, &String)| loop {
            if let Some(answer) = self.callers[at].answer_within(WATCH) {
                break answer;
            }
            for process in self.callers.iter_mut().chain(&mut self.servers) {
                process.assert_running();
            }
            assert!(began.elapsed() < PATIENCE, "there is no answer to {order:?}");
        };
        orders.iter().enumerate().map(wait).collect()
    }
}

/// `program`, each of whose syncs takes `sync_delay` longer. Only a tracer can do that to every
/// program, and with a filter it stops the program at no other system call.
pub fn program(program: impl AsRef<OsStr>, sync_delay: Duration) -> Command {
    if sync_delay.is_zero() {
        return Command::new(program);
    }
    let mut strace = Command::new("strace");
    // With -D the program is our own child, and the tracer ends with it.
    strace.args([
        "-D",
        "-f",
        "--seccomp-bpf",
        "-qqq",
        "-o",
        "/dev/null",
        "--trace=fsync,fdatasync",
    ]);
    strace.arg(format!("--inject=fsync,fdatasync:delay_exit={}us", sync_delay.as_micros()));
    strace.arg(program);
    strace
}

/// A loopback port that is free for TCP and UDP, and that this process has not been given before.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    loop {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        if UdpSocket::bind(address).is_ok() && GIVEN.lock().unwrap().insert(address.port()) {
            return address.port();
        }
    }
}

/// A cluster's secret, or a cookie.
pub fn secret() -> String {
    let mut bytes = [0_u8; 24];
    getrandom::fill(&mut bytes).unwrap();
    bytes.iter().fold("s".to_owned(), |text, byte| text + &format!("{byte:02x}"))
}
