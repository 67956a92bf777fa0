//! Hands a partition's jobs to the nodes that poll it, and keeps those nodes' leases on them.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{LostAttempt, Partition, REPLY_BYTES, STEP_MAX};
use crate::{
    actor::Failure,
    collections::{VecMap, VecSet},
    jobs::{
        lines::{Backlog, LineId},
        records::{Claim, Job, SetAside},
        wire::{AttemptId, AttemptOutcome, Grant, PollReply, WorkerNode, WorkerPoll},
        worker_nodes::WorkerNodes,
    },
    runtime::Transaction,
    shard::Table,
};

/// For so long after a poll has shown that workers are kept waiting, producers are told to slow down.
const SLOW_DOWN_FOR: Duration = Duration::from_millis(500);

impl Partition {
    /// The first half of a poll: it renews the node's lease, and gives the attempts that have
    /// ended, for the caller to record. `None` if the poll is late, and must be ignored.
    pub(crate) fn begin_poll(
        &mut self,
        poll: &mut WorkerPoll,
    ) -> Option<Vec<(AttemptId, AttemptOutcome)>> {
        let claimed = self.claims_by_node.entry(poll.node.clone()).or_default();
        if poll.number <= claimed.last_poll {
            return None;
        }
        claimed.last_poll = poll.number;
        self.expiries.renew(&poll.node, Duration::from_millis(poll.lease_ms));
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
        let node = &poll.node;
        let is_over = |it: &&AttemptId| self.claim(node, **it).is_none_or(|claim| claim.is_revoked);
        let revoked = poll.held.iter().filter(is_over).copied().collect();
        // What the late poll of a node that has gone took would be lost, at an attempt's cost.
        if nodes.has_restarted(node) || nodes.has_left(node) || self.counters.is_paused {
            self.wakeups.told(node, Backlog::new());
            let backlog = Backlog::new();
            return Ok(PollReply { granted: Vec::new(), revoked, stopping: Vec::new(), backlog });
        }
        let granted = self.grant(transaction, nodes, &poll)?;
        if poll.is_kept_waiting && self.counters.ready() > 0 {
            self.workers_waited = Some(Instant::now());
        }
        let backlog = self.backlog(node);
        self.wakeups.told(node, backlog.clone());
        Ok(PollReply { granted, revoked, stopping: Vec::new(), backlog })
    }

    pub(crate) fn holds(&self, node: &WorkerNode, attempt: AttemptId) -> bool {
        self.claim(node, attempt).is_some()
    }

    /// Whether fewer enqueues would let more jobs finish.
    pub(in crate::jobs) fn keeps_workers_waiting(&self) -> bool {
        self.workers_waited.is_some_and(|at| at.elapsed() < SLOW_DOWN_FOR)
    }

    /// When the first node loses its claims, and how. Read `now` before the call, so that no renewal
    /// from before it is missed.
    pub(in crate::jobs) fn first_expiry(
        &self,
        nodes: &WorkerNodes,
        now: Instant,
    ) -> Option<(Instant, &WorkerNode, &'static str)> {
        let with_claims = self.claims_by_node.iter().filter(|(_, it)| !it.claims.is_empty());
        let expiries = with_claims.map(|(node, claimed)| {
            let first = self.opened + claimed.lease;
            let end = self.expiries.of(node).map_or(first, |end| end.max(first));
            match nodes.has_restarted(node) {
                true => (now, node, "died or stopped"),
                false => (end, node, "did not renew its lease"),
            }
        });
        expiries.min()
    }

    pub(in crate::jobs) fn next_lost(&self, nodes: &WorkerNodes) -> Option<LostAttempt> {
        let now = Instant::now();
        let (_, node, how) = self.first_expiry(nodes, now).filter(|(at, ..)| *at <= now)?;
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
    ) -> Vec<(WorkerNode, Backlog)> {
        let ready = self.ready_to_take();
        let has_jobs = ready + self.counters.unreadable > 0;
        let capability = self.settings.capability.as_deref();
        let live = nodes.able_to_work(capability).take_while(|_| has_jobs);
        let suspected = nodes.perhaps_able_to_work(capability).take_while(|_| has_jobs);
        let mut wakeups = std::mem::take(&mut self.wakeups);
        let mut due = wakeups.due(ready, |it| self.backlog(it), live, suspected, now, &*self.env);
        self.wakeups = wakeups;
        let to_notify = std::mem::take(&mut self.to_notify);
        due.extend(to_notify.into_iter().map(|node| (node, Backlog::new())));
        due
    }

