//! One queue's jobs on one shard.
//!
//! ```text
//! put ─▶ delayed ─▶ ready ─▶ claimed ─▶ finished
//!           ▲         ▲         │
//!           └─────────┴─────────┴─▶ dead ─▶ sent again, or discarded
//! ```
//!
//! Each step removes the record of a job's old place and writes that of its new one in the same
//! entry, so no job is lost. Only the end of a [`Claim`] records a result, so none has two.
//!
//! Every method changes memory and the transaction together. After an error, drop both.

mod polls;
mod tasks;
mod unreadable;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    JobId, QueueSettings, Status,
    leases::{DEFAULT_LEASE, Expiries},
    lines::LineId,
    records::{Body, Claim, Counters, Delayed, Job, Keys, Ready},
    wakeups::Wakeups,
    wire::{Adjust, AttemptId, AttemptOutcome, DeadRecord, Disposal, WorkerNode},
};
use crate::{
    actor::{Failure, Reason},
    collections::{VecMap, VecSet},
    env::SharedEnv,
    runtime::{Transaction, millis},
    shard::{Table, after},
};

/// Jobs that one entry moves at most, so that it stays small and holds up other shards little.
pub(super) const STEP_MAX: usize = 256;

/// A reply gets no further job once it has this many bytes of them.
const REPLY_BYTES: usize = 1024 * 1024;

/// While a job is delayed, the cluster's time is read this often, in case it has jumped.
const CLOCK_CHECK_MS: u64 = 10_000;

/// If the cluster's time is further behind the partition's, it has been set back.
const SKEW_MS: u64 = 1000;

pub(crate) struct Partition {
    pub(super) settings: Arc<QueueSettings>,
    keys: Keys,
    shards: u16,
    env: SharedEnv,
    counters: Counters,
    /// As last written.
    saved: Counters,
    claims_by_node: VecMap<WorkerNode, NodeClaims>,
    expiries: Expiries,
    /// Leases are not stored: each node has a full one from this time on.
    opened: Instant,
    /// The lines take turns, after this one.
    last_line: LineId,
    /// When a poll last showed that workers wait for the shards while jobs wait for them.
    workers_waited: Option<Instant>,
    /// An instant, and the partition's time then.
    anchor: (Instant, u64),
    pub(super) wakeups: Wakeups,
    /// Nodes that have a job which was taken from them, and should come to hear of that.
    pub(super) to_notify: VecSet<WorkerNode>,
}

/// An attempt whose node has stopped, or has not renewed its lease. It still has its claim.
pub(crate) struct LostAttempt {
    /// Its [partition name](crate::jobs::QueueSettings::partition_name).
    pub(crate) queue: Arc<str>,
    pub(crate) node: WorkerNode,
    pub(crate) attempt: AttemptId,
    pub(crate) cause: String,
}

/// What one node has of the partition.
#[derive(Default)]
struct NodeClaims {
    claims: BTreeMap<JobId, Claim>,
    last_poll: u64,
    /// The length of its lease, as its stored claims had it.
    lease: Duration,
    /// It has tried the jobs that are set aside before this place.
    untried_from: u64,
}

impl NodeClaims {
    fn attempts(&self) -> impl Iterator<Item = AttemptId> {
        self.claims.iter().map(|(id, claim)| AttemptId(*id, claim.poll))
    }

    fn get(&self, AttemptId(id, poll): AttemptId) -> Option<&Claim> {
        self.claims.get(&id).filter(|claim| claim.poll == poll)
    }
}

#[derive(Clone, Copy)]
enum QueueEnd {
    /// For a job that has waited its turn already.
    Front,
    Back,
}

impl Partition {
    /// Reads the counters and the claims, and none of the jobs that wait.
    pub(super) fn load(
        transaction: &Transaction,
        settings: Arc<QueueSettings>,
        expiries: Expiries,
        opened: Instant,
    ) -> Result<Self, Failure> {
        let shards = transaction.shard().shard_count();
        let env = transaction.shard().remotes.actors().env().clone();
        let keys = Keys::of(&settings.name);
        let now = Instant::now();
        let counters: Counters =
            transaction.get(Table::Jobs, &keys.counters())?.unwrap_or_default();
        let from = keys.claim(JobId::FIRST);
        let to = keys.claim(JobId::LAST);
        let mut claims_by_node = VecMap::<_, NodeClaims>::new();
        for (_, claim) in
            transaction.range::<Claim>(Table::Jobs, &from, &to, counters.running as usize)?
        {
            let claimed = claims_by_node.entry(claim.node.clone()).or_default();
            claimed.last_poll = claimed.last_poll.max(claim.poll);
            claimed.lease = claimed.lease.max(match claim.lease_ms {
                0 => DEFAULT_LEASE,
                millis => Duration::from_millis(millis),
            });
            claimed.claims.insert(claim.job.id, claim);
        }
        let anchor = (now, counters.time);
        let home = transaction.shard().remotes.node();
        let mut wakeups = Wakeups::preferring(settings.task_queue.as_ref().map(|_| home.clone()));
        wakeups.announce(counters.ready());
        let to_notify = VecSet::new();
        Ok(Self {
            settings,
            keys,
            shards,
            env,
            saved: counters.clone(),
            counters,
            claims_by_node,
            expiries,
            opened,
            last_line: LineId::MAIN,
            workers_waited: None,
            anchor,
            wakeups,
            to_notify,
        })
    }

