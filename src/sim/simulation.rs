//! An application as the simulator sees it: what its nodes host, its workloads, its invariants and
//! its scenarios.

use std::{
    fmt::{self, Display},
    path::Path,
    sync::Arc,
};

use futures_util::{FutureExt, future::LocalBoxFuture};

use super::scenario::{self, Scenario};
use crate::{
    codec::BoxError,
    collections::VecMap,
    config::{ConfigError, Document},
    node::{Builder, Node},
};

/// An application's code that runs on a node, with its error as text.
pub(super) type Hook<A> =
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
    pub(super) describe: Arc<dyn Fn(Builder) -> Builder + Send + Sync>,
    pub(super) workloads: VecMap<String, Hook<Operation>>,
    pub(super) invariants: Vec<(String, Hook<()>)>,
    /// The texts of files, by name.
    pub(super) scenarios: VecMap<String, &'static str>,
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
        Self {
            describe: Arc::new(describe),
            workloads: VecMap::new(),
            invariants: Vec::new(),
            scenarios: scenario::built_in().map(|(name, text)| (name.into(), text)).collect(),
        }
    }

    /// Adds to what every node hosts.
    pub(super) fn hosting(
        mut self,
        more: impl Fn(Builder) -> Builder + Send + Sync + 'static,
    ) -> Self {
        let before = self.describe;
        self.describe = Arc::new(move |builder| more(before(builder)));
        self
    }

    /// Gives every node's builder a step of [`Builder::on_start`].
    pub(super) fn on_start<F, T, E>(
        self,
        step: impl FnOnce(Node) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        self.hosting(move |builder| builder.on_start(step.clone()))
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

    /// A file wins over a built-in scenario of the same name.
    pub(crate) fn find(&self, file: &Path) -> Result<Scenario, ConfigError> {
        let given = &*file.to_string_lossy();
        if self.scenarios.contains_key(given) && !file.is_file() {
            return self.built_in(given);
        }
        if file.exists() || given.contains(['/', '\\', '.']) {
            return Scenario::load(file, &self.kinds());
        }
        let names: Vec<_> = self.scenarios.keys().map(String::as_str).collect();
        Err(Document::unknown("file or built-in scenario", given, &names))
    }

    pub(super) fn built_in(&self, name: &str) -> Result<Scenario, ConfigError> {
        Scenario::parse(name, self.scenarios[name], &self.kinds())
    }

    fn kinds(&self) -> Vec<&str> {
        self.workloads.keys().map(String::as_str).collect()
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
        let workloads = self.kinds();
        f.debug_struct("Simulation").field("workloads", &workloads).finish_non_exhaustive()
    }
}
