//! Activities, as jobs of the shard's own partitions.
//!
//! An open activity has an [`OpenTask`] in its workflow's head and a [`Task`] in its partition. Only
//! [`Engine::end_activity`] gives it a result, and that removes both. So it has one, and the
//! report of any other attempt finds no claim.
//!
//! No activity ends while an attempt has a claim, for its compensation might then overlap it. An end
//! that is decided meanwhile is kept as the task's [`Ending`], and the attempt is revoked.

use bytes::Bytes;

use super::{
    ending::{AttemptEnd, Retry},
    records::{OpenStep, OpenTask},
    runs::missing,
    state::{Engine, Run},
};
use crate::{
    actor::{Failure, Reason},
    codec::{cbor::Record, text::shorten},
    jobs::{
        JobId,
        wire::{AttemptId, AttemptOutcome, PollReply, WorkerNode, WorkerPoll},
    },
    shard::Table,
    workflow::{
        ErrorKind, Event, EventKind, Token, WorkflowError,
        activity::{Ending, Task},
        limits::PENDING_MAX,
        machine::StepOutcome,
        names::ActivityPolicy,
        payload::Payload,
        wire::{ActivityReport, Refusal, Reply, WorkflowMessage, control_sender},
    },
};

/// What the head keeps of an activity's last error, for operators.
const ERROR_BYTES: usize = 200;

/// The wait of a job whose task or workflow this node cannot read.
const UNREADABLE_REST_MS: u64 = 10_000;

/// Claims that are given up in one step, when their node has gone.
const LOST_AT_ONCE: usize = 256;

