//! An application, as a scenario is played against it.

use std::{
    collections::BTreeMap,
    fmt::{self, Display},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::LocalBoxFuture};

use super::{Report, Scenario, entropy, history::History, plan::Plan, run};
use crate::{
    config::{ConfigError, Document},
    node::{Builder, Node},
};

/// Real time without one step, after which some task must be spinning or blocked.
const STALL_LIMIT: Duration = Duration::from_secs(60);

/// As much as a main thread has: all of a node's threads nest on this one.
const STACK_BYTES: usize = 8 * 1024 * 1024;

pub(crate) type Hook<A> =
    Arc<dyn Fn(Node, A) -> LocalBoxFuture<'static, Result<(), String>> + Send + Sync>;

/// An application with its own workloads and invariants. The built-in workloads and checkers come
/// on top, so the default simulates Greenroom alone.
///
/// ```
/// use greenroom::sim::Simulation;
///
/// let simulation = Simulation::default()
///     .workload("seats", async |node, operation| {
///         node.cache().set(&operation.key.to_string(), "taken", None).await.map(drop)
///     })
///     .invariant("seat_0_is_taken", async |node| match node.cache().get("0").await {
///         Ok(Some(_)) => Ok(()),
///         other => Err(format!("it is {other:?}")),
///     });
/// let text = "duration = '1s'\n[[workload]]\nkind = 'seats'\nrate = 20\nkeys = 1";
/// let report = simulation.scenario("seats", text).play("seats", 7)?;
/// assert!(report.passed, "{report}");
/// # Ok::<(), greenroom::config::ConfigError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Simulation {
    pub(crate) describe: Arc<dyn Fn(Builder) -> Builder + Send + Sync>,
    pub(crate) on_start: Vec<Hook<()>>,
    pub(crate) workloads: BTreeMap<String, Hook<Operation>>,
    pub(crate) invariants: Vec<(String, Hook<()>)>,
    /// The texts of files, by name.
    pub(crate) scenarios: BTreeMap<String, &'static str>,
}

/// One turn of an application's workload.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Operation {
    /// Unique in the run: fit for an idempotency key.
    pub id: u64,
    /// From 0 to one less than the workload's `keys`, drawn by its `skew`.
    pub key: usize,
    /// Random bits from the seed, for any other choice.
    pub random: u64,
}

impl Simulation {
    /// `describe` is given the builder of every node, at each of its starts.
    pub fn new(describe: impl Fn(Builder) -> Builder + Send + Sync + 'static) -> Self {
        let (on_start, workloads, invariants) = Default::default();
        let scenarios = super::scenario::built_in().map(|(name, text)| (name.into(), text));
        let scenarios = scenarios.collect();
        Self { describe: Arc::new(describe), on_start, workloads, invariants, scenarios }
    }

    /// Adds to what every node hosts.
    pub(crate) fn hosting(
        mut self,
        more: impl Fn(Builder) -> Builder + Send + Sync + 'static,
    ) -> Self {
        let before = self.describe;
        self.describe = Arc::new(move |builder| more(before(builder)));
        self
    }

    /// As [`Builder::on_start`], for the built-in workloads, whose futures need not be `Send`.
    pub(crate) fn on_start<E: Display>(
        mut self,
        start: impl AsyncFn(Node) -> Result<(), E> + Send + Sync + 'static,
    ) -> Self {
        self.on_start.push(hook(async move |node, ()| start(node).await));
        self
    }

    /// Adds a `kind` of workload. Each of its operations runs once, on some node, and dies with
    /// that node. Faults make calls fail, so errors fail a run only if no operation succeeds.
    pub fn workload<E: Display>(
        mut self,
        kind: &str,
        operate: impl AsyncFn(Node, Operation) -> Result<(), E> + Send + Sync + 'static,
    ) -> Self {
        self.workloads.insert(kind.into(), hook(operate));
        self
    }

    /// Adds a check that runs on one node when the cluster has healed and settled. It is tried
    /// again for the scenario's `recovery` time, so that messages on their way can arrive. For what
    /// must hold at every moment, panic in a workload or a handler.
    pub fn invariant<E: Display>(
        mut self,
        name: &str,
        check: impl AsyncFn(Node) -> Result<(), E> + Send + Sync + 'static,
    ) -> Self {
        self.invariants.push((name.into(), hook(async move |node, ()| check(node).await)));
        self
    }