    /// Adds the counters to the transaction. Call it before every submission.
    pub(super) fn save(&mut self, transaction: &mut Transaction) {
        if self.counters != self.saved {
            self.counters.time = self.time();
            transaction.put(Table::Jobs, self.keys.counters(), &self.counters);
            self.saved = self.counters.clone();
        }
    }

    /// False if there is no room. A job that is here already stays as it is.
    pub(super) fn enqueue(
        &mut self,
        transaction: &mut Transaction,
        id: JobId,
        body: Bytes,
        delay_ms: u64,
    ) -> Result<bool, Failure> {
        match transaction.get(Table::Jobs, &self.keys.body(id))? {
            Some(Body(first)) if crate::codec::value::is_same(&body, &first) => return Ok(true),
            Some(_) => return Err(Failure::NotDelivered(Reason::KeyReused)),
            None if self.is_full() => return Ok(false),
            None => {}
        }
        transaction.put(Table::Jobs, self.keys.body(id), &Body(body));
        self.counters.enqueued += 1;
        // A retry may come early, but not a job that its sender has delayed.
        let doubt = || millis(self.env.latest_cluster_time()).saturating_sub(self.cluster_time());
        let delay_ms = if delay_ms == 0 { 0 } else { delay_ms.saturating_add(doubt()) };
        self.schedule(transaction, Job { id, failures: 0, line: LineId::MAIN }, delay_ms);
        Ok(true)
    }

    pub(crate) fn is_full(&self) -> bool {
        let Counters { delayed, running, dead, unreadable, .. } = self.counters;
        // A job queue counts the unreadable among the dead, and a task queue has no dead.
        self.counters.ready() + delayed + running + dead.max(unreadable) >= self.capacity()
    }

    /// The jobs that any node can take now.
    fn ready_to_take(&self) -> u64 {
        if self.counters.is_paused { 0 } else { self.counters.ready() }
    }

    pub(crate) fn status(&self, transaction: &Transaction) -> Result<Status, Failure> {
        let Counters { delayed, running, dead, unreadable, enqueued, finished, is_paused, .. } =
            self.counters;
        let mut waited = 0;
        for (line, places) in self.counters.lines() {
            let since = self.ready_at(transaction, line, places.start)?.since;
            waited = waited.max(self.cluster_time().saturating_sub(since));
        }
        Ok(Status {
            ready: self.counters.ready(),
            delayed,
            running,
            dead,
            unreadable,
            enqueued,
            finished,
            failed_attempts: self.counters.failed,
            longest_wait: Duration::from_millis(waited),
            capacity: self.capacity(),
            is_paused,
        })
    }

    pub(super) fn adjust(&mut self, adjust: Adjust) {
        match adjust {
            Adjust::Capacity(capacity) => self.counters.capacity = capacity,
            Adjust::Paused(is_paused) => {
                self.counters.is_paused = is_paused;
                self.wakeups.announce(self.ready_to_take());
            }
        }
    }

    pub(super) fn list_dead(
        &self,
        transaction: &Transaction,
        from: JobId,
        limit: usize,
    ) -> Result<Vec<(DeadRecord, Bytes)>, Failure> {
        let mut page = Vec::new();
        let mut bytes = 0;
        for record in self.dead_records(transaction, from, JobId::LAST, limit)? {
            let body = self.body(transaction, record.id)?;
            bytes += body.len();
            page.push((record, body));
            if bytes >= REPLY_BYTES {
                break;
            }
        }
        Ok(page)
    }

