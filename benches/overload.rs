//! Processes on default settings under bad requests, and under ten times the load that saturates
//! them. Exits 1 if a figure misses its goal. It needs Linux.
//!
//! `cargo bench --bench overload -- [ROW ...] [--only callers|rate] [--seconds 60] [--brief]`
//!
//! Each of [`ROWS`] first finds the goodput of the callers that saturate three nodes. It then sends
//! ten times those callers, and then ten times that goodput as a fixed rate. The other rows are
//! `refusals` and `dead-nodes`. With `--brief` the loads are short and light, and only what is
//! answered and stored is judged.

#[path = "overload/app.rs"]
mod app;
#[allow(dead_code, unused_imports, reason = "the process tests use the rest")]
#[path = "../tests/processes/harness/mod.rs"]
mod harness;
#[path = "overload/load.rs"]
mod load;
mod shared;
#[path = "overload/watch.rs"]
mod watch;

use std::{
    collections::BTreeSet,
    process::ExitCode,
    thread::sleep,
    time::{Duration, Instant},
};

use clap::{Parser, ValueEnum};
use rustix::process::Signal;

use self::{
    harness::{Cluster, Node, until},
    load::{Load, Pace, Requests, Tally},
    shared::{Figure, Options, Report},
    watch::Watch,
};

const TOKEN: &str = "only-for-this-benchmark";
const MIB: usize = 1024 * 1024;

/// Each refusal is timed this often, and the worst counts.
const REFUSALS: usize = 5;

/// The documents and the listeners among which writes and signals are spread.
const FEW_KEYS: usize = 200;
const MANY_KEYS: usize = 1000;

/// The sagas or jobs that saturating callers leave unfinished, so that no backlog hides in the
/// goodput that the floods are held to.
const UNFINISHED_MAX: usize = 1500;

/// Measures Greenroom under overload, and checks every result.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// The length of each flood
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Leaves out the other flood
    #[arg(long)]
    only: Option<Flood>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Flood {
    Callers,
    Rate,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Writes,
    LargeWrites,
    Signals,
    LargeSignals,
    Sagas,
    Jobs,
    Reads,
    Pool,
}

struct Row {
    name: &'static str,
    work: Work,
    /// The callers that saturate the nodes, and those of the flood.
    callers: (usize, usize),
}

const ROWS: [Row; 8] = [
    Row { name: "writes", work: Work::Writes, callers: (300, 3000) },
    Row { name: "big-writes", work: Work::LargeWrites, callers: (96, 960) },
    Row { name: "signals", work: Work::Signals, callers: (300, 3000) },
    Row { name: "big-signals", work: Work::LargeSignals, callers: (30, 3000) },
    Row { name: "sagas", work: Work::Sagas, callers: (300, 3000) },
    Row { name: "jobs", work: Work::Jobs, callers: (300, 3000) },
    Row { name: "reads", work: Work::Reads, callers: (300, 3000) },
    Row { name: "pool", work: Work::Pool, callers: (96, 960) },
];

fn main() -> ExitCode {
    if shared::is_node() {
        return app::run();
    }
    harness::process::PROGRAM.set(std::env::current_exe().unwrap()).unwrap();
    load::allow_files();
    let Arguments { options, seconds, only } = shared::arguments();
    let names = ROWS.iter().map(|row| row.name).chain(["refusals", "dead-nodes"]);
    options.check_names(&names.collect::<Vec<_>>());
    let span = Duration::from_secs(options.pick(seconds, 2));
    let mut report = Report::new(&options);
    if options.wants("refusals") {
        report.add("refusals", refusals(&options));
    }
    for row in ROWS.iter().filter(|row| options.wants(row.name)) {
        overload(row, &options, span, only, &mut report);
    }
    if options.wants("dead-nodes") {
        report.add("dead-nodes", dead_nodes(&options, span / 2));
    }
    report.end()
}

fn start(nodes: usize) -> Cluster {
    Cluster::start(nodes, &[("GREENROOM_HTTP_TOKEN", TOKEN)])
}

