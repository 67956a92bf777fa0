//! A workflow's calls to entities. Each ends in one of two ways: applied, or never to be.
//!
//! A withdrawal is no command, and is not in the history. It follows from the code's state after any
//! turn or replay, so a call that an earlier release could not take back is withdrawn too.

use bytes::Bytes;

use super::{
    records::{OpenStep, PendingCall},
    state::{Engine, Run},
};
#[cfg(test)]
use crate::env::sabotage::{self, Guard};
use crate::{
    actor::Failure,
    codec::{cbor::Record, text::shorten},
    runtime::{DurableMessage, OwnerId, ReplyTo},
    workflow::{
        ErrorKind, Event, EventKind, OpenCall, WorkflowError,
        limits::split_key,
        machine::StepOutcome,
        payload::Payload,
        wire::{KIND, StepId},
    },
};

/// What the head keeps of a call's last error, for operators.
const ERROR_BYTES: usize = 200;

/// How a call has ended.
pub(super) enum CallEnd {
    /// Without its reply, if that was too large to send.
    Applied(Option<Bytes>),
    Withdrawn(String),
}

impl Engine<'_> {
    /// `name` is the entity's type, a slash and the command's name.
    pub(super) fn call(
        &mut self,
        run: &mut Run,
        step: u64,
        name: String,
        key: String,
        body: Bytes,
    ) {
        let call = PendingCall { name, key, ..PendingCall::default() };
        let message = DurableMessage::new(call.target(), split_key(&call.name).1.into(), body);
        self.send(run, DurableMessage { reply_to: Some(run.reply_to(step)), ..message });
        #[cfg(test)]
        if sabotage::is_off(Guard::Withdrawal) {
            return drop(run.head.steps.insert(step, OpenStep::Entity(call.name)));
        }
        run.head.steps.insert(step, OpenStep::Call(call));
    }

    /// Asks for the call back, once. Its step stays open until the outcome is known.
    pub(super) fn withdraw_call(&mut self, run: &mut Run, step: u64) {
        self.complete_calls(run);
        let reply_to = run.reply_to(step);
        if let Some(OpenStep::Call(call)) = run.head.steps.get_mut(&step)
            && !std::mem::replace(&mut call.is_withdrawing, true)
        {
            self.transaction.withdraw(call.target(), reply_to);
            run.is_changed = true;
        }
    }

    /// The entity has failed to handle the call, which is tried again.
    pub(super) fn note_stalled(&mut self, caller: StepId, error: String) -> Result<(), Failure> {
        let noted = self.with_run(&caller.key, |this, run| {
            if run.head.birth != caller.birth {
                return Ok(());
            }
            this.complete_calls(run);
            if let Some(OpenStep::Call(call)) = run.head.steps.get_mut(&caller.step) {
                let error = Some(shorten(error, ERROR_BYTES));
                run.is_changed |= call.error != error;
                call.error = error;
            }
            this.advance(run)
        });
        noted.map(drop)
    }

    pub(super) fn end_call(&mut self, caller: StepId, end: CallEnd) -> Result<(), Failure> {
        let ended = self.with_run(&caller.key, |this, run| {
            let open = run.head.steps.get(&caller.step).filter(|_| run.head.birth == caller.birth);
            let (name, was_asked_for) = match open {
                Some(OpenStep::Call(call)) => (&call.name, call.is_withdrawing),
                Some(OpenStep::Entity(name)) => (name, false),
                _ => return Ok(()),
            };
            let kinds = [EventKind::EntityReplied; 2];
            let event = Event::ended(kinds, caller.step, name, end.outcome(was_asked_for));
            this.end_step(run, caller.step, event)
        });
        ended.map(drop)
    }

    /// Withdraws the calls that the code has given up, after it has run.
    pub(super) fn withdraw_stopping_calls(&mut self, run: &mut Run) {
        // A turn that has not been recorded has left no machine.
        let Some(machine) = &run.machine else { return };
        for step in machine.view.stopping_calls.clone() {
            self.withdraw_call(run, step);
        }
        for open in run.head.steps.values_mut() {
            if let OpenStep::Call(call) = open {
                run.is_changed |= std::mem::take(&mut call.needs_replay);
            }
        }
    }

    /// Format 1 kept a call's key only in the history. This brings it into the head. A history that
    /// cannot be read blocks the workflow elsewhere.
    pub(super) fn complete_calls(&self, run: &mut Run) {
        #[cfg(test)]
        if sabotage::is_off(Guard::Withdrawal) {
            return;
        }
        if !run.head.steps.values().any(|it| matches!(it, OpenStep::Entity(_))) {
            return;
        }
        let mut events = Vec::new();
        for page in self.pages(run).unwrap_or_default() {
            let _ = Event::read_page(&page, &mut events);
        }
        for Event { kind, step, name, target: key, .. } in events {
            if kind == EventKind::EntityCalled
                && let Some(open @ OpenStep::Entity(_)) = run.head.steps.get_mut(&step)
            {
                let call = PendingCall { name, key, needs_replay: true, ..PendingCall::default() };
                *open = OpenStep::Call(call);
                run.is_changed = true;
            }
        }
    }
}

impl CallEnd {
    fn outcome(self, was_asked_for: bool) -> StepOutcome {
        match self {
            Self::Applied(reply) => {
                let cause = "the entity has handled the command, and its reply is over the limit";
                let reply = reply.and_then(|reply| Payload(reply).within_limit("the reply").ok());
                reply.ok_or_else(|| WorkflowError::of(ErrorKind::Limit, cause))
            }
            Self::Withdrawn(why) => {
                let kind = if was_asked_for { ErrorKind::Cancelled } else { ErrorKind::Failed };
                Err(WorkflowError::of(kind, format!("the entity never handled the command: {why}")))
            }
        }
    }
}

impl PendingCall {
    fn target(&self) -> OwnerId {
        OwnerId { kind: split_key(&self.name).0.into(), key: self.key.as_str().into() }
    }
}

impl Run {
    pub(super) fn open_calls(&self) -> Vec<OpenCall> {
        let described = |(step, open): (&u64, &OpenStep)| {
            let OpenStep::Call(call) = open else { return None };
            let (entity, command) = split_key(&call.name);
            Some(OpenCall {
                step: *step,
                entity: entity.into(),
                key: call.key.clone(),
                command: command.into(),
                is_withdrawing: call.is_withdrawing,
                error: call.error.clone(),
            })
        };
        self.head.steps.iter().filter_map(described).collect()
    }

    fn reply_to(&self, step: u64) -> ReplyTo {
        ReplyTo { kind: KIND.into(), key: self.key.clone(), tag: self.step_id(step).to_record() }
    }
}