    pub(super) fn dispose(
        &mut self,
        transaction: &mut Transaction,
        from: JobId,
        to: JobId,
        disposal: Disposal,
    ) -> Result<(u64, Option<JobId>), Failure> {
        let dead_records = self.dead_records(transaction, from, to, STEP_MAX)?;
        for &DeadRecord { id, .. } in &dead_records {
            transaction.delete(Table::Jobs, self.keys.dead(id));
            self.counters.dead -= 1;
            self.forget_set_aside(transaction, id)?;
            match disposal {
                Disposal::SendAgain => {
                    let job = Job { id, failures: 0, line: LineId::MAIN };
                    self.push_ready(transaction, job, QueueEnd::Back)
                }
                Disposal::Discard => transaction.delete(Table::Jobs, self.keys.body(id)),
            }
        }
        Ok((dead_records.len() as u64, dead_records.get(STEP_MAX - 1).map(|last| last.id.next())))
    }

    /// Records how an attempt ended, unless it has been superseded or has ended before.
    pub(super) fn end_attempt(
        &mut self,
        transaction: &mut Transaction,
        node: &WorkerNode,
        attempt: AttemptId,
        outcome: AttemptOutcome,
    ) {
        let Some(claim) = self.remove_claim(transaction, node, attempt) else { return };
        let job = claim.job;
        match outcome {
            AttemptOutcome::Done => {
                transaction.delete(Table::Jobs, self.keys.body(job.id));
                self.counters.finished += 1;
            }
            AttemptOutcome::Failed { error, is_final } => {
                if let Some(job) = self.fail(transaction, job, node, error, is_final) {
                    let delay = self.settings.backoff.delay(job.failures - 1, self.env.random());
                    self.schedule(transaction, job, delay.as_millis() as u64);
                }
            }
            AttemptOutcome::Unreadable(error) => {
                self.set_aside(transaction, claim, &error);
                self.add_dead_letter(transaction, job, node, error);
            }
            // Only a task queue's attempts end in the other ways, and those never come here.
            _ => self.push_ready(transaction, job, QueueEnd::Front),
        }
    }

    /// Counts an attempt whose node has gone as failed. Its job is next in line, if it has attempts left.
    pub(super) fn retry_lost(&mut self, transaction: &mut Transaction, lost: LostAttempt) {
        let claim = self.remove_claim(transaction, &lost.node, lost.attempt);
        let job = claim.expect("it has a claim").job;
        if let Some(job) = self.fail(transaction, job, &lost.node, lost.cause, false) {
            self.push_ready(transaction, job, QueueEnd::Front);
        }
    }

    /// `None` if the attempt has been superseded or has ended before. The job is left without a place.
    pub(crate) fn remove_claim(
        &mut self,
        transaction: &mut Transaction,
        node: &WorkerNode,
        attempt: AttemptId,
    ) -> Option<Claim> {
        let claimed = self.claims_by_node.get_mut(node).filter(|it| it.get(attempt).is_some())?;
        transaction.delete(Table::Jobs, self.keys.claim(attempt.0));
        self.counters.running -= 1;
        claimed.claims.remove(&attempt.0)
    }

    /// Counts a failed attempt. Gives the job back if it gets another, and otherwise makes it a dead letter.
    fn fail(
        &mut self,
        transaction: &mut Transaction,
        job: Job,
        node: &WorkerNode,
        error: String,
        is_final: bool,
    ) -> Option<Job> {
        let attempts = job.failures + 1;
        let job = Job { failures: attempts, ..job };
        self.counters.failed += 1;
        if !is_final && attempts < self.settings.attempts {
            return Some(job);
        }
        let queue = &*self.settings.name;
        tracing::warn!(queue, job = %job.id, attempts, ?error, "a job has become a dead letter");
        self.add_dead_letter(transaction, job, node, error);
        None
    }

    fn add_dead_letter(
        &mut self,
        transaction: &mut Transaction,
        Job { id, failures: attempts, .. }: Job,
        node: &WorkerNode,
        error: String,
    ) {
        let record =
            DeadRecord { id, attempts, error, node: node.name.clone(), time: self.cluster_time() };
        transaction.put(Table::Jobs, self.keys.dead(id), &record);
        self.counters.dead += 1;
    }

    fn schedule(&mut self, transaction: &mut Transaction, job: Job, delay_ms: u64) {
        if delay_ms == 0 {
            return self.push_ready(transaction, job, QueueEnd::Back);
        }
        // The present millisecond has partly passed.
        let due = (self.time() + 1).saturating_add(delay_ms);
        transaction.put(Table::Jobs, self.keys.delayed(due, job.id), &Delayed { job, due });
        self.counters.delayed += 1;
        self.counters.next_due = Some(self.counters.next_due.map_or(due, |next| next.min(due)));
    }

