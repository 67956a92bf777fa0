//! Gives a workflow's code the events that wait for it, and carries out its commands.
//!
//! An event leaves its line, enters the history, and has its commands carried out in one draft. If
//! the code fails on it, it stays in its line, and nothing of that turn remains.

use super::{
    director::{Director, encoded},
    records::{End, Open},
    runs::Run,
};
use crate::{
    actor::Failure,
    codec::cbor::Record,
    entity::{Mail, ReplyTo},
    workflow::{
        BlockCause, Blockage, Event, EventKind, Status, WorkflowError,
        limits::split_key,
        machine::{Command, Detail, Outcome},
        names::span,
        payload::Payload,
        spec::RETENTION,
        wire::{Caller, KIND, Note, Refusal},
    },
};

/// Events that one workflow is given before the shard's others get a turn.
const TURNS_MAX: usize = 256;

/// How long workflows rest while the shard's outbox is full.
const OUTBOX_REST_MS: u64 = 1000;

/// How often a workflow that has ended looks for the task queue of a compensation that is overdue.
const STRANDED_REST_MS: u64 = 60_000;

impl Director {
    pub(super) fn advance(&mut self, run: &mut Run) -> Result<(), Failure> {
        run.is_changed |= run.head.resume_at.take().is_some();
        if self.block_if_stranded(run) {
            return Ok(());
        }
        for turn in 0.. {
            let has_work = match &run.head.blocked {
                Some((_, director)) => *director != self.number,
                None => !run.head.lines.is_empty(),
            };
            if !has_work || run.head.end.is_some() {
                break;
            }
            if let Err(blockage) = self.revive(run) {
                self.block(run, blockage);
                break;
            }
            run.is_changed |= run.head.blocked.take().is_some();
            let Some(event) = self.next_event(run)? else { break };
            let is_jammed = self.annex.is_outbox_full();
            if is_jammed || turn >= TURNS_MAX || (turn > 0 && self.is_draft_full()) {
                // The time 0 has come by every node's clock.
                let time = if is_jammed { self.now() + OUTBOX_REST_MS } else { 0 };
                (run.head.resume_at, run.is_changed) = (Some(time), true);
                break;
            }
            self.turn(run, event)?;
            if run.head.resume_at.is_some() {
                break;
            }
        }
        Ok(())
    }

