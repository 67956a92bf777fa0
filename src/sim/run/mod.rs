//! Plays a scenario on virtual time: the cluster forms, takes its load and its faults, heals, and is
//! checked.

mod clients;
mod faults;
mod folders;
mod padding;
mod safety;
mod samples;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use self::{clients::Clients, faults::FaultInjector, safety::SafetyMonitor, samples::Sampler};
use super::{
    Report, Scenario, Simulation,
    check::{Check, CheckResult, liveness},
    client::Client,
    history::{History, Survey},
    names::node_name,
    panics,
    plan::RunPlan,
    report::Traffic,
    simulation::Hook,
    workloads::basic::{self, DeliveryLog},
    world::{Task, World},
};
use crate::node::Node;

const FORMING_LIMIT: Duration = Duration::from_secs(120);

/// A run waits this much past a stated limit, so that it can say by how much that was missed.
const OVERTIME: Duration = Duration::from_secs(15);

/// Between two looks at whether the cluster has settled, or an invariant holds.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A status takes a second at most.
const STATUS_LIMIT: Duration = Duration::from_secs(2);

struct SimulatedRun<'a> {
    scenario: &'a Scenario,
    world: World,
    /// The world's time in milliseconds, for the rooms' log and for the thread that watches this one.
    clock: Arc<AtomicU64>,
    /// The world's time when the cluster had formed.
    formed: Option<Duration>,
    faults: FaultInjector,
    clients: Clients<'a>,
    samples: Sampler,
    safety_monitor: Option<SafetyMonitor>,
    failures: Vec<String>,
    /// For how long each process has run since the cluster had formed, summed.
    node_time: Duration,
}

pub(super) fn play(
    simulation: &Simulation,
    scenario: &Scenario,
    seed: u64,
    clock: Arc<AtomicU64>,
) -> Report {
    let plan = RunPlan::new(scenario, seed);
    let scenario = &allowing_for_snapshots(scenario, &plan);
    let spec = &scenario.spec;
    let deliveries = Arc::new(DeliveryLog::new(clock.clone()));
    let describe = simulation.describe.clone();
    let log = deliveries.clone();
    let application = move |config| describe(basic::describe(Node::builder(config), log.clone()));
    let mut run = SimulatedRun {
        scenario,
        world: World::new(seed, spec.cluster.clone(), spec.settings.clone(), application),
        clock,
        formed: None,
        faults: FaultInjector::new(&plan, spec.settings.cluster.replicas, spec.duration.0),
        clients: Clients::new(&plan.operations, simulation),
        samples: Sampler::new(spec.duration.0),
        safety_monitor: (!plan.faults.is_empty())
            .then(|| SafetyMonitor::new(spec.settings.cluster.lease)),
        failures: Vec::new(),
        node_time: Duration::ZERO,
    };
    let founders: Vec<_> = (0..plan.founders).map(|_| run.world.add()).collect();
    let mut history = History { healed: spec.duration.0, ..History::default() };
    let first = run.settle(&founders, FORMING_LIMIT);
    if let Err(why) = liveness::settled(&first, spec.settings.cluster.replicas) {
        run.failures.push(format!("the cluster did not form: {why}"));
    } else {
        run.begin();
        run.step_until(history.healed + OVERTIME, |run| run.now() > history.healed);
        history.recovered = run.recover(&plan);
        let deadline = history.healed + spec.expect.convergence.0 + OVERTIME;
        let is_found = run.step_until(deadline, |run| !run.faults.has_bad_folder(&run.world));
        if !is_found && run.failures.is_empty() {
            run.failures.push("a node goes on with a folder that is damaged or an old copy".into());
        }
        history.survey = run.settle(&plan.members(), deadline);
        for (name, invariant) in &simulation.invariants {
            history.checks.push(Check::new(name, run.invariant(invariant)));
        }
    }

    run.samples.take(&run.world, run.now());
    let traffic = run.traffic(&first, &history.survey);
    let trace = run.world.network.lock().trace.digest();
    let SimulatedRun {
        world, formed, faults, clients, samples, safety_monitor, mut failures, ..
    } = run;
    drop(world);
    failures.extend(panics::take());
    samples.add_to(&mut history);
    history.calls = clients.finish();
    history.failures = failures;
    history.safety = safety_monitor.map(|monitor| monitor.safety);
    history.deliveries = deliveries.take_since(formed.unwrap_or_default());
    let played = RunPlan { faults: faults.into_played(), ..plan };
    let mut report = Report::new(scenario, seed, &played, &history);
    if spec.expect.level_after.is_some() {
        report.limits.push("not checked: levels_off: it needs real processes".into());
    }
    report.trace_hash = Some(format!("{trace:016x}"));
    report.traffic = Some(traffic);
    report
}

/// Extends the scenario's limits by two slow snapshots: one may be under way at the healing, and
/// another may begin before the removal of the shard's padding is committed.
fn allowing_for_snapshots(scenario: &Scenario, plan: &RunPlan) -> Scenario {
    let allowance = plan.longest_snapshot() * 2;
    let mut scenario = scenario.clone();
    scenario.spec.expect.recovery.0 += allowance;
    scenario.spec.expect.convergence.0 += allowance;
    scenario
}

