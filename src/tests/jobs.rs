//! Job queues, and the application that uses one.

mod attempts;
mod failures;
mod flow;
#[cfg(feature = "http")]
mod http;
mod neighbours;
mod producers;
mod races;
mod threads;

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::*;
use crate::{
    actor::Backoff,
    jobs::{Attempt, DeadJob, Error, JobError, JobId, Queue, QueueSpec, Status},
    sim::{
        inject_panic,
        scenario::{Span, Topology},
        world::World,
    },
};

const SHARDS: u16 = 6;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
enum Chore {
    /// Takes this many milliseconds.
    Sleep(u64),
    /// Keeps its scheduler busy for as many.
    Spin(u64),
    /// These three succeed once the log is cured.
    Fail,
    FailForGood,
    Panic,
    Carry(String),
}

/// Sees every attempt on every node.
#[derive(Clone, Default)]
struct Log {
    runs: Arc<Mutex<Vec<Run>>>,
    is_cured: Arc<AtomicBool>,
}

#[derive(Debug, Clone)]
struct Run {
    id: JobId,
    node: usize,
    attempt: u32,
    /// `None` while it runs, and false if it failed or was dropped.
    succeeded: Option<bool>,
}

/// Notes the end of a run, however that comes.
struct Ending(Log, usize, bool);

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.runs.lock()[self.1].succeeded = Some(self.2);
    }
}

impl Log {
    fn runs(&self) -> Vec<Run> {
        self.runs.lock().clone()
    }

    fn succeeded(&self) -> BTreeSet<JobId> {
        self.runs.lock().iter().filter(|it| it.succeeded == Some(true)).map(|it| it.id).collect()
    }

    fn running_on(&self, node: usize) -> usize {
        self.runs.lock().iter().filter(|it| it.node == node && it.succeeded.is_none()).count()
    }

    /// Each run's attempt and end.
    fn story(&self) -> Vec<(u32, Option<bool>)> {
        self.runs.lock().iter().map(|it| (it.attempt, it.succeeded)).collect()
    }

    /// The node takes `slowness` times as long over each job.
    async fn work(self, node: Node, slowness: u64) -> Result<(), Error> {
        let here = number(node.name());
        chores(&node).work(move |job, it| self.clone().run(job, it, here, slowness)).await
    }

    async fn run(
        self,
        job: Chore,
        it: Attempt,
        node: usize,
        slowness: u64,
    ) -> Result<(), JobError> {
        let at = self.runs.lock().len();
        self.runs.lock().push(Run { id: it.id, node, attempt: it.number, succeeded: None });
        let mut ending = Ending(self.clone(), at, false);
        match job {
            Chore::Sleep(span) => sleep(millis(span * slowness)).await,
            Chore::Spin(span) => {
                crate::sim::spend(millis(span));
                sleep(millis(1)).await;
            }
            _ if self.is_cured.load(Relaxed) => {}
            Chore::Fail => return Err(JobError::retryable("no luck")),
            Chore::FailForGood => return Err(JobError::fatal("no hope")),
            Chore::Panic => inject_panic(),
            Chore::Carry(_) => {}
        }
        ending.2 = true;
        Ok(())
    }
}

fn chores(node: &Node) -> Queue<Chore> {
    node.queue("chores").unwrap()
}

type Tune = fn(QueueSpec<Chore>) -> QueueSpec<Chore>;

/// Node `b` has a `gpu`.
fn hosting(shards: u16, tune: Tune) -> impl Fn(Config) -> Builder {
    move |mut config| {
        (config.cluster.shards, config.entities.key_retention) = (shards, secs(10));
        config.node.capabilities.extend((config.node.name == name(1)).then(|| "gpu".to_owned()));
        let quick = Backoff::new(millis(200), secs(1));
        Node::builder(config)
            .queue(tune(QueueSpec::new("chores").workers(2, 2).attempts(3).backoff(quick)))
    }
}

/// No node runs yet.
fn site(seed: u64, nodes: usize, application: impl Fn(Config) -> Builder + 'static) -> Cluster {
    let topology = Topology { nodes, round_trip: Span(millis(10)), ..Topology::default() };
    let mut cluster = Cluster { world: World::new(seed, topology, Config::default(), application) };
    (0..nodes).for_each(|_| _ = cluster.add());
    cluster
}

/// Three nodes, of which none runs jobs yet.
fn idle(seed: u64, shards: u16, tune: Tune) -> (Cluster, Log) {
    let mut cluster = site(seed, 3, hosting(shards, tune));
    cluster.settle();
    (cluster, Log::default())
}

/// Three nodes that run jobs, also after a restart.
fn working(seed: u64, tune: Tune) -> (Cluster, Log) {
    let (mut cluster, log) = idle(seed, SHARDS, tune);
    (0..3).for_each(|node| cluster.employ(node, &log));
    let shared = log.clone();
    cluster.world.application = Box::new(move |config| {
        let log = shared.clone();
        hosting(SHARDS, tune)(config).on_start(|node| log.work(node, 1))
    });
    (cluster, log)
}

impl Cluster {
    fn employ(&mut self, node: usize, log: &Log) {
        let log = log.clone();
        self.on(node, async move |node| log.work(node, 1).await.unwrap());
    }

    fn with_chores<T: 'static>(
        &mut self,
        work: impl AsyncFnOnce(Queue<Chore>) -> T + 'static,
    ) -> T {
        let hosts = &self.world.hosts;
        let awake = self.running().into_iter().find(|&node| !hosts[node].paused);
        self.on(awake.unwrap(), async move |node| work(chores(&node)).await)
    }

    fn enqueue(&mut self, job: Chore) -> JobId {
        self.with_chores(async move |queue| queue.enqueue(&job).await.unwrap())
    }

    fn enqueue_many(&mut self, jobs: usize, job: Chore) -> BTreeSet<JobId> {
        self.with_chores(async move |queue| {
            let all = stream::iter(0..jobs).map(|_| queue.enqueue(&job).into_future());
            all.buffered(256).map(Result::unwrap).collect().await
        })
    }

    fn queue_status(&mut self) -> Status {
        self.with_chores(async |queue| queue.status().await.unwrap())
    }

    /// Waits until no job is left but dead letters.
    fn work_off(&mut self) -> Status {
        self.wait("the queue is worked off", |cluster| {
            let Status { ready, delayed, running, .. } = cluster.queue_status();
            ready + delayed + running == 0
        });
        self.queue_status()
    }

    fn dead_jobs(&mut self) -> Vec<DeadJob<Chore>> {
        self.with_chores(async |queue| queue.dead_letters(None, 1000).await.unwrap())
    }

    /// Waits until `runs` attempts have begun, and gives the node of the last.
    fn await_run(&mut self, log: &Log, runs: usize) -> usize {
        self.wait("an attempt begins", |_| log.runs.lock().len() >= runs);
        log.runs()[runs - 1].node
    }
}
