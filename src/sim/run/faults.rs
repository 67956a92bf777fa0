//! Carries out a plan's faults, and does an operator's part: restarts and drains.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use super::{
    folders::{FolderFaults, says_ready},
    padding::ShardPadding,
};
use crate::{
    collections::{VecMap, sort_by_key},
    node::Error,
    sim::{
        names::node_name,
        plan::{ActiveFaults, Fault, FaultEdge, FaultEffect, RunPlan},
        workloads::basic,
        world::{SYNC_LATENCY, SimHost, World},
    },
};

/// How often drains and the padding of a shard are looked after. Either is refused while too few
/// nodes are up.
const ASK_INTERVAL: Duration = Duration::from_secs(1);

/// By then every peer has stored that it saw a node's start.
const START_SEEN_AFTER: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub(super) struct FaultInjector {
    /// As in the plan, except that one which was put off has the times at which it really came.
    all: Vec<Fault>,
    healing: Duration,
    /// The places in `all` of those that wait until all nodes are ready, in order.
    waiting: VecDeque<usize>,
    /// Since when nothing has kept the peers from seeing the start of the node to be rolled back.
    seen_since: Option<Duration>,
    folders: FolderFaults,
    padding: ShardPadding,
    /// The beginnings and ends that are still to come, by time.
    edges: VecDeque<(Duration, FaultEdge, usize)>,
    active: ActiveFaults,
    /// By node, the number of the process that was told to stop.
    stopping: VecMap<usize, u64>,
    /// By node, the number of the process whose disk was made to fail.
    disk_failed: VecMap<usize, u64>,
    draining: BTreeSet<usize>,
    /// Drained, and gone for good.
    pub(super) removed: BTreeSet<usize>,
    next_ask: Duration,
    /// The nodes that get a panic as soon as they run.
    panics: Vec<usize>,
    /// The scenario ends with fewer nodes than replicas. Otherwise a drain must wait for nodes that
    /// are down: with two copies left, one wipe would cost the majority.
    allows_fewer_replicas: bool,
}

impl FaultInjector {
    pub(super) fn new(plan: &RunPlan, replicas: usize, healing: Duration) -> Self {
        let mut edges = VecDeque::from(plan.edges());
        edges.retain(|&(_, _, index)| !plan.faults[index].once_ready);
        Self {
            all: plan.faults.clone(),
            healing,
            waiting: (0..plan.faults.len()).filter(|&it| plan.faults[it].once_ready).collect(),
            edges,
            allows_fewer_replicas: plan.members().len() < replicas,
            ..Self::default()
        }
    }

    pub(super) fn advance(&mut self, world: &mut World, now: Duration) {
        self.release_waiting(world, now);
        while let Some((_, edge, index)) = self.edges.pop_front_if(|(at, ..)| *at <= now) {
            let fault = self.all[index].clone();
            self.active.apply(index, &fault, edge);
            for &node in &fault.nodes {
                if edge == FaultEdge::Begin {
                    self.begin(world, node, fault.effect);
                } else if fault.effect == FaultEffect::FailedSync
                    && self.disk_failed[&node] == world.hosts[node].starts
                {
                    // The process has had nothing to write. Only a restart mends its disk.
                    world.hosts[node].crash();
                }
            }
            self.set_conditions(world);
        }
        for node in 0..world.hosts.len() {
            if !world.hosts[node].is_alive()
                && !self.removed.contains(&node)
                && !self.active.keeps_down(node)
            {
                world.start(node);
            }
        }
        for node in self.panics.extract_if(.., |node| world.hosts[*node].is_running()) {
            world.hosts[node].spawn(async |node| basic::panic_a_worker(&node).await);
        }
        if now >= self.next_ask {
            self.next_ask = now + ASK_INTERVAL;
            self.ask_for_drains(world, now);
            self.adjust_padding(world, now);
        }
    }

    /// Whether a node has yet to find out that its folder is damaged or an old copy.
    pub(super) fn has_bad_folder(&self, world: &World) -> bool {
        self.members(world).any(|(node, host)| self.folders.is_bad(node, host))
    }

    /// The faults that were injected, by the time at which they began.
    pub(super) fn into_played(self) -> Vec<Fault> {
        let all = self.all.into_iter().enumerate();
        let came = all.filter(|(index, _)| !self.waiting.contains(index));
        let mut played: Vec<_> = came.map(|(_, fault)| fault).collect();
        sort_by_key(&mut played, |fault| fault.from);
        played
    }

    /// The nodes that have ended although nothing asked them to.
    pub(super) fn unexpected_exits(&mut self, world: &mut World) -> Vec<String> {
        let mut failures = Vec::new();
        for (node, host) in world.hosts.iter_mut().enumerate() {
            let Some(outcome) = host.outcome.take() else { continue };
            if outcome.as_ref().is_err_and(|error| self.folders.recover_from(node, host, error)) {
                continue;
            }
            let is_in = |processes: &VecMap<_, _>| processes.get(&node) == Some(&host.starts);
            match outcome {
                Ok(()) if is_in(&self.stopping) => {}
                Err(Error::Storage(_)) if is_in(&self.disk_failed) => {}
                Ok(()) | Err(Error::Refused(_)) if self.draining.contains(&node) => {
                    self.removed.insert(node);
                }
                Ok(()) => failures.push(format!("{} stopped", node_name(node))),
                Err(error) => failures.push(format!("{} failed: {error}", node_name(node))),
            }
        }
        let stale = self.folders.ready_on_old_copy(world).map(node_name);
        failures.extend(stale.map(|name| format!("{name} is ready on an old copy of its folder")));
        failures
    }

