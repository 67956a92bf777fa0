//! Brings one queue's jobs to this node's pool, and their results back.
//!
//! The pool's mailbox holds no jobs, only *prompts* to take one: one for each job of this node's
//! share of the backlog. That is the demand that the architect sees. A worker that is prompted asks
//! here for a job, and only then is one taken from a partition. So no job waits on a busy node while
//! another has room.

use std::{
    collections::{BTreeSet, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::Instant,
};

use super::{
    Heartbeat, QueueSettings,
    events::{Assignment, DispatchEvent, EventSender, PromptWorker},
    leases::Leases,
    lines::WorkerShares,
    poller::{AttemptState, PollContents, Poller, Report, RunningAttempt},
    wire::{AttemptId, AttemptOutcome, PollReply, QueueRequest, WorkerPoll},
    worker_nodes::WorkerNodes,
};
use crate::{
    collections::VecMap,
    ids::ShardId,
    remote::Place,
    runtime::{ServiceClient, sleep_until_any},
};

/// Prompts in a pool's mailbox. More would tell the architect nothing new.
pub(super) const PROMPTS_MAX: usize = 1024;

/// How long a stopping node tries to report, once its jobs have ended. It spans a failover.
const LAST_REPORTS_LIMIT: Duration = Duration::from_secs(3);

/// Events that are read before the dispatcher acts on them.
const EVENTS_AT_ONCE: usize = 256;

/// How long the details of a heartbeat may wait for a poll.
const BEAT_DELAY: Duration = Duration::from_secs(1);

/// While other partitions have jobs, one in this many results leaves its worker free for them.
const SHARED_ONE_IN: u64 = 8;

/// Workers count as kept waiting if one waits for a job while fewer than this many have one.
const RUNNING_PER_WAITING: usize = 4;

pub(super) struct Dispatcher {
    settings: Arc<QueueSettings>,
    partitions: ServiceClient,
    leases: Arc<Leases>,
    nodes: watch::Receiver<Arc<WorkerNodes>>,
    /// Given to each assignment, which reports its end through it.
    events: EventSender,
    pollers: VecMap<ShardId, Poller>,
    /// The partitions take turns, from here on.
    next_poller: ShardId,
    polls: u64,
    results: u64,
    shares: WorkerShares,
    /// Of all attempts that run and have not been cancelled.
    deadlines: BTreeSet<(Instant, AttemptId)>,
    pool: Option<PromptWorker>,
    /// Those that no worker has taken yet.
    prompts: usize,
    /// Workers that wait for a job.
    free: VecDeque<oneshot::Sender<Assignment>>,
    phase: ShutdownPhase,
    /// Whether this release is known to read all that is in use. Until then it takes no job.
    is_release_checked: bool,
}

enum ShutdownPhase {
    Working,
    /// Running jobs have until then.
    Finishing(Instant, oneshot::Sender<()>),
    /// The last reports have until then.
    Reporting(Instant, oneshot::Sender<()>),
    Left,
}

/// Each ends with its shard, its number, and the reply if there is one.
type Polls = FuturesUnordered<BoxFuture<'static, (ShardId, u64, Option<PollReply>)>>;

impl Dispatcher {
    pub(super) fn new(
        settings: Arc<QueueSettings>,
        partitions: ServiceClient,
        leases: Arc<Leases>,
        nodes: watch::Receiver<Arc<WorkerNodes>>,
        events: EventSender,
    ) -> Self {
        Self {
            settings,
            partitions,
            leases,
            nodes,
            events,
            pollers: VecMap::new(),
            next_poller: ShardId(0),
            polls: 0,
            results: 0,
            shares: WorkerShares::default(),
            deadlines: BTreeSet::new(),
            pool: None,
            prompts: 0,
            free: VecDeque::new(),
            phase: ShutdownPhase::Working,
            is_release_checked: false,
        }
    }

    pub(super) async fn run(
        mut self,
        mut events: mpsc::UnboundedReceiver<DispatchEvent>,
    ) -> Infallible {
        let releases = self.partitions.releases().clone();
        let mut polls = Polls::new();
        let mut received = Vec::new();
        loop {
            let wake_at = self.do_due_work(&mut polls, Instant::now());
            tokio::select! {
                biased;
                () = releases.until_fit(), if !self.is_release_checked => self.is_release_checked = true,
                Some((shard, number, reply)) = polls.next() => self.assign_granted_jobs(shard, number, reply),
                _ = events.recv_many(&mut received, EVENTS_AT_ONCE) => {
                    received.drain(..).for_each(|event| self.handle_event(event));
                }
                () = sleep_until_any(wake_at) => {}
            }
        }
    }

    fn handle_event(&mut self, event: DispatchEvent) {
        let now = Instant::now();
        match event {
            DispatchEvent::WokenUp(shard, backlog) => {
                let poller = self.pollers.entry(shard).or_insert_with(|| Poller::new(now));
                if backlog.is_empty() { poller.poll_by(now) } else { poller.woken_up(&backlog) }
            }
            DispatchEvent::Limited(attempt, timeout, silence) => {
                if let Some(running) = self.running(attempt) {
                    running.ends_at = now + timeout;
                    running.silence = silence;
                    self.check_deadline(attempt, now);
                }
            }
            DispatchEvent::Beat(attempt) => {
                if let Some(poller) = self.pollers.get_mut(&attempt.0.shard()) {
                    poller.poll_by(now + BEAT_DELAY);
                }
            }
            DispatchEvent::PoolStarted(pool, is_shared) => {
                self.pool = Some(pool);
                self.prompts = 0;
                self.shares.shared_workers = is_shared.then_some(self.settings.workers.1);
            }
            DispatchEvent::Free(worker) => {
                self.prompts = self.prompts.saturating_sub(1);
                self.free.push_back(worker);
            }
            DispatchEvent::Ended(attempt, outcome) => self.end(attempt, outcome),
            DispatchEvent::Leave(done) => {
                self.phase = ShutdownPhase::Finishing(now + self.settings.stop_timeout, done)
            }
        }
    }

    fn assign_granted_jobs(&mut self, shard: ShardId, number: u64, reply: Option<PollReply>) {
        let now = Instant::now();
        let poller = self.pollers.get_mut(&shard).expect("a poller stays while it is polled");
        let Some(PollReply { granted, revoked, stopping, backlog }) = reply else {
            return poller.failed(now, self.partitions.remotes.actors().env().random());
        };
        poller.answered(backlog, now);
        let lease = poller.lease.clone().expect("every poll has one");
        for grant in granted {
            let attempt = AttemptId(grant.id, number);
            let deadline = now + self.settings.timeout;
            let Some(worker) = self.free.pop_front() else {
                poller.reports.push_back(Report {
                    attempt,
                    line: grant.line,
                    outcome: AttemptOutcome::Released,
                });
                continue;
            };
            let (cancel_on_drop, cancelled) = oneshot::channel();
            let heartbeat = self
                .settings
                .task_queue
                .as_ref()
                .map(|_| Arc::new(Heartbeat::new(attempt, self.events.clone())));
            let running = RunningAttempt {
                deadline,
                ends_at: deadline,
                heartbeat: heartbeat.clone(),
                silence: None,
                line: grant.line,
                state: AttemptState::Wanted { _cancel_on_drop: cancel_on_drop },
            };
            self.shares.begin(grant.line);
            poller.running.insert(attempt, running);
            self.deadlines.insert((deadline, attempt));
            let outcome = AttemptOutcome::Released;
            let dispatcher = self.events.clone();
            // If the worker has gone, dropping the assignment releases the job.
            let _ = worker.send(Assignment {
                attempt,
                grant,
                heartbeat,
                lease: lease.clone(),
                cancelled,
                outcome,
                dispatcher,
            });
        }
        for heartbeat in stopping.iter().filter_map(|it| poller.running.get(it)?.heartbeat.as_ref())
        {
            heartbeat.stop();
        }
        if poller.is_settled() {
            poller.lease = None;
        }
        revoked.into_iter().for_each(|attempt| self.stop(attempt, AttemptOutcome::Released));
    }

    /// `None` if it has ended or has been cancelled.
    fn running(&mut self, attempt: AttemptId) -> Option<&mut RunningAttempt> {
        let running = self.pollers.get_mut(&attempt.0.shard())?.running.get_mut(&attempt);
        running.filter(|it| matches!(it.state, AttemptState::Wanted { .. }))
    }

    /// Ends a running attempt whose time is up, and otherwise sets when to look again.
    fn check_deadline(&mut self, attempt: AttemptId, now: Instant) {
        let running = self.running(attempt).expect("it has a deadline");
        let quiet_until =
            running.heartbeat.as_ref().zip(running.silence).map(|(it, span)| it.last_beat() + span);
        let next = quiet_until.map_or(running.ends_at, |time| time.min(running.ends_at));
        let is_silent = next < running.ends_at;
        let is_task = running.heartbeat.is_some();
        let before = std::mem::replace(&mut running.deadline, next);
        self.deadlines.remove(&(before, attempt));
        if next > now {
            self.deadlines.insert((next, attempt));
        } else if is_task {
            self.stop(attempt, AttemptOutcome::TimedOut { is_silent });
        } else {
            let error = format!("the attempt took longer than {:?}", self.settings.timeout);
            self.stop(attempt, AttemptOutcome::Failed { error, is_final: false });
        }
    }

    /// Cancels the attempt. A task's is reported only when its worker has dropped it, which one that
    /// blocks its scheduler delays: its workflow may begin to undo it as soon as it hears.
    fn stop(&mut self, attempt: AttemptId, outcome: AttemptOutcome) {
        let Some(running) = self.running(attempt) else { return };
        if running.heartbeat.is_none() {
            return self.end(attempt, outcome);
        }
        running.state = AttemptState::Stopping(outcome);
        let deadline = running.deadline;
        self.deadlines.remove(&(deadline, attempt));
    }

    /// Only an attempt's first end counts.
    fn end(&mut self, attempt: AttemptId, outcome: AttemptOutcome) {
        let shard = attempt.0.shard();
        let running = self.pollers.get_mut(&shard).and_then(|it| it.running.remove(&attempt));
        let Some(RunningAttempt { deadline, heartbeat, line, state, .. }) = running else { return };
        let outcome = if let AttemptState::Stopping(first) = state { first } else { outcome };
        self.deadlines.remove(&(deadline, attempt));
        self.shares.end(line);

        let has_result = matches!(
            (&outcome, &self.phase),
            (AttemptOutcome::Returned(_), ShutdownPhase::Working)
        );
        self.results += u64::from(has_result);
        let is_wanted = |(other, it): (&ShardId, &Poller)| *other != shard && it.has_backlog();
        let is_shared =
            self.results.is_multiple_of(SHARED_ONE_IN) && self.pollers.iter().any(is_wanted);
        let poller = self.pollers.get_mut(&shard).expect("it had the attempt");
        poller.spare += usize::from(has_result && !is_shared);
        // The next attempt is given the details of the last heartbeat.
        let details = heartbeat.filter(|_| !has_result).and_then(|it| it.take_details());
        poller.beats.extend(details.map(|details| (attempt, details)));
        poller.reports.push_back(Report { attempt, line, outcome });
    }

    /// Does what is due, and says when more will be. With nothing to wait for, that is never.
    fn do_due_work(&mut self, polls: &mut Polls, now: Instant) -> Option<Instant> {
        while let Some(&(_, attempt)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            self.check_deadline(attempt, now);
        }
        let phase_ends = self.advance_shutdown(now);
        let jobs_available = match self.phase {
            ShutdownPhase::Working if self.is_release_checked => {
                self.pollers.values().map(|poller| poller.jobs_available(&self.shares, now)).sum()
            }
            _ => 0,
        };
        self.free.truncate(usize::try_from(jobs_available).unwrap_or(usize::MAX));
        self.begin_polls(polls, now);
        self.prompt_workers(jobs_available - self.free.len() as u64, self.promised(now));
        self.pollers.retain(|_, poller| !poller.is_finished());
        let times = self.pollers.values().filter_map(|poller| poller.wake_at(now));
        times.chain(self.deadlines.first().map(|(at, _)| *at)).chain(phase_ends).min()
    }

    fn promised(&self, now: Instant) -> usize {
        self.pollers.values().map(|poller| poller.promised(now)).sum()
    }

    fn begin_polls(&mut self, polls: &mut Polls, now: Instant) {
        let mut free = self.free.len().saturating_sub(self.promised(now));
        let mut asked: usize = self.pollers.values().map(|poller| poller.asked(now)).sum();
        let is_kept_waiting = self.free.len() * RUNNING_PER_WAITING > self.shares.running();
        let mut pollers: Vec<_> = self.pollers.iter_mut().collect();
        let first = pollers.partition_point(|(shard, _)| **shard < self.next_poller);
        pollers.rotate_left(first);
        for (&shard, poller) in pollers {
            let Some(contents) = poller.begin_poll(free, &self.shares, asked, now) else {
                continue;
            };
            let PollContents { want, spare, limits, beats, reports, held } = contents;
            asked += want + spare;
            let lease = poller.lease.take().filter(|lease| !lease.is_over(now));
            let lease = lease.unwrap_or_else(|| self.leases.begin(shard, &self.settings, now));
            let lease_ms = poller.lease.insert(lease).length.as_millis() as u64;
            if want > 0 {
                free -= want;
                self.next_poller = ShardId(shard.0 + 1);
            }
            self.polls += 1;
            let number = self.polls;
            let queue = self.settings.partition_name().clone();
            let node = self.leases.me.clone();
            let poll = WorkerPoll {
                queue,
                node,
                number,
                reports,
                held,
                want: want + spare,
                limits,
                is_kept_waiting,
                lease_ms,
                beats,
            };
            let partitions = self.partitions.clone();
            let sent =
                async move { partitions.ask(Place::Shard(shard), &QueueRequest::Poll(poll)).await };
            polls.push(sent.map(move |reply| (shard, number, reply.unwrap_or_default())).boxed());
        }
    }

    /// Tops up the pool's mailbox to this node's share of the jobs that no worker waits for. Those
    /// that are `promised` to this node are all its own.
    fn prompt_workers(&mut self, unclaimed: u64, promised: usize) {
        let Some(pool) = self.pool.as_ref().filter(|_| unclaimed > 0) else { return };
        let nodes =
            self.nodes.borrow().able_to_work(self.settings.capability.as_deref()).count().max(1);
        let most = self.settings.workers.1.min(PROMPTS_MAX);
        let own = unclaimed.min(promised.saturating_sub(self.free.len()) as u64);
        let share = (own + (unclaimed - own).div_ceil(nodes as u64)).min(most as u64) as usize;
        while self.prompts < share && pool() {
            self.prompts += 1;
        }
    }

    /// Moves a stopping node on, and says when its present phase ends.
    fn advance_shutdown(&mut self, now: Instant) -> Option<Instant> {
        loop {
            self.phase = match std::mem::replace(&mut self.phase, ShutdownPhase::Left) {
                ShutdownPhase::Finishing(end, done) if now >= end || self.deadlines.is_empty() => {
                    while let Some(&(_, attempt)) = self.deadlines.first() {
                        self.stop(attempt, AttemptOutcome::Released);
                    }
                    ShutdownPhase::Reporting(now + LAST_REPORTS_LIMIT, done)
                }
                ShutdownPhase::Reporting(end, done)
                    if now >= end || self.pollers.values().all(Poller::is_settled) =>
                {
                    let _ = done.send(());
                    ShutdownPhase::Left
                }
                phase => {
                    self.phase = phase;
                    return match self.phase {
                        ShutdownPhase::Finishing(end, _) | ShutdownPhase::Reporting(end, _) => {
                            Some(end)
                        }
                        ShutdownPhase::Working | ShutdownPhase::Left => None,
                    };
                }
            };
        }
    }
}
