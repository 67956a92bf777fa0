//! What a scenario and a seed decide: every node, every fault and every operation of a run.
//!
//! Times count from the moment when the cluster has formed. Nodes are numbered from 0.

mod faults;
mod load;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

pub(crate) use self::{
    faults::{Effect, Fault, Link, snapshot_bytes},
    load::{Operation, Request},
};
use super::scenario::{Scenario, Topology};
use crate::{ids::NodeName, placement::Site};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Plan {
    /// The nodes that are there from the start. Later ones come by [`Effect::Join`].
    pub(crate) founders: usize,
    /// By the time at which they begin. All have ended by the scenario's `duration`.
    pub(crate) faults: Vec<Fault>,
    /// By time.
    pub(crate) operations: Vec<Operation>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Edge {
    Begin,
    End,
}

impl Plan {
    pub(crate) fn new(scenario: &Scenario, seed: u64) -> Self {
        // Apart, so that a change to the load leaves a seed's faults as they were.
        let mut rng = fastrand::Rng::with_seed(seed);
        let spec = &scenario.spec;
        let mut faults = rng.fork();
        let mut load = rng.fork();
        Self {
            founders: spec.cluster.nodes,
            faults: faults::draw(spec, &mut faults),
            operations: load::draw(spec, &mut load),
        }
    }

    /// When each fault, by its place in `faults`, begins and ends; in the order to act on.
    pub(crate) fn edges(&self) -> Vec<(Duration, Edge, usize)> {
        let both = |(at, it): (_, &Fault)| [(it.from, Edge::Begin, at), (it.until, Edge::End, at)];
        let mut edges: Vec<_> = self.faults.iter().enumerate().flat_map(both).collect();
        edges.sort_by_key(|&(time, ..)| time);
        edges
    }

    /// How long a snapshot may take because of a fault.
    pub(crate) fn longest_snapshot(&self) -> Duration {
        let takes = |fault: &Fault| match fault.effect {
            Effect::SlowSnapshots(by) => by,
            _ => Duration::ZERO,
        };
        self.faults.iter().map(takes).max().unwrap_or_default()
    }

    /// The nodes that the cluster must have in the end.
    pub(crate) fn members(&self) -> Vec<usize> {
        let mut members: Vec<_> = (0..self.founders).collect();
        for fault in &self.faults {
            match fault.effect {
                Effect::Join => members.extend(&fault.nodes),
                Effect::Drain => members.retain(|node| !fault.nodes.contains(node)),
                _ => {}
            }
        }
        members
    }

    /// The keys and requests that every member must get answered after the healing: each counter,
    /// one in every shard that has none, each room, and a job if there were any.
    pub(crate) fn closing_calls(&self, shards: u16) -> Vec<(usize, Request)> {
        let mut counters = BTreeSet::new();
        let mut rooms = BTreeSet::new();
        let mut has_jobs = false;
        for &Operation { key, ref request, .. } in &self.operations {
            match request {
                Request::Add { .. } | Request::Get => _ = counters.insert(key),
                Request::Play { .. } => _ = rooms.insert(key),
                Request::Run { .. } => has_jobs = true,
                Request::Custom { .. } => {}
            }
        }
        let shard_of = |key: usize| crate::placement::shard_of(key.to_string().as_bytes(), shards);
        let mut reached: BTreeSet<_> = counters.iter().copied().map(shard_of).collect();
        let missing = usize::from(shards) - reached.len();
        counters.extend((0..).filter(|&key| reached.insert(shard_of(key))).take(missing));

        let reads = counters.into_iter().map(|key| (key, Request::Get));
        let plays = rooms.into_iter().map(|key| (key, Request::Play { spin_ms: 0 }));
        let job = has_jobs.then_some((0, Request::Run { sleep_ms: 0, spin_ms: 0 }));
        reads.chain(plays).chain(job).collect()
    }
}

/// `a` to `z`, then `aa`, `ab` and so on.
pub(crate) fn node_name(node: usize) -> NodeName {
    let letter = |n: usize| char::from(b'a' + (n % 26) as u8);
    let letters = (node / 26).checked_sub(1).map(letter).into_iter().chain([letter(node)]);
    letters.collect::<String>().parse().expect("letters are a name")
}

/// The inverse of [`node_name`].
pub(crate) fn node_number(name: &str) -> usize {
    name.bytes().fold(0, |sum, letter| sum * 26 + usize::from(letter - b'a') + 1) - 1
}

impl Topology {
    /// Nodes are dealt round the regions, and within each round its zones.
    pub(crate) fn site(&self, node: usize) -> Site {
        let region = (self.regions > 0).then(|| format!("r{}", node % self.regions + 1));
        let zone = (self.zones > 0).then(|| {
            let zone = node / self.regions.max(1) % self.zones + 1;
            region.as_ref().map_or(format!("z{zone}"), |region| format!("{region}-z{zone}"))
        });
        Site { name: node_name(node), zone, region }
    }

    pub(crate) fn round_trip(&self, one: usize, other: usize) -> Duration {
        let one = self.site(one);
        let other = self.site(other);
        let regions = self.region_round_trip.filter(|_| one.region != other.region);
        let is_apart = one.zone != other.zone || one.region != other.region;
        regions.or(self.zone_round_trip.filter(|_| is_apart)).unwrap_or(self.round_trip).0
    }
}
