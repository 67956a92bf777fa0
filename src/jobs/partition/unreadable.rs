//! Jobs that a node could not decode. Another release may be able to, so that costs no attempt:
//! the job is set aside, and offered once to each node that has not tried it since it started.
//!
//! Meanwhile a job queue lists it as a dead letter, and a task's workflow shows its error.

use super::{Partition, STEP_MAX};
use crate::{
    actor::Failure,
    jobs::{
        JobId,
        records::{Claim, SetAside, SetAsidePlace},
        wire::WorkerNode,
    },
    runtime::Transaction,
    shard::Table,
};

impl Partition {
    /// Gives a place to the job of a claim that has ended because its node cannot read the job.
    pub(crate) fn set_aside(&mut self, transaction: &mut Transaction, claim: Claim, cause: &str) {
        let Claim { job, node, mut refused_by, .. } = claim;
        if refused_by.is_empty() {
            let queue = &*self.settings.name;
            tracing::warn!(queue, job = %job.id, ?cause, "a job waits for a node that can read it");
        }
        refused_by.insert(node);
        let place = self.counters.unreadable_back;
        transaction.put(Table::Jobs, self.keys.set_aside(place), &SetAside { job, refused_by });
        transaction.put(Table::Jobs, self.keys.set_aside_place(job.id), &SetAsidePlace(place));
        self.counters.unreadable_back += 1;
        self.counters.unreadable += 1;
    }

    /// Offers the job no more, if it has been set aside.
    pub(super) fn forget_set_aside(
        &mut self,
        transaction: &mut Transaction,
        id: JobId,
    ) -> Result<(), Failure> {
        if self.counters.unreadable > 0
            && let Some(SetAsidePlace(place)) =
                transaction.get(Table::Jobs, &self.keys.set_aside_place(id))?
        {
            transaction.delete(Table::Jobs, self.keys.set_aside(place));
            transaction.delete(Table::Jobs, self.keys.set_aside_place(id));
            self.counters.unreadable -= 1;
        }
        Ok(())
    }

    /// At most so many are left for `node` to try.
    pub(super) fn untried_by(&self, node: &WorkerNode) -> u64 {
        let from = self.claims_by_node.get(node).map_or(0, |it| it.untried_from);
        self.counters.unreadable.min(self.counters.unreadable_back - from)
    }

    /// The first that a polling node has not tried, if it is among the next that `steps` allows to
    /// look at.
    pub(super) fn next_untried(
        &mut self,
        transaction: &Transaction,
        node: &WorkerNode,
        steps: &mut usize,
    ) -> Result<Option<SetAside>, Failure> {
        while self.untried_by(node) > 0 && *steps < STEP_MAX {
            *steps += 1;
            let back = self.counters.unreadable_back;
            let from = &mut self.claims_by_node.get_mut(node).expect("it is polling").untried_from;
            let keys = [*from, back].map(|place| self.keys.set_aside(place));
            let next = transaction.range::<SetAside>(Table::Jobs, &keys[0], &keys[1], 1)?.pop();
            match next {
                Some((_, it)) if !it.refused_by.contains(node) => return Ok(Some(it)),
                Some((key, _)) => {
                    *from = u64::from_be_bytes(*key.last_chunk().expect("it ends in its place")) + 1
                }
                None => *from = back,
            }
        }
        Ok(None)
    }
}
