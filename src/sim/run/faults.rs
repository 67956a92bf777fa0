//! Carries out a plan's faults, and does an operator's part: restarts and drains.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::{
    ballast::Ballast,
    folders::{Folders, says_ready},
    specimen,
};
use crate::{
    node::Error,
    sim::{
        plan::{Edge, Effect, Fault, Plan, node_name},
        world::{Host, SYNC_LATENCY, World},
    },
};

/// A drain or a write is refused while too few nodes are up, so it is asked for again and again.
const ASK_EVERY: Duration = Duration::from_secs(1);

/// By then every peer has stored that it saw a node's start.
const START_SEEN_AFTER: Duration = Duration::from_millis(1500);

pub(super) struct Faults {
    /// One that waited has the times at which it came.
    all: Vec<Fault>,
    healing: Duration,
    /// Those that wait until all nodes are ready, in the order of their coming.
    waiting: VecDeque<usize>,
    /// Since when nothing has kept the peers from seeing the start of the node to be rolled back.
    seen_since: Option<Duration>,
    folders: Folders,
    ballast: Ballast,
    edges: VecDeque<(Duration, Edge, usize)>,
    active: BTreeSet<usize>,
    /// By node, the process that was told to stop, or whose disk was broken.
    stopping: BTreeMap<usize, u64>,
    disk_failed: BTreeMap<usize, u64>,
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

impl Faults {
    pub(super) fn new(plan: &Plan, replicas: usize, healing: Duration) -> Self {
        let (active, stopping, disk_failed, draining, removed, next_ask) = Default::default();
        let mut edges = VecDeque::from(plan.edges());
        edges.retain(|&(_, _, index)| !plan.faults[index].once_ready);
        Self {
            all: plan.faults.clone(),
            healing,
            waiting: (0..plan.faults.len()).filter(|&it| plan.faults[it].once_ready).collect(),
            seen_since: None,
            folders: Folders::default(),
            ballast: Ballast::default(),
            edges,
            active,
            stopping,
            disk_failed,
            draining,
            removed,
            next_ask,
            panics: Vec::new(),
            allows_fewer_replicas: plan.members().len() < replicas,
        }
    }

    pub(super) fn advance(&mut self, world: &mut World, now: Duration) {
        self.release_waiting(world, now);
        while let Some((_, edge, index)) = self.edges.pop_front_if(|(at, ..)| *at <= now) {
            let fault = self.all[index].clone();
            match edge {
                Edge::Begin => self.active.insert(index),
                Edge::End => self.active.remove(&index),
            };
            fault.nodes.iter().for_each(|&node| self.strike(world, node, fault.effect, edge));
            self.set_conditions(world);
        }
        for node in 0..world.hosts.len() {
            let is_held_down = |fault: &Fault| {
                use Effect::*;
                matches!(fault.effect, Crash | PowerLoss | Stop | Wipe | RollBack | FailedSync)
                    && fault.nodes.contains(&node)
            };
            if !world.hosts[node].is_alive()
                && !self.removed.contains(&node)
                && !self.active().any(is_held_down)
            {
                world.start(node);
            }
        }
        for node in self.panics.extract_if(.., |node| world.hosts[*node].is_running()) {
            world.hosts[node].spawn(async |node| specimen::panic(&node).await);
        }
        if now >= self.next_ask {
            self.next_ask = now + ASK_EVERY;
            self.ask_for_drains(world, now);
            self.adjust_ballast(world, now);
        }
    }

    /// Whether a node has yet to find out that its folder is damaged or an old copy.
    pub(super) fn has_bad_folder(&self, world: &World) -> bool {
        self.members(world).any(|(node, host)| self.folders.is_bad(node, host))
    }

    /// The faults that came, by the time at which they did.
    pub(super) fn into_played(self) -> Vec<Fault> {
        let all = self.all.into_iter().enumerate();
        let came = all.filter(|(index, _)| !self.waiting.contains(index));
        let mut played: Vec<_> = came.map(|(_, fault)| fault).collect();
        played.sort_by_key(|fault| fault.from);
        played
    }

    /// The nodes that have ended although nothing asked them to.
    pub(super) fn casualties(&mut self, world: &mut World) -> Vec<String> {
        let mut casualties = Vec::new();
        for (node, host) in world.hosts.iter_mut().enumerate() {
            let Some(outcome) = host.outcome.take() else { continue };
            if outcome.as_ref().is_err_and(|error| self.folders.see_to(node, host, error)) {
                continue;
            }
            let is_in = |processes: &BTreeMap<_, _>| processes.get(&node) == Some(&host.starts);
            match outcome {
                Ok(()) if is_in(&self.stopping) => {}
                Err(Error::Storage(_)) if is_in(&self.disk_failed) => {}
                Ok(()) | Err(Error::Refused(_)) if self.draining.contains(&node) => {
                    self.removed.insert(node);
                }
                Ok(()) => casualties.push(format!("{} stopped", node_name(node))),
                Err(error) => casualties.push(format!("{} failed: {error}", node_name(node))),
            }
        }
        let deceived = self.folders.deceived(world).map(node_name);
        casualties
            .extend(deceived.map(|name| format!("{name} is ready on an old copy of its folder")));
        casualties
    }