    fn turn(&mut self, run: &mut Run, event: Event) -> Result<(), Failure> {
        let machine = run.machine.as_mut().expect("it has been revived");
        if !machine.expects(&event) {
            self.take_event(run, &event);
            return Ok(());
        }
        let commands = machine.deliver(&event).and_then(|all| self.check_queues(all));
        let warnings = machine.warnings();
        let commands = match commands {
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
        self.record(run, [&event].into_iter().chain(commands.iter().map(|it| &it.event)));
        commands.into_iter().try_for_each(|command| self.obey(run, command))
    }

    fn check_queues(&self, commands: Vec<Command>) -> Result<Vec<Command>, Blockage> {
        for Command { event, detail } in &commands {
            if let Detail::Activity { queue, .. } = detail
                && !self.registry.queue_names.contains(queue)
            {
                return Err(self.lacks_queue(event.step, queue));
            }
        }
        Ok(commands)
    }

    /// Blocks a workflow with an open activity that this node could neither time out nor cancel.
    /// Returns whether it has one.
    pub(super) fn block_if_stranded(&mut self, run: &mut Run) -> bool {
        let stranded = run.head.jobs().find(|(_, job)| job.is_stranded(&self.registry));
        let Some((step, job)) = stranded.filter(|_| run.head.end.is_none()) else { return false };
        if run.head.blocked.as_ref().is_none_or(|(_, director)| *director != self.number) {
            let blockage = self.lacks_queue(step, &job.queue);
            self.block(run, blockage);
        }
        true
    }

    fn lacks_queue(&self, step: u64, queue: &str) -> Blockage {
        let cause = format!("node {} has no task queue {queue:?}", self.remotes.node());
        Blockage::new(BlockCause::MissingCode, step, cause)
    }

    pub(super) fn block(&mut self, run: &mut Run, blockage: Blockage) {
        run.machine = None;
        if run.head.end.is_none() {
            let cause = blockage.to_string();
            tracing::error!(workflow = ?run.key, ?cause, "a workflow is blocked; nothing is lost");
            self.registry.post_blocked(&run.key, &blockage);
            (run.head.blocked, run.is_changed) = (Some((Box::new(blockage), self.number)), true);
        }
    }

    fn obey(&mut self, run: &mut Run, Command { event, detail }: Command) -> Result<(), Failure> {
        if let Detail::Activity { queue, policy } = detail {
            self.schedule(run, event, queue, policy);
            return Ok(());
        }
        let Event { kind, step, name, target, payload, error, millis, .. } = event;
        let value = payload.unwrap_or(Payload(Default::default()));
        match kind {
            EventKind::TimerStarted => {
                // The present millisecond has partly passed.
                run.head.steps.insert(step, Open::Timer(self.latest_now() + millis + 1));
            }
            EventKind::ChildStarted => {
                let key = format!("{name}/{target}");
                let parent = Some(run.caller(step));
                self.annex.send(Note::Start { input: value, parent }.to(&key));
                run.head.steps.insert(step, Open::Child { key, is_stopping: false });
            }
            EventKind::DetachedStarted => {
                let start = Note::Start { input: value, parent: None };
                self.annex.send(start.to(&format!("{name}/{target}")));
            }
            EventKind::SignalSent => self.annex.send(Note::Signal { name, value }.to(&target)),
            EventKind::EntityCalled => {
                let tag = run.caller(step).to_record();
                let reply_to = Some(ReplyTo { kind: KIND.into(), key: run.key.clone(), tag });
                let (kind, command) = split_key(&name);
                let kind = kind.into();
                let key = target.into();
                let body = value.0;
                self.annex.send(Mail { kind, key, name: command.into(), body, reply_to });
                run.head.steps.insert(step, Open::Entity(name));
            }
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
        let caller = run.caller(step);
        match run.head.steps.get_mut(&step) {
            Some(Open::Timer(_)) => drop(run.head.steps.remove(&step)),
            Some(Open::Child { key, is_stopping }) if !*is_stopping => {
                *is_stopping = true;
                self.annex.send(Note::Cancel(caller).to(key));
            }
            Some(Open::Activity(_)) => return self.stop_activity(run, step),
            // It has ended, and that waits in the line.
            _ => {}
        }
        Ok(())
    }

    /// Gives up all steps but the compensations that are an operator's.
    fn close_steps(&mut self, run: &mut Run) -> Result<(), Failure> {
        for step in run.head.steps.keys().copied().collect::<Vec<_>>() {
            match run.head.job(step) {
                Some(job) if job.has_failed || job.round > 0 => continue,
                Some(_) => self.withdraw(run, step)?,
                None => self.stop_step(run, step)?,
            }
            run.head.steps.remove(&step);
        }
        Ok(())
    }

    fn continue_as_new(&mut self, run: &mut Run, input: Payload) -> Result<(), Failure> {
        let mut machine = run.machine.take().expect("it has just given the command");
        self.close_steps(run)?;
        machine.take_unread().into_iter().rev().for_each(|signal| self.put_first(run, signal));
        if run.head.is_cancel_requested {
            self.put_first(
                run,
                Event { time: self.now(), ..Event::new(EventKind::CancelRequested, 0, "") },
            );
        }
        self.open_run(run, input, machine.next_step());
        Ok(())
    }

    pub(super) fn finish(
        &mut self,
        run: &mut Run,
        status: Status,
        outcome: Outcome,
    ) -> Result<(), Failure> {
        self.close_steps(run)?;
        if let Some(parent) = &run.head.parent {
            self.annex.send(Note::ChildEnded(parent.clone(), outcome.clone()).to(&parent.key));
        }
        let spec = self.registry.find(split_key(&run.key).0);
        let time = self.now();
        let kept_until = time + span(spec.map_or(RETENTION, |it| it.retention));
        self.registry.count(&run.key, status);
        run.head.end = Some(End { status, outcome, time, kept_until });
        (run.head.blocked, run.head.resume_at) = (None, None);
        (run.machine, run.is_changed) = (None, true);
        for parked in self.waiters.take_all(&run.key) {
            let reply = encoded(&Ok::<_, Refusal>(self.report(run, parked.in_full)));
            self.answers.push((parked, reply));
        }
        Ok(())
    }

    pub(super) fn request_cancel(&mut self, run: &mut Run) -> Result<(), Failure> {
        if !std::mem::replace(&mut run.head.is_cancel_requested, true) {
            self.put_last(run, Event::new(EventKind::CancelRequested, 0, ""));
        }
        self.advance(run)
    }

    /// Acts on the deadlines that have passed, earliest first.
    pub(super) fn meet_deadlines(&mut self, run: &mut Run) -> Result<(), Failure> {
        let now = self.now();
        if run.head.expires.is_some_and(|at| at <= self.annex.elapsed()) {
            self.delete(run);
            return Ok(());
        }
        // Format 1 has only an alarm by date for the retention, which proves nothing. So the
        // retention begins when that rings.
        run.is_changed |= run.head.retention_to_begin().is_some();
        self.block_if_stranded(run);
        let has_ended = run.head.end.is_some();
        let dues = run.head.steps.iter().filter_map(|(step, open)| Some((open.due()?, *step)));
        let mut passed: Vec<_> = dues.filter(|(due, _)| *due <= now).collect();
        passed.sort_unstable();
        for (_, step) in passed {
            // The alarm rings again for the rest.
            if self.is_draft_full() {
                break;
            }
            match run.head.job(step) {
                Some(job) if job.is_stranded(&self.registry) => {
                    // It cannot be blocked, so no new leader would wake it.
                    if has_ended {
                        job.put_off(now + STRANDED_REST_MS);
                        run.is_changed = true;
                    }
                }
                Some(_) => self.time_out(run, step, now)?,
                None => {
                    run.head.steps.remove(&step);
                    self.put_last(run, Event::new(EventKind::TimerFired, step, ""));
                }
            }
        }
        Ok(())
    }
}

impl Run {
    pub(super) fn caller(&self, step: u64) -> Caller {
        Caller { key: self.key.clone(), birth: self.head.birth, step }
    }
}