    /// Forgets the nodes that have gone and have no job.
    pub(in crate::jobs) fn forget_gone(&mut self, nodes: &WorkerNodes) {
        self.claims_by_node.retain(|node, it| !it.claims.is_empty() || nodes.may_be_up(node));
        self.wakeups.forget_gone(nodes);
    }

    fn claim(&self, node: &WorkerNode, attempt: AttemptId) -> Option<&Claim> {
        self.claims_by_node.get(node)?.get(attempt)
    }

    fn backlog(&self, node: &WorkerNode) -> Backlog {
        let lines = self.counters.lines().map(|(line, it)| (line, it.end.abs_diff(it.start)));
        let all = lines.chain([(LineId::UNREADABLE, self.untried_by(node))]);
        all.filter(|(_, jobs)| *jobs > 0 && !self.counters.is_paused).collect()
    }

    /// Jobs that were set aside come first, since they have waited their turn already.
    fn grant(
        &mut self,
        transaction: &mut Transaction,
        nodes: &WorkerNodes,
        poll: &WorkerPoll,
    ) -> Result<Vec<Grant>, Failure> {
        let node = &poll.node;
        let mut limits = poll.limits.clone();
        let mut granted = Vec::new();
        let mut bytes = 0;
        let mut looked_at = 0;
        for _ in 0..STEP_MAX {
            // This passes what the node has tried, even if it wants no job.
            let untried = self.next_untried(transaction, node, &mut looked_at)?;
            if granted.len() >= poll.want || bytes >= REPLY_BYTES {
                break;
            }
            let (job, refused_by) = match untried {
                Some(SetAside { job, mut refused_by }) => {
                    self.forget_set_aside(transaction, job.id)?;
                    if self.settings.task_queue.is_none() {
                        transaction.delete(Table::Jobs, self.keys.dead(job.id));
                        self.counters.dead -= 1;
                    }
                    refused_by.retain(|it| nodes.may_be_up(it));
                    (job, refused_by)
                }
                None => match self.take_ready(transaction, &limits)? {
                    Some(job) => (job, VecSet::new()),
                    None => break,
                },
            };
            let Some(body) = self.body_to_grant(transaction, job)? else { continue };
            let claim = Claim {
                job,
                node: node.clone(),
                poll: poll.number,
                lease_ms: poll.lease_ms,
                is_revoked: false,
                refused_by,
            };
            transaction.put(Table::Jobs, self.keys.claim(job.id), &claim);
            self.claims_by_node.get_mut(node).expect("it is polling").claims.insert(job.id, claim);
            self.counters.running += 1;
            if let Some(room) = limits.get_mut(&job.line) {
                *room = room.saturating_sub(1);
            }
            bytes += body.len();
            granted.push(Grant { id: job.id, attempt: job.failures + 1, line: job.line, body });
        }
        Ok(granted)
    }

    /// The first job of the next line for which the node has room.
    fn take_ready(
        &mut self,
        transaction: &mut Transaction,
        limits: &VecMap<LineId, usize>,
    ) -> Result<Option<Job>, Failure> {
        let open = self.counters.lines().filter(|(line, _)| limits.get(line) != Some(&0));
        let next = open.min_by_key(|(line, _)| (*line <= self.last_line, *line));
        let Some((line, places)) = next else { return Ok(None) };
        let job = self.ready_at(transaction, line, places.start)?.job;
        self.drop_front(transaction, line);
        self.last_line = line;
        Ok(Some(job))
    }

    /// `None` for a task that has been withdrawn.
    fn body_to_grant(&self, transaction: &Transaction, job: Job) -> Result<Option<Bytes>, Failure> {
        match self.settings.task_queue {
            Some(_) => self.stored(transaction, job.id),
            None => self.body(transaction, job.id).map(Some),
        }
    }
}
