//! What a scenario and a seed decide: every node, every fault and every operation of a run.
//!
//! Times count from the moment when the cluster has formed. Nodes are numbered from 0.

mod active;
mod faults;
mod load;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

pub(crate) use self::{
    active::ActiveFaults,
    faults::{Fault, FaultEdge, FaultEffect},
    load::{OperationKind, PlannedOperation},
};
use super::scenario::Scenario;
use crate::collections::sort_by_key;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct RunPlan {
    /// The nodes that are there from the start. Later ones come by [`FaultEffect::Join`].
    pub(crate) founders: usize,
    /// By the time at which they begin. All have ended by the scenario's `duration`.
    pub(crate) faults: Vec<Fault>,
    /// By time.
    pub(crate) operations: Vec<PlannedOperation>,
}

impl RunPlan {
    pub(crate) fn new(scenario: &Scenario, seed: u64) -> Self {
        // Two generators, so that a change to the load leaves a seed's faults as they were.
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
    pub(crate) fn edges(&self) -> Vec<(Duration, FaultEdge, usize)> {
        let both = |(at, it): (_, &Fault)| {
            [(it.from, FaultEdge::Begin, at), (it.until, FaultEdge::End, at)]
        };
        let mut edges: Vec<_> = self.faults.iter().enumerate().flat_map(both).collect();
        sort_by_key(&mut edges, |&(time, ..)| time);
        edges
    }

    /// How long a snapshot may take because of a fault.
    pub(crate) fn longest_snapshot(&self) -> Duration {
        let takes = |fault: &Fault| match fault.effect {
            FaultEffect::SlowSnapshots(by) => by,
            _ => Duration::ZERO,
        };
        self.faults.iter().map(takes).max().unwrap_or_default()
    }

    /// The nodes that the cluster must have in the end.
    pub(crate) fn members(&self) -> Vec<usize> {
        let mut members: Vec<_> = (0..self.founders).collect();
        for fault in &self.faults {
            match fault.effect {
                FaultEffect::Join => members.extend(&fault.nodes),
                FaultEffect::Drain => members.retain(|node| !fault.nodes.contains(node)),
                _ => {}
            }
        }
        members
    }

    /// What every member must get answered after the healing: a read of each counter and of one in
    /// every shard that has none, a play in each room, and a job if there were any. Each `round` has
    /// ids of its own.
    pub(crate) fn closing_operations(&self, shards: u16, round: usize) -> Vec<PlannedOperation> {
        let mut counters = BTreeSet::new();
        let mut rooms = BTreeSet::new();
        let mut has_jobs = false;
        for &PlannedOperation { key, ref kind, .. } in &self.operations {
            match kind {
                OperationKind::Add { .. } | OperationKind::Get => _ = counters.insert(key),
                OperationKind::Play { .. } => _ = rooms.insert(key),
                OperationKind::Run { .. } => has_jobs = true,
                OperationKind::Custom { .. } => {}
            }
        }
        let shard_of = |key: usize| crate::placement::shard_of(key.to_string().as_bytes(), shards);
        let mut reached: BTreeSet<_> = counters.iter().copied().map(shard_of).collect();
        let missing = usize::from(shards) - reached.len();
        counters.extend((0..).filter(|&key| reached.insert(shard_of(key))).take(missing));

        let reads = counters.into_iter().map(|key| (key, OperationKind::Get));
        let plays = rooms.into_iter().map(|key| (key, OperationKind::Play { spin_ms: 0 }));
        let job = has_jobs.then_some((0, OperationKind::Run { sleep_ms: 0, spin_ms: 0 }));
        let calls: Vec<_> = reads.chain(plays).chain(job).collect();

        let members = self.members();
        let unused_id = self.operations.iter().map(|it| it.id + 1).max().unwrap_or(0);
        let first_id = unused_id + (round * members.len() * calls.len()) as u64;
        let mut operations = Vec::new();
        for via in members {
            for (key, kind) in calls.iter().cloned() {
                let id = first_id + operations.len() as u64;
                operations.push(PlannedOperation {
                    id,
                    at: Duration::ZERO,
                    via,
                    is_pinned: true,
                    key,
                    kind,
                });
            }
        }
        operations
    }
}
