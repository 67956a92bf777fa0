//! The architect of one `greenroom node` process on default settings: how well it predicts, and
//! where it stops. Exits 1 if a figure misses its goal. It needs Unix.
//!
//! `cargo bench --bench architect -- [prediction] [compute] [downstream]`

#[path = "../tests/processes/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the process tests use the rest")]
mod harness;
mod shared;

use std::{
    process::ExitCode,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use greenroom::architect::{Action, Decision, Outcome};

use self::{
    harness::{Cluster, Node},
    shared::{Figure, Options, median},
};

/// Callers, and their job. Some meet a limit that the model cannot know of.
const LOADS: [(usize, &str); 8] = [
    (16, r#"{"sleep_ms": 50}"#),
    (32, r#"{"sleep_ms": 5}"#),
    (64, r#"{"sleep_ms": 20}"#),
    (128, r#"{"sleep_ms": 20}"#),
    (96, r#"{"sleep_ms": 200}"#),
    (64, r#"{"sleep_ms": 20, "spin_ms": 2}"#),
    (64, r#"{"sleep_ms": 30, "query_ms": 10}"#),
    (96, r#"{"query_ms": 20}"#),
];

const EACH_LOAD: Duration = Duration::from_secs(7);

/// The pool must have settled after this, and is then watched for a while.
const SETTLING: Duration = Duration::from_secs(30);
const WATCHED: Duration = Duration::from_secs(10);

/// What each of those times is in a brief run.
const BRIEF: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    shared::play(&[
        ("prediction", prediction),
        ("compute", |options| limited(options, r#"{"spin_ms": 5}"#)),
        ("downstream", |options| limited(options, r#"{"query_ms": 20}"#)),
    ])
}

/// Runs `watch` on a fresh node under `callers`, with their count of replies. Returns its result,
/// and the decisions to grow.
fn under<T>(
    callers: usize,
    job: &str,
    watch: impl FnOnce(&Node, &AtomicU64) -> T,
) -> (T, Vec<Decision>) {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let is_over = AtomicBool::new(false);
    let replies = AtomicU64::new(0);
    let caller = || {
        let mut client = node.client();
        while !is_over.load(Relaxed) {
            assert!(client.json("POST /v1/pools/jobs/run", job)["node"] == *node.name);
            replies.fetch_add(1, Relaxed);
        }
    };
    thread::scope(|scope| {
        for _ in 0..callers {
            scope.spawn(caller);
        }
        let seen = watch(node, &replies);
        let decisions = node.client().json("GET /v1/scaling/decisions", "");
        is_over.store(true, Relaxed);
        let mut decisions: Vec<Decision> = serde_json::from_value(decisions).unwrap();
        for it in decisions.iter() {
            eprintln!("  {}: {it}", it.outcome);
        }
        decisions.retain(|decision| decision.action == Action::AddWorkers);
        (seen, decisions)
    })
}

/// Replies a second over `span`, as the callers count them.
fn rate(replies: &AtomicU64, span: impl FnOnce()) -> f64 {
    let before = replies.load(Relaxed);
    let start = Instant::now();
    span();
    (replies.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64()
}

/// Every growth that was taken counts, the reverted ones too.
fn prediction(options: &Options) -> Vec<Figure> {
    let mut errors = Vec::new();
    let mut final_errors = Vec::new();
    for (callers, job) in LOADS.into_iter().take(options.pick(LOADS.len(), 1)) {
        eprintln!("{callers} callers of {job}");
        let (counted, decisions) = under(callers, job, |_, replies| {
            sleep(options.pick(EACH_LOAD - Duration::from_secs(1), BRIEF));
            rate(replies, || sleep(Duration::from_secs(1)))
        });
        let figure = |figures: &std::collections::BTreeMap<String, f64>| {
            figures.get("jobs_per_second").copied()
        };
        let pairs =
            decisions.iter().filter_map(|it| figure(&it.predicted).zip(figure(&it.observed)));
        errors
            .extend(pairs.map(|(predicted, observed)| (predicted / observed - 1.0).abs() * 100.0));
        let last = decisions
            .iter()
            .rfind(|it| it.outcome != Outcome::Rejected)
            .and_then(|it| figure(&it.predicted));
        final_errors.extend(last.map(|predicted| (predicted / counted - 1.0).abs() * 100.0));
    }
    let count = errors.len();
    let worst = errors.iter().copied().fold(0.0, f64::max);
    vec![
        Figure::new("predictions of throughput", count as f64, "").at_least(LOADS.len() as f64),
        Figure::new("their median error", median(errors), "%").at_most(25.0),
        Figure::new("their worst error", worst, "%"),
        Figure::new("the last of each load, by the callers' count", median(final_errors), "%")
            .at_most(25.0),
    ]
}

/// 96 callers of jobs that more workers cannot speed up.
fn limited(options: &Options, job: &str) -> Vec<Figure> {
    let ((most, rate), decisions) = under(options.pick(96, 8), job, |node, replies| {
        sleep(options.pick(SETTLING, BRIEF));
        let mut most = 0.0;
        let start = Instant::now();
        let rate = rate(replies, || {
            while start.elapsed() < options.pick(WATCHED, BRIEF) {
                most = node.jobs()["workers"].as_f64().unwrap().max(most);
                sleep(Duration::from_millis(100));
            }
        });
        (most, rate)
    });
    let cores = thread::available_parallelism().map_or(1, usize::from) as f64;
    let stopped = decisions
        .iter()
        .filter(|it| matches!(it.outcome, Outcome::Rejected | Outcome::Reverted))
        .count();
    vec![
        Figure::new("most workers from second 30 to 40", most, "workers"),
        Figure::new("the same for each core", most / cores, "workers").at_most(4.0),
        Figure::new("growth that was rejected or reverted", stopped as f64, "times").at_least(1.0),
        Figure::new("jobs", rate, "a second"),
    ]
}
