//! Durable entities of 100 B on three processes: memory, restart and disk, by the number of
//! entities; and one process under a memory limit. Exits 1 if a figure misses its goal. It needs Linux.
//!
//! `cargo bench --bench entities -- [ENTITIES ...] [limit]`
//!
//! The nodes are this program. Each makes its own share of the calls, so that HTTP costs nothing.

#[path = "../tests/processes/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the process tests use the rest")]
mod harness;
mod shared;

use std::{
    process::ExitCode,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use greenroom::{
    Node,
    actix::Message,
    actor::{Async, AsyncActor, AsyncHandler, CallError, Ctx},
    cli::App,
    entity::{Command, Durable, Effects, ShardedSpec, State},
    pool::PoolSpec,
    remote::Protocol,
};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use self::{
    harness::{Cluster, process::PROGRAM, until},
    shared::{Figure, Options, Report, number, refuse},
};

/// Calls in flight on each node.
const CALLERS: usize = 256;

/// Entities that one request to a node visits.
const SLICE: u64 = 3000;

/// The records of internal request keys last up to 90 s, and the disk levels off only after that.
const UPDATING: Duration = Duration::from_secs(200);

/// Short, so that few of the entities are active at any time.
const IDLE: Duration = Duration::from_secs(1);

const MEMORY_LIMIT: u64 = 150 * 1024 * 1024;

#[derive(Default, Serialize, Deserialize)]
struct Item {
    round: u64,
    text: String,
}

impl State for Item {}

/// Writes 100 bytes if the item is of an earlier round, and replies with the round that it had.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Advance(u64);

impl Command<Advance> for Item {
    fn handle(&mut self, Advance(round): Advance, _: &mut Effects<Durable<Self>>) -> u64 {
        let before = self.round;
        if before < round {
            *self = Self {
                round,
                text: std::iter::repeat_with(fastrand::alphanumeric).take(100).collect(),
            };
        }
        before
    }
}

/// Advances a range of items. Replies with how many of them were of the round `expect`.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Visit {
    from: u64,
    to: u64,
    round: u64,
    expect: u64,
}

struct Visitor(Node);

impl AsyncActor for Visitor {}

impl AsyncHandler<Visit> for Visitor {
    async fn handle(&mut self, visit: Visit, _: &mut Ctx<Self>) -> u64 {
        let calls = (visit.from..visit.to)
            .map(|n| self.0.sharded::<Durable<Item>>(&n.to_string()).ask(Advance(visit.round)));
        let replies = stream::iter(calls).buffer_unordered(CALLERS);
        replies
            .fold(0, async |count, reply| count + u64::from(reply.ok() == Some(visit.expect)))
            .await
    }
}

/// A sharded actor whose state is in memory only.
struct Room(Vec<u8>);

/// Grows the room to so many bytes.
#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct Enter(usize);

impl AsyncActor for Room {}

impl AsyncHandler<Enter> for Room {
    async fn handle(&mut self, Enter(bytes): Enter, _: &mut Ctx<Self>) {
        self.0.resize(bytes, 1);
    }
}

/// Enters a range of rooms. Replies with how many let it in; the others must be refused.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Tour {
    from: u64,
    to: u64,
    bytes: usize,
}

impl AsyncHandler<Tour> for Visitor {
    async fn handle(&mut self, tour: Tour, _: &mut Ctx<Self>) -> u64 {
        let calls = (tour.from..tour.to)
            .map(|n| self.0.sharded::<Async<Room>>(&n.to_string()).ask(Enter(tour.bytes)));
        let replies = stream::iter(calls).buffer_unordered(CALLERS);
        let count = async |count, reply| match reply {
            Ok(()) => count + 1,
            Err(CallError::NotDelivered(..)) => count,
            Err(unknown) => panic!("{unknown}"),
        };
        replies.fold(0, count).await
    }
}

fn run_node() -> ExitCode {
    let items =
        || Durable::<Item>::named("item").command::<Advance>("advance").passivate_after(IDLE);
    let visitors = || {
        Protocol::<Async<Visitor>>::new("visitor").message::<Visit>("visit").message::<Tour>("tour")
    };
    let rooms = || {
        let protocol = Protocol::new("room").message::<Enter>("enter");
        ShardedSpec::new(protocol, |_| Async::new(Room(Vec::new())))
    };
    App::new("entities", "0")
        .hosts(move |node| node.entity(items()).sharded(rooms()).protocol(visitors()))
        .hosts(|node| {
            node.on_start(async |node| {
                let own = node.clone();
                let spec = PoolSpec::new("visitors", move || Async::new(Visitor(own.clone())));
                node.pools().spawn(spec.workers(1, 1)).await
            })
        })
        .run()
}

/// Visits `entities` from all nodes, and checks that each was as expected.
fn visit(cluster: &Cluster, entities: std::ops::Range<u64>, round: u64, expect: u64) {
    thread::scope(|scope| {
        for (first, node) in cluster.nodes.iter().enumerate() {
            let mut client = node.client();
            let end = entities.end;
            let slices =
                entities.clone().step_by(SLICE as usize).skip(first).step_by(cluster.nodes.len());
            scope.spawn(move || {
                for from in slices {
                    let to = end.min(from + SLICE);
                    let visit = serde_json::to_string(&Visit { from, to, round, expect }).unwrap();
                    assert_eq!(client.json("POST /v1/pools/visitors/visit", &visit), to - from);
                }
            });
        }
    });
}

