//! Workflows on three processes: sagas a second, the memory of those that sleep, timers that are due
//! at once, and the disk that signals take. Exits 1 if a figure misses its goal.
//!
//! `cargo bench --bench workflows -- [sagas] [sleepers] [timers] [space]`
//!
//! The nodes are this program. Each makes its own share of the calls, so that HTTP costs nothing.

#[path = "../tests/processes/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the process tests use the rest")]
mod harness;
mod shared;

use std::{
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread::{self, sleep},
    time::{Duration, Instant, SystemTime},
};

use futures_util::{StreamExt, future::join_all, stream};
use greenroom::{
    Builder, Node,
    actix::Message,
    actor::{Async, AsyncActor, AsyncHandler, Ctx},
    cli::App,
    pool::PoolSpec,
    remote::Protocol,
    workflow::{Context, Signal, TaskQueueSpec, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::{
    harness::{Cluster, process::PROGRAM},
    shared::{
        Figure, Options,
        saga::{self, SAGA},
    },
};

const SLEEPER: Workflow<u64, u64> = Workflow::new("sleeper");
const WAKE: Signal<u64> = Signal::new("wake");
const ALARM: Workflow<SystemTime, ()> = Workflow::new("alarm");
const COLLECTOR: Workflow<u64, u64> = Workflow::new("collector");
const PIECE: Signal<String> = Signal::new("piece");

const PIECE_BYTES: u64 = 60_000;

/// The alarms that have rung in this process.
static RUNG: AtomicU64 = AtomicU64::new(0);

/// A worker waits for a commit between two activities, so each saga in flight needs one.
const WORKERS: usize = 512;

/// Sleepers that one request to a node starts.
const SLICE: u64 = 2000;

async fn sleeper(ctx: Context, number: u64) -> Result<u64, WorkflowError> {
    let month = Duration::from_secs(30 * 24 * 3600);
    Ok(ctx.timeout(month, ctx.signal(WAKE)).await?.map_or(0, |added| number + added))
}

async fn alarm(ctx: Context, due: SystemTime) -> Result<(), WorkflowError> {
    ctx.sleep(due.duration_since(ctx.now()).unwrap_or_default()).await?;
    RUNG.fetch_add(u64::from(!ctx.is_replaying()), Relaxed);
    Ok(())
}

/// Returns the bytes of the pieces.
async fn collector(ctx: Context, pieces: u64) -> Result<u64, WorkflowError> {
    let mut bytes = 0;
    for _ in 0..pieces {
        bytes += ctx.signal(PIECE).await?.len() as u64;
    }
    ctx.signal(WAKE).await?;
    Ok(bytes)
}

/// The reply is the number of calls, and of those whose result was not the right one.
#[derive(Message, Serialize, Deserialize)]
#[rtype("(u64, u64)")]
enum Drive {
    /// Each caller runs one saga after another.
    Sagas {
        name: String,
        callers: u64,
        millis: u64,
    },
    Sleepers {
        from: u64,
        to: u64,
    },
    /// Wakes every hundredth.
    Wake {
        sleepers: u64,
    },
    Alarms {
        from: u64,
        to: u64,
        due: SystemTime,
    },
    /// Counts each alarm that has rung as a call.
    Rung,
    /// Starts a collector, and sends it its pieces.
    Collect {
        collector: u64,
        pieces: u64,
    },
    Finish {
        collector: u64,
        pieces: u64,
    },
}

struct Driver(Node);

impl AsyncActor for Driver {}

impl AsyncHandler<Drive> for Driver {
    async fn handle(&mut self, drive: Drive, _: &mut Ctx<Self>) -> (u64, u64) {
        let node = &self.0;
        let sleeper = |number: u64| node.workflow(SLEEPER, &number.to_string());
        let all: Vec<bool> = match drive {
            Drive::Sagas { name, callers, millis } => {
                let end = Instant::now() + Duration::from_millis(millis);
                let call = async |caller| {
                    let mut all = Vec::new();
                    while Instant::now() < end {
                        let number = all.len() as u64;
                        let id = node.name();
                        let saga = node.workflow(SAGA, &format!("{name}-{id}-{caller}-{number}"));
                        all.push(saga.run(&number).await.is_ok_and(|it| it == number + 3));
                    }
                    all
                };
                join_all((0..callers).map(call)).await.concat()
            }
            Drive::Sleepers { from, to } => {
                let start = async |number| sleeper(number).start(&number).await.is_ok();
                stream::iter(from..to).map(start).buffer_unordered(128).collect().await
            }
            Drive::Wake { sleepers } => {
                let wake = async |number| {
                    let _ = sleeper(number).signal(WAKE, &1).await;
                    sleeper(number).result().await.is_ok_and(|it| it == number + 1)
                };
                let some = stream::iter((0..sleepers).step_by(100));
                some.map(wake).buffer_unordered(128).collect().await
            }
            Drive::Alarms { from, to, due } => {
                let start =
                    async |it: u64| node.workflow(ALARM, &it.to_string()).start(&due).await.is_ok();
                stream::iter(from..to).map(start).buffer_unordered(128).collect().await
            }
            Drive::Rung => return (RUNG.load(Relaxed), 0),
            Drive::Collect { collector, pieces } => {
                let collector = node.workflow(COLLECTOR, &collector.to_string());
                let mut all = vec![collector.start(&pieces).await.is_ok()];
                for _ in 0..pieces {
                    let piece =
                        String::from_iter((0..PIECE_BYTES).map(|_| fastrand::alphanumeric()));
                    all.push(collector.signal(PIECE, &piece).await.is_ok());
                }
                all
            }
            Drive::Finish { collector, pieces } => {
                let collector = node.workflow(COLLECTOR, &collector.to_string());
                let _ = collector.signal(WAKE, &0).await;
                vec![collector.result().await.is_ok_and(|it| it == pieces * PIECE_BYTES)]
            }
        };
        (all.len() as u64, all.iter().filter(|is_right| !**is_right).count() as u64)
    }
}

fn describe(node: Builder) -> Builder {
    let node = node
        .workflow(SLEEPER.runs(sleeper))
        .workflow(ALARM.runs(alarm))
        .workflow(COLLECTOR.runs(collector).retention(Duration::from_secs(60)))
        .task_queue(TaskQueueSpec::new("default").workers(WORKERS, WORKERS))
        .protocol(Protocol::<Async<Driver>>::new("driver").message::<Drive>("drive"));
    saga::describe(node, drop)
}

fn run_node() -> ExitCode {
    App::new("workflows", "0")
        .hosts(describe)
        .hosts(|node| {
            node.on_start(async |node| {
                let own = node.clone();
                let spec = PoolSpec::new("drivers", move || Async::new(Driver(own.clone())));
                node.pools().spawn(spec.workers(1, 1)).await
            })
        })
        .run()
}

fn cluster() -> Cluster {
    // One request to a driver lasts for a whole measurement.
    Cluster::start(3, &[("GREENROOM_ACTORS_ASK_TIMEOUT", "60s")])
}

/// Has each node do its `share`, and checks every result. Returns the number of calls.
fn drive(cluster: &Cluster, share: impl Fn(u64) -> Vec<Drive> + Sync) -> u64 {
    let work = |at: usize| {
        let mut client = cluster.nodes[at].client();
        let calls = share(at as u64).into_iter().map(|drive| {
            let reply = client.json("POST /v1/pools/drivers/drive", &json!(drive).to_string());
            assert_eq!(reply[1], 0, "some of {} calls went wrong", reply[0]);
            reply[0].as_u64().unwrap()
        });
        calls.sum::<u64>()
    };
    thread::scope(|scope| {
        let all = [0, 1, 2].map(|at| scope.spawn(move || work(at)));
        all.into_iter().map(|it| it.join().unwrap()).sum()
    })
}

fn start_in_slices(cluster: &Cluster, count: u64, slice: impl Fn(u64, u64) -> Drive + Sync) {
    let started = drive(cluster, |at| {
        let slices = (0..count).step_by(SLICE as usize).skip(at as usize).step_by(3);
        slices.map(|from| slice(from, count.min(from + SLICE))).collect()
    });
    assert_eq!(started, count);
}

fn most_memory(cluster: &Cluster) -> f64 {
    cluster.nodes[0].status().nodes.iter().map(|it| it.memory_bytes).max().unwrap() as f64 / 1e6
}

fn sagas(options: &Options) -> Vec<Figure> {
    let cluster = cluster();
    let rate = |name: &str, at_once: u64, millis| {
        let start = Instant::now();
        let sagas = drive(&cluster, |at| {
            vec![Drive::Sagas { name: name.into(), callers: (at_once + at) / 3, millis }]
        });
        sagas as f64 / start.elapsed().as_secs_f64()
    };
    let alone = rate("alone", 1, options.pick(2000, 200));
    let (at_once, millis) = options.pick((1500, 20_000), (12, 200));
    let many = rate("many", at_once, millis);
    let what = shared::number(at_once as f64);
    vec![
        Figure::new("one saga at a time, from start to result", 1000.0 / alone, "ms"),
        Figure::new(format!("three-step sagas, {what} at once"), many, "a second").at_least(2000.0),
        Figure::new("most memory of a node after that", most_memory(&cluster), "MB"),
    ]
}

fn sleepers(options: &Options) -> Vec<Figure> {
    let sleepers: u64 = options.pick(100_000, 200);
    let cluster = cluster();
    let start = Instant::now();
    start_in_slices(&cluster, sleepers, |from, to| Drive::Sleepers { from, to });
    let rate = sleepers as f64 / start.elapsed().as_secs_f64();
    sleep(Duration::from_secs(options.pick(10, 0)));
    let memory = most_memory(&cluster);
    let asleep = shared::number(sleepers as f64);
    let woken =
        drive(&cluster, |at| if at == 0 { vec![Drive::Wake { sleepers }] } else { Vec::new() });
    assert_eq!(woken, sleepers / 100);
    vec![
        Figure::new("starts of workflows that sleep", rate, "a second"),
        Figure::new(format!("most memory of a node, {asleep} asleep"), memory, "MB").at_most(100.0),
    ]
}

fn timers(options: &Options) -> Vec<Figure> {
    let alarms: u64 = options.pick(100_000, 100);
    let cluster = cluster();
    let due = SystemTime::now() + Duration::from_secs(options.pick(30, 5));
    start_in_slices(&cluster, alarms, |from, to| Drive::Alarms { from, to, due });
    sleep(due.duration_since(SystemTime::now()).unwrap_or_default());
    while drive(&cluster, |_| vec![Drive::Rung]) < alarms {
        assert!(due.elapsed().unwrap_or_default() < harness::PATIENCE, "some timers do not fire");
        sleep(Duration::from_millis(20));
    }
    let took = due.elapsed().unwrap_or_default().as_secs_f64();
    let what =
        format!("until {} timers that are due at once have fired", shared::number(alarms as f64));
    vec![Figure::new(what, took, "s").at_most(3.0)]
}

fn space(options: &Options) -> Vec<Figure> {
    let (collectors, pieces): (u64, u64) = options.pick((70, 100), (3, 2));
    let cluster = cluster();
    let each = |order: fn(u64, u64) -> Drive| {
        drive(&cluster, |at| (at..collectors).step_by(3).map(|it| order(it, pieces)).collect())
    };
    let most_megabytes = |part: &str| {
        let folders = cluster.nodes.iter().map(|node| node.folder.path().join("data").join(part));
        folders.map(|folder| shared::disk_bytes(&folder)).max().unwrap() as f64 / 1e6
    };
    each(|collector, pieces| Drive::Collect { collector, pieces });
    let sent = (collectors * pieces * PIECE_BYTES) as f64 / 1e6;
    let full = most_megabytes("");
    assert!(full > sent / 2.0, "the folders have only {full} MB");
    each(|collector, pieces| Drive::Finish { collector, pieces });
    // Their retention, and five minutes.
    let end = Instant::now() + Duration::from_secs(options.pick(360, 0));
    while most_megabytes("tree") > 20.0 && Instant::now() < end {
        sleep(Duration::from_secs(1));
    }
    vec![
        Figure::new(format!("most disk of a node, for {sent} MB of signals"), full, "MB")
            .at_most(2.0 * sent),
        Figure::new(
            "its tables, within five minutes of their expiry",
            most_megabytes("tree"),
            "MB",
        )
        .at_most(20.0),
        Figure::new("its log then", most_megabytes("log"), "MB"),
    ]
}

fn main() -> ExitCode {
    if shared::is_node() {
        return run_node();
    }
    PROGRAM.set(std::env::current_exe().unwrap()).unwrap();
    shared::play(&[("sagas", sagas), ("sleepers", sleepers), ("timers", timers), ("space", space)])
}
