//! Carries out a plan's faults, and does an operator's part: restarts and drains.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::specimen;
use crate::{
    node::Error,
    sim::{
        plan::{Edge, Effect, Fault, Plan, node_name},
        world::{SYNC_LATENCY, World},
    },
};

/// A drain is refused while too few nodes are up, so it is asked for again and again.
const DRAIN_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Faults<'a> {
    all: &'a [Fault],
    edges: VecDeque<(Duration, Edge, usize)>,
    active: BTreeSet<usize>,
    /// By node, the process that was told to stop, or whose disk was broken.
    stopping: BTreeMap<usize, u64>,
    disk_failed: BTreeMap<usize, u64>,
    draining: BTreeSet<usize>,
    /// Drained, and gone for good.
    pub(super) removed: BTreeSet<usize>,
    next_drain: Duration,
    /// The nodes that get a panic as soon as they run.
    panics: Vec<usize>,
    /// The scenario ends with fewer nodes than replicas. Otherwise a drain must wait for nodes that
    /// are down: with two copies left, one wipe would cost the majority.
    allows_fewer_replicas: bool,
}

impl<'a> Faults<'a> {
    pub(super) fn new(plan: &'a Plan, replicas: usize) -> Self {
        let (active, stopping, disk_failed, draining, removed, next_drain) = Default::default();
        let (all, edges) = (&plan.faults[..], plan.edges().into());
        Self {
            all,
            edges,
            active,
            stopping,
            disk_failed,
            draining,
            removed,
            next_drain,
            panics: Vec::new(),
            allows_fewer_replicas: plan.members().len() < replicas,
        }
    }

    pub(super) fn advance(&mut self, world: &mut World, now: Duration) {
        while let Some((_, edge, index)) = self.edges.pop_front_if(|(at, ..)| *at <= now) {
            let fault = &self.all[index];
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
                matches!(fault.effect, Crash | PowerLoss | Stop | Wipe | FailedSync)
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
        if now >= self.next_drain {
            self.next_drain = now + DRAIN_EVERY;
            self.ask_for_drains(world, now);
        }
    }

    /// The nodes that have ended although nothing asked them to.
    pub(super) fn casualties(&mut self, world: &mut World) -> Vec<String> {
        let mut casualties = Vec::new();
        for (node, host) in world.hosts.iter_mut().enumerate() {
            let Some(outcome) = host.outcome.take() else { continue };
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
        casualties
    }

    fn active(&self) -> impl Iterator<Item = &'a Fault> {
        self.active.iter().map(|&index| &self.all[index])
    }

    fn strike(&mut self, world: &mut World, node: usize, effect: Effect, edge: Edge) {
        if (edge, effect) == (Edge::Begin, Effect::Join) {
            world.add();
        }
        let host = &mut world.hosts[node];
        match (edge, effect) {
            (Edge::Begin, Effect::Crash) => host.crash(),
            (Edge::Begin, Effect::PowerLoss) => host.lose_power(),
            (Edge::Begin, Effect::Wipe) => {
                host.crash();
                host.disk.wipe();
            }
            (Edge::Begin, Effect::Stop) if host.is_running() => {
                self.stopping.insert(node, host.starts);
                host.spawn(async |node| drop(node.shutdown().await));
            }
            (Edge::Begin, Effect::Stop) => host.crash(),
            (Edge::Begin, Effect::Drain) => {
                self.draining.insert(node);
                self.next_drain = Duration::ZERO;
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
            let (mut skew, mut sync) = (0, SYNC_LATENCY);
            (host.paused, host.drift) = (false, 0.0);
            for fault in self.active().filter(|fault| fault.nodes.contains(&node)) {
                match fault.effect {
                    Effect::Pause => host.paused = true,
                    Effect::ClockDrift(share) => host.drift = share,
                    Effect::ClockSkew(millis) => skew += millis,
                    Effect::SlowDisk(latency) => sync = sync.max(latency),
                    _ => {}
                }
            }
            host.set_skew(skew);
            host.disk.set_sync_latency(sync);
        }
    }

    fn ask_for_drains(&self, world: &World, now: Duration) {
        let mut staying = world.running();
        staying.retain(|node| !self.draining.contains(node));
        let Some(&via) = staying.get(now.as_secs() as usize % staying.len().max(1)) else { return };
        for name in self.draining.difference(&self.removed).copied().map(node_name) {
            let allows_fewer = self.allows_fewer_replicas;
            world.hosts[via].spawn(async move |node| match allows_fewer {
                true => drop(node.drain_to_fewer_replicas(&name).await),
                false => drop(node.drain(&name).await),
            });
        }
    }
}