    fn active(&self) -> impl Iterator<Item = &Fault> {
        self.active.iter().map(|&index| &self.all[index])
    }

    fn members<'a>(&self, world: &'a World) -> impl Iterator<Item = (usize, &'a Host)> {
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
        if fault.effect == Effect::RollBack {
            // Only a peer that has seen the start since the copy can refuse it, and a new one has not.
            if self.edges.iter().any(|&(_, _, it)| self.all[it].effect == Effect::Join) {
                return;
            }
            if let Some(&node) = fault.nodes.iter().find(|&&node| !self.folders.has_copy(node)) {
                return self.folders.copy(node, &mut world.hosts[node]);
            }
            let hides_a_start = |it: &Fault| {
                matches!(it.effect, Effect::Cut | Effect::HungDisk | Effect::SlowDisk(_))
            };
            if self.active().any(hides_a_start) {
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
        self.edges.push_front((now, Edge::Begin, index));
        let place = self.edges.partition_point(|(at, ..)| *at <= fault.until);
        self.edges.insert(place, (fault.until, Edge::End, index));
    }

    fn strike(&mut self, world: &mut World, node: usize, effect: Effect, edge: Edge) {
        if (edge, effect) == (Edge::Begin, Effect::Join) {
            world.add();
        }
        let host = &mut world.hosts[node];
        match (edge, effect) {
            (Edge::Begin, Effect::Crash) => host.crash(),
            (Edge::Begin, Effect::PowerLoss) => host.lose_power(),
            (Edge::Begin, Effect::Wipe) => self.folders.wipe(node, host),
            (Edge::Begin, Effect::RollBack) => self.folders.roll_back(node, host),
            (Edge::Begin, Effect::Damage(share)) => host.disk.damage(share),
            (Edge::Begin, Effect::Stop) if host.is_running() => {
                self.stopping.insert(node, host.starts);
                host.spawn(async |node| drop(node.shutdown().await));
            }
            (Edge::Begin, Effect::Stop) => host.crash(),
            (Edge::Begin, Effect::Drain) => {
                self.draining.insert(node);
                self.next_ask = Duration::ZERO;
            }
            (Edge::Begin, Effect::FailedSync) => {
                self.disk_failed.insert(node, host.starts);
                host.disk.fail_writes();
            }
            // It has had nothing to write. Mending the disk takes a restart.
            (Edge::End, Effect::FailedSync) if self.disk_failed[&node] == host.starts => {
                host.crash()
            }
            (Edge::Begin, Effect::Panic) => self.panics.push(node),
            _ => {}
        }
    }

    /// Derives what lasts from all active faults, so that they may overlap in any way.
    fn set_conditions(&self, world: &mut World) {
        let mut network = world.network.lock();
        network.troubles.clear();
        for fault in self.active() {
            for &link in &fault.links {
                let trouble = network.troubles.entry(link).or_default();
                match fault.effect {
                    Effect::Cut => trouble.loss = 1.0,
                    Effect::Loss(share) => trouble.loss = trouble.loss.max(share),
                    Effect::Delay(by) => trouble.delay += by,
                    Effect::Reorder(by) => trouble.reorder += by,
                    _ => {}
                }
            }
        }
        for (node, host) in world.hosts.iter_mut().enumerate() {
            let mut skew = 0;
            let mut sync = SYNC_LATENCY;
            let mut read = Duration::ZERO;
            let mut is_hung = false;
            (host.paused, host.drift) = (false, 0.0);
            for fault in self.active().filter(|fault| fault.nodes.contains(&node)) {
                match fault.effect {
                    Effect::Pause => host.paused = true,
                    Effect::ClockDrift(share) => host.drift = share,
                    Effect::ClockSkew(millis) => skew += millis,
                    Effect::SlowDisk(latency) => sync = sync.max(latency),
                    Effect::SlowReads(latency) => read = read.max(latency),
                    Effect::HungDisk => is_hung = true,
                    _ => {}
                }
            }
            host.set_skew(skew);
            host.disk.set_sync_latency(sync);
            host.disk.set_read_latency(read);
            host.disk.set_hung(is_hung);
        }
    }

    fn adjust_ballast(&mut self, world: &World, now: Duration) {
        let wanted = self.active().filter_map(|fault| match fault.effect {
            Effect::SlowSnapshots(by) => Some(by),
            _ => None,
        });
        let wanted = wanted.max().unwrap_or_default();
        if let Some(via) = self.staying_node(world, now) {
            self.ballast.adjust(&world.hosts[via], wanted);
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
