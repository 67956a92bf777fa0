//! Three `greenroom node` processes on default settings: at rest, under a surge, losing a node and
//! gaining one. Exits 1 if a figure misses its goal. It needs Unix, and `idle` needs Linux.
//!
//! `cargo bench --bench cluster -- [idle] [surge] [failover] [join]`

#[path = "../tests/processes/harness/mod.rs"]
mod harness;

use std::{
    ops::Range,
    process::ExitCode,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use rustix::process::Signal;

use self::harness::{Cluster, Node, Process, until};

const KEYS: Range<usize> = 0..300;

/// One kill can be lucky: it may fall just before a lease would have been renewed.
const KILLS: usize = 6;

const CALLERS: usize = 128;
const SURGE: Duration = Duration::from_secs(15);

/// The fifth second begins here.
const WARM: Duration = Duration::from_secs(4);

const IDLE: Duration = Duration::from_secs(20);

struct Figure {
    what: &'static str,
    value: f64,
    unit: &'static str,
    at_most: Option<f64>,
}

fn figure(what: &'static str, value: f64, unit: &'static str, at_most: Option<f64>) -> Figure {
    Figure { what, value, unit, at_most }
}

type Scene = fn(Cluster) -> Vec<Figure>;

fn main() -> ExitCode {
    let scenes: [(_, Scene); 4] =
        [("idle", idle), ("surge", surge), ("failover", failover), ("join", join)];
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    let filters: Vec<_> = arguments.iter().filter(|it| !it.starts_with('-')).collect();
    let is_wanted = |name: &str| filters.is_empty() || filters.iter().any(|it| name.contains(*it));
    let mut has_missed = false;
    for (name, scene) in scenes.into_iter().filter(|(name, _)| is_wanted(name)) {
        for Figure { what, value, unit, at_most } in scene(Cluster::start(3, &[])) {
            let misses = at_most.is_some_and(|goal| value > goal);
            let verdict = if misses { "MISSES" } else { "meets" };
            let verdict = at_most.map(|goal| format!("{verdict} {goal}")).unwrap_or_default();
            let line = format!("{name:9}{what:48}{value:9.2} {unit:12}{verdict}");
            println!("{}", line.trim_end());
            has_missed |= misses;
        }
    }
    ExitCode::from(u8::from(has_missed))
}

/// User and system time, from `/proc`.
fn cpu_seconds(process: &Process) -> Option<f64> {
    let file = format!("/proc/{}/stat", process.id().as_raw_nonzero());
    let stat = std::fs::read_to_string(file).ok()?;
    let fields = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: Option<f64> = fields.map(|field| field.parse::<f64>().ok()).sum();
    Some(ticks? / rustix::param::clock_ticks_per_second() as f64)
}

fn idle(mut cluster: Cluster) -> Vec<Figure> {
    let mut cpu =
        || cluster.nodes.iter_mut().map(|it| cpu_seconds(it.process())).sum::<Option<f64>>();
    // The last leads of the founding may still be moving.
    sleep(Duration::from_secs(5));
    let (before, start) = (cpu(), Instant::now());
    sleep(IDLE);
    let Some((before, after)) = before.zip(cpu()) else {
        eprintln!("idle: skipped, since there is no /proc");
        return Vec::new();
    };
    let percent = (after - before) / start.elapsed().as_secs_f64() * 100.0;
    let status = cluster.nodes[0].status();
    assert!(status.all_connected && status.shards.iter().all(|shard| shard.leader.is_some()));
    let memory = status.nodes.iter().map(|node| node.memory_bytes).max().unwrap();
    vec![
        figure("CPU of all three nodes", percent, "% of a core", Some(5.0)),
        figure("memory of the largest node", memory as f64 / 1e6, "MB", Some(60.0)),
    ]
}

fn workers(node: &Node) -> u64 {
    node.jobs()["workers"].as_u64().unwrap()
}

fn surge(cluster: Cluster) -> Vec<Figure> {
    let node = &cluster.nodes[0];
    let (at_rest, start) = (workers(node), Instant::now());
    let caller = || {
        let (mut client, mut times) = (node.client(), Vec::new());
        while start.elapsed() < SURGE {
            let sent = Instant::now();
            let reply = client.json("POST /v1/pools/jobs/run", r#"{"sleep_ms": 20}"#);
            assert!(reply["node"] == *node.name && sent.elapsed() >= Duration::from_millis(20));
            times.extend((start.elapsed() >= WARM).then(|| (start.elapsed(), sent.elapsed())));
        }
        times
    };
    let calls: Vec<_> = thread::scope(|scope| {
        let callers: Vec<_> = (0..CALLERS).map(|_| scope.spawn(caller)).collect();
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    });
    let (ended, peak) = (Instant::now(), workers(node));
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
    let seconds = WARM.as_secs()..SURGE.as_secs();
    let worst = seconds.clone().map(|second| p95(second..second + 1)).fold(0.0, f64::max);
    let rate = calls.len() as f64 / (SURGE - WARM).as_secs_f64();
    vec![
        figure("p95 from the fifth second on", p95(seconds), "ms", Some(200.0)),
        figure("p95 of the worst of those seconds", worst, "ms", Some(200.0)),
        figure("jobs", rate, "a second", None),
        figure("pool at the end of the load", peak as f64, "workers", None),
        figure("until it is within twice its minimum", shrunk, "s", Some(120.0)),
    ]
}

fn failover(mut cluster: Cluster) -> Vec<Figure> {
    let (mut answered, mut back, mut lost) = (Vec::new(), 0.0, 0);
    for round in 0..KILLS {
        let (victim, survivor) = (round % 3, (round + 1) % 3);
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
    answered.sort_by(f64::total_cmp);
    vec![
        figure("kill -9 until 300 keys have answered, median", answered[KILLS / 2], "s", None),
        figure("the same, worst", answered[KILLS - 1], "s", Some(1.5)),
        figure("lost", lost as f64, "values", Some(0.0)),
        figure("restart until the leads are balanced, worst", back, "s", None),
    ]
}

fn join(mut cluster: Cluster) -> Vec<Figure> {
    cluster.nodes[0].write_keys(KEYS);
    let (mut fourth, start) = (cluster.newcomer("d"), Instant::now());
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
        (last.0.elapsed() >= Duration::from_secs(5)).then_some(()).ok_or("shards move".into())
    });
    let leads = cluster.nodes[0].leads();
    let share = leads.values().sum::<usize>() as f64 / 4.0;
    let worst = *leads.values().max().unwrap() as f64 / share;
    vec![
        figure("until no node leads over 1.3 times its share", balanced, "s", Some(60.0)),
        figure("until the last move", (last.0 - start).as_secs_f64(), "s", None),
        figure("most leads on one node then", worst, "of a share", Some(1.3)),
        figure("lost", cluster.nodes[3].missing_keys(KEYS).len() as f64, "values", Some(0.0)),
    ]
}
