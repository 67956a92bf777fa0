//! The architect of one `greenroom node` process on default settings: how well it predicts, and
//! where it stops. Exits 1 if a figure misses its goal. It needs Unix.
//!
//! `cargo bench --bench architect -- [prediction] [compute] [downstream]`

#[path = "../tests/processes/harness/mod.rs"]
#[expect(dead_code, reason = "one node is enough here")]
mod harness;

use std::{
    process::ExitCode,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use greenroom::architect::{Action, Decision, Outcome};

use self::harness::{Cluster, Node};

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

/// What, its value, its unit, and whether it meets its goal if it has one.
type Figure = (&'static str, f64, &'static str, Option<(bool, String)>);

type Scene = fn() -> Vec<Figure>;

fn at_most(what: &'static str, value: f64, unit: &'static str, goal: f64) -> Figure {
    (what, value, unit, Some((value <= goal, format!("at most {goal}"))))
}

fn main() -> ExitCode {
    let scenes: [(_, Scene); 3] = [
        ("prediction", prediction),
        ("compute", || limited(r#"{"spin_ms": 5}"#)),
        ("downstream", || limited(r#"{"query_ms": 20}"#)),
    ];
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    let filters: Vec<_> = arguments.iter().filter(|it| !it.starts_with('-')).collect();
    let is_wanted = |name: &str| filters.is_empty() || filters.iter().any(|it| name.contains(*it));
    let mut has_missed = false;
    for (name, scene) in scenes.into_iter().filter(|(name, _)| is_wanted(name)) {
        for (what, value, unit, goal) in scene() {
            has_missed |= goal.as_ref().is_some_and(|(meets, _)| !meets);
            let verdict = goal
                .map(|(meets, goal)| format!("{} {goal}", if meets { "meets" } else { "MISSES" }));
            let line =
                format!("{name:12}{what:44}{value:9.2} {unit:10}{}", verdict.unwrap_or_default());
            println!("{}", line.trim_end());
        }
    }
    ExitCode::from(u8::from(has_missed))
}

/// Runs `watch` on a fresh node under `callers`, with their count of replies. Returns its result,
/// and the decisions to grow.
fn under<T>(
    callers: usize,
    job: &str,
    watch: impl FnOnce(&Node, &AtomicU64) -> T,
) -> (T, Vec<Decision>) {
    let cluster = Cluster::start(1, &[]);
    let (node, is_over, replies) = (&cluster.nodes[0], AtomicBool::new(false), AtomicU64::new(0));
    let caller = || {
        let mut client = node.client();
        while !is_over.load(Relaxed) {
            assert!(client.json("POST /v1/pools/jobs/run", job)["node"] == *node.name);
            replies.fetch_add(1, Relaxed);
        }
    };
    thread::scope(|scope| {
        (0..callers).for_each(|_| _ = scope.spawn(caller));
        let seen = watch(node, &replies);
        let decisions = node.client().json("GET /v1/scaling/decisions", "");
        is_over.store(true, Relaxed);
        let mut decisions: Vec<Decision> = serde_json::from_value(decisions).unwrap();
        decisions.iter().for_each(|it| eprintln!("  {}: {it}", it.outcome));
        decisions.retain(|decision| decision.action == Action::AddWorkers);
        (seen, decisions)
    })
}

/// Replies a second over `span`, as the callers count them.
fn rate(replies: &AtomicU64, span: impl FnOnce()) -> f64 {
    let (before, start) = (replies.load(Relaxed), Instant::now());
    span();
    (replies.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::INFINITY)
}

/// Every growth that was taken counts, the reverted ones too.
fn prediction() -> Vec<Figure> {
    let (mut errors, mut final_errors) = (Vec::new(), Vec::new());
    for (callers, job) in LOADS {
        eprintln!("{callers} callers of {job}");
        let (counted, decisions) = under(callers, job, |_, replies| {
            sleep(EACH_LOAD - Duration::from_secs(1));
            rate(replies, || sleep(Duration::from_secs(1)))
        });
        let figure =
            |figures: &greenroom::architect::Figures| figures.get("jobs_per_second").copied();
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
    let (count, worst) = (errors.len(), errors.iter().copied().fold(0.0, f64::max));
    vec![
        (
            "predictions of throughput",
            count as f64,
            "",
            Some((count >= LOADS.len(), format!("at least {}", LOADS.len()))),
        ),
        at_most("their median error", median(errors), "%", 25.0),
        ("their worst error", worst, "%", None),
        at_most("the last of each load, by the callers' count", median(final_errors), "%", 25.0),
    ]
}

/// 96 callers of jobs that more workers cannot speed up.
fn limited(job: &str) -> Vec<Figure> {
    let ((most, rate), decisions) = under(96, job, |node, replies| {
        sleep(SETTLING);
        let (mut most, start) = (0.0, Instant::now());
        let rate = rate(replies, || {
            while start.elapsed() < WATCHED {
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
        ("most workers from second 30 to 40", most, "workers", None),
        at_most("the same for each core", most / cores, "workers", 4.0),
        (
            "growth that was rejected or reverted",
            stopped as f64,
            "times",
            Some((stopped > 0, "at least 1".into())),
        ),
        ("jobs", rate, "a second", None),
    ]
}