    fn push_ready(&mut self, transaction: &mut Transaction, job: Job, end: QueueEnd) {
        let place = self.counters.change_line(job.line, |front, back| match end {
            QueueEnd::Front => {
                *front -= 1;
                *front
            }
            QueueEnd::Back => std::mem::replace(back, *back + 1),
        });
        transaction.insert(
            Table::Jobs,
            self.keys.ready(job.line, place),
            &Ready { job, since: self.cluster_time() },
        );
        self.wakeups.announce(1);
    }

    fn ready_at(
        &self,
        transaction: &Transaction,
        line: LineId,
        place: i64,
    ) -> Result<Ready, Failure> {
        let ready = transaction.get(Table::Jobs, &self.keys.ready(line, place))?;
        ready.ok_or_else(|| self.missing("a ready job"))
    }

    fn drop_front(&mut self, transaction: &mut Transaction, line: LineId) {
        let place =
            self.counters.change_line(line, |front, _| std::mem::replace(front, *front + 1));
        transaction.delete(Table::Jobs, self.keys.ready(line, place));
    }

    /// Lines up delayed jobs whose time has come, and says when to look again.
    pub(super) fn release_due(
        &mut self,
        transaction: &mut Transaction,
    ) -> Result<Option<Duration>, Failure> {
        let Some(first) = self.counters.next_due else { return Ok(None) };
        let time = self.time();
        if first <= time {
            let from = self.keys.delayed(first, JobId::FIRST);
            let to = self.keys.delayed(time + 1, JobId::FIRST);
            let due = transaction.range::<Delayed>(Table::Jobs, &from, &to, STEP_MAX)?;
            let rest = due.last().map_or(to, |(last, _)| after(last));
            for (key, Delayed { job, .. }) in due {
                transaction.delete(Table::Jobs, key);
                self.counters.delayed -= 1;
                self.push_ready(transaction, job, QueueEnd::Back);
            }
            let end = self.keys.delayed(u64::MAX, JobId::LAST);
            let next = transaction.range::<Delayed>(
                Table::Jobs,
                &rest,
                &end,
                self.counters.delayed.min(1) as usize,
            )?;
            self.counters.next_due = next.first().map(|(_, it)| it.due);
        }
        // The next leader cannot tell from the cluster's time how far the partition's has come.
        if time > self.cluster_time() + SKEW_MS && time >= self.saved.time + CLOCK_CHECK_MS {
            self.counters.time = time;
        }
        let wait = |due: u64| Duration::from_millis(due.saturating_sub(time).min(CLOCK_CHECK_MS));
        Ok(self.counters.next_due.map(wait))
    }

    /// The cluster's time, except that it runs on steadily if that goes back while a job is delayed.
    /// So retries that were scheduled while it was ahead are not held up.
    fn time(&mut self) -> u64 {
        let now = Instant::now();
        let cluster_time = self.cluster_time();
        let steady = self.anchor.1 + (now - self.anchor.0).as_millis() as u64;
        if steady > cluster_time && self.counters.next_due.is_some() {
            return steady;
        }
        self.anchor = (now, cluster_time);
        cluster_time
    }

    fn cluster_time(&self) -> u64 {
        millis(self.env.cluster_time())
    }

    fn capacity(&self) -> u64 {
        self.counters.capacity.unwrap_or(self.settings.capacity).div_ceil(self.shards.into())
    }

    fn dead_records(
        &self,
        transaction: &Transaction,
        from: JobId,
        to: JobId,
        limit: usize,
    ) -> Result<Vec<DeadRecord>, Failure> {
        let from = self.keys.dead(from);
        let to = after(&self.keys.dead(to));
        let limit = limit.min(STEP_MAX).min(self.counters.dead as usize);
        Ok(transaction
            .range(Table::Jobs, &from, &to, limit)?
            .into_iter()
            .map(|(_, record)| record)
            .collect())
    }

    fn body(&self, transaction: &Transaction, id: JobId) -> Result<Bytes, Failure> {
        let body = transaction.get(Table::Jobs, &self.keys.body(id))?;
        body.map(|Body(body)| body).ok_or_else(|| self.missing("a job's content"))
    }

    fn missing(&self, what: &str) -> Failure {
        let queue = &*self.settings.name;
        tracing::error!(
            queue,
            what,
            "a queue cannot go on, since a record is missing; its jobs are kept"
        );
        let cause = format!("queue {queue:?}: {what} is missing");
        Failure::NotDelivered(Reason::Unreadable(cause))
    }
}
