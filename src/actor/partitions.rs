//! The state of a partitioned supervisor: which child is in which partition, and each one's restarts.
//!
//! A partition is a range of key hashes with a restart budget. It has no task of its own, so a
//! resize moves no child, and cannot catch one between two supervisors.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Backoff, SpawnError,
    restarts::{Intensity, RestartHistory},
};

/// Every status lists them all, and the architect reads one several times a second.
const PARTITIONS_MAX: usize = 1024;

/// Why a partitioned supervisor was not started or resized.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PartitionError {
    /// The bounds are not `1 <= min <= max <= 1,024`.
    #[error(
        "supervisor {name:?} cannot have {min} to {max} partitions: it needs 1 <= min <= max <= \
         {PARTITIONS_MAX}"
    )]
    #[non_exhaustive]
    Bounds {
        /// The supervisor.
        name: String,
        /// The minimum that was asked for.
        min: usize,
        /// The maximum that was asked for.
        max: usize,
    },
    /// The number is outside the supervisor's bounds.
    #[error("supervisor {name:?} has {min} to {max} partitions, so it cannot have {wanted}")]
    #[non_exhaustive]
    Size {
        /// The supervisor.
        name: String,
        /// Its minimum.
        min: usize,
        /// Its maximum.
        max: usize,
        /// The number that was asked for.
        wanted: usize,
    },
    /// No partitioned supervisor of this name runs on the node.
    #[error("no partitioned supervisor named {0:?} runs on this node")]
    Unknown(String),
    /// The name or the intensity was refused, or its own supervisor is not running.
    #[error(transparent)]
    Spawn(#[from] SpawnError),
}

/// The state of a partitioned supervisor.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionedStatus {
    /// Unique on the node.
    pub name: String,
    /// The fewest partitions it may have.
    pub min: usize,
    /// The most partitions it may have.
    pub max: usize,
    /// All partitions together. Its counters run from the start, and only grow.
    pub total: PartitionStatus,
    /// Each partition. Their counters run from the last resize.
    pub partitions: Vec<PartitionStatus>,
}

/// The load and the failures of a partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// Its children, running or waiting to be restarted.
    pub children: usize,
    /// Restarts of children that had failed themselves.
    pub restarts: u64,
    /// The times that it gave up and was taken down.
    pub escalations: u64,
    /// Children that those escalations stopped, although they were running.
    pub bystanders: u64,
}

pub(super) struct Partitions {
    name: String,
    min: usize,
    max: usize,
    intensity: Intensity,
    backoff: Backoff,
    /// Each child's key and id.
    children: BTreeSet<(u64, u64)>,
    each: Vec<Partition>,
    total: PartitionStatus,
}

#[derive(Default)]
struct Partition {
    status: PartitionStatus,
    failures: RestartHistory,
    down_until: Option<Instant>,
}

impl Partitions {
    pub(super) fn new(
        name: &str,
        min: usize,
        max: usize,
        intensity: Intensity,
        backoff: Backoff,
    ) -> Result<Self, PartitionError> {
        let name = name.to_owned();
        if !(1 <= min && min <= max && max <= PARTITIONS_MAX) {
            return Err(PartitionError::Bounds { name, min, max });
        }
        let each = (0..min).map(|_| Partition::default()).collect();
        let total = PartitionStatus::default();
        Ok(Self { name, min, max, intensity, backoff, children: BTreeSet::new(), each, total })
    }

    pub(super) fn index(&self, key: u64) -> usize {
        index(key, self.each.len())
    }

    pub(super) fn add(&mut self, key: u64, id: u64) {
        self.children.insert((key, id));
        self.count(key, |status| status.children += 1);
    }

    pub(super) fn remove(&mut self, key: u64, id: u64) {
        if self.children.remove(&(key, id)) {
            self.count(key, |status| status.children -= 1);
        }
    }

    /// The new partitions have full budgets.
    pub(super) fn resize(&mut self, wanted: usize) -> Result<(), PartitionError> {
        let Self { min, max, .. } = *self;
        if !(min..=max).contains(&wanted) {
            return Err(PartitionError::Size { name: self.name.clone(), min, max, wanted });
        }
        if wanted != self.each.len() {
            self.each = (0..wanted).map(|_| Partition::default()).collect();
            for &(key, _) in &self.children {
                self.each[index(key, wanted)].status.children += 1;
            }
        }
        Ok(())
    }

    /// Records a child's restart, and says whether its partition can afford it. Failures that are
    /// handled while the partition is down are part of what took it down, and cost nothing.
    pub(super) fn spend(&mut self, key: u64, now: Instant) -> bool {
        self.count(key, |status| status.restarts += 1);
        let index = self.index(key);
        self.down_until(key, now).is_some()
            || self.each[index].failures.budget.spend(self.intensity, now)
    }

    pub(super) fn down_until(&self, key: u64, now: Instant) -> Option<Instant> {
        self.each[self.index(key)].down_until.filter(|&until| until > now)
    }

    /// Takes the partition of `key` down. Returns until when, and its children's ids.
    pub(super) fn escalate(&mut self, key: u64, now: Instant, random: u64) -> (Instant, Vec<u64>) {
        self.count(key, |status| status.escalations += 1);
        let own = self.index(key);
        let partition = &mut self.each[own];
        partition.failures.budget = Default::default();
        let until = partition.failures.restart_at(self.backoff, now, random);
        partition.down_until = Some(until);

        let is_within = |&&(key, _): &&(u64, u64)| self.index(key) == own;
        let before = self.children.range(..(key, 0)).rev().take_while(is_within);
        let after = self.children.range((key, 0)..).take_while(is_within);
        (until, before.chain(after).map(|&(_, id)| id).collect())
    }

    pub(super) fn count(&mut self, key: u64, change: impl Fn(&mut PartitionStatus)) {
        let index = self.index(key);
        change(&mut self.each[index].status);
        change(&mut self.total);
    }

    pub(super) fn status(&self) -> PartitionedStatus {
        let Self { min, max, .. } = *self;
        let partitions = self.each.iter().map(|partition| partition.status).collect();
        PartitionedStatus { name: self.name.clone(), min, max, total: self.total, partitions }
    }
}

/// Doubling `count` cuts each partition in two.
fn index(key: u64, count: usize) -> usize {
    ((u128::from(key) * count as u128) >> 64) as usize
}
