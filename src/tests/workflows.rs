//! Workflows on whole clusters, and the application that they run in.

mod activities;
mod attempts;
mod calls;
mod family;
#[cfg(feature = "cli")]
mod http;
mod isolation;
mod lives;
mod queues;
mod sagas;
mod signals;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::*;
use crate::{
    actor::Backoff,
    sim::{
        inject_panic,
        scenario::{Span, Topology},
        world::World,
    },
    workflow::{
        Activity, ActivityContext, ActivityError, ActivityState, Context, Description, Error,
        ErrorKind, EventKind, Handle, Query, Signal, Status, TaskQueueSpec, Token, Workflow,
        WorkflowError,
    },
};

/// Every test's workflow has this type, and mostly the id `1`.
const FLOW: Workflow<u64, String> = Workflow::new("flow");

type Ended = Result<String, WorkflowError>;

/// Does as it is told, and gives its label back.
const ACT: Activity<(String, Chore), String> =
    Activity::new("act").backoff(Backoff::new(Duration::from_millis(200), Duration::from_secs(1)));

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Chore {
    Sleep(u64),
    /// These fail until this attempt.
    Fail(u32),
    Hang(u32),
    Panic(u32),
    /// Until the log is cured.
    FailForGood,
    Oversized,
    Defer,
    /// Counts on from its details to 10, with a heartbeat each time. The first attempt hangs at 4.
    Count,
    /// Sends heartbeats until it is told to stop.
    Beat,
}

fn chore(label: &str, chore: Chore) -> (String, Chore) {
    (label.into(), chore)
}

/// Sees every attempt on every node.
#[derive(Clone, Default)]
struct Log {
    runs: Arc<Mutex<Vec<Run>>>,
    /// Each attempt's label after `+` when it begins, and after `-` when it ends or is dropped.
    story: Arc<Mutex<Vec<String>>>,
    is_cured: Arc<AtomicBool>,
}

#[derive(Clone)]
struct Run {
    node: usize,
    attempt: u32,
    key: String,
    token: Token,
}

/// Runs when it is dropped.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Log {
    fn runs(&self) -> Vec<Run> {
        self.runs.lock().clone()
    }

    fn story(&self) -> String {
        self.story.lock().join(" ")
    }

    async fn act(
        self,
        ctx: ActivityContext,
        input: (String, Chore),
    ) -> Result<String, ActivityError> {
        let (label, chore) = input;
        let attempt = ctx.attempt();
        let node = number(ctx.node());
        let key = ctx.idempotency_key();
        let token = ctx.token();
        self.runs.lock().push(Run { node, attempt, key, token });
        self.story.lock().push(format!("+{label}"));
        let _end = Finally(|| self.story.lock().push(format!("-{label}")));
        match chore {
            Chore::Sleep(span) => sleep(millis(span)).await,
            Chore::Fail(until) if attempt < until => {
                return Err(ActivityError::retryable("no luck"));
            }
            Chore::Hang(until) if attempt < until => std::future::pending().await,
            Chore::Panic(until) if attempt < until => inject_panic(),
            Chore::FailForGood if !self.is_cured.load(Relaxed) => {
                return Err(ActivityError::fatal(format!("{label} has no hope")));
            }
            Chore::Oversized => return Ok("x".repeat(300_000)),
            Chore::Defer => return ctx.complete_later().await,
            Chore::Count => {
                let first = ctx.details().unwrap_or(0);
                for count in first + 1..=10 {
                    sleep(millis(400)).await;
                    ctx.heartbeat(&count)?;
                    if (attempt, count) == (1, 4) {
                        std::future::pending::<()>().await;
                    }
                }
                return Ok(format!("from {first}"));
            }
            Chore::Beat => loop {
                ctx.heartbeat(&())?;
                sleep(millis(100)).await;
            },
            _ => {}
        }
        Ok(format!("{label} {attempt}"))
    }
}

