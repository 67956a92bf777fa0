//! Hands a partition's jobs to the nodes that poll it, and keeps those nodes' leases on them.

use tokio::time::Instant;

use super::{LostAttempt, NodeClaims, Partition, REPLY_BYTES, STEP_MAX};
use crate::{
    actor::Failure,
    jobs::{
        records::{Claim, Ready},
        wire::{AttemptId, AttemptOutcome, Grant, PollReply, WorkerNode, WorkerPoll},
        worker_nodes::WorkerNodes,
    },
    runtime::Transaction,
    shard::Table,
};

impl Partition {
    /// The first half of a poll: it renews the node's lease, and gives the attempts that have
    /// ended, for the caller to record. `None` if the poll is late, and must be ignored.
    pub(crate) fn begin_poll(
        &mut self,
        poll: &mut WorkerPoll,
    ) -> Option<Vec<(AttemptId, AttemptOutcome)>> {
        let expires = Instant::now() + self.settings.lease;
        let claimed = self.claims_by_node.entry(poll.node.clone());
        let claimed = claimed.or_insert_with(|| NodeClaims::new(expires));
        if poll.number <= claimed.last_poll {
            return None;
        }
        claimed.last_poll = poll.number;
        claimed.expires = expires;
        let mut ended = std::mem::take(&mut poll.reports);
        let reported = ended.iter().map(|(attempt, _)| attempt);
        let mut known: Vec<_> = reported.chain(&poll.held).copied().collect();
        known.sort();
        // The reply that granted these was lost.
        let never_received = claimed.attempts().filter(|it| known.binary_search(it).is_err());
        ended.extend(never_received.take(STEP_MAX).map(|it| (it, AttemptOutcome::Released)));
        Some(ended)
    }

    /// The second half: it hands out jobs, among them those that the ended attempts have led to.
    pub(in crate::jobs) fn finish_poll(
        &mut self,
        transaction: &mut Transaction,
        nodes: &WorkerNodes,
        poll: WorkerPoll,
    ) -> Result<PollReply, Failure> {
        let WorkerPoll { node, number, mut held, want, .. } = poll;
        held.retain(|attempt| !self.holds(&node, *attempt));
        // What a node that counts as dead took would be taken from it at once, at an attempt's cost.
        let may_take = !nodes.is_gone(&node);
        let granted = self.grant(transaction, &node, number, if may_take { want } else { 0 })?;
        let backlog = if may_take { self.backlog() } else { 0 };
        self.wakeups.set_awake(&node, backlog > 0);
        Ok(PollReply { granted, revoked: held, stopping: Vec::new(), backlog })
    }

    pub(crate) fn holds(&self, node: &WorkerNode, attempt: AttemptId) -> bool {
        self.claims_by_node.get(node).is_some_and(|claimed| claimed.has(attempt))
    }

    /// When the first node loses its claims, and how.
    pub(in crate::jobs) fn first_expiry(
        &self,
        nodes: &WorkerNodes,
    ) -> Option<(Instant, &WorkerNode, &'static str)> {
        let with_claims = self.claims_by_node.iter().filter(|(_, it)| !it.claims.is_empty());
        let expiries = with_claims.map(|(node, claimed)| match nodes.is_gone(node) {
            true => (Instant::now(), node, "died or stopped"),
            false => (claimed.expires, node, "did not renew its lease"),
        });
        expiries.min()
    }

    pub(in crate::jobs) fn next_lost(&self, nodes: &WorkerNodes) -> Option<LostAttempt> {
        let (_, node, how) = self.first_expiry(nodes).filter(|(at, ..)| *at <= Instant::now())?;
        Some(LostAttempt {
            queue: self.settings.partition_name().clone(),
            node: node.clone(),
            attempt: self.claims_by_node[node].attempts().next()?,
            cause: format!("{node} {how}"),
        })
    }

    /// The nodes to wake up now, each with the backlog to tell it of.
    pub(in crate::jobs) fn due_wakeups(
        &mut self,
        nodes: &WorkerNodes,
        now: Instant,
    ) -> Vec<(WorkerNode, u64)> {
        let backlog = self.backlog();
        let able = nodes.able_to_work(self.settings.capability.as_deref());
        let for_jobs = self.wakeups.due(backlog, able, now, &*self.env);
        let for_revoked = std::mem::take(&mut self.to_notify).into_iter().map(|node| (node, 0));
        for_revoked.chain(for_jobs.into_iter().map(|node| (node, backlog))).collect()
    }

    /// Forgets the nodes that have gone and have no job.
    pub(in crate::jobs) fn forget_gone(&mut self, nodes: &WorkerNodes) {
        self.claims_by_node.retain(|node, it| !it.claims.is_empty() || nodes.is_live(node));
        self.wakeups.forget_gone(nodes);
    }

    fn grant(
        &mut self,
        transaction: &mut Transaction,
        node: &WorkerNode,
        poll: u64,
        want: usize,
    ) -> Result<Vec<Grant>, Failure> {
        let mut granted = Vec::new();
        let mut bytes = 0;
        for _ in 0..STEP_MAX {
            if granted.len() >= want || bytes >= REPLY_BYTES || self.backlog() == 0 {
                break;
            }
            let place = self.keys.ready(self.counters.front);
            let Ready { job, .. } =
                transaction.get(Table::Jobs, &place)?.ok_or_else(|| self.missing("a ready job"))?;
            let body = match self.settings.task_queue {
                Some(_) => self.stored(transaction, job.id)?,
                None => Some(self.body(transaction, job.id)?),
            };
            transaction.delete(Table::Jobs, place);
            self.counters.front += 1;
            let Some(body) = body else { continue };
            transaction.put(
                Table::Jobs,
                self.keys.claim(job.id),
                &Claim { job, node: node.clone(), poll },
            );
            self.claims_by_node
                .get_mut(node)
                .expect("it is polling")
                .claims
                .insert(job.id, (job, poll));
            self.counters.running += 1;
            bytes += body.len();
            granted.push(Grant { id: job.id, attempt: job.failures + 1, body });
        }
        Ok(granted)
    }
}
