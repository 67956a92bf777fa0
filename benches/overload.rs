//! Three processes on default settings under bad requests, and under ten times the load that they can
//! sustain. Exits 1 if a figure misses its goal. It needs Unix.
//!
//! `cargo bench --bench overload -- [refusals] [pool] [durable] [--brief]`
//!
//! With `--brief` the loads are short and light, and only what is answered and stored is judged.

#[path = "overload/app.rs"]
mod app;
#[allow(dead_code, unused_imports, reason = "the process tests use the rest")]
#[path = "../tests/processes/harness/mod.rs"]
mod harness;
#[path = "overload/load.rs"]
mod load;
mod shared;

use std::{
    process::ExitCode,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use greenroom::cluster::NodeState;

use self::{
    harness::{Cluster, Node, until},
    load::{Load, Tally},
    shared::{Figure, Options},
};

const TOKEN: &str = "only-for-this-benchmark";
const MIB: usize = 1024 * 1024;

/// Each refusal is timed this often, and the worst counts.
const REFUSALS: usize = 5;

/// The documents among which the durable writes are spread.
const DOCUMENTS: usize = 200;

/// By then queues have filled, and the first calls have met their deadlines.
const WARM_SHARE: f64 = 1.0 / 3.0;

/// The sample pool's database takes four queries at once, however many workers there are.
const QUERY: &str = r#"{"query_ms": 40}"#;

struct LoadSizes {
    /// Finds the sustainable rate: this many callers, each of which waits for its answer.
    callers: usize,
    search: Duration,
    flood: Duration,
}

const FULL: LoadSizes =
    LoadSizes { callers: 96, search: Duration::from_secs(15), flood: Duration::from_secs(60) };
const BRIEF: LoadSizes =
    LoadSizes { callers: 3, search: Duration::from_secs(1), flood: Duration::from_secs(3) };

fn main() -> ExitCode {
    if shared::is_node() {
        return app::run();
    }
    harness::process::PROGRAM.set(std::env::current_exe().unwrap()).unwrap();
    load::allow_files();
    shared::play(&[("refusals", refusals), ("pool", pool), ("durable", durable)])
}

fn start() -> Cluster {
    Cluster::start(3, &[("GREENROOM_HTTP_TOKEN", TOKEN)])
}

/// From the first byte to the answer, for a client that sends everything before it reads.
fn refusals(options: &Options) -> Vec<Figure> {
    let cluster = start();
    let node = &cluster.nodes[0];
    let add = "POST /v1/entities/counter/1/add";
    let request = |framing: &str, body: &[u8]| {
        [node.client().compose(&format!("{add}\n{framing}")).as_bytes(), body].concat()
    };
    let sized = |body: &[u8]| request(&format!("Content-Length: {}", body.len()), body);
    let huge = [br#"{"n": 1}"#.to_vec(), vec![b' '; 64 * MIB]].concat();
    let chunk = |part: &[u8]| [format!("{:x}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat();
    let chunks = huge.chunks(MIB).chain([&[][..]]).map(chunk).collect::<Vec<_>>().concat();
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let figures = [
        ("64 MiB with a length", sized(&huge), 413),
        ("64 MiB in chunks", request("Transfer-Encoding: chunked", &chunks), 413),
        ("100,000 nested brackets", sized(deep.as_bytes()), 400),
        ("a wrong type", sized(br#"{"n": "1"}"#), 422),
    ]
    .map(|(what, request, status)| {
        let times = (0..options.pick(REFUSALS, 1)).map(|_| {
            let mut client = node.client();
            let start = Instant::now();
            assert_eq!(client.exchange(&request).status, status, "{what}");
            start.elapsed().as_secs_f64() * 1e3
        });
        Figure::new(format!("{what}, worst"), times.fold(0.0, f64::max), "ms").at_most(1000.0)
    });
    assert_eq!(node.client().json("POST /v1/entities/counter/1/get", "")["value"], 0);
    figures.into()
}

fn pool(options: &Options) -> Vec<Figure> {
    overload(&mut start(), options, |_| ("POST /v1/pools/jobs/run".into(), QUERY)).0
}

fn durable(options: &Options) -> Vec<Figure> {
    let mut cluster = start();
    let edit =
        |number: usize| (format!("POST /v1/entities/document/{}/edit", number % DOCUMENTS), "{}");
    let (figures, tallies) = overload(&mut cluster, options, edit);
    cluster.settle();
    let stored: usize = (0..DOCUMENTS).map(|id| count(&cluster.nodes[id % 3], id)).sum();
    let done: usize = tallies.iter().map(|tally| tally.count(200)).sum();
    let unknown: usize = tallies.iter().map(|tally| tally.count(504) + tally.unanswered).sum();
    assert!(
        (done..=done + unknown).contains(&stored),
        "{stored} writes are stored, of {done} acknowledged and {unknown} unknown"
    );
    figures
}

fn count(node: &Node, id: usize) -> usize {
    let head = format!("POST /v1/entities/document/{id}/count");
    until(|| {
        let answer = node.client().ask(&head, "");
        answer.text().parse().map_err(|_| answer.text())
    })
}

/// `work` makes a request's head and body from its number.
fn overload(
    cluster: &mut Cluster,
    options: &Options,
    work: fn(usize) -> (String, &'static str),
) -> (Vec<Figure>, [Tally; 2]) {
    let plan = options.pick(FULL, BRIEF);
    let load = Load::new(&cluster.nodes, work);
    let calm = load.closed_loop(plan.callers, plan.search);
    let sustainable = calm.count(200) as f64 / plan.search.as_secs_f64();
    assert!(sustainable > 0.0, "nothing was answered: {:?}", calm.statuses);

    let suspicions_before = suspicions(cluster);
    let nodes = &cluster.nodes;
    let (flood, watch) = thread::scope(|scope| {
        let watcher = scope.spawn(|| Watch::keep(nodes, plan.flood));
        (load.open_loop(sustainable * 10.0, plan.flood), watcher.join().unwrap())
    });
    for node in &mut cluster.nodes {
        node.process().assert_running();
    }
    let suspected = watch.suspected + suspicions(cluster) - suspicions_before;
    let is_expected = |status: &u16| matches!(status, 200 | 429 | 503 | 504);
    assert!(flood.statuses.keys().all(is_expected), "{:?}", flood.statuses);

    let sent = flood.statuses.values().sum::<usize>() + flood.unanswered;
    let rate = |count: usize| count as f64 / plan.flood.as_secs_f64();
    let share = |count: usize| count as f64 * 100.0 / sent as f64;
    let shortfall = (100.0 - rate(sent) * 10.0 / sustainable).max(0.0);
    let mut figures = vec![
        Figure::new("sustainable", sustainable, "a second"),
        Figure::new("offered", rate(sent), "a second"),
        Figure::new("short of tenfold, for want of a faster sender", shortfall, "%").at_most(5.0),
        Figure::new("answered with 200", rate(flood.count(200)), "a second"),
        Figure::new("shed with 429", share(flood.count(429)), "%"),
        Figure::new("shed with 503", share(flood.count(503)), "%"),
        Figure::new("504, outcome unknown", share(flood.count(504)), "%").at_most(2.0),
        Figure::new("no answer", share(flood.unanswered), "%").at_most(0.0),
        Figure::new("slowest /healthz", watch.slowest_health.as_secs_f64() * 1e3, "ms")
            .at_most(1000.0),
        Figure::new("suspicions", suspected as f64, "").at_most(0.0),
        Figure::new("sightings of a node that is not ready", watch.unready as f64, "").at_most(0.0),
    ];
    figures.extend(watch.memory_figures(plan.flood));
    (figures, [calm, flood])
}

/// A suspicion that passes between two looks is still in the log.
fn suspicions(cluster: &mut Cluster) -> usize {
    cluster.nodes.iter_mut().map(|node| node.process().stderr().matches("Suspect").count()).sum()
}

/// What an operator sees meanwhile.
#[derive(Default)]
struct Watch {
    /// The largest node's, in megabytes, by the time since the start.
    memory: Vec<(Duration, f64)>,
    suspected: usize,
    unready: usize,
    slowest_health: Duration,
}

impl Watch {
    fn keep(nodes: &[Node], span: Duration) -> Self {
        let mut watch = Self::default();
        let start = Instant::now();
        let mut clients: Vec<_> = nodes.iter().map(Node::client).collect();
        while start.elapsed() < span {
            let mut largest = 0;
            for (node, client) in nodes.iter().zip(&mut clients) {
                // On a new connection, as a probe would.
                let asked = Instant::now();
                assert_eq!(node.client().ask("GET /healthz", "").status, 200);
                watch.slowest_health = watch.slowest_health.max(asked.elapsed());
                let status: greenroom::cluster::ClusterStatus =
                    serde_json::from_value(client.json("GET /v1/cluster", "")).unwrap();
                for node in &status.nodes {
                    match node.state {
                        NodeState::Up => {}
                        NodeState::Joining => watch.unready += 1,
                        _ => watch.suspected += 1,
                    }
                }
                largest = status.nodes.iter().map(|it| it.memory_bytes).fold(largest, u64::max);
            }
            watch.memory.push((start.elapsed(), largest as f64 / 1e6));
            sleep(Duration::from_millis(500));
        }
        watch
    }

    fn memory_figures(&self, span: Duration) -> Vec<Figure> {
        let peak = |share: f64| {
            let so_far = self.memory.iter().filter(|(at, _)| *at <= span.mul_f64(share));
            so_far.map(|(_, memory)| *memory).fold(self.memory[0].1, f64::max)
        };
        let mut figures = Vec::from_iter((0..=6).map(|sixths| {
            let what =
                format!("peak memory of a node, by {:.1} s", (span * sixths / 6).as_secs_f64());
            Figure::new(what, peak(f64::from(sixths) / 6.0), "MB")
        }));
        let growth = (peak(1.0) / peak(WARM_SHARE) - 1.0) * 100.0;
        figures.push(Figure::new("its growth after the first third", growth, "%").at_most(25.0));
        figures
    }
}