/// Three nodes with `ACT`, and what `describe` adds at each start of one. Node `b` has a `gpu`.
fn site(describe: impl Fn(Builder, &Log) -> Builder + 'static) -> (Cluster, Log) {
    let log = Log::default();
    let shared = log.clone();
    let application = move |mut config: Config| {
        config.cluster.shards = 6;
        config.node.capabilities.extend((config.node.name == name(1)).then(|| "gpu".to_owned()));
        let log = shared.clone();
        describe(Node::builder(config), &shared)
            .activity(ACT, move |ctx, it| log.clone().act(ctx, it))
    };
    let topology = Topology { nodes: 3, round_trip: Span(millis(10)), ..Topology::default() };
    let mut cluster = Cluster { world: World::new(1, topology, Config::default(), application) };
    (0..3).for_each(|_| _ = cluster.add());
    cluster.settle();
    (cluster, log)
}

/// With `code` as the workflow, which has been started with the id `1`.
fn running(
    code: impl AsyncFn(Context, u64) -> Ended + Clone + Send + Sync + 'static,
) -> (Cluster, Log) {
    let (mut cluster, log) = site(move |node, _| node.workflow(FLOW.runs(code.clone())));
    cluster.start_flow();
    (cluster, log)
}

impl Cluster {
    fn on_any<T: 'static>(&mut self, work: impl AsyncFnOnce(Node) -> T + 'static) -> T {
        let hosts = &self.world.hosts;
        let awake = self.running().into_iter().find(|&node| !hosts[node].paused);
        self.on(awake.unwrap(), work)
    }

    fn flow<T: 'static>(
        &mut self,
        work: impl AsyncFnOnce(Handle<u64, String>) -> T + 'static,
    ) -> T {
        self.on_any(async |node| work(node.workflow(FLOW, "1")).await)
    }

    fn start_flow(&mut self) {
        self.flow(async |flow| flow.start(&0).await.unwrap());
    }

    fn ended(&mut self) -> Ended {
        match self.flow(async |flow| flow.result().await) {
            Err(Error::Failed(error)) => Err(error),
            other => Ok(other.unwrap()),
        }
    }

    fn described(&mut self) -> Description {
        self.flow(async |flow| flow.describe().await.unwrap())
    }

    /// The values of the events of one kind.
    fn recorded<T: DeserializeOwned>(&mut self, kind: EventKind) -> Vec<T> {
        let history = self.flow(async |flow| flow.history().await.unwrap());
        history
            .events()
            .iter()
            .filter(|it| it.kind() == kind)
            .map(|it| it.value().unwrap())
            .collect()
    }

    fn flow_leader(&mut self) -> usize {
        self.leader_of("flow/1")
    }

    /// Kills the node that has the workflow's code in memory, and starts it again.
    fn lose_flow_leader(&mut self) {
        let leader = self.flow_leader();
        self.crash(leader);
        self.run_for(secs(2));
        self.restart(leader);
        self.settle();
    }

    /// How many records the leader of the workflow's shard has in `table`.
    fn stored_in(&mut self, table: crate::shard::Table) -> usize {
        let leader = self.flow_leader();
        let shard = self.shard_of("flow/1");
        let state = self.on(leader, async move |node| node.shards().replica_state(shard, secs(9)));
        state.unwrap().scan(table, &[], usize::MAX).unwrap().len()
    }

    fn await_deletion(&mut self) {
        self.wait("it is no longer kept", |it| {
            it.flow(async |flow| matches!(flow.describe().await, Err(Error::NotFound)))
        });
    }

    fn await_story(&mut self, log: &Log, part: &str) {
        self.wait(part, |_| log.story().contains(part));
    }

    /// Sets every wall clock this far ahead.
    fn skip(&mut self, time: Duration) {
        self.world.hosts.iter().for_each(|host| host.set_skew(time.as_millis() as i64));
    }
}
