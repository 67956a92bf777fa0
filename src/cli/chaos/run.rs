//! The phases of a run: the cluster forms, suffers its faults under load, heals, and is surveyed.

use std::{collections::BTreeSet, io, path::Path, sync::Arc, time::Duration};

use axum::http::StatusCode;
use futures_util::{StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{
    api::{Api, Reply},
    links::Links,
    load::Clients,
    nodes::Nodes,
    observe::{Observer, Samples},
    parts,
    proxy::Proxy,
    usage::Reading,
};
use crate::{
    cli::{Failure, output},
    sim::{
        Scenario,
        check::{Verdict, liveness::settled},
        history::{History, Survey},
        plan::{Edge, Effect, Plan},
        scenario::Spec,
    },
};

/// Enough for a debug build on a busy machine.
const FORMING_MAX: Duration = Duration::from_secs(120);

/// A run waits this much longer than the scenario allows, so that it can say how late a thing was.
const GRACE: Duration = Duration::from_secs(20);

/// How soon the end of a process is noticed, and a node that is due is started.
const TEND_EVERY: Duration = Duration::from_millis(10);

/// The pause between two looks at something that the run waits for.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// The closing reads that one node is given at a time.
const READS_AT_ONCE: usize = 32;

/// Of each node's memory, disk and open files, however long the run is.
const READINGS: u32 = 600;

/// All that a run saw.
pub(super) struct Seen {
    pub(super) history: History,
    pub(super) samples: Samples,
    /// Empty unless the scenario expects them to level off.
    pub(super) readings: Vec<Reading>,
    /// The checks that the clients made themselves, by name.
    pub(super) verdicts: Vec<(&'static str, Verdict)>,
}

struct Stage<'a> {
    spec: &'a Spec,
    plan: &'a Plan,
    nodes: Mutex<Nodes>,
    links: Arc<Links>,
    observer: Arc<Observer>,
    failures: Mutex<Vec<String>>,
}

pub(super) async fn run(
    scenario: &Scenario,
    plan: &Plan,
    seed: u64,
    logs: Option<&Path>,
) -> Result<Seen, Failure> {
    let spec = &scenario.spec;
    let joins = plan.faults.iter().filter(|fault| fault.effect == Effect::Join);
    let count = plan.founders + joins.map(|join| join.nodes.len()).sum::<usize>();
    let nodes = Nodes::new(count, plan.founders, logs).map_err(broken)?;
    let (peers, http): (_, Vec<_>) = nodes.all.iter().map(|node| (node.peers, node.http)).unzip();
    let links = Arc::new(Links::new(spec.cluster.clone(), seed));
    let proxy = Proxy::start(links.clone(), peers).await.map_err(broken)?;
    nodes.configure(spec, &proxy.fronts).map_err(broken)?;
    output::note(&format!("starting {} nodes in {}", plan.founders, nodes.folder.path().display()));
    let observer = Arc::new(Observer::new(Api::new(&http)));
    let stage =
        Stage { spec, plan, nodes: nodes.into(), links, observer, failures: <_>::default() };

    stage.form().await?;
    let clients = Arc::new(Clients {
        api: Api::new(&http),
        start: Instant::now(),
        lease: spec.settings.cluster.lease,
        ask_timeout: spec.settings.actors.ask_timeout,
        running: stage.nodes.lock().running().into(),
        calls: Mutex::default(),
        cache_reads: Mutex::default(),
        orders: Mutex::default(),
    });
    let mut watching = JoinSet::new();
    watching.spawn(stage.observer.clone().watch(count, clients.start, spec.duration.0));
    let mut readings = Vec::new();
    let mut history = tokio::select! {
        biased;
        error = stage.tend(&clients, &mut readings) => Err(error),
        history = stage.play(&clients) => history,
    }
    .map_err(broken)?;
    history.calls = std::mem::take(&mut clients.calls.lock());
    history.decisions = stage.observer.decisions(clients.start);
    history.failures = stage.nodes.lock().panics().map_err(broken)?;
    history.failures.append(&mut stage.failures.lock());
    let samples = std::mem::take(&mut *stage.observer.samples.lock());
    let verdicts = [
        (parts::CACHE, "cache_values", &clients.cache_reads, "reads gave a value of their key"),
        (parts::SAGAS, "saga_ends", &clients.orders, "orders ended as their input asked"),
    ];
    let verdicts = verdicts
        .into_iter()
        .filter(|(kind, ..)| spec.workloads.iter().any(|workload| workload.kind == *kind))
        .map(|(_, name, tally, what)| (name, tally.lock().verdict(what)))
        .collect();
    Ok(Seen { history, samples, readings, verdicts })
}

fn broken(error: io::Error) -> Failure {
    Failure::failed(format!("cannot keep the nodes' processes, ports, folders or logs: {error}"))
}

impl Stage<'_> {
    async fn form(&self) -> Result<(), Failure> {
        let founders = Vec::from_iter(0..self.plan.founders);
        let start = Instant::now();
        loop {
            if let Some(failure) = self.nodes.lock().tend().map_err(broken)?.pop() {
                return Err(Failure::failed(format!("the cluster did not form: {failure}")));
            }
            let survey = self.observer.survey(&founders, start).await;
            match settled(&survey, self.spec.settings.cluster.replicas) {
                Ok(()) => return self.check_application().await,
                Err(_) if start.elapsed() < FORMING_MAX => sleep(LOOK_EVERY).await,
                Err(why) => {
                    return Err(Failure::failed(format!("the cluster did not form: {why}")));
                }
            }
        }
    }

    /// Any application has this command, but not every one hosts what a scenario calls.
    async fn check_application(&self) -> Result<(), Failure> {
        let panics = self.plan.faults.iter().any(|fault| fault.effect == Effect::Panic);
        let kinds = self.spec.workloads.iter().map(|workload| &*workload.kind);
        for kind in kinds.chain(panics.then_some("jobs")).collect::<BTreeSet<_>>() {
            let path = match kind {
                "jobs" => "/v1/pools/jobs/run".into(),
                "counter" | "room" => format!("/v1/entities/{kind}/probe/get"),
                parts::SAGAS => format!("{}/probe", parts::ORDERS),
                _ => continue,
            };
            let reply = self.observer.api.post(0, (&path, String::new()), None, GRACE).await;
            if let Reply::Got(StatusCode::NOT_FOUND, _) = reply {
                return Err(Failure::Usage(format!(
                    "the scenario calls `{kind}`, which this application does not host\n  help: \
                     add greenroom::demo::describe to it"
                )));
            }
        }
        Ok(())
    }

    /// Returns only with an error.
    async fn tend(&self, clients: &Clients, readings: &mut Vec<Reading>) -> io::Error {
        let mut reading_due = self.spec.expect.level_after.map(|_| Duration::ZERO);
        loop {
            if let Err(error) = self.tend_once(clients) {
                return error;
            }
            let now = clients.start.elapsed();
            let end = self.spec.duration.0;
            if reading_due.is_some_and(|due| (due..end).contains(&now)) {
                readings.extend(self.nodes.lock().usage(now));
                reading_due = Some(now + end / READINGS);
            }
            sleep(TEND_EVERY).await;
        }
    }

    fn tend_once(&self, clients: &Clients) -> io::Result<()> {
        let mut nodes = self.nodes.lock();
        self.failures.lock().extend(nodes.tend()?);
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
            match edge {
                Edge::Begin => {
                    say(clients.start.elapsed(), &fault.to_string());
                    self.links.begin(fault);
                }
                Edge::End => self.links.end(fault),
            }
            for &node in &fault.nodes {
                self.nodes.lock().all[node].suffer(fault.effect, edge)?;
                let clients = clients.clone();
                match (fault.effect, edge) {
                    (Effect::Drain, Edge::Begin) => {
                        requests.spawn(async move { clients.drain(node).await });
                    }
                    (Effect::Panic, Edge::Begin) => {
                        requests.spawn(async move { clients.panic(node).await });
                    }
                    _ => {}
                }
            }
            self.tend_once(clients)?;
        }
        sleep_until(clients.start + self.spec.duration.0).await;
        Ok(requests)
    }

    /// Returns when every member is ready, and has had all closing calls answered.
    async fn serve(&self, clients: &Clients, members: &[usize], round: usize) {
        let operations = &self.plan.operations;
        let calls = &self.plan.closing_calls(self.spec.settings.cluster.shards);
        let serve = async |(place, &node): (usize, &usize)| {
            while self.observer.api.get(node, "/readyz").await.is_none() {
                sleep(LOOK_EVERY).await;
            }
            let first = operations.iter().map(|it| it.id as usize + 1).max().unwrap_or(0)
                + (round * members.len() + place) * calls.len();
            let reads = stream::iter((first as u64..).zip(calls));
            reads
                .for_each_concurrent(READS_AT_ONCE, |(id, call)| {
                    clients.insist(id, call.clone(), node)
                })
                .await;
        };
        join_all(members.iter().enumerate().map(serve)).await;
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
            sleep(LOOK_EVERY).await;
        }
    }
}

fn say(at: Duration, what: &str) {
    output::note(&format!("{:9.3} s  {what}", at.as_secs_f64()));
}
