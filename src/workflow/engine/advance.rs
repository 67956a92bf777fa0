//! Finds the workflows whose code has news, and carries out its commands.
//!
//! An event leaves its line, enters the history, and has its commands carried out in one transaction. If
//! the code fails on it, it stays in its line, and nothing of that turn remains.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    records::{End, Head, OpenStep},
    state::{Engine, Run},
};
use crate::{
    actor::Failure,
    collections,
    runtime::{DurableMessage, OwnerId, Pressure, Timeline},
    workflow::{
        BlockCause, Blockage, Event, EventKind, Status, WorkflowError,
        limits::split_key,
        machine::{Command, CommandDetail, StepOutcome},
        names::to_millis,
        payload::Payload,
        spec::RETENTION,
        wire::{Refusal, StepId, WorkflowMessage, control_sender, owner},
    },
};

/// A workflow's end is told at once to its waiters, up to this many bytes in all. The others learn
/// of it as their waits run out.
const REPLIES_BYTES_MAX: usize = 4 * 1024 * 1024;

/// How often a workflow that has ended looks for the task queue of a compensation that is overdue.
const STRANDED_REST_MS: u64 = 60_000;

impl Engine<'_> {
    /// Has the code [run](Self::run_code) before this step ends, if there is news for it.
    pub(super) fn advance(&mut self, run: &mut Run) -> Result<(), Failure> {
        run.is_changed |= run.head.resume_at.take().is_some();
        let is_stranded = self.block_if_stranded(run);
        let has_work = match &run.head.blocked {
            Some((_, instance)) => *instance != self.instance,
            None => {
                run.head.lines.keys().any(|it| run.may_take_from(it)) || run.head.needs_replay()
            }
        };
        run.is_due = has_work && !is_stranded && run.head.end.is_none();
        Ok(())
    }

    /// A cancellation lets it go on, since then it can send only to clean up.
    pub(super) fn is_held_back(&self, run: &Run) -> bool {
        let Head { held_back_by, is_cancel_requested, end, .. } = &run.head;
        let target = held_back_by.as_ref().filter(|_| !is_cancel_requested && end.is_none());
        target.is_some_and(|key| self.is_behind(run, &owner(key.clone())))
    }

    fn is_behind(&self, run: &Run, target: &OwnerId) -> bool {
        self.transaction.shard().pressure(&owner(run.key.clone()), target) >= Pressure::Refuse
    }

    /// Sends what the code has asked to, and returns whether its target is behind. It is sent even
    /// so, or no timeout of the same turn would begin.
    pub(super) fn send(&mut self, run: &Run, message: DurableMessage) -> bool {
        let is_behind = self.is_behind(run, &message.target());
        if let Some(kind) = self.kind_of(&run.key) {
            self.intake.note_send(kind, &run.key, is_behind, Instant::now());
        }
        self.transaction.send(&owner(run.key.clone()), message);
        is_behind
    }

    /// Calls and children are waited for, and only so many can be pending. Nothing else would slow
    /// the sender of these.
    fn send_and_go_on(&mut self, run: &mut Run, message: DurableMessage) {
        let target = message.key.clone();
        // It would wait for ever for room that only it can make.
        if self.send(run, message) && target != run.key {
            run.head.held_back_by = Some(target);
        }
    }

    /// The code has been given `event`. `unread` are the signals for its next run.
    pub(super) fn end_turn(
        &mut self,
        run: &mut Run,
        event: Event,
        commands: Vec<Command>,
        unread: Vec<Event>,
    ) -> Result<(), Failure> {
        let warnings = run.machine.as_ref().expect("it has just run").view.warnings.clone();
        let commands = match self.check_queues(commands) {
            Ok(commands) => commands,
            Err(blockage) => {
                self.block(run, blockage);
                return Ok(());
            }
        };
        if self.put_off(run, &commands) {
            return Ok(());
        }
        for warning in warnings.iter().filter(|it| !run.head.warnings.contains(it)) {
            tracing::warn!(workflow = ?run.key, %warning, "a workflow needs attention");
        }
        run.head.warnings.retain(|it| it.outlasts_run() && !warnings.contains(it));
        run.head.warnings.extend(warnings);
        self.take_event(run, &event);
        unread.into_iter().rev().for_each(|signal| self.queue_event_first(run, signal));
        self.record(run, [&event].into_iter().chain(commands.iter().map(|it| &it.event)));
        commands.into_iter().try_for_each(|command| self.carry_out(run, command))
    }

    fn check_queues(&self, commands: Vec<Command>) -> Result<Vec<Command>, Blockage> {
        for Command { event, detail } in &commands {
            if let CommandDetail::Activity { queue, .. } = detail
                && !self.registry.queue_names.contains(queue)
            {
                return Err(self.missing_queue(event.step, queue));
            }
        }
        Ok(commands)
    }

    /// Blocks a workflow with an open activity that this node could neither time out nor cancel.
    /// Returns whether it has one.
    pub(super) fn block_if_stranded(&mut self, run: &mut Run) -> bool {
        let stranded = run.head.jobs().find(|(_, job)| job.is_stranded(self.registry));
        let Some((step, job)) = stranded.filter(|_| run.head.end.is_none()) else { return false };
        if run.head.blocked.as_ref().is_none_or(|(_, instance)| *instance != self.instance) {
            let blockage = self.missing_queue(step, &job.queue);
            self.block(run, blockage);
        }
        true
    }

    fn missing_queue(&self, step: u64, queue: &str) -> Blockage {
        let cause =
            format!("node {} has no task queue {queue:?}", self.transaction.shard().remotes.node());
        Blockage::new(BlockCause::MissingCode, step, cause)
    }

    pub(super) fn block(&mut self, run: &mut Run, blockage: Blockage) {
        run.machine = None;
        if run.head.end.is_none() {
            let cause = blockage.to_string();
            tracing::error!(workflow = ?run.key, ?cause, "a workflow is blocked; nothing is lost");
            self.registry.report_blocked(&run.key, &blockage);
            run.head.blocked = Some((Box::new(blockage), self.instance));
            run.is_changed = true;
        }
    }

    fn carry_out(
        &mut self,
        run: &mut Run,
        Command { event, detail }: Command,
    ) -> Result<(), Failure> {
        if let CommandDetail::Activity { queue, policy } = detail {
            self.schedule(run, event, queue, policy);
            return Ok(());
        }
        let Event { kind, step, name, target, payload, error, millis, .. } = event;
        let value = payload.unwrap_or(Payload(Default::default()));
        match kind {
            EventKind::TimerStarted => {
                // The present millisecond has partly passed.
                run.head.steps.insert(step, OpenStep::Timer(self.latest_now() + millis + 1));
            }
            EventKind::ChildStarted => {
                let key = format!("{name}/{target}");
                let parent = Some(run.step_id(step));
                self.send(run, WorkflowMessage::Start { input: value, parent }.to(&key));
                run.head.steps.insert(step, OpenStep::Child { key, is_stopping: false });
            }
            EventKind::DetachedStarted => {
                let start = WorkflowMessage::Start { input: value, parent: None };
                self.send_and_go_on(run, start.to(&format!("{name}/{target}")));
            }
            EventKind::SignalSent => {
                self.send_and_go_on(run, WorkflowMessage::Signal { name, value }.to(&target));
            }
            EventKind::EntityCalled => self.call(run, step, name, target, value.0),
            EventKind::StepCancelled => self.stop_step(run, step)?,
            EventKind::ContinuedAsNew => self.continue_as_new(run, value)?,
            EventKind::Completed => self.finish(run, Status::Completed, Ok(value))?,
            EventKind::Failed | EventKind::Cancelled => {
                let status =
                    if kind == EventKind::Failed { Status::Failed } else { Status::Cancelled };
                self.finish(run, status, Err(error.unwrap_or_else(WorkflowError::cancelled)))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn stop_step(&mut self, run: &mut Run, step: u64) -> Result<(), Failure> {
        let caller = run.step_id(step);
        match run.head.steps.get_mut(&step) {
            Some(OpenStep::Timer(_)) => drop(run.head.steps.remove(&step)),
            Some(OpenStep::Child { key, is_stopping }) if !*is_stopping => {
                *is_stopping = true;
                self.transaction.send(
                    &control_sender(run.key.clone()),
                    WorkflowMessage::Cancel(caller).to(key),
                );
            }
            Some(OpenStep::Activity(_)) => return self.stop_activity(run, step),
            Some(OpenStep::Call(_) | OpenStep::Entity(_)) => self.withdraw_call(run, step),
            // It has ended, and that waits in the line.
            _ => {}
        }
        Ok(())
    }

    /// Gives up all steps but the compensations that are an operator's. One that may still have an
    /// effect stays until it has stopped.
    fn close_steps(&mut self, run: &mut Run) -> Result<(), Failure> {
        for step in run.head.steps.keys().copied().collect::<Vec<_>>() {
            match run.head.job(step) {
                Some(job) if job.has_failed || job.round > 0 => continue,
                Some(_) => {
                    if self.abandon_activity(run, step)? {
                        continue;
                    }
                }
                None => {
                    self.stop_step(run, step)?;
                    if run.holds_up_parent(step) {
                        continue;
                    }
                }
            }
            run.head.steps.remove(&step);
        }
        Ok(())
    }

    fn continue_as_new(&mut self, run: &mut Run, input: Payload) -> Result<(), Failure> {
        let next_step = run.machine.take().expect("it has just given the command").view.next_step;
        self.close_steps(run)?;
        if run.head.is_cancel_requested {
            self.queue_event_first(
                run,
                Event { time: self.now(), ..Event::new(EventKind::CancelRequested, 0, "") },
            );
        }
        self.open_run(run, input, next_step);
        Ok(())
    }

    pub(super) fn finish(
        &mut self,
        run: &mut Run,
        status: Status,
        outcome: StepOutcome,
    ) -> Result<(), Failure> {
        self.close_steps(run)?;
        let spec = self.registry.find(split_key(&run.key).0);
        let time = self.now();
        let kept_until = time + to_millis(spec.map_or(RETENTION, |it| it.retention));
        self.registry.count(&run.key, status);
        let reply_bytes = outcome.as_ref().map_or_else(|it| it.message().len(), Payload::len);
        run.head.end = Some(End { status, outcome, time, kept_until });
        self.tell_parent(run);
        run.head.blocked = None;
        run.head.resume_at = None;
        run.machine = None;
        run.is_changed = true;
        self.turns.forget(&run.key);
        for _ in 0..REPLIES_BYTES_MAX / reply_bytes.max(1) {
            let Some(waiter) = self.waiters.take(&run.key) else { break };
            let reply = Ok::<_, Refusal>(self.report(run, waiter.wants_description));
            self.transaction.reply_after_commit(waiter.call, &reply);
        }
        Ok(())
    }

    pub(super) fn request_cancel(&mut self, run: &mut Run) -> Result<(), Failure> {
        if !std::mem::replace(&mut run.head.is_cancel_requested, true) {
            self.queue_event_last(run, Event::new(EventKind::CancelRequested, 0, ""));
        }
        self.advance(run)
    }

    /// The workflow has been woken: a timer of it may be due.
    pub(super) fn handle_timers(&mut self, key: &Arc<str>) -> Result<(), Failure> {
        let Some(mut run) = self.check_out(key)? else { return Ok(()) };
        self.fire_due_steps(&mut run)?;
        self.advance(&mut run)?;
        run.is_woken = true;
        self.check_in(run);
        Ok(())
    }

    /// Acts on the deadlines that have passed, earliest first.
    fn fire_due_steps(&mut self, run: &mut Run) -> Result<(), Failure> {
        let now = self.now();
        if run.head.expires.is_some_and(|at| at <= self.transaction.shard().now(Timeline::Elapsed))
        {
            self.delete(run);
            return Ok(());
        }
        // Format 1 has only a timer by date for the retention, which proves nothing. So the
        // retention begins when that fires.
        run.is_changed |= run.head.retention_to_begin().is_some();
        self.block_if_stranded(run);
        let has_ended = run.head.end.is_some();
        let dues = run.head.steps.iter().filter_map(|(step, open)| Some((open.due()?, *step)));
        let mut passed: Vec<_> = dues.filter(|(due, _)| *due <= now).collect();
        collections::sort_by_key(&mut passed, |it| *it);
        for (_, step) in passed {
            // The timer fires again for the rest.
            if self.transaction.is_large() {
                break;
            }
            match run.head.job(step) {
                Some(job) if job.is_stranded(self.registry) => {
                    // It cannot be blocked, so no new leader would wake it.
                    if has_ended {
                        job.put_off(now + STRANDED_REST_MS);
                        run.is_changed = true;
                    }
                }
                Some(_) => self.time_out(run, step, now)?,
                None => {
                    run.head.steps.remove(&step);
                    self.queue_event_last(run, Event::new(EventKind::TimerFired, step, ""));
                }
            }
        }
        Ok(())
    }
}

impl Run {
    pub(super) fn step_id(&self, step: u64) -> StepId {
        StepId { key: self.key.clone(), birth: self.head.birth, step }
    }
}
