//! Machines, a network and disks, on one thread and virtual time.
//!
//! Each machine has a paused tokio runtime of its own, so that all its tasks, a dependency's too,
//! can be killed, frozen, or given a clock that drifts. Time moves in steps: the network delivers
//! what is due, then each machine runs until its clock has passed the step. A step is no longer
//! than the quickest link, so within one no machine can affect another.

mod delivery;
mod disk;
mod env;
mod host;
mod network;
mod pipe;
mod sockets;
#[cfg(test)]
mod testbed;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::network::Network;
pub use self::{disk::FolderCopy, host::Task};
pub(super) use self::{disk::SYNC_LATENCY, host::SimHost};
#[cfg(test)]
pub(crate) use self::{disk::SimDisk, env::SimEnv, testbed::Testbed};
pub(crate) use self::{
    env::EPOCH,
    network::{LinkFault, address},
};
use super::scenario::{Span, Topology};
use crate::{config::Config, node::Builder};

const STEP_MIN: Duration = Duration::from_millis(1);

/// Latencies are measured in steps, and faults begin on one.
const STEP_MAX: Duration = Duration::from_millis(5);

pub(crate) struct World {
    pub(crate) now: Duration,
    pub(crate) rng: fastrand::Rng,
    pub(crate) network: Network,
    pub(crate) hosts: Vec<SimHost>,
    /// Is given the configuration of a node at each of its starts.
    pub(crate) application: Box<dyn Fn(Config) -> Builder>,
    step: Duration,
    topology: Topology,
    settings: Config,
}

impl World {
    /// No machine exists yet. The first `topology.nodes` will be everyone's seeds.
    pub(crate) fn new(
        seed: u64,
        topology: Topology,
        settings: Config,
        application: impl Fn(Config) -> Builder + 'static,
    ) -> Self {
        super::panics::watch();
        let mut rng = fastrand::Rng::with_seed(seed);
        let trips = [topology.zone_round_trip, topology.region_round_trip];
        let Span(shortest_trip) = trips.into_iter().flatten().fold(topology.round_trip, Ord::min);
        let quickest = shortest_trip / 2;
        Self {
            now: Duration::ZERO,
            network: Network::new(rng.fork()),
            hosts: Vec::new(),
            step: Duration::from_millis(quickest.clamp(STEP_MIN, STEP_MAX).as_millis() as u64),
            rng,
            topology,
            settings,
            application: Box::new(application),
        }
    }

    /// Adds a machine, and starts its node.
    pub(crate) fn add(&mut self) -> usize {
        let node = self.hosts.len();
        let latencies = (0..=node).map(|other| self.topology.round_trip(node, other) / 2);
        self.network.lock().add_machine(latencies.collect());
        self.hosts.push(SimHost::new(node, self.network.clone()));
        self.start(node);
        node
    }

    /// Starts a node again. If its process still runs, that is killed, and its writes are kept.
    pub(crate) fn start(&mut self, node: usize) {
        let mut config = self.topology.node_config(&self.settings, node, &address);
        config.node.listen = address(node);
        let builder = (self.application)(config);
        self.hosts[node].start(builder, self.rng.u64(..), self.now);
    }

    pub(crate) fn step(&mut self) {
        self.network.lock().deliver_until(self.now);
        for host in &mut self.hosts {
            host.run_for(self.step);
        }
        self.now += self.step;
    }

    /// The nodes that have started, and not ended.
    pub(crate) fn running(&self) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&node| self.hosts[node].is_running()).collect()
    }
}
