//! The phases of a run: the cluster forms, takes its load and its faults, heals, and is surveyed.

use std::{io, path::Path, sync::Arc, time::Duration};

use axum::http::StatusCode;
use futures_util::{StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{
    api::{Api, ApiRequest},
    clients::{Clients, RUN_JOB},
    links::Links,
    nodes::NodeProcesses,
    observe::Observer,
    proxy::Proxy,
    usage::UsageReading,
    workloads::{CACHE, ORDERS, SAGAS},
};
use crate::{
    actor::Backoff,
    cli::{Failure, output},
    collections::VecSet,
    sim::{
        Check,
        check::liveness::settled,
        client::Client,
        history::{History, Survey},
        plan::{FaultEdge, FaultEffect, RunPlan},
        scenario::ScenarioSpec,
    },
};

/// Enough for a debug build on a busy machine.
const FORMING_MAX: Duration = Duration::from_secs(120);

/// A run waits this much longer than the scenario allows, so that it can say how late a thing was.
const GRACE: Duration = Duration::from_secs(20);

/// How soon the end of a process is noticed, and a node that is due is started.
const SUPERVISE_INTERVAL: Duration = Duration::from_millis(10);

/// The pause between two looks at something that the run waits for.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The closing reads that one node is given at a time.
const READS_AT_ONCE: usize = 32;

/// Of each node's memory, disk and open files, however long the run is.
const READINGS: u32 = 600;

struct ChaosRun<'a> {
    spec: &'a ScenarioSpec,
    plan: &'a RunPlan,
    nodes: Mutex<NodeProcesses>,
    links: Arc<Links>,
    observer: Arc<Observer>,
    failures: Mutex<Vec<String>>,
}

/// The readings are empty unless the scenario expects them to level off.
pub(super) async fn run(
    spec: &ScenarioSpec,
    plan: &RunPlan,
    seed: u64,
    logs: Option<&Path>,
) -> Result<(History, Vec<UsageReading>), Failure> {
    let joins = plan.faults.iter().filter(|fault| fault.effect == FaultEffect::Join);
    let count = plan.founders + joins.map(|join| join.nodes.len()).sum::<usize>();
    let nodes = NodeProcesses::new(count, plan.founders, logs).await.map_err(io_failure)?;
    let (peers, http): (_, Vec<_>) = nodes.all.iter().map(|node| (node.peers, node.http)).unzip();
    let links = Arc::new(Links::new(spec.cluster.clone(), seed));
    let proxy = Proxy::start(links.clone(), peers).await.map_err(io_failure)?;
    nodes.configure(spec, &proxy.advertised).map_err(io_failure)?;
    output::note(&format!("starting {} nodes in {}", plan.founders, nodes.folder.path().display()));
    let observer = Arc::new(Observer::new(Api::new(&http).map_err(io_failure)?));
    let run =
        ChaosRun { spec, plan, nodes: nodes.into(), links, observer, failures: <_>::default() };

    run.form().await?;
    let clients = Arc::new(Clients {
        api: Api::new(&http).map_err(io_failure)?,
        start: Instant::now(),
        lease: spec.settings.cluster.lease,
        ask_timeout: spec.settings.actors.ask_timeout,
        running: run.nodes.lock().running().into(),
        calls: Mutex::default(),
        cache_reads: Mutex::default(),
        orders: Mutex::default(),
    });
    let mut watching = JoinSet::new();
    watching.spawn(run.observer.clone().watch(count, clients.start, spec.duration.0));
    let mut readings = Vec::new();
    let mut history = tokio::select! {
        biased;
        error = run.supervise(&clients, &mut readings) => Err(error),
        history = run.play(&clients) => history,
    }
    .map_err(io_failure)?;
    history.calls = std::mem::take(&mut clients.calls.lock());
    history.decisions = run.observer.decisions(clients.start);
    history.failures = run.nodes.lock().panics().map_err(io_failure)?;
    history.failures.append(&mut run.failures.lock());
    history.samples = std::mem::take(&mut run.observer.samples.lock());
    if spec.has_workload(CACHE) {
        let verdict = clients.cache_reads.lock().verdict("reads gave a value of their key");
        history.checks.push(Check::new("cache_values", verdict));
    }
    if spec.has_workload(SAGAS) {
        let verdict = clients.orders.lock().verdict("orders ended as their input asked");
        history.checks.push(Check::new("saga_ends", verdict));
    }
    Ok((history, readings))
}

fn io_failure(error: io::Error) -> Failure {
    Failure::failed(format!("cannot keep the nodes' processes, ports, folders or logs: {error}"))
}