impl SimulatedRun<'_> {
    /// Since the cluster had formed, or until then since its first start.
    fn now(&self) -> Duration {
        self.world.now - self.formed.unwrap_or_default()
    }

    fn begin(&mut self) {
        self.formed = Some(self.world.now);
        self.samples.origin = self.world.now;
        let mut network = self.world.network.lock();
        network.datagram_bytes = 0;
        network.stream_bytes = 0;
    }

    fn step(&mut self) {
        let before = self.now();
        if self.formed.is_some() {
            self.faults.advance(&mut self.world, before);
            self.clients.send(&self.world, before);
            self.samples.take_if_due(&self.world, before);
            if let Some(safety_monitor) = &mut self.safety_monitor {
                safety_monitor.step(&self.world, &self.faults.removed, before);
            }
        }
        self.world.step();
        self.clock.store(self.world.now.as_millis() as u64, Relaxed);
        let now = self.now();
        if self.formed.is_some() {
            let alive = self.world.hosts.iter().filter(|host| host.is_alive()).count();
            self.node_time += (now - before) * alive as u32;
        }
        self.clients.collect(&self.world, now);
        let failures =
            panics::take().into_iter().chain(self.faults.unexpected_exits(&mut self.world));
        self.failures.extend(failures.map(|failure| format!("at {now:?}, {failure}")));
    }

    /// Returns whether `is_done` came to hold by `deadline`. A failure ends all waiting.
    fn step_until(&mut self, deadline: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        while !is_done(self) {
            if self.now() >= deadline || !self.failures.is_empty() {
                return false;
            }
            self.step();
        }
        true
    }

    fn wait_a_moment(&mut self) {
        self.step_until(self.now() + POLL_INTERVAL, |_| false);
    }

    /// Runs `work` on each of `nodes` at once, and returns the results that come in time.
    fn ask<T: 'static>(
        &mut self,
        nodes: &[usize],
        limit: Duration,
        work: impl AsyncFnOnce(Node) -> T + Clone + 'static,
    ) -> Vec<(usize, T)> {
        let spawn = |&node: &usize| Some((node, self.world.hosts.get(node)?.spawn(work.clone())));
        let tasks: Vec<(usize, Task<T>)> = nodes.iter().filter_map(spawn).collect();
        self.step_until(self.now() + limit, |_| tasks.iter().all(|(_, task)| task.has_ended()));
        tasks.into_iter().filter_map(|(node, task)| Some((node, task.into_result()?))).collect()
    }

    /// Waits until every operation that is retried has its answer, and then makes the closing ones.
    /// Returns when the last of those was answered, if all were.
    fn recover(&mut self, plan: &RunPlan) -> Option<Duration> {
        let spec = &self.scenario.spec;
        let deadline = spec.duration.0 + spec.expect.recovery.0 + OVERTIME;
        let none_persists = |run: &Self| !run.clients.open().any(Client::is_persistent);
        let is_answered = self.step_until(deadline, none_persists);
        for operation in plan.closing_operations(spec.settings.cluster.shards, 0) {
            self.clients.begin(operation, self.now());
        }
        let deadline = deadline.max(self.now() + OVERTIME);
        let is_read = self.step_until(deadline, none_persists);
        let recovered = (is_answered && is_read).then(|| self.now());
        self.step_until(deadline, |run| run.clients.open().next().is_none());
        recovered
    }

    /// The first survey that is settled, or the one at `deadline`.
    fn settle(&mut self, members: &[usize], deadline: Duration) -> Survey {
        let replicas = self.scenario.spec.settings.cluster.replicas;
        loop {
            let is_last = self.now() >= deadline || !self.failures.is_empty();
            let roster = members.iter().find_map(|&member| {
                self.world.hosts.get(member)?.peek(|node| node.shards().roster())?
            });
            let ideal = roster.as_ref().map(|roster| roster.ideal());
            // A survey costs a call between every two nodes.
            if is_last || roster.is_some_and(|it| Some(&it.assignment) == ideal.as_ref()) {
                let views = self.ask(members, STATUS_LIMIT, async |it| it.cluster_status().await);
                let survey = Survey {
                    at: self.now(),
                    members: members.iter().copied().map(node_name).collect(),
                    views: views.into_iter().map(|(node, view)| (node_name(node), view)).collect(),
                    ideal,
                };
                if is_last || liveness::settled(&survey, replicas).is_ok() {
                    return survey;
                }
            }
            self.wait_a_moment();
        }
    }

    fn invariant(&mut self, check: &Hook<()>) -> CheckResult {
        let deadline = self.now() + self.scenario.spec.expect.recovery.0;
        loop {
            let check = check.clone();
            let running = self.world.running();
            let limit = deadline.saturating_sub(self.now()) + OVERTIME;
            let first = &running[..running.len().min(1)];
            let outcome = self.ask(first, limit, async move |node| check(node, ()).await).pop();
            let outcome = outcome.map_or(Err("it did not finish".into()), |(_, it)| it);
            if outcome.is_ok() || self.now() >= deadline || !self.failures.is_empty() {
                return outcome.map(|()| "it holds".into());
            }
            self.wait_a_moment();
        }
    }

    fn traffic(&self, first: &Survey, last: &Survey) -> Traffic {
        let network = self.world.network.lock();
        let rate = |bytes| (bytes as f64 / self.node_time.as_secs_f64().max(1e-3)) as u64;
        let mut traffic = Traffic {
            gossip_bytes_per_node_second: rate(network.datagram_bytes),
            peer_bytes_per_node_second: rate(network.stream_bytes),
            ..Traffic::default()
        };
        if let Some(((_, before), (_, after))) = first.views.first().zip(last.views.first()) {
            for (before, after) in before.shards.iter().zip(&after.shards) {
                let is_new = |node: &&_| !before.replicas.contains(node);
                traffic.replicas_moved += after.replicas.iter().filter(is_new).count();
                traffic.leads_moved += usize::from(before.leader != after.leader);
            }
        }
        traffic
    }
}
