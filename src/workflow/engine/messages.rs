//! What workflows and entities send to a workflow. A message leaves the inbox in the entry that
//! acts on it.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    calls::CallEnd,
    records::{Head, OpenStep},
    state::{Engine, Run},
};
use crate::{
    actor::{Failure, Reason},
    codec::{self, cbor::Record},
    runtime::{DurableMessage, Replied, Stalled, Withdrawn},
    workflow::{
        ErrorKind, Event, EventKind, WorkflowError,
        limits::split_key,
        machine::StepOutcome,
        payload::Payload,
        wire::{Refusal, StepId, WorkflowMessage, owner},
    },
};

/// Signals that may wait for one workflow before clients are refused.
const SIGNALS_MAX: u64 = 10_000;
const SIGNAL_BYTES_MAX: usize = 32 * 1024 * 1024;

/// Their names are in the workflow's head.
const LINES_MAX: usize = 128;

/// Beyond these a signal from a workflow or an entity is parked, which in time holds back its sender.
const SIGNALS_FROM_MESSAGES_MAX: u64 = 10 * SIGNALS_MAX;
const SIGNAL_BYTES_FROM_MESSAGES_MAX: usize = 2 * SIGNAL_BYTES_MAX;

/// The names in messages are constants of the application, so it takes a fault to reach this.
const LINES_FROM_MESSAGES_MAX: usize = 1024;

impl Engine<'_> {
    pub(super) fn handle_message(&mut self, message: DurableMessage) -> Result<(), Failure> {
        let key = &message.key;
        let unreadable = |why: codec::Error| {
            Failure::NotDelivered(Reason::Unreadable(format!(
                "a message to workflow {key:?}: {why}"
            )))
        };
        let caller = |tag: Bytes| StepId::from_record(&tag).map_err(unreadable);
        let body = &message.body;
        match &*message.name {
            Replied::NAME => {
                let Replied { tag, reply } = Replied::from_record(body).map_err(unreadable)?;
                return self.end_call(caller(tag)?, CallEnd::Applied(reply));
            }
            Withdrawn::NAME => {
                let Withdrawn { tag, why } = Withdrawn::from_record(body).map_err(unreadable)?;
                return self.end_call(caller(tag)?, CallEnd::Withdrawn(why));
            }
            Stalled::NAME => {
                let Stalled { tag, error } = Stalled::from_record(body).map_err(unreadable)?;
                return self.note_stalled(caller(tag)?, error);
            }
            _ => {}
        }
        match WorkflowMessage::from_record(&message.body).map_err(unreadable)? {
            WorkflowMessage::Start { input, parent } => {
                self.start_by_message(key, input, parent)?
            }
            WorkflowMessage::Signal { name, value } => {
                let signal = |this: &mut Self, run: &mut Run| {
                    let head = &run.head;
                    let is_flooded = head.signals_waiting() >= SIGNALS_FROM_MESSAGES_MAX
                        || head.signal_bytes + value.len() > SIGNAL_BYTES_FROM_MESSAGES_MAX;
                    // The first of a name may be the one that the code waits for.
                    if is_flooded && head.end.is_none() && head.lines.contains_key(&name) {
                        return Err(Failure::NotDelivered(Reason::MailboxFull));
                    }
                    let has_room = run.head.has_line(&name, LINES_FROM_MESSAGES_MAX);
                    this.signal(run, &name, value, has_room)
                };
                let cause = match self.with_run(key, signal)? {
                    Some(Ok(())) => return Ok(()),
                    Some(Err(Refusal::Full)) => Reason::MailboxFull,
                    Some(Err(_)) => Reason::Stopped,
                    None => Reason::Unknown("there is no such workflow".into()),
                };
                let target = format!("workflow {key:?}");
                self.transaction.shard().remotes.actors().dead_letter(
                    &target,
                    &name,
                    Failure::NotDelivered(cause),
                );
            }
            WorkflowMessage::Cancel(parent) => {
                self.with_run(key, |this, run| match &run.head.parent {
                    Some(own) if *own == parent && run.head.end.is_none() => {
                        this.request_cancel(run)
                    }
                    _ => Ok(()),
                })?;
            }
            WorkflowMessage::ChildEnded(parent, outcome) => self.end_child(parent, outcome)?,
        }
        Ok(())
    }

    pub(super) async fn signal_from_client(
        &mut self,
        run: &mut Run,
        name: &str,
        value: Payload,
    ) -> Result<Result<(), Refusal>, Failure> {
        let head = &run.head;
        let has_room = head.has_line(name, LINES_MAX)
            && head.signals_waiting() < SIGNALS_MAX
            && head.signal_bytes + value.len() <= SIGNAL_BYTES_MAX;
        if !has_room && run.machine.is_none() && run.would_be_next(name) {
            self.consult(run, None).await?;
        }
        self.signal(run, name, value, has_room)
    }

    fn signal(
        &mut self,
        run: &mut Run,
        name: &str,
        value: Payload,
        has_room: bool,
    ) -> Result<Result<(), Refusal>, Failure> {
        // Signals that the code ignores must not keep out the one that it waits for.
        let listens = run.machine.as_ref().is_some_and(|it| it.view.listens_to(name));
        if run.head.end.is_some() {
            return Ok(Err(Refusal::Ended));
        } else if !(has_room || (listens && run.would_be_next(name))) {
            return Ok(Err(Refusal::Full));
        }
        self.queue_event_last(run, Event::new(EventKind::SignalReceived, 0, name).with(value));
        self.advance(run).map(Ok)
    }

    fn start_by_message(
        &mut self,
        key: &Arc<str>,
        input: Payload,
        parent: Option<StepId>,
    ) -> Result<(), Failure> {
        if self.with_run(key, |_, _| Ok(()))?.is_none() {
            let mut run = self.create(key, input);
            run.head.parent = parent;
            self.advance(&mut run)?;
            self.check_in(run);
        } else if let Some(parent) = parent {
            let (kind, id) = split_key(key);
            let cause = format!("a workflow of type {kind:?} has the id {id:?} already");
            let refusal = Err(WorkflowError::of(ErrorKind::AlreadyStarted, cause));
            self.transaction.send(
                &owner(key.clone()),
                WorkflowMessage::ChildEnded(parent.clone(), refusal).to(&parent.key),
            );
        }
        Ok(())
    }

    /// Ends a child's step, unless the workflow no longer has that.
    fn end_child(&mut self, caller: StepId, outcome: StepOutcome) -> Result<(), Failure> {
        use EventKind::{ChildCompleted, ChildFailed};
        let StepId { key, birth, step } = caller;
        let ended = self.with_run(&key, |this, run| {
            let event = match run.head.steps.get(&step).filter(|_| run.head.birth == birth) {
                Some(OpenStep::Child { key, .. }) => {
                    let (kind, id) = split_key(key);
                    let event = Event::ended([ChildCompleted, ChildFailed], step, kind, outcome);
                    Event { target: id.into(), ..event }
                }
                _ => return Ok(()),
            };
            this.end_step(run, step, event)
        });
        ended.map(drop)
    }
}

impl Run {
    /// Whether nothing stands between a new signal of this name and the code.
    fn would_be_next(&self, name: &str) -> bool {
        let Head { lines, blocked, resume_at, end, .. } = &self.head;
        !lines.contains_key(name) && blocked.is_none() && resume_at.is_none() && end.is_none()
    }
}

impl Head {
    fn has_line(&self, name: &str, lines_max: usize) -> bool {
        self.lines.contains_key(name) || self.lines.len() < lines_max
    }
}