impl Engine<'_> {
    pub(super) fn schedule(
        &mut self,
        run: &mut Run,
        event: Event,
        queue: &str,
        policy: ActivityPolicy,
    ) {
        let Event { step, name, payload, is_compensation, .. } = event;
        self.registry.warn_if_missing(&name);
        let job = OpenTask {
            name: name.clone(),
            queue: queue.into(),
            is_compensation,
            ..OpenTask::default()
        };
        run.head.steps.insert(step, OpenStep::Activity(job));
        let task = Task {
            workflow: run.key.clone(),
            step,
            name,
            input: payload.expect("an activity has an input"),
            policy,
            attempt: 1,
            details: None,
            secret: self.secret(),
            first_job: None,
            ending: None,
        };
        self.queue_attempt(run, &task, 0, false);
    }

    /// A worker's node reports, and takes jobs: among them those that its reports have led to.
    /// `None` if the poll is ignored.
    pub(super) async fn poll(
        &mut self,
        mut poll: WorkerPoll,
    ) -> Result<Option<PollReply>, Failure> {
        let partition = self.task_queues.get(&poll.queue);
        let Some(ended) = partition.and_then(|it| it.begin_poll(&mut poll)) else {
            return Ok(None);
        };
        let mut stopping = Vec::new();
        for (claim, details) in std::mem::take(&mut poll.beats) {
            if self.note_heartbeat(&poll.queue, &poll.node, claim, details)? {
                stopping.push(claim);
            }
            self.submit_if_large().await?;
        }
        for (claim, outcome) in ended {
            self.claim_ended(&poll.queue, &poll.node, claim, Ok(outcome))?;
            self.submit_if_large().await?;
        }
        self.run_code().await?;
        Ok(Some(PollReply { stopping, ..self.task_queues.finish_poll(self.transaction, poll)? }))
    }

    /// Retries the attempts whose nodes have stopped, or have not renewed their lease.
    pub(super) async fn retry_lost_attempts(&mut self) -> Result<(), Failure> {
        for _ in 0..LOST_AT_ONCE {
            let Some(lost) = self.task_queues.next_lost() else { break };
            self.claim_ended(&lost.queue, &lost.node, lost.attempt, Err(lost.cause))?;
            self.submit_if_large().await?;
        }
        Ok(())
    }

    /// `report` is what the node has said, or else how it was lost.
    fn claim_ended(
        &mut self,
        queue: &str,
        node: &WorkerNode,
        attempt: AttemptId,
        report: Result<AttemptOutcome, String>,
    ) -> Result<(), Failure> {
        let id = attempt.0;
        let partition = self.task_queues.get(queue);
        let Some(claim) = partition.and_then(|it| it.remove_claim(self.transaction, node, attempt))
        else {
            return Ok(());
        };
        let found = self.task(queue, id).and_then(|task| match task {
            Some(task) => Ok(self.check_out_owner(&task, id)?.map(|run| (task, run))),
            None => Ok(None),
        });
        let now = self.latest_now();
        let partition = self.task_queues.get(queue).expect("it had the claim");
        let (mut task, mut run) = match found {
            Ok(Some(found)) => found,
            Ok(None) => return partition.withdraw(self.transaction, id),
            // It must hold up no other workflow's result.
            Err(_) => {
                partition.requeue(self.transaction, id, "", UNREADABLE_REST_MS, false);
                // What was revoked must not run again when it comes up.
                if claim.is_revoked
                    && let Ok(Some(mut task)) = self.task(queue, id)
                {
                    task.ending.get_or_insert(Ending::Outcome(Err(WorkflowError::cancelled())));
                    let partition = self.task_queues.get(queue).expect("it had the claim");
                    partition.store(self.transaction, id, task.to_record(), false);
                }
                return Ok(());
            }
        };
        let job = run.head.job(task.step).expect("it is open");
        match (task.ending.take(), report) {
            (Some(ending), _) => self.apply_ending(&mut run, task, ending)?,
            _ if claim.is_revoked => self.end_attempt(&mut run, task, AttemptEnd::Released)?,
            (_, Ok(AttemptOutcome::Unreadable(cause))) if !job.is_stopping => {
                partition.set_aside(self.transaction, claim, &cause);
                job.error = Some(shorten(cause, ERROR_BYTES));
                job.start_by = job.start_by.or(task.policy.schedule_to_start.map(|it| now + it));
                run.is_changed = true;
            }
            (_, Ok(outcome)) => {
                let end = AttemptEnd::reported(outcome, &task);
                self.end_attempt(&mut run, task, end)?;
            }
            (_, Err(cause)) => {
                let end = AttemptEnd::Failed(WorkflowError::new(cause), Retry::AtOnce);
                self.end_attempt(&mut run, task, end)?;
            }
        }
        self.advance(&mut run)?;
        self.check_in(run);
        Ok(())
    }

    /// Applies `ending` at once if no node has an attempt, and otherwise when that has stopped.
    fn end_when_stopped(
        &mut self,
        run: &mut Run,
        mut task: Task,
        ending: Ending,
    ) -> Result<(), Failure> {
        let (queue, id) = self.task_of(run, task.step)?;
        let partition = self.task_queues.get(&queue).expect("it has the task");
        if !partition.revoke(self.transaction, id) {
            task.ending = None;
            return self.apply_ending(run, task, ending);
        }
        if !is_retried(&ending) {
            clear_deadlines(run, task.step);
        }
        task.ending = Some(ending);
        partition.store(self.transaction, id, task.to_record(), false);
        Ok(())
    }

    fn apply_ending(&mut self, run: &mut Run, task: Task, ending: Ending) -> Result<(), Failure> {
        match ending {
            Ending::Outcome(outcome) => self.end_activity(run, task, outcome),
            Ending::Failure { error, is_final } => {
                self.end_attempt(run, task, AttemptEnd::failed(error, is_final))
            }
        }
    }

    /// The workflow that waits for this job. A leader that lacks a task queue leaves the tasks of a
    /// terminated workflow in it, and another workflow may have that id by now.
    fn check_out_owner(&mut self, task: &Task, id: JobId) -> Result<Option<Box<Run>>, Failure> {
        let Some(mut run) = self.check_out(&task.workflow)? else { return Ok(None) };
        if self.task_of(&mut run, task.step).is_ok_and(|(_, own)| own == id) {
            return Ok(Some(run));
        }
        self.check_in(run);
        Ok(None)
    }

    /// Returns whether the attempt should stop.
    fn note_heartbeat(
        &mut self,
        queue: &str,
        node: &WorkerNode,
        claim: AttemptId,
        details: Bytes,
    ) -> Result<bool, Failure> {
        let holds = self.task_queues.get(queue).is_some_and(|it| it.holds(node, claim));
        let Some(Ok(Some(mut task))) = holds.then(|| self.task(queue, claim.0)) else {
            return Ok(false);
        };
        self.store_details(queue, claim.0, &mut task, Payload(details));
        let Ok(owner) = self.check_out_owner(&task, claim.0) else { return Ok(false) };
        let Some(mut run) = owner else { return Ok(true) };
        let is_stopping = run.head.job(task.step).is_some_and(|job| job.is_stopping);
        self.check_in(run);
        Ok(is_stopping)
    }

    /// What an outside system says of the activity that has `token`.
    pub(super) fn handle_report(
        &mut self,
        token: Token,
        report: ActivityReport,
    ) -> Result<Result<Reply, Refusal>, Failure> {
        let registry = self.registry.clone();
        let mut tasks = registry.queue_names.iter().filter_map(|&queue| {
            self.task(queue, token.job).map(|found| found.map(|task| (queue, task))).transpose()
        });
        // The time of this comparison does not tell how much of a guess was right.
        let is_right = |(_, task): &(&str, Task)| {
            (task.secret[0] ^ token.secret[0]) | (task.secret[1] ^ token.secret[1]) == 0
        };
        let Some((queue, mut task)) = tasks.next().transpose()?.filter(is_right) else {
            return Ok(Err(Refusal::NoActivity));
        };
        if let (ActivityReport::Completed(result), Some(activity)) =
            (&report, registry.activities.get(&*task.name))
            && let Err(why) = (activity.check_result)(result)
        {
            return Ok(Err(Refusal::Invalid(format!("cannot read the result: {why}"))));
        }
        let id = token.job;
        let now = self.latest_now();
        let found = self.check_out_owner(&task, id)?;
        let partition = self.task_queues.get(queue).expect("it has the task");
        let Some(mut run) = found else {
            partition.withdraw(self.transaction, id)?;
            return Ok(Err(Refusal::NoActivity));
        };
        let claim = partition.claim_of(id);
        let is_claimed = claim.is_some();
        if claim.is_some_and(|it| it.is_revoked) && !task.ending.as_ref().is_some_and(is_retried) {
            self.check_in(run);
            return Ok(Err(Refusal::NoActivity));
        }
        let job = run.head.job(task.step).expect("it is open");
        let is_outside = job.outside_until.is_some();
        let is_stopping = job.is_stopping;
        match report {
            ActivityReport::Completed(result) => {
                self.end_when_stopped(&mut run, task, Ending::Outcome(Ok(result)))?
            }
            ActivityReport::Failed { error, is_final } => {
                // Otherwise the attempt that it speaks of has failed already.
                if is_claimed || is_outside || is_final {
                    self.end_when_stopped(&mut run, task, Ending::Failure { error, is_final })?;
                }
            }
            ActivityReport::Alive(details) => {
                job.beat_by = task.policy.heartbeat.filter(|_| is_outside).map(|it| now + it);
                run.is_changed = true;
                self.store_details(queue, id, &mut task, details);
            }
        }
        self.advance(&mut run)?;
        self.check_in(run);
        Ok(Ok(Reply::Flag(is_stopping)))
    }

    /// No attempt begins after this. One that may be running is waited for.
    pub(super) fn stop_activity(&mut self, run: &mut Run, step: u64) -> Result<(), Failure> {
        let (queue, id) = self.task_of(run, step)?;
        let job = run.head.job(step).expect("it is open");
        job.is_stopping = true;
        if job.outside_until.is_some() || self.task_queues.is_claimed(&queue, id) {
            return Ok(());
        }
        let task = self.open_task(run, step)?;
        self.end_activity(run, task, Err(WorkflowError::cancelled()))
    }

    /// Acts on an activity's deadline that has passed. While a worker has an attempt, its own node
    /// keeps that attempt's time.
    pub(super) fn time_out(&mut self, run: &mut Run, step: u64, now: u64) -> Result<(), Failure> {
        let (queue, id) = self.task_of(run, step)?;
        let task = self.open_task(run, step)?;
        let job = run.head.job(step).expect("it is open");
        let has_passed = |time: Option<u64>| time.is_some_and(|time| time <= now);
        let last = job.error.as_ref().map(|it| format!("; its last error was: {it}"));
        let name = &task.name;
        let last = last.unwrap_or_default();
        let error = if has_passed(job.close_by) {
            let cause = format!("activity {name:?} did not end in time{last}");
            WorkflowError::of(ErrorKind::ScheduleToClose, cause)
        } else if job.outside_until.is_some() {
            let end = AttemptEnd::timed_out(&task, !has_passed(job.outside_until));
            return self.end_attempt(run, task, end);
        } else if self.task_queues.is_claimed(&queue, id) {
            job.start_by = None;
            run.is_changed = true;
            return Ok(());
        } else {
            let cause =
                format!("no worker of task queue {queue:?} took activity {name:?} in time{last}");
            WorkflowError::of(ErrorKind::ScheduleToStart, cause)
        };
        self.end_when_stopped(run, task, Ending::Outcome(Err(error)))
    }

    /// Gives as many failed compensations all their attempts again as one entry has room for.
    pub(super) fn retry_compensations(&mut self, run: &mut Run) -> Result<usize, Failure> {
        let mut count = 0;
        for step in run.head.failed_steps() {
            let key = run.head.failed_key(step);
            let first_job = self.task_of(run, step)?.1;
            let job = run.head.job(step).expect("it is open");
            if self.transaction.is_large() || self.task_queues.get(&job.queue).is_none() {
                continue;
            }
            let task: Option<Task> = self.transaction.get(Table::Events, &key)?;
            let mut task = task.ok_or_else(|| missing(&run.key, "a compensation"))?;
            self.transaction.delete(Table::Events, key);
            // Under a new id, since the old one may still have a place in the partition's line.
            job.has_failed = false;
            job.round += 1;
            task.attempt = 1;
            task.first_job.get_or_insert(first_job);
            self.queue_attempt(run, &task, 0, false);
            count += 1;
        }
        Ok(count)
    }

    pub(super) fn dismiss_compensation(&mut self, run: &mut Run, step: u64) {
        self.transaction.delete(Table::Events, run.head.failed_key(step));
        run.head.steps.remove(&step);
        run.is_changed = true;
    }

    /// Gives up an activity whose run has ended. Returns whether its step must stay, as it does until
    /// a running attempt has stopped.
    pub(super) fn abandon_activity(&mut self, run: &mut Run, step: u64) -> Result<bool, Failure> {
        let (queue, id) = self.task_of(run, step)?;
        let Some(partition) = self.task_queues.get(&queue) else { return Ok(false) };
        if !partition.revoke(self.transaction, id) {
            return partition.withdraw(self.transaction, id).map(|()| false);
        }
        clear_deadlines(run, step);
        run.head.job(step).expect("it is open").is_stopping = true;
        Ok(true)
    }

    /// Ends the step of a child or a call, which may have outlasted its workflow.
    pub(super) fn end_step(
        &mut self,
        run: &mut Run,
        step: u64,
        event: Event,
    ) -> Result<(), Failure> {
        run.head.steps.remove(&step);
        if run.head.end.is_some() {
            run.is_changed = true;
            self.tell_parent(run);
            return Ok(());
        }
        self.queue_event_last(run, event);
        self.advance(run)
    }

    /// Sends a child's outcome once all its steps have stopped, since the parent may undo them.
    pub(super) fn tell_parent(&mut self, run: &Run) {
        let is_for_operator = |it: &OpenStep| matches!(it, OpenStep::Activity(job) if job.has_failed || job.round > 0);
        if let (Some(parent), Some(end)) = (&run.head.parent, &run.head.end)
            && run.head.steps.values().all(is_for_operator)
        {
            let ended = WorkflowMessage::ChildEnded(parent.clone(), end.outcome.clone());
            self.transaction.send(&control_sender(run.key.clone()), ended.to(&parent.key));
        }
    }

    /// The attempt has no claim any more.
    fn end_attempt(
        &mut self,
        run: &mut Run,
        mut task: Task,
        end: AttemptEnd,
    ) -> Result<(), Failure> {
        let now = self.latest_now();
        let random = self.random();
        let (queue, id) = self.task_of(run, task.step)?;
        let job = run.head.job(task.step).expect("it is open");
        if let (AttemptEnd::Failed(..), Some(partition)) = (&end, self.task_queues.get(&queue)) {
            partition.count_failure();
        }
        let (error, retry) = match end {
            AttemptEnd::Result(result) => return self.end_activity(run, task, Ok(result)),
            AttemptEnd::Failed(error, Retry::Never) => {
                return self.end_activity(run, task, Err(error));
            }
            AttemptEnd::Deferred => {
                job.outside_until = Some(now + task.policy.attempt_limit());
                job.start_by = None;
                job.beat_by = task.policy.heartbeat.map(|it| now + it);
                run.is_changed = true;
                return Ok(());
            }
            _ if job.is_stopping => {
                return self.end_activity(run, task, Err(WorkflowError::cancelled()));
            }
            AttemptEnd::Released => {
                job.start_by = task.policy.schedule_to_start.map(|it| now + it);
                run.is_changed |= job.start_by.is_some();
                let partition = self.task_queues.get(&queue).expect("it has the task");
                partition.requeue(self.transaction, id, &task.name, 0, true);
                return Ok(());
            }
            AttemptEnd::Failed(error, retry) => (error, retry),
        };
        let Some(delay) = task.policy.retry_after(task.attempt, random) else {
            return self.end_activity(run, task, Err(error));
        };
        job.error = Some(shorten(error.message().into(), ERROR_BYTES));
        task.attempt = task.attempt.saturating_add(1);
        let is_urgent = retry == Retry::AtOnce;
        self.queue_attempt(run, &task, if is_urgent { 0 } else { delay }, is_urgent);
        Ok(())
    }

    fn queue_attempt(&mut self, run: &mut Run, task: &Task, delay: u64, is_urgent: bool) {
        let now = self.latest_now();
        let shard = self.transaction.lease().shard();
        let round = run.head.job(task.step).expect("it is open").round;
        let id = run.head.job_id(shard, task.step, round);
        let job = run.head.job(task.step).expect("it is open");
        job.attempt = task.attempt;
        job.outside_until = None;
        job.beat_by = None;
        job.start_by = task.policy.schedule_to_start.map(|limit| now + delay + limit);
        job.close_by = job.close_by.or(task.policy.schedule_to_close.map(|limit| now + limit));
        let partition = self.task_queues.get(&job.queue).expect("its queue was checked");
        partition.store(self.transaction, id, task.to_record(), task.attempt == 1);
        partition.requeue(self.transaction, id, &task.name, delay, is_urgent);
        run.is_changed = true;
    }

    fn end_activity(
        &mut self,
        run: &mut Run,
        task: Task,
        outcome: StepOutcome,
    ) -> Result<(), Failure> {
        let (queue, id) = self.task_of(run, task.step)?;
        if let Some(partition) = self.task_queues.get(&queue) {
            partition.withdraw(self.transaction, id)?;
        }
        let Some(OpenStep::Activity(job)) = run.head.steps.remove(&task.step) else {
            unreachable!("it was open");
        };
        let OpenTask { name, queue, round, is_compensation, .. } = job;
        if run.head.end.is_some() && round == 0 {
            run.is_changed = true;
            self.tell_parent(run);
            return Ok(());
        }
        let kinds = [EventKind::ActivityCompleted, EventKind::ActivityFailed];
        let event = Event::ended(kinds, task.step, &name, outcome);
        let event = Event { attempts: task.attempt, is_compensation, is_retry: round > 0, ..event };
        if let Some(error) = event.error.as_ref().filter(|_| is_compensation) {
            let workflow = &run.key;
            let cause = error.message();
            tracing::error!(
                ?workflow,
                name,
                ?cause,
                "a compensation has failed, and waits for an operator"
            );
            // They are in the head, so the oldest is left to the log and the history.
            if let failed = run.head.failed_steps()
                && failed.len() >= PENDING_MAX
            {
                self.dismiss_compensation(run, failed[0]);
            }
            let attempt = task.attempt;
            let error = Some(shorten(cause.into(), ERROR_BYTES));
            let job = OpenTask {
                name,
                queue,
                round,
                attempt,
                error,
                is_compensation,
                ..OpenTask::default()
            };
            run.head
                .steps
                .insert(task.step, OpenStep::Activity(OpenTask { has_failed: true, ..job }));
            self.transaction.put(Table::Events, run.head.failed_key(task.step), &task);
        }
        match event.is_retry {
            true => self.record(run, [&Event { time: self.now(), ..event }]),
            false => self.queue_event_last(run, event),
        }
        Ok(())
    }

    /// The task queue and the job of an open activity.
    fn task_of(&self, run: &mut Run, step: u64) -> Result<(String, JobId), Failure> {
        let job = run.head.job(step).ok_or_else(|| missing(&run.key, "an activity's step"))?;
        let queue = job.queue.clone();
        let round = job.round;
        Ok((queue, run.head.job_id(self.transaction.lease().shard(), step, round)))
    }

    fn open_task(&mut self, run: &mut Run, step: u64) -> Result<Task, Failure> {
        let (queue, id) = self.task_of(run, step)?;
        self.task(&queue, id)?
            .ok_or_else(|| missing(&run.key, &format!("a task on queue {queue:?}")))
    }

    fn task(&mut self, queue: &str, id: JobId) -> Result<Option<Task>, Failure> {
        let Some(partition) = self.task_queues.get(queue) else { return Ok(None) };
        let unreadable = |why| Failure::NotDelivered(Reason::Unreadable(format!("a task: {why}")));
        let body = partition.stored(self.transaction, id)?;
        body.map(|body| Task::from_record(&body).map_err(unreadable)).transpose()
    }

    fn store_details(&mut self, queue: &str, id: JobId, task: &mut Task, details: Payload) {
        if task.details.as_ref() != Some(&details) {
            task.details = Some(details);
            let partition = self.task_queues.get(queue).expect("it has the task");
            partition.store(self.transaction, id, task.to_record(), false);
        }
    }

    fn secret(&self) -> [u64; 2] {
        let mut halves = [[0; 8]; 2];
        let filled = self.transaction.shard().env().fill_key(halves.as_flattened_mut());
        filled.expect("the system has randomness");
        halves.map(u64::from_ne_bytes)
    }
}

impl Run {
    /// Whether a child or a call that the run has given up must be waited for. The bound is for
    /// code that leaves children behind in run after run, which never end.
    pub(super) fn holds_up_parent(&self, step: u64) -> bool {
        let has_effects = match self.head.steps.get(&step) {
            Some(OpenStep::Child { .. }) => true,
            Some(OpenStep::Call(call)) => !call.needs_replay,
            _ => false,
        };
        has_effects && self.head.parent.is_some() && self.head.steps.len() <= 2 * PENDING_MAX
    }
}

fn is_retried(ending: &Ending) -> bool {
    matches!(ending, Ending::Failure { is_final: false, .. })
}

/// For an activity that only waits for its attempt to stop.
fn clear_deadlines(run: &mut Run, step: u64) {
    let job = run.head.job(step).expect("it is open");
    job.start_by = None;
    job.close_by = None;
    run.is_changed = true;
}
