//! The steps from which the workflows' service makes the rules of a task queue. It sees every end
//! of a claim, and decides on retries itself.
//!
//! A job that is withdrawn loses only its body. Its place in the line is dropped when it comes up.

use bytes::Bytes;

use super::{Partition, QueueEnd, STEP_MAX};
use crate::{
    actor::Failure,
    jobs::{
        JobId,
        records::{Body, Job, Ready},
        wire::{AttemptId, WorkerNode},
    },
    runtime::Transaction,
    shard::Table,
};

impl Partition {
    /// Writes a job's body, and leaves its place as it is.
    pub(crate) fn store(
        &mut self,
        transaction: &mut Transaction,
        id: JobId,
        body: Bytes,
        is_new: bool,
    ) {
        transaction.put(Table::Jobs, self.keys.body(id), &Body(body));
        self.counters.enqueued += u64::from(is_new);
    }

    pub(crate) fn stored(
        &self,
        transaction: &Transaction,
        id: JobId,
    ) -> Result<Option<Bytes>, Failure> {
        Ok(transaction.get(Table::Jobs, &self.keys.body(id))?.map(|Body(body)| body))
    }

    /// Gives a place to a job that has none.
    pub(crate) fn requeue(
        &mut self,
        transaction: &mut Transaction,
        id: JobId,
        delay_ms: u64,
        is_urgent: bool,
    ) {
        let job = Job { id, failures: 0 };
        match is_urgent {
            true => self.push_ready(transaction, job, QueueEnd::Front),
            false => self.schedule(transaction, job, delay_ms),
        }
    }

    pub(crate) fn count_failure(&mut self) {
        self.counters.failed += 1;
    }

    /// Ends the job's claim, if it has one, and has its node come to hear of that.
    pub(crate) fn revoke(&mut self, transaction: &mut Transaction, id: JobId) -> bool {
        let Some((node, attempt)) = self.claim_of(id) else { return false };
        self.remove_claim(transaction, &node, attempt);
        self.to_notify.insert(node);
        true
    }

    /// Ends the job wherever it is. Its id must never be used again.
    pub(crate) fn withdraw(&mut self, transaction: &mut Transaction, id: JobId) {
        self.revoke(transaction, id);
        transaction.delete(Table::Jobs, self.keys.body(id));
        self.counters.finished += 1;
    }

    pub(crate) fn claim_of(&self, id: JobId) -> Option<(WorkerNode, AttemptId)> {
        let mut all = self.claims_by_node.iter();
        all.find_map(|(node, claimed)| {
            Some((node.clone(), AttemptId(id, claimed.claims.get(&id)?.1)))
        })
    }

    pub(crate) fn is_full(&self) -> bool {
        self.counters.held() >= self.capacity()
    }

    /// Drops the places of withdrawn jobs from the front of the line, for which no worker may come.
    pub(crate) fn sweep(&mut self, transaction: &mut Transaction) -> Result<(), Failure> {
        for _ in 0..self.counters.ready().min(STEP_MAX as u64) {
            let place = self.keys.ready(self.counters.front);
            let Ready { job, .. } =
                transaction.get(Table::Jobs, &place)?.ok_or_else(|| self.missing("a ready job"))?;
            if self.stored(transaction, job.id)?.is_some() {
                break;
            }
            transaction.delete(Table::Jobs, place);
            self.counters.front += 1;
        }
        Ok(())
    }
}
