//! Has the code of a shard's workflows run on [its threads](crate::workflow::threads).
//!
//! A step marks the workflows that have news as *due*. [`Engine::run_code`] then gives each a job,
//! and waits briefly, so that the commands join the step's own entry. A job that is not ready by
//! then is *late*: the shard goes on, and a later entry has its commands. A workflow has one job at
//! a time, and until that has ended its event stays in its line, and its head has a time to resume.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::state::{Engine, Run};
use crate::{
    actor::{Backoff, Failure},
    runtime::DeferredReply,
    workflow::{
        BlockCause, Blockage,
        limits::split_key,
        payload::Payload,
        threads::{
            CodeOwner, CodeThreads, Effect, JobOutcome, PendingJob, Replay, SHARED_PATIENCE, Work,
        },
        wire::{Refusal, Reply},
    },
};

/// Events that one workflow is given before the shard's others get a turn.
const TURNS_MAX: usize = 256;

/// No further history is read for a batch of jobs that has this many bytes of them.
const BATCH_BYTES: usize = 4 * 1024 * 1024;

/// How long a workflow rests when it finds no room on a thread, or at a target. Each look writes
/// its head.
const ROOM_RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

/// A workflow whose job took this long gets no further one in the same step.
const LONG_JOB: Duration = Duration::from_millis(2);

/// When a new leader would take up a workflow that is due, or whose job is late.
const LATE_REST_MS: u64 = 2000;

/// Code that has run for this long is reported. The longest history replays in a fraction of it.
const BLOCKING_AFTER: Duration = Duration::from_secs(2);

/// Late jobs are looked at after a quarter of the youngest one's age, within these bounds.
const CHECK_MIN: Duration = Duration::from_millis(1);
const CHECK_MAX: Duration = Duration::from_millis(50);

pub(super) struct Turns {
    pub(super) threads: Arc<CodeThreads>,
    /// Their heads may have changes that are not in the transaction yet.
    pub(super) due: BTreeMap<Arc<str>, Box<Run>>,
    late: BTreeMap<Arc<str>, LateJob>,
    /// Of the late jobs.
    pub(super) next_check: Option<Instant>,
}

struct LateJob {
    job: PendingJob,
    since: Instant,
    is_query: bool,
    /// Of a query, from the end of its step on.
    caller: Option<DeferredReply>,
    is_reported: bool,
}

impl Turns {
    pub(super) fn new(threads: Arc<CodeThreads>) -> Self {
        Self { threads, due: BTreeMap::new(), late: BTreeMap::new(), next_check: None }
    }

    pub(super) fn clear(&mut self) {
        self.due.clear();
        self.late.clear();
    }

    pub(super) fn is_late(&self, key: &str) -> bool {
        self.late.contains_key(key)
    }

    /// Whether this step has left a query late, so that its call is answered when that ends.
    pub(super) fn wants_caller(&self, key: &str) -> bool {
        self.late.get(key).is_some_and(|it| it.is_query && it.caller.is_none())
    }

    pub(super) fn keep_caller(&mut self, key: &str, call: DeferredReply) {
        if let Some(late) = self.late.get_mut(key) {
            late.caller = Some(call);
        }
    }

    /// For a workflow that has ended.
    pub(super) fn forget(&mut self, key: &str) {
        self.late.remove(key);
    }
}