    fn members<'a>(&self, world: &'a World) -> impl Iterator<Item = (usize, &'a SimHost)> {
        world.hosts.iter().enumerate().filter(|(node, _)| !self.removed.contains(node))
    }

    /// Lets the first fault that waits begin, if all nodes say that they are ready.
    fn release_waiting(&mut self, world: &mut World, now: Duration) {
        let seen_since = self.seen_since.take();
        let Some(&index) = self.waiting.front() else { return };
        let fault = &self.all[index];
        // One that does not wait goes first, if both are due in this step.
        let is_due = (fault.from..self.healing).contains(&now)
            && self.edges.front().is_none_or(|(at, ..)| *at > now);
        if !is_due
            || self.has_bad_folder(world)
            || !self.members(world).all(|(_, host)| says_ready(host))
        {
            return;
        }
        if fault.effect == FaultEffect::RollBack {
            // A peer recognises an old copy only if it has seen the node start since the copy was
            // made, which one that is yet to join has not.
            if self.edges.iter().any(|&(_, _, it)| self.all[it].effect == FaultEffect::Join) {
                return;
            }
            if let Some(&node) = fault.nodes.iter().find(|&&node| !self.folders.has_copy(node)) {
                return self.folders.copy(node, &mut world.hosts[node]);
            }
            use FaultEffect::{Cut, HungDisk, SlowDisk};
            let hides_a_start = |it: &Fault| matches!(it.effect, Cut | HungDisk | SlowDisk(_));
            if self.active.iter().any(hides_a_start) {
                return;
            }
            if now < *self.seen_since.insert(seen_since.unwrap_or(now)) + START_SEEN_AFTER {
                return;
            }
            self.seen_since = None;
        }
        self.waiting.pop_front();
        let fault = &mut self.all[index];
        fault.until = self.healing.min(now + (fault.until - fault.from));
        fault.from = now;
        self.edges.push_front((now, FaultEdge::Begin, index));
        let place = self.edges.partition_point(|(at, ..)| *at <= fault.until);
        self.edges.insert(place, (fault.until, FaultEdge::End, index));
    }

    /// Does what happens once to the node, when a fault begins.
    fn begin(&mut self, world: &mut World, node: usize, effect: FaultEffect) {
        if effect == FaultEffect::Join {
            world.add();
        }
        let host = &mut world.hosts[node];
        match effect {
            FaultEffect::Crash => host.crash(),
            FaultEffect::PowerLoss => host.lose_power(),
            FaultEffect::Wipe => self.folders.wipe(node, host),
            FaultEffect::RollBack => self.folders.roll_back(node, host),
            FaultEffect::Damage(share) => host.disk.damage(share),
            FaultEffect::Stop if host.is_running() => {
                self.stopping.insert(node, host.starts);
                host.spawn(async |node| drop(node.shutdown().await));
            }
            FaultEffect::Stop => host.crash(),
            FaultEffect::Drain => {
                self.draining.insert(node);
                self.next_ask = Duration::ZERO;
            }
            FaultEffect::FailedSync => {
                self.disk_failed.insert(node, host.starts);
                host.disk.fail_writes();
            }
            FaultEffect::Panic => self.panics.push(node),
            _ => {}
        }
    }

    /// Gives links, clocks and disks the state that the active faults add up to.
    fn set_conditions(&self, world: &mut World) {
        world.network.lock().link_faults = self.active.links.clone();
        for (node, host) in world.hosts.iter_mut().enumerate() {
            let mut skew = 0;
            let mut sync = SYNC_LATENCY;
            let mut read = Duration::ZERO;
            let mut is_hung = false;
            host.paused = self.active.pauses(node);
            host.drift = 0.0;
            for effect in self.active.effects_on(node) {
                match effect {
                    FaultEffect::ClockDrift(share) => host.drift = share,
                    FaultEffect::ClockSkew(millis) => skew += millis,
                    FaultEffect::SlowDisk(latency) => sync = sync.max(latency),
                    FaultEffect::SlowReads(latency) => read = read.max(latency),
                    FaultEffect::HungDisk => is_hung = true,
                    _ => {}
                }
            }
            host.set_skew(skew);
            host.disk.set_sync_latency(sync);
            host.disk.set_read_latency(read);
            host.disk.set_hung(is_hung);
        }
    }

    fn adjust_padding(&mut self, world: &World, now: Duration) {
        let wanted = self.active.iter().filter_map(|fault| match fault.effect {
            FaultEffect::SlowSnapshots(by) => Some(by),
            _ => None,
        });
        let wanted = wanted.max().unwrap_or_default();
        if let Some(via) = self.staying_node(world, now) {
            self.padding.adjust(&world.hosts[via], wanted);
        }
    }

    /// A running node that is not being drained; another one each second.
    fn staying_node(&self, world: &World, now: Duration) -> Option<usize> {
        let mut staying = world.running();
        staying.retain(|node| !self.draining.contains(node));
        staying.get(now.as_secs() as usize % staying.len().max(1)).copied()
    }

    fn ask_for_drains(&self, world: &World, now: Duration) {
        let Some(via) = self.staying_node(world, now) else { return };
        for name in self.draining.difference(&self.removed).copied().map(node_name) {
            let allows_fewer = self.allows_fewer_replicas;
            world.hosts[via].spawn(async move |node| match allows_fewer {
                true => drop(node.drain_to_fewer_replicas(&name).await),
                false => drop(node.drain(&name).await),
            });
        }
    }
}