    /// Lets [`play`](Self::play) and the command find a scenario by `name`. Give `text` with
    /// `include_str!`.
    pub fn scenario(mut self, name: &str, text: &'static str) -> Self {
        self.scenarios.insert(name.into(), text);
        self
    }

    /// Plays a scenario on a thread of its own. As for the command, `scenario` is a file's path, or
    /// a name that is built in or was given to [`scenario`](Self::scenario).
    ///
    /// The seed decides all faults and all load. The whole run replays exactly if it is the first
    /// in a [`replayable!`](crate::replayable) process, as it is under the command.
    ///
    /// # Errors
    /// If there is no such scenario, or it has a mistake. A failed check is in the report.
    pub fn play(&self, scenario: &str, seed: u64) -> Result<Report, ConfigError> {
        Ok(self.run(&self.find(scenario)?, seed))
    }

    pub(crate) fn run(&self, scenario: &Scenario, seed: u64) -> Report {
        self.run_after(scenario, seed, |_| {})
    }

    /// A file wins over a built-in scenario of the same name.
    pub(crate) fn find(&self, given: &str) -> Result<Scenario, ConfigError> {
        let file = Path::new(given);
        if self.scenarios.contains_key(given) && !file.is_file() {
            return self.built_in(given);
        }
        if file.exists() || given.contains(['/', '\\', '.']) {
            return Scenario::load(file, &self.kinds());
        }
        let names: Vec<_> = self.scenarios.keys().map(String::as_str).collect();
        Err(Document::unknown("file or built-in scenario", given, &names))
    }

    pub(crate) fn built_in(&self, name: &str) -> Result<Scenario, ConfigError> {
        Scenario::parse(name, self.scenarios[name], &self.kinds())
    }

    fn kinds(&self) -> Vec<&str> {
        self.workloads.keys().map(String::as_str).collect()
    }

    /// `prepare` runs first on the run's thread, and is told whether the binary is replayable.
    pub(crate) fn run_after(
        &self,
        scenario: &Scenario,
        seed: u64,
        prepare: impl FnOnce(bool) + Send + 'static,
    ) -> Report {
        let clock = Arc::<AtomicU64>::default();
        let (done, report) = mpsc::sync_channel(1);
        let owned = (self.clone(), scenario.clone(), clock.clone());
        let thread = std::thread::Builder::new().name("simulation".into()).stack_size(STACK_BYTES);
        let spawned = thread.spawn(move || {
            let (simulation, scenario, clock) = owned;
            prepare(entropy::seed_thread(seed));
            let simulation = super::parts::equip(&simulation, &scenario.spec);
            let _ = done.send(run::play(&simulation, &scenario, seed, clock));
        });
        let mut last = None;
        let failure = loop {
            if let Err(error) = &spawned {
                break format!("cannot start the simulation's thread: {error}");
            }
            let outcome = report.recv_timeout(STALL_LIMIT);
            let now = clock.load(Relaxed);
            match outcome {
                Ok(report) => return report,
                Err(RecvTimeoutError::Disconnected) => break "the simulation panicked".into(),
                Err(RecvTimeoutError::Timeout) if last.replace(now) == Some(now) => {
                    break format!("a task spins or blocks, {now} ms after the first start");
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        };
        let history = History { failures: vec![failure], ..History::default() };
        Report::new(scenario, seed, &Plan::new(scenario, seed), &history, Vec::new())
    }
}

fn hook<A: 'static, E: Display>(
    work: impl AsyncFn(Node, A) -> Result<(), E> + Send + Sync + 'static,
) -> Hook<A> {
    let work = Arc::new(work);
    Arc::new(move |node, argument| {
        let work = work.clone();
        async move { work(node, argument).await.map_err(|error| error.to_string()) }.boxed_local()
    })
}

impl Default for Simulation {
    fn default() -> Self {
        Self::new(|builder| builder)
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let workloads = self.workloads.keys();
        f.debug_struct("Simulation").field("workloads", &workloads).finish_non_exhaustive()
    }
}