/// From the first byte to the answer, for a client that sends everything before it reads.
fn refusals(options: &Options) -> Vec<Figure> {
    let cluster = start(3);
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

impl Work {
    fn requests(self) -> Requests {
        // Random, so that little compresses it.
        let note = |bytes| {
            let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect();
            format!("{text:?}")
        };
        let signal = "POST /v1/workflows/listener/{}/signals/note";
        let (head, body, keys) = match self {
            Self::Writes => ("POST /v1/entities/counter/{}/add", r#"{"n": 1}"#.into(), MANY_KEYS),
            Self::LargeWrites => ("POST /v1/entities/document/{}/edit", "{}".into(), FEW_KEYS),
            Self::Signals => (signal, note(20), FEW_KEYS),
            // A few bytes more would be warned of.
            Self::LargeSignals => (signal, note(app::TEXT_BYTES - 16), FEW_KEYS),
            Self::Sagas => ("POST /v1/workflows/saga/{}", "0".into(), usize::MAX),
            Self::Jobs => ("POST /chores/{}", String::new(), usize::MAX),
            Self::Reads => ("GET /v1/cache/key-{}", String::new(), MANY_KEYS),
            // The sample pool's database takes four queries at once, however many workers there are.
            Self::Pool => ("POST /v1/pools/jobs/run\nKey: {}", r#"{"query_ms": 40}"#.into(), 1),
        };
        Requests { head, body: body.into_bytes(), keys }
    }

    fn prepare(self, node: &Node) {
        match self {
            Self::Reads => node.write_keys(0..MANY_KEYS),
            Self::Signals | Self::LargeSignals => {
                let mut client = node.client();
                for id in 0..FEW_KEYS {
                    let answer = client.ask(&format!("POST /v1/workflows/listener/{id}"), "0");
                    assert_eq!(answer.status, 201, "{}", answer.text());
                }
            }
            _ => {}
        }
    }

    /// Whether a request only begins it, so that it counts when the nodes have completed it.
    fn outlasts_request(self) -> bool {
        matches!(self, Self::Sagas | Self::Jobs)
    }

    /// The writes that the nodes have, if they can be counted.
    fn stored(self, nodes: &[Node]) -> Option<usize> {
        let (kind, message, keys) = match self {
            Self::Writes => ("counter", "get", MANY_KEYS),
            Self::LargeWrites => ("document", "count", FEW_KEYS),
            _ => return None,
        };
        let mut client = nodes[0].client();
        let count = |id| {
            until(|| {
                let answer = client.ask(&format!("POST /v1/entities/{kind}/{id}/{message}"), "");
                let reply = serde_json::from_slice::<serde_json::Value>(&answer.body).unwrap();
                reply.as_u64().or(reply["value"].as_u64()).ok_or_else(|| answer.text())
            })
        };
        Some((0..keys).map(count).sum::<u64>() as usize)
    }
}

/// One row's cluster, and the load on it.
struct Trial {
    cluster: Cluster,
    work: Work,
    load: Load,
    /// The requests whose outcome is unknown.
    unknown: usize,
}

fn overload(row: &Row, options: &Options, span: Duration, only: Option<Flood>, to: &mut Report) {
    let cluster = start(3);
    row.work.prepare(&cluster.nodes[0]);
    let load = Load::new(&cluster.nodes, row.work.requests());
    let mut trial = Trial { cluster, work: row.work, load, unknown: 0 };
    let (few, many) = options.pick(row.callers, (3, 30));
    let saturation = (span / 4).max(Duration::from_secs(options.pick(4, 1)));
    let goodput = trial.saturate(few, saturation);
    assert!(goodput > 0.0, "nothing was done");
    to.add(row.name, vec![Figure::new(format!("goodput of {few} callers"), goodput, "a second")]);

    if only != Some(Flood::Rate) {
        to.add(row.name, vec![Figure::new("FLOOD OF CALLERS", many as f64, "callers")]);
        to.add(row.name, trial.flood(Pace::Callers(many), span, goodput));
        // What the flood has no part in: a larger store, and the price of many sockets.
        let afterwards = trial.saturate(few, saturation) * 100.0 / goodput;
        let idle = trial.ceiling(many, options) * 100.0 / trial.ceiling(few, options);
        to.add(
            row.name,
            vec![
                Figure::new(format!("kept by {few} callers afterwards"), afterwards, "%"),
                Figure::new("kept by a route that does nothing", idle, "%"),
            ],
        );
    }
    if only != Some(Flood::Callers) {
        let rate = options.pick(goodput * 10.0, goodput.min(200.0));
        let ceiling = trial.ceiling(96, options);
        to.add(
            row.name,
            vec![Figure::new("most that this machine can offer", ceiling, "a second")],
        );
        if rate <= ceiling || options.brief {
            to.add(row.name, vec![Figure::new("FLOOD AT A FIXED RATE", rate, "a second")]);
            // The sender shares the cores, so this much of the goodput is lost whatever the nodes do.
            let share = rate * 100.0 / ceiling;
            to.add(
                row.name,
                vec![Figure::new("share of the machine that sending takes", share, "%")],
            );
            to.add(row.name, trial.flood(Pace::Rate(rate), span, goodput));
        } else {
            to.add(row.name, vec![Figure::new("NOT RUN: flood at a fixed rate", rate, "a second")]);
        }
    }

    if let Some(stored) = row.work.stored(&trial.cluster.nodes) {
        let (done, unknown) = (trial.load.succeeded(), trial.unknown);
        assert!(
            (done..=done + unknown).contains(&stored),
            "{stored} writes are stored, of {done} acknowledged and {unknown} unknown"
        );
    }
}

impl Trial {
    /// What has been done so far.
    fn done(&self) -> usize {
        let completed = |node: &Node| node.client().json("GET /completed", "").as_u64().unwrap();
        match self.work.outlasts_request() {
            true => self.cluster.nodes.iter().map(completed).sum::<u64>() as usize,
            false => self.load.succeeded(),
        }
    }

    /// What is done in a second while `meanwhile` runs.
    fn goodput(&self, meanwhile: impl FnOnce()) -> f64 {
        let before = self.done();
        let start = Instant::now();
        meanwhile();
        (self.done() - before) as f64 / start.elapsed().as_secs_f64()
    }

    fn saturate(&mut self, callers: usize, span: Duration) -> f64 {
        let keep_pace = |span: Duration| {
            let start = Instant::now();
            while start.elapsed() < span {
                if self.work.outlasts_request() {
                    self.load.allow(self.done() + UNFINISHED_MAX);
                }
                sleep(Duration::from_millis(50));
            }
        };
        let (tally, goodput) = self.load.during(Pace::Callers(callers), || {
            keep_pace(span / 4);
            self.goodput(|| keep_pace(span))
        });
        self.load.allow(usize::MAX);
        self.note(&tally);
        goodput
    }

    /// The rate at which these requests can be sent to a route that does nothing, with all cores.
    fn ceiling(&self, callers: usize, options: &Options) -> f64 {
        let requests = Requests { head: "POST /nothing/{}", ..self.work.requests() };
        let span = Duration::from_millis(options.pick(1500, 100));
        let load = Load::new(&self.cluster.nodes, requests);
        let (_, sent) = load.during(Pace::Callers(callers), || {
            // Time to connect.
            sleep(span / 2);
            let before = load.succeeded();
            sleep(span);
            load.succeeded() - before
        });
        sent as f64 / span.as_secs_f64()
    }

    fn flood(&mut self, pace: Pace, span: Duration, goodput_before: f64) -> Vec<Figure> {
        let mut watch = Watch::new(&mut self.cluster.nodes);
        let nodes = &self.cluster.nodes;
        let (tally, goodput) = self.load.during(pace, || self.goodput(|| watch.keep(nodes, span)));
        let share = |count: usize| count as f64 * 100.0 / tally.sent() as f64;
        let offered = tally.sent() as f64 / span.as_secs_f64();
        let mut figures = vec![
            match pace {
                Pace::Rate(rate) => {
                    Figure::new("offered", offered, "a second").at_least(rate * 0.9)
                }
                Pace::Callers(_) => Figure::new("offered", offered, "a second"),
            },
            Figure::new("goodput", goodput, "a second"),
            Figure::new("goodput kept", goodput * 100.0 / goodput_before, "%").at_least(80.0),
            Figure::new("p99 of those that succeed", tally.p99_millis(), "ms"),
            Figure::new("shed with 429 or 503", share(tally.count(429) + tally.count(503)), "%"),
            Figure::new("504, outcome unknown", share(tally.count(504)), "%").at_most(2.0),
            Figure::new("no answer", share(tally.unanswered), "%").at_most(0.0),
        ];
        if self.work.outlasts_request() {
            let left = self.load.succeeded().saturating_sub(self.done());
            figures.push(Figure::new("begun and not completed, at the end", left as f64, ""));
        }
        figures.extend(watch.figures(&mut self.cluster.nodes, span));
        self.note(&tally);
        figures
    }

    fn note(&mut self, tally: &Tally) {
        self.cluster.nodes.iter_mut().for_each(|node| node.process().assert_running());
        let is_expected = |status: &u16| matches!(status, 200..300 | 429 | 503 | 504);
        assert!(tally.statuses.keys().all(is_expected), "{:?}", tally.statuses);
        self.unknown += tally.count(504) + tally.unanswered;
    }
}

/// Two of five nodes die, and with them the majorities of some shards. All keys are still read,
/// through one node, so that the calls which cannot succeed are more than it has places.
fn dead_nodes(options: &Options, span: Duration) -> Vec<Figure> {
    let mut cluster = start(5);
    cluster.nodes[0].write_keys(0..MANY_KEYS);
    let rate = Pace::Rate(options.pick(1500.0, 100.0));
    let load = Load::new(&cluster.nodes[..1], Work::Reads.requests());
    let (before, ()) = load.during(rate, || sleep(span / 6));

    let dead: Vec<_> = cluster.nodes[3..].iter().map(|node| node.name.clone()).collect();
    let shards = cluster.nodes[0].status().shards;
    let healthy_shards = shards
        .iter()
        .filter(|shard| {
            shard.replicas.iter().filter(|it| dead.contains(&it.to_string())).count() < 2
        })
        .count();
    for node in &mut cluster.nodes[3..] {
        node.process().end_with(Signal::KILL);
    }
    let nodes = &cluster.nodes[..3];
    until(|| {
        let served = |node: &Node| {
            let leads = node.leads().into_iter().filter(|(name, _)| !dead.contains(name));
            leads.map(|(_, led)| led).sum::<usize>()
        };
        let served: Vec<_> = nodes.iter().map(served).collect();
        let is_settled = served == [healthy_shards; 3];
        is_settled.then_some(()).ok_or(format!("{served:?} served, of {healthy_shards}"))
    });

    let healthy = readable_keys(nodes);
    let doomed_share = 100.0 - healthy.len() as f64 * 100.0 / MANY_KEYS as f64;
    assert!(doomed_share > 0.0, "no shard has lost its majority");
    let load =
        Load::tallying(&nodes[..1], Work::Reads.requests(), move |key| healthy.contains(&key));
    let (after, ()) = load.during(rate, || sleep(span));
    let failed = (after.sent() - after.succeeded()) as f64 * 100.0 / after.sent() as f64;
    vec![
        Figure::new("keys whose shard has no majority", doomed_share, "%"),
        Figure::new("p99 of reads before", before.p99_millis(), "ms"),
        Figure::new("p99 of reads of healthy shards", after.p99_millis(), "ms").at_most(100.0),
        Figure::new("reads of healthy shards that fail", failed, "%").at_most(0.0),
    ]
}

/// Asks once for each key, all at once, since one of a lost shard may take until its deadline.
fn readable_keys(nodes: &[Node]) -> BTreeSet<usize> {
    let ask = |key: usize| {
        let mut client = nodes[key % nodes.len()].client();
        client.send(client.compose(&format!("GET /v1/cache/key-{key}")).as_bytes());
        client
    };
    let mut clients: Vec<_> = (0..MANY_KEYS).map(ask).collect();
    (0..MANY_KEYS).filter(|&key| clients[key].receive().status == 200).collect()
}