/// The highest memory, actors and disk of any node, each second while `work` runs.
fn watching(cluster: &Cluster, work: impl FnOnce() + Send) -> Vec<[f64; 3]> {
    thread::scope(|scope| {
        let working = scope.spawn(work);
        let mut samples = Vec::new();
        while samples.is_empty() || !working.is_finished() {
            sleep(Duration::from_secs(1));
            let nodes = cluster.nodes[0].status().nodes;
            let memory = nodes.iter().map(|node| node.memory_bytes).max().unwrap();
            let actors = nodes.iter().map(|node| node.actors).max().unwrap();
            let disk = cluster
                .nodes
                .iter()
                .map(|node| shared::disk_bytes(node.folder.path()))
                .max()
                .unwrap();
            samples.push([memory as f64 / 1e6, actors as f64, disk as f64 / 1e6]);
        }
        samples
    })
}

fn peak(samples: &[[f64; 3]], which: usize) -> f64 {
    samples.iter().map(|sample| sample[which]).fold(0.0, f64::max)
}

fn measure(options: &Options, entities: u64) -> Vec<Figure> {
    let mut cluster = Cluster::start(3, &[]);
    let start = Instant::now();
    let mut rounds = 0;
    let samples = watching(&cluster, || {
        while rounds < 2 || start.elapsed() < options.pick(UPDATING, Duration::ZERO) {
            visit(&cluster, 0..entities, rounds + 1, rounds);
            rounds += 1;
        }
    });
    let mut figures = vec![
        Figure::new(
            "writes",
            (entities * rounds) as f64 / start.elapsed().as_secs_f64(),
            "a second",
        ),
        Figure::new("writes to each entity", rounds as f64, ""),
        Figure::new("most active entities on a node", peak(&samples, 1), ""),
        Figure::new("most memory of a node", peak(&samples, 0), "MB"),
    ];
    let quarters: Vec<_> =
        samples.chunks(samples.len().div_ceil(4)).map(|it| peak(it, 2)).collect();
    figures.extend((1..).zip(&quarters).map(|(quarter, &disk): (usize, _)| {
        let figure = Figure::new(format!("most disk of a node, quarter {quarter}"), disk, "MB");
        if quarter == 4 { figure.at_most(quarters[2] * 1.25) } else { figure }
    }));

    cluster.nodes[0].process().end_with(Signal::KILL);
    let killed = Instant::now();
    cluster.nodes[0].start(&[]);
    until(|| {
        (cluster.nodes[0].client().ask("GET /readyz", "").status == 200)
            .then_some(())
            .ok_or("unready".into())
    });
    let restart = killed.elapsed().as_secs_f64();
    figures.push(Figure::new("from kill -9 until ready again", restart, "s").at_most(10.0));
    cluster.settle();
    let memory = cluster.nodes[0].status().nodes[0].memory_bytes as f64 / 1e6;
    figures.push(Figure::new("its memory then", memory, "MB"));
    visit(&cluster, 0..entities.min(100_000), 0, rounds);
    figures
}

/// Enters distinct rooms of `bytes` each for a minute, on one node with a memory limit.
fn measure_limit(options: &Options, bytes: usize) -> Vec<Figure> {
    let limit = MEMORY_LIMIT.to_string();
    let cluster = Cluster::start(1, &[("GREENROOM_ARCHITECT_MEMORY_LIMIT", &limit)]);
    let span = options.pick(Duration::from_secs(60), Duration::from_millis(100));
    let mut called = 0;
    let mut entered = 0;
    let samples = watching(&cluster, || {
        let mut client = cluster.nodes[0].client();
        let start = Instant::now();
        while start.elapsed() < span {
            let tour = Tour { from: called, to: called + SLICE, bytes };
            let tour = serde_json::to_string(&tour).unwrap();
            entered += client.json("POST /v1/pools/visitors/tour", &tour).as_u64().unwrap();
            called += SLICE;
        }
    });
    vec![
        Figure::new("most memory", peak(&samples, 0), "MB").at_most(MEMORY_LIMIT as f64 / 1e6),
        Figure::new("most actors", peak(&samples, 1), ""),
        Figure::new("rooms started", entered as f64, ""),
        Figure::new("calls refused", (called - entered) as f64, ""),
    ]
}

fn main() -> ExitCode {
    if shared::is_node() {
        return run_node();
    }
    let options: Options = shared::arguments();
    PROGRAM.set(std::env::current_exe().unwrap()).unwrap();
    let size = |name: &String| {
        let size = name.parse().ok().filter(|&size| size > 0);
        size.unwrap_or_else(|| refuse(&format!("{name:?} is no number of entities")))
    };
    let mut sizes: Vec<u64> = options.names.iter().filter(|it| *it != "limit").map(size).collect();
    if options.names.is_empty() {
        sizes = options.pick(vec![100_000, 1_000_000], vec![200]);
    }
    let mut report = Report::new(&options);
    for entities in sizes {
        report.add(&number(entities as f64), measure(&options, entities));
    }
    if options.names.is_empty() || options.names.iter().any(|it| it == "limit") {
        for (scene, bytes) in [("limit, empty", 0), ("limit, 1 MB", 1_000_000)] {
            report.add(scene, measure_limit(&options, bytes));
        }
    }
    report.end()
}
