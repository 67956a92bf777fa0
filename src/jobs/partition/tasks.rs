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
        lines::LineId,
        records::{Body, Claim, Job},
        wire::AttemptId,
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

    /// Gives a place to a job that has none, in the line of the activity with this name.
    pub(crate) fn requeue(
        &mut self,
        transaction: &mut Transaction,
        id: JobId,
        activity: &str,
        delay_ms: u64,
        is_urgent: bool,
    ) {
        let job = Job { id, failures: 0, line: LineId::named(activity) };
        match is_urgent {
            true => self.push_ready(transaction, job, QueueEnd::Front),
            false => self.schedule(transaction, job, delay_ms),
        }
    }

    pub(crate) fn count_failure(&mut self) {
        self.counters.failed += 1;
    }

    /// Has the node of the job's attempt drop that, and returns whether there is one. Its claim ends
    /// as any other does: when the node says so, or has lost its lease.
    pub(crate) fn revoke(&mut self, transaction: &mut Transaction, id: JobId) -> bool {
        let claim = self.claims_by_node.values_mut().find_map(|it| it.claims.get_mut(&id));
        let Some(claim) = claim else { return false };
        claim.is_revoked = true;
        transaction.put(Table::Jobs, self.keys.claim(id), &*claim);
        self.to_notify.insert(claim.node.clone());
        true
    }

    /// Ends the job wherever it is. Its id must never be used again.
    pub(crate) fn withdraw(
        &mut self,
        transaction: &mut Transaction,
        id: JobId,
    ) -> Result<(), Failure> {
        if let Some((node, poll)) = self.claim_of(id).map(|it| (it.node.clone(), it.poll)) {
            self.remove_claim(transaction, &node, AttemptId(id, poll));
            self.to_notify.insert(node);
        }
        transaction.delete(Table::Jobs, self.keys.body(id));
        self.counters.finished += 1;
        self.forget_set_aside(transaction, id)
    }

    pub(crate) fn claim_of(&self, id: JobId) -> Option<&Claim> {
        self.claims_by_node.values().find_map(|it| it.claims.get(&id))
    }

    /// Drops the places of withdrawn jobs from the front of the lines, for which no worker may come.
    pub(crate) fn sweep(&mut self, transaction: &mut Transaction) -> Result<(), Failure> {
        for (line, places) in Vec::from_iter(self.counters.lines()) {
            for place in places.take(STEP_MAX) {
                let job = self.ready_at(transaction, line, place)?.job;
                if self.stored(transaction, job.id)?.is_some() {
                    break;
                }
                self.drop_front(transaction, line);
            }
        }
        Ok(())
    }
}