impl Engine<'_> {
    /// Runs the code of all workflows that are due. It submits only between two workflows, so a
    /// step that concerns one stays one entry.
    pub(super) async fn run_code(&mut self) -> Result<(), Failure> {
        let began = Instant::now();
        for round in 0.. {
            if self.turns.due.is_empty() {
                break;
            }
            let is_long = || self.transaction.is_large() || began.elapsed() >= SHARED_PATIENCE;
            let must_give_way = round >= TURNS_MAX || (round > 0 && is_long());
            let mut jobs = Vec::new();
            let mut bytes = 0;
            for (key, mut run) in std::mem::take(&mut self.turns.due) {
                if bytes < BATCH_BYTES {
                    let took = run.machine.as_ref().map_or(Duration::ZERO, |it| it.last_job);
                    let must_give_way = must_give_way || (round > 0 && took >= LONG_JOB);
                    let begun = self.begin_turn(&mut run, must_give_way, &mut bytes);
                    let job = begun.map_err(|why| self.block(&mut run, why)).ok().flatten();
                    run.is_due = job.is_some();
                    jobs.extend(job.map(|job| (key, job)));
                }
                self.check_in(run);
            }
            jobs.iter().for_each(|(_, job)| job.wake());
            // The last first, so that this is woken once.
            for (_, job) in jobs.iter_mut().rev() {
                job.wait(began).await;
            }
            for (at, (key, job)) in jobs.into_iter().enumerate() {
                if at > 0 {
                    self.submit_if_large().await?;
                }
                self.with_run(&key, |this, run| this.end_job(run, job, false).map(drop))?;
            }
        }
        Ok(())
    }

    /// Has a workflow that is not due answer a query, or merely be loaded. `None` if the job is
    /// late or has not begun.
    pub(super) async fn consult(
        &mut self,
        run: &mut Run,
        query: Option<(String, Payload)>,
    ) -> Result<Option<Result<Payload, Refusal>>, Failure> {
        if self.turns.is_late(&run.key) {
            return Ok(None);
        }
        run.machine.take_if(|it| !self.turns.threads.may_stay(it));
        let is_query = query.is_some();
        let work = query.map_or(Work::Load, |(name, argument)| Work::Query(name, argument));
        let mut job = match self.begin_job(run, work, &mut 0) {
            Ok(Some(job)) => job,
            Ok(None) => return Ok(None),
            Err(blockage) => {
                self.block(run, blockage.clone());
                return Ok(Some(Err(Refusal::Blocked(Box::new(blockage)))));
            }
        };
        job.wake();
        job.wait(Instant::now()).await;
        self.end_job(run, job, is_query)
    }

    /// Ends the late jobs that are ready, and reports code that blocks.
    pub(super) async fn check_late_jobs(&mut self, now: Instant) -> Result<(), Failure> {
        if self.turns.next_check.take_if(|at| *at <= now).is_none() {
            return Ok(());
        }
        // In case this fails.
        self.turns.next_check = Some(now + CHECK_MAX);
        let mut youngest = None;
        for key in self.turns.late.keys().cloned().collect::<Vec<_>>() {
            let late = self.turns.late.get_mut(&key).expect("only this loop removes it");
            if !late.job.is_ready() {
                self.turns.threads.inspect(&late.job);
            }
            if late.job.is_ready() {
                let LateJob { job, caller, .. } =
                    self.turns.late.remove(&key).expect("it is there");
                let answer = self.with_run(&key, |this, run| this.end_job(run, job, false))?;
                if let Some(call) = caller {
                    self.transaction.reply_after_commit(call, &query_reply(answer.flatten()));
                }
            } else {
                youngest = youngest.max(Some(late.since));
                let is_blocking = late.job.running_for().is_some_and(|it| it >= BLOCKING_AFTER);
                if is_blocking && !std::mem::replace(&mut late.is_reported, true) {
                    self.with_run(&key, |this, run| {
                        this.report_blocking(run);
                        Ok(())
                    })?;
                }
            }
            self.submit_if_large().await?;
        }
        let wait = |since| (now.saturating_duration_since(since) / 4).clamp(CHECK_MIN, CHECK_MAX);
        self.turns.next_check = youngest.map(|since| now + wait(since));
        Ok(())
    }

    /// Writes the heads of the workflows that are due, before the transaction is submitted. Should
    /// the lease end after that, the next leader resumes them.
    pub(super) fn save_due_runs(&mut self) {
        let mut due = std::mem::take(&mut self.turns.due);
        for run in due.values_mut() {
            if run.head.resume_at.is_none() {
                self.rest(run, LATE_REST_MS);
            }
            self.save_if_changed(run);
        }
        self.turns.due = due;
    }

    pub(super) fn rest(&self, run: &mut Run, millis: u64) {
        if run.head.end.is_none() {
            run.head.resume_at = Some(self.now() + millis);
            run.is_changed = true;
        }
    }

    fn wait_for_room(&self, run: &mut Run) {
        self.rest(run, ROOM_RETRIES.delay(run.head.rests, self.random()).as_millis() as u64);
        run.head.rests = run.head.rests.saturating_add(1);
    }

    /// `bytes` counts the histories that are read.
    fn begin_turn(
        &mut self,
        run: &mut Run,
        must_give_way: bool,
        bytes: &mut usize,
    ) -> Result<Option<PendingJob>, Blockage> {
        run.is_changed |= run.head.resume_at.take().is_some();
        if run.head.end.is_some() {
            return Ok(None);
        } else if self.turns.is_late(&run.key) {
            self.rest(run, LATE_REST_MS);
        } else if self.is_held_back(run) {
            self.wait_for_room(run);
        } else if must_give_way {
            // The time 0 has come by every node's clock.
            run.head.resume_at = Some(0);
            run.is_changed = true;
        } else {
            run.is_changed |= run.head.held_back_by.take().is_some();
            let work = self.next_event(run).map_err(unreadable)?.map_or(Work::Load, Work::Deliver);
            run.machine.take_if(|it| !self.turns.threads.may_stay(it));
            return self.begin_job(run, work, bytes);
        }
        Ok(None)
    }

    /// `None` if there is no room on any thread. The workflow then rests.
    fn begin_job(
        &mut self,
        run: &mut Run,
        work: Work,
        bytes: &mut usize,
    ) -> Result<Option<PendingJob>, Blockage> {
        if let Some(machine) = run.machine.take() {
            return Ok(Some(self.turns.threads.submit(machine, None, work)));
        }
        let shard = self.transaction.shard();
        let kind = split_key(&run.key).0;
        let spec = self.registry.find(kind).ok_or_else(|| {
            let cause = format!("node {} has no workflow type {kind:?}", shard.remotes.node());
            Blockage::new(BlockCause::MissingCode, 0, cause)
        })?;
        let owner = CodeOwner { kind: spec.name, birth: run.head.birth };
        let Some(machine) = self.turns.threads.place(owner, shard.lease.shard()) else {
            let running = self.turns.threads.running_for(owner);
            if running.is_some_and(|it| it >= BLOCKING_AFTER) && run.head.blocked.is_none() {
                self.report_blocking(run);
            }
            self.wait_for_room(run);
            return Ok(None);
        };
        let replay = Replay {
            code: spec.code.clone(),
            remotes: shard.remotes.clone(),
            releases: shard.releases.clone(),
            pages: self.pages(run).map_err(unreadable)?,
            events: run.head.events,
        };
        *bytes += replay.bytes();
        Ok(Some(self.turns.threads.submit(machine, Some(replay), work)))
    }

    /// Acts on the job's outcome, and returns a query's answer. One that is not ready becomes late.
    fn end_job(
        &mut self,
        run: &mut Run,
        mut job: PendingJob,
        is_query: bool,
    ) -> Result<Option<Result<Payload, Refusal>>, Failure> {
        run.is_due = false;
        run.is_changed |= std::mem::take(&mut run.head.rests) > 0;
        if !job.is_ready() {
            let since = Instant::now();
            let late = LateJob { job, since, is_query, caller: None, is_reported: false };
            self.turns.late.insert(run.key.clone(), late);
            self.turns.next_check = Some(since + CHECK_MIN);
            self.rest(run, LATE_REST_MS);
            return Ok(None);
        }
        run.is_changed |= run.head.resume_at.take().is_some();
        let mut answer = None;
        match self.turns.threads.finish(job) {
            JobOutcome::Lost => {}
            JobOutcome::Blocked(blockage) => {
                self.block(run, blockage.clone());
                answer = Some(Err(Refusal::Blocked(Box::new(blockage))));
            }
            JobOutcome::Done(machine, effect) => {
                run.is_changed |= run.head.blocked.take().is_some();
                run.machine = Some(machine);
                run.used = Instant::now();
                match effect {
                    Effect::None => {}
                    Effect::Answer(given) => answer = Some(given),
                    Effect::Skipped(event) => self.take_event(run, &event),
                    Effect::Turn { event, commands, unread } => {
                        self.end_turn(run, event, commands, unread)?;
                    }
                }
                self.withdraw_stopping_calls(run);
            }
        }
        if run.head.resume_at.is_none() {
            self.advance(run)?;
        }
        Ok(answer)
    }

    fn report_blocking(&mut self, run: &mut Run) {
        let step = run.head.steps.last_key_value().map_or(0, |(step, _)| *step);
        let detail = format!("the code has run for {BLOCKING_AFTER:?} without waiting for a step");
        self.block(run, Blockage::new(BlockCause::Blocking, step, detail));
        // As if another instance had found it, since it goes on by itself.
        if let Some((_, instance)) = &mut run.head.blocked {
            *instance = !self.instance;
        }
    }
}

/// Without an answer, the client asks again.
pub(super) fn query_reply(answer: Option<Result<Payload, Refusal>>) -> Result<Reply, Refusal> {
    answer.map_or(Ok(Reply::Done), |answer| answer.map(Reply::Answer))
}

fn unreadable(failure: Failure) -> Blockage {
    Blockage::unreadable_history(failure.into_reason())
}
