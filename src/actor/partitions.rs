//! The books of a partitioned supervisor: who is in which partition, and what each has spent.
//!
//! A partition is a range of key hashes with a restart budget. It has no task of its own, so a
//! resize moves no child, and cannot catch one between two supervisors.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::{
    Backoff, PartitionError, PartitionStatus, PartitionedStatus,
    backoff::{Failures, Intensity},
};

pub(super) struct Partitions {
    name: String,
    bounds: (usize, usize),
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
    failures: Failures,
    down_until: Option<Instant>,
}

impl Partitions {
    pub(super) fn new(
        name: &str,
        bounds: (usize, usize),
        intensity: Intensity,
        backoff: Backoff,
    ) -> Self {
        let each = (0..bounds.0).map(|_| Partition::default()).collect();
        let (children, total) = Default::default();
        Self { name: name.to_owned(), bounds, intensity, backoff, children, each, total }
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
        let (min, max) = self.bounds;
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
    /// judged while the partition is down are part of what took it down, and cost nothing.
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

        let is_within = |child: &&(u64, u64)| self.index(child.0) == own;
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
        let (min, max) = self.bounds;
        let partitions = self.each.iter().map(|partition| partition.status).collect();
        PartitionedStatus { name: self.name.clone(), min, max, total: self.total, partitions }
    }
}

/// Doubling `count` cuts each partition in two.
fn index(key: u64, count: usize) -> usize {
    ((u128::from(key) * count as u128) >> 64) as usize
}
