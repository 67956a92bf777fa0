//! Three `greenroom node` processes on default settings: under a surge, losing a node and gaining
//! one. Exits 1 if a figure misses its goal. It needs Unix.
//!
//! `cargo bench --bench cluster -- [surge] [failover] [join]`

#[path = "../tests/processes/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the process tests use the rest")]
mod harness;
mod shared;

use std::{
    ops::Range,
    process::ExitCode,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use rustix::process::Signal;

use self::{
    harness::{Cluster, Node, until},
    shared::{Figure, Options, median},
};

const KEYS: Range<usize> = 0..300;

/// One kill can be lucky: it may fall just before a lease would have been renewed.
const KILLS: usize = 6;

fn main() -> ExitCode {
    shared::play(&[("surge", surge), ("failover", failover), ("join", join)])
}

fn workers(node: &Node) -> u64 {
    node.jobs()["workers"].as_u64().unwrap()
}

fn surge(options: &Options) -> Vec<Figure> {
    // The seconds of the load that count. The pool grows in those before.
    let (callers, seconds) = options.pick((128, 4..15), (2, 0..1));
    let [warm, end] = [seconds.start, seconds.end].map(Duration::from_secs);
    let cluster = Cluster::start(3, &[]);
    let node = &cluster.nodes[0];
    let at_rest = workers(node);
    let start = Instant::now();
    let caller = || {
        let mut client = node.client();
        let mut times = Vec::new();
        while start.elapsed() < end {
            let sent = Instant::now();
            let reply = client.json("POST /v1/pools/jobs/run", r#"{"sleep_ms": 20}"#);
            assert!(reply["node"] == *node.name && sent.elapsed() >= Duration::from_millis(20));
            times.extend((start.elapsed() >= warm).then(|| (start.elapsed(), sent.elapsed())));
        }
        times
    };
    let calls: Vec<_> = thread::scope(|scope| {
        let callers: Vec<_> = (0..callers).map(|_| scope.spawn(caller)).collect();
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    });
    let ended = Instant::now();
    let peak = workers(node);
    until(|| {
        sleep(Duration::from_millis(250));
        let now = workers(node);
        (now <= at_rest * 2).then_some(()).ok_or(format!("the pool has {now} workers"))
    });
    let shrunk = ended.elapsed().as_secs_f64();

    let p95 = |seconds: Range<u64>| {
        let within = calls.iter().filter(|(at, _)| seconds.contains(&at.as_secs()));
        let mut times: Vec<_> = within.map(|(_, took)| took.as_secs_f64() * 1e3).collect();
        times.sort_by(f64::total_cmp);
        times.get(times.len() * 95 / 100).copied().unwrap_or(f64::INFINITY)
    };
    let worst = seconds.clone().map(|second| p95(second..second + 1)).fold(0.0, f64::max);
    let rate = calls.len() as f64 / (end - warm).as_secs_f64();
    vec![
        Figure::new("p95 from the fifth second on", p95(seconds), "ms").at_most(200.0),
        Figure::new("p95 of the worst of those seconds", worst, "ms").at_most(200.0),
        Figure::new("jobs", rate, "a second"),
        Figure::new("pool at the end of the load", peak as f64, "workers"),
        Figure::new("until it is within twice its minimum", shrunk, "s").at_most(120.0),
    ]
}

fn failover(options: &Options) -> Vec<Figure> {
    let mut cluster = Cluster::start(3, &[]);
    let mut answered = Vec::new();
    let mut back = 0.0;
    let mut lost = 0;
    for round in 0..options.pick(KILLS, 1) {
        let victim = round % 3;
        let survivor = (round + 1) % 3;
        let keys = round * KEYS.len()..(round + 1) * KEYS.len();
        cluster.nodes[survivor].write_keys(keys.clone());
        sleep(Duration::from_secs(1));

        let killed = Instant::now();
        assert_eq!(cluster.nodes[victim].process().end_with(Signal::KILL), None);
        lost += cluster.nodes[survivor].missing_keys(keys).len();
        answered.push(killed.elapsed().as_secs_f64());

        let restarted = Instant::now();
        cluster.nodes[victim].start(&[]);
        cluster.settle();
        assert!(cluster.nodes[survivor].leads()[&cluster.nodes[victim].name] > 0);
        back = restarted.elapsed().as_secs_f64().max(back);
    }
    let worst = answered.iter().copied().fold(0.0, f64::max);
    vec![
        Figure::new("kill -9 until 300 keys have answered, median", median(answered), "s"),
        Figure::new("the same, worst", worst, "s").at_most(1.5),
        Figure::faults("lost", lost as f64, "values"),
        Figure::new("restart until the leads are balanced, worst", back, "s"),
    ]
}

fn join(options: &Options) -> Vec<Figure> {
    let mut cluster = Cluster::start(3, &[]);
    let still = Duration::from_secs(options.pick(5, 1));
    cluster.nodes[0].write_keys(KEYS);
    let mut fourth = cluster.newcomer("d");
    let start = Instant::now();
    fourth.start(&[]);
    cluster.nodes.push(fourth);
    cluster.settle();
    let balanced = start.elapsed().as_secs_f64();

    // Moves go on below 1.3 times the share, and values must outlast the last of them.
    let mut last = (Instant::now(), Vec::new());
    until(|| {
        let shards = cluster.nodes[0].status().shards;
        if shards != last.1 {
            last = (Instant::now(), shards);
        }
        (last.0.elapsed() >= still).then_some(()).ok_or("shards move".into())
    });
    let leads = cluster.nodes[0].leads();
    let share = leads.values().sum::<usize>() as f64 / 4.0;
    let worst = *leads.values().max().unwrap() as f64 / share;
    vec![
        Figure::new("until no node leads over 1.3 times its share", balanced, "s").at_most(60.0),
        Figure::new("until the last move", (last.0 - start).as_secs_f64(), "s"),
        Figure::new("most leads on one node then", worst, "of a share").at_most(1.3),
        Figure::faults("lost", cluster.nodes[3].missing_keys(KEYS).len() as f64, "values"),
    ]
}
