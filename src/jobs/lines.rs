//! The lines in which a partition's ready jobs wait, and how they share a node's workers.
//!
//! A task queue has a line for each type of activity. Lines take turns, so a flood in one delays
//! no other, and none gets all workers, so neither do slow jobs.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::collections::VecMap;

/// A line may have this many workers for each that is left for the others.
const TAKEN_PER_LEFT: usize = 7;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct LineId(pub(super) u32);

impl LineId {
    /// A job queue's only one. It also has the tasks that format 1 queued.
    pub(super) const MAIN: Self = Self(0);

    /// In a [`Backlog`], the jobs that other nodes could not read.
    pub(super) const UNREADABLE: Self = Self(u32::MAX);

    /// Two names with the same hash merely share a line.
    pub(super) fn named(name: &str) -> Self {
        Self((xxh3_64(name.as_bytes()) as u32).clamp(1, u32::MAX - 1))
    }

    pub(super) fn is_main(&self) -> bool {
        *self == Self::MAIN
    }
}

/// The jobs that a node could take from a partition, by line. No line is listed with none.
pub(crate) type Backlog = VecMap<LineId, u64>;

/// Counts the attempts that run on one node's workers.
#[derive(Default)]
pub(super) struct WorkerShares {
    /// The most workers that the pool has. `None` if only one type of job uses them.
    pub(super) shared_workers: Option<usize>,
    by_line: VecMap<LineId, usize>,
    total: usize,
}

impl WorkerShares {
    pub(super) fn begin(&mut self, line: LineId) {
        *self.by_line.entry(line).or_default() += 1;
        self.total += 1;
    }

    pub(super) fn end(&mut self, line: LineId) {
        *self.by_line.get_mut(&line).expect("it has begun") -= 1;
        self.total -= 1;
    }

    pub(super) fn running(&self) -> usize {
        self.total
    }

    /// How many more workers `line` may have, if the `asked` jobs that are on their way are its own.
    pub(super) fn room(&self, line: LineId, asked: usize) -> usize {
        let Some(workers) = self.shared_workers else { return usize::MAX };
        let left = workers.saturating_sub(self.total + asked);
        let taken = self.by_line.get(&line).unwrap_or(&0) + asked;
        left.saturating_mul(TAKEN_PER_LEFT).saturating_sub(taken).div_ceil(TAKEN_PER_LEFT + 1)
    }

    /// The part of `backlog` for which there is [room](Self::room).
    pub(super) fn takeable(&self, backlog: &Backlog, asked: usize) -> u64 {
        backlog.iter().map(|(line, jobs)| (self.room(*line, asked) as u64).min(*jobs)).sum()
    }

    /// The lines that have room for fewer than `want` jobs, among those that this node knows of.
    pub(super) fn limits(
        &self,
        backlog: &Backlog,
        want: usize,
        asked: usize,
    ) -> VecMap<LineId, usize> {
        let known = self.by_line.keys().chain(backlog.keys());
        known
            .map(|line| (*line, self.room(*line, asked)))
            .filter(|(_, room)| *room < want)
            .collect()
    }
}

#[cfg(test)]
#[test]
fn each_line_leaves_an_eighth_of_the_workers_that_it_finds() {
    for (workers, expected) in [(1, [1, 0, 0]), (7, [7, 0, 0]), (8, [7, 1, 0]), (512, [448, 56, 7])]
    {
        let mut shares = WorkerShares { shared_workers: Some(workers), ..WorkerShares::default() };
        let taken = [1, 2, 3].map(LineId).map(|line| {
            let room = shares.room(line, 0);
            (0..room).for_each(|_| shares.begin(line));
            assert_eq!(shares.room(line, 0), 0);
            room
        });
        assert_eq!(taken, expected);
    }
}