impl ChaosRun<'_> {
    async fn form(&self) -> Result<(), Failure> {
        let founders = Vec::from_iter(0..self.plan.founders);
        let start = Instant::now();
        loop {
            let mut exits =
                self.nodes.lock().supervise(&self.links.active.borrow()).map_err(io_failure)?;
            if let Some(failure) = exits.pop() {
                return Err(Failure::failed(format!("the cluster did not form: {failure}")));
            }
            let survey = self.observer.survey(&founders, start).await;
            match settled(&survey, self.spec.settings.cluster.replicas) {
                Ok(()) => return self.check_application().await,
                Err(_) if start.elapsed() < FORMING_MAX => sleep(POLL_INTERVAL).await,
                Err(why) => {
                    return Err(Failure::failed(format!("the cluster did not form: {why}")));
                }
            }
        }
    }

    /// Any application has this command, but not every one hosts what a scenario calls.
    async fn check_application(&self) -> Result<(), Failure> {
        let panics = self.plan.faults.iter().any(|fault| fault.effect == FaultEffect::Panic);
        let kinds = self.spec.workloads.iter().map(|workload| &*workload.kind);
        for kind in kinds.chain(panics.then_some("jobs")).collect::<VecSet<_>>() {
            let path = match kind {
                "jobs" => RUN_JOB.into(),
                "counter" | "room" => format!("/v1/entities/{kind}/probe/get"),
                SAGAS => format!("{ORDERS}/probe"),
                _ => continue,
            };
            let reply = self.observer.api.send(0, ApiRequest::post(path, ""), GRACE).await;
            if let Ok((StatusCode::NOT_FOUND, _)) = reply {
                return Err(Failure::Usage(format!(
                    "the scenario calls `{kind}`, which this application does not host\n  help: \
                     add greenroom::demo::describe to it"
                )));
            }
        }
        Ok(())
    }

    /// Keeps the processes running and reads their usage. Returns only with an error.
    async fn supervise(&self, clients: &Clients, readings: &mut Vec<UsageReading>) -> io::Error {
        let mut reading_due = self.spec.expect.level_after.map(|_| Duration::ZERO);
        loop {
            if let Err(error) = self.supervise_once(clients) {
                return error;
            }
            let now = clients.start.elapsed();
            let end = self.spec.duration.0;
            if reading_due.is_some_and(|due| (due..end).contains(&now)) {
                readings.extend(self.nodes.lock().usage(now));
                reading_due = Some(now + end / READINGS);
            }
            sleep(SUPERVISE_INTERVAL).await;
        }
    }

    fn supervise_once(&self, clients: &Clients) -> io::Result<()> {
        let mut nodes = self.nodes.lock();
        self.failures.lock().extend(nodes.supervise(&self.links.active.borrow())?);
        *clients.running.lock() = nodes.running();
        Ok(())
    }

    async fn play(&self, clients: &Arc<Clients>) -> io::Result<History> {
        let mut load = JoinSet::new();
        load.spawn(clients.clone().play(self.plan.operations.clone()));
        let mut requests = self.inject(clients).await?;
        let healed = clients.start.elapsed();
        say(healed, "all faults have ended; waiting for the cluster to recover");

        let members = self.plan.members();
        let patience = self.spec.expect.recovery.0 + GRACE;
        let deadline = Instant::now() + patience;
        let recovery = async {
            timeout_at(deadline, self.serve(clients, &members, 0)).await.ok()?;
            let recovered = clients.start.elapsed();
            timeout_at(deadline, load.join_all()).await.ok()?;
            // Every write has been answered now, so these reads must show the exact sums.
            timeout(patience, self.serve(clients, &members, 1)).await.ok()?;
            Some(recovered)
        };
        let (recovered, survey) = tokio::join!(recovery, self.converge(&members, clients.start));
        while !requests.is_empty() {
            let Ok(Some(Ok(outcome))) = timeout_at(deadline, requests.join_next()).await else {
                self.failures.lock().push("a drain or a panic could not be injected".into());
                break;
            };
            self.failures.lock().extend(outcome.err());
        }
        join_all(members.iter().map(|&node| self.observer.collect(node))).await;
        Ok(History { healed, recovered, survey, ..History::default() })
    }

    /// Returns at the healing, with the faults that are requests to a node; some may still wait.
    async fn inject(&self, clients: &Arc<Clients>) -> io::Result<JoinSet<Result<(), String>>> {
        let mut requests = JoinSet::new();
        for (at, edge, number) in self.plan.edges() {
            sleep_until(clients.start + at).await;
            let fault = &self.plan.faults[number];
            if edge == FaultEdge::Begin {
                say(clients.start.elapsed(), &fault.to_string());
            }
            self.links.active.send_modify(|active| active.apply(number, fault, edge));
            for &node in &fault.nodes {
                let active = self.links.active.borrow();
                self.nodes.lock().all[node].apply_fault(fault.effect, edge, &active)?;
                let clients = clients.clone();
                match (fault.effect, edge) {
                    (FaultEffect::Drain, FaultEdge::Begin) => {
                        requests.spawn(async move { clients.drain(node).await });
                    }
                    (FaultEffect::Panic, FaultEdge::Begin) => {
                        requests.spawn(async move { clients.panic(node).await });
                    }
                    _ => {}
                }
            }
            self.supervise_once(clients)?;
        }
        sleep_until(clients.start + self.spec.duration.0).await;
        Ok(requests)
    }

    /// Returns when every member is ready, and has got answers to all its closing operations.
    async fn serve(&self, clients: &Clients, members: &[usize], round: usize) {
        let closing = self.plan.closing_operations(self.spec.settings.cluster.shards, round);
        let serve = async |&node: &usize| {
            while self.observer.api.get(node, "/readyz").await.is_none() {
                sleep(POLL_INTERVAL).await;
            }
            let own = closing.iter().filter(|operation| operation.via == node).cloned();
            let complete = |operation| clients.complete(Client::new(operation, Backoff::BRIEF));
            stream::iter(own).for_each_concurrent(READS_AT_ONCE, complete).await;
        };
        join_all(members.iter().map(serve)).await;
    }

    /// The first survey that is settled, or else the last.
    async fn converge(&self, members: &[usize], start: Instant) -> Survey {
        let late = Instant::now() + self.spec.expect.convergence.0 + GRACE;
        loop {
            let survey = self.observer.survey(members, start).await;
            let is_late = Instant::now() >= late;
            if is_late || settled(&survey, self.spec.settings.cluster.replicas).is_ok() {
                return survey;
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

fn say(at: Duration, what: &str) {
    output::note(&format!("{:9.3} s  {what}", at.as_secs_f64()));
}
