//! What every measured Rust process shares, ours and the peers': its orders, and its work.
//!
//! An order is a line on standard input: words, and then numbers. Its answer is a line on standard
//! output: `=`, and then numbers. A process checks its own results, and exits if one is wrong.
//!
//! | Order | Answer |
//! |---|---|
//! | `settle NODES` | Nothing, once it can do its work |
//! | `tell N`, `tell_threads N`, `tell_many N PRODUCERS`, `ask N`, `ring HOPS ACTORS` | ns each |
//! | `spawn N` | ns each, bytes each |
//! | `remote_tell MILLIS` | Messages, seconds |
//! | `fill WORK KEYS` | Their number, once each key has been written |
//! | `closed WORK SIZE CALLERS MILLIS`, `open WORK SIZE RATE MILLIS` | Calls, seconds, then p50, p99 and the longest in µs |
//! | `closed keyed items KEYS CALLERS MILLIS` | The same, with an idempotency key on each write if there are such |
//! | `count items KEYS` | The writes that each key has taken |
//! | `recover items KEYS` | Their number, once each key has taken a write, however many fail first |

use std::time::Instant;

use tokio::sync::mpsc;

pub const VALUE_BYTES: usize = 100;

pub struct WorkOrder {
    words: String,
    numbers: Vec<u64>,
}

impl WorkOrder {
    pub fn parts(&self) -> (&str, &[u64]) {
        (&self.words, &self.numbers)
    }

    pub fn refuse(&self) -> ! {
        panic!("there is no order {:?}", self.parts())
    }
}

/// From now on the process ends with its input, and at any panic, which a supervisor would hide.
pub fn orders() -> mpsc::Receiver<WorkOrder> {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    let (send, orders) = mpsc::channel(1);
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            let words: Vec<_> =
                line.split(' ').take_while(|it| it.parse::<u64>().is_err()).collect();
            let numbers = line.split(' ').skip(words.len()).map(|it| it.parse().unwrap()).collect();
            let _ = send.blocking_send(WorkOrder { words: words.join(" "), numbers });
        }
        std::process::exit(0)
    });
    orders
}

pub fn answer(figures: &[f64]) {
    println!("= {}", figures.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
}

pub fn value(number: u64) -> Vec<u8> {
    number.to_le_bytes().into_iter().cycle().take(VALUE_BYTES).collect()
}

/// The key of a process's call of this number: all in turn, from a place of its own.
pub fn key_of(call: u64, keys: u64) -> u64 {
    static START: std::sync::LazyLock<u64> =
        std::sync::LazyLock::new(|| u64::from(std::process::id()) * 7919);
    (call + *START) % keys
}

pub fn nanos_each(began: Instant, count: u64) -> f64 {
    began.elapsed().as_nanos() as f64 / count as f64
}

/// Of the process with this id, or of `self`.
pub fn resident_bytes(process: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).expect("it is Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
}

/// Runs `count` tasks to their end on a runtime with a thread for each core, as a web server would.
pub async fn produce<F>(count: u64, producer: impl Fn() -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_time().build().unwrap();
    let tasks: Vec<_> = (0..count).map(|_| runtime.spawn(producer())).collect();
    for task in tasks {
        task.await.unwrap();
    }
    runtime.shutdown_background();
}
