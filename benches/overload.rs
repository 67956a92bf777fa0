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

use std::{
    process::ExitCode,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use greenroom::NodeState;

use self::{
    harness::{Cluster, Node, until},
    load::{Load, Tally},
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

struct Figure {
    what: String,
    value: f64,
    unit: &'static str,
    at_most: Option<f64>,
}

fn figure(what: &str, value: f64, unit: &'static str, at_most: Option<f64>) -> Figure {
    Figure { what: what.to_owned(), value, unit, at_most }
}

struct Plan {
    /// Finds the sustainable rate: this many callers, each of which waits for its answer.
    callers: usize,
    search: Duration,
    flood: Duration,
}

const FULL: Plan =
    Plan { callers: 96, search: Duration::from_secs(15), flood: Duration::from_secs(60) };
const BRIEF: Plan =
    Plan { callers: 3, search: Duration::from_secs(1), flood: Duration::from_secs(3) };

type Scene = fn(Cluster, &Plan) -> Vec<Figure>;

fn main() -> ExitCode {
    let scenes: [(_, Scene); 3] = [("refusals", refusals), ("pool", pool), ("durable", durable)];
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if arguments.first().is_some_and(|it| it == "node") {
        return app::run();
    }
    let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
    // `cargo test --all-targets` runs this too, without a flag.
    if !has("--bench") && !has("--brief") {
        return ExitCode::SUCCESS;
    }
    let filters: Vec<_> = arguments.iter().filter(|it| !it.starts_with('-')).collect();
    let is_wanted = |name: &str| filters.is_empty() || filters.iter().any(|it| name.contains(*it));
    harness::process::PROGRAM.set(std::env::current_exe().unwrap()).unwrap();
    load::allow_files();
    let mut has_missed = false;
    for (name, scene) in scenes.into_iter().filter(|(name, _)| is_wanted(name)) {
        let cluster = Cluster::start(3, &[("GREENROOM_HTTP_TOKEN", TOKEN)]);
        let figures = scene(cluster, if has("--brief") { &BRIEF } else { &FULL });
        for Figure { what, value, unit, at_most } in figures {
            let at_most = at_most.filter(|_| !has("--brief"));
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

/// From the first byte to the answer, for a client that sends everything before it reads.
fn refusals(cluster: Cluster, _: &Plan) -> Vec<Figure> {
    let (node, add) = (&cluster.nodes[0], "POST /v1/entities/counter/1/add");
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
        let times = (0..REFUSALS).map(|_| {
            let (mut client, start) = (node.client(), Instant::now());
            assert_eq!(client.exchange(&request).status, status, "{what}");
            start.elapsed().as_secs_f64() * 1e3
        });
        figure(&format!("{what}, worst"), times.fold(0.0, f64::max), "ms", Some(1000.0))
    });
    assert_eq!(node.client().json("POST /v1/entities/counter/1/get", "")["value"], 0);
    figures.into()
}

fn pool(mut cluster: Cluster, plan: &Plan) -> Vec<Figure> {
    overload(&mut cluster, plan, |_| ("POST /v1/pools/jobs/run".into(), QUERY)).0
}

fn durable(mut cluster: Cluster, plan: &Plan) -> Vec<Figure> {
    let edit =
        |number: usize| (format!("POST /v1/entities/document/{}/edit", number % DOCUMENTS), "{}");
    let (figures, tallies) = overload(&mut cluster, plan, edit);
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
    plan: &Plan,
    work: fn(usize) -> (String, &'static str),
) -> (Vec<Figure>, [Tally; 2]) {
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
    cluster.nodes.iter_mut().for_each(|node| node.process().assert_running());
    let suspected = watch.suspected + suspicions(cluster) - suspicions_before;
    let is_expected = |status: &u16| matches!(status, 200 | 429 | 503 | 504);
    assert!(flood.statuses.keys().all(is_expected), "{:?}", flood.statuses);

    let sent = flood.statuses.values().sum::<usize>() + flood.unanswered;
    let rate = |count: usize| count as f64 / plan.flood.as_secs_f64();
    let share = |count: usize| count as f64 * 100.0 / sent as f64;
    let shortfall = (100.0 - rate(sent) * 10.0 / sustainable).max(0.0);
    let mut figures = vec![
        figure("sustainable", sustainable, "a second", None),
        figure("offered", rate(sent), "a second", None),
        figure("short of tenfold, for want of a faster sender", shortfall, "%", Some(5.0)),
        figure("answered with 200", rate(flood.count(200)), "a second", None),
        figure("shed with 429", share(flood.count(429)), "%", None),
        figure("shed with 503", share(flood.count(503)), "%", None),
        figure("504, outcome unknown", share(flood.count(504)), "%", Some(2.0)),
        figure("no answer", share(flood.unanswered), "%", Some(0.0)),
        figure("slowest /healthz", watch.slowest_health.as_secs_f64() * 1e3, "ms", Some(1000.0)),
        figure("suspicions", suspected as f64, "", Some(0.0)),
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
    slowest_health: Duration,
}

impl Watch {
    fn keep(nodes: &[Node], span: Duration) -> Self {
        let (mut watch, start) = (Self::default(), Instant::now());
        let mut clients: Vec<_> = nodes.iter().map(Node::client).collect();
        while start.elapsed() < span {
            let mut largest = 0;
            for (node, client) in nodes.iter().zip(&mut clients) {
                // On a new connection, as a probe would.
                let asked = Instant::now();
                assert_eq!(node.client().ask("GET /healthz", "").status, 200);
                watch.slowest_health = watch.slowest_health.max(asked.elapsed());
                let status: greenroom::ClusterStatus =
                    serde_json::from_value(client.json("GET /v1/cluster", "")).unwrap();
                watch.suspected +=
                    status.nodes.iter().filter(|it| it.state != NodeState::Up).count();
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
            let what = format!("peak memory of a node, by {:.1?}", span * sixths / 6);
            figure(&what, peak(f64::from(sixths) / 6.0), "MB", None)
        }));
        let growth = (peak(1.0) / peak(WARM_SHARE) - 1.0) * 100.0;
        figures.push(figure("its growth after the first third", growth, "%", Some(25.0)));
        figures
    }
}
