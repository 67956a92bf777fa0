//! What workflows and entities send to a workflow. A message leaves the inbox in the entry that
//! acts on it.

use std::sync::Arc;

use bytes::Bytes;

use super::{director::Director, records::Open, runs::Run};
use crate::{
    actor::{Failure, Reason},
    codec::{self, cbor::Record},
    entity::{Mail, Replied},
    workflow::{
        ErrorKind, Event, EventKind, WorkflowError,
        limits::split_key,
        machine::Outcome,
        payload::Payload,
        wire::{Caller, KIND, Note, Refusal},
    },
};

/// Messages of one workflow that are handled before callers get a turn.
const MAIL_AT_ONCE: usize = 64;

/// Signals that may wait for one workflow before clients are refused.
const SIGNALS_MAX: u64 = 10_000;

/// Their names are in the workflow's head.
const LINES_MAX: usize = 128;

/// The names in mail are constants of the application, so it takes a fault to reach this.
const MAILED_LINES_MAX: usize = 1024;

/// Where a signal comes from.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Client,
    /// It is on disk already, and in the inbox it would hold up all that is behind it.
    Mail,
}

impl Director {
    pub(super) async fn wake(&mut self, key: &Arc<str>) -> Result<(), Failure> {
        let inbox = self.annex.inbox(KIND, key, MAIL_AT_ONCE)?;
        if inbox.len() == MAIL_AT_ONCE {
            self.annex.wake(KIND, key);
        }
        for (place, mail) in inbox {
            self.take_mail(key, mail)?;
            self.annex.handled(place);
            self.make_room().await?;
        }
        let due = self.with_run(key, |this, run| {
            this.meet_deadlines(run)?;
            this.advance(run)?;
            run.head.expires.inspect(|at| this.annex.keep_expiry(*at));
            Ok(run.head.due.filter(|due| run.head.next_due(&this.registry) == Some(*due)))
        });
        // The alarm that has rung may be for this time too: set again, or the time went back.
        due?.flatten().inspect(|due| self.annex.keep_alarm(*due));
        Ok(())
    }

    fn take_mail(&mut self, key: &Arc<str>, mail: Mail) -> Result<(), Failure> {
        let unreadable = |why: codec::Error| {
            Failure::NotDelivered(Reason::Unreadable(format!("mail to workflow {key:?}: {why}")))
        };
        if *mail.name == *Replied::NAME {
            let Replied { tag, reply } = Replied::from_record(&mail.body).map_err(unreadable)?;
            let caller = Caller::from_record(&tag).map_err(unreadable)?;
            return self.end_step(caller, entity_reply(reply));
        }
        match Note::from_record(&mail.body).map_err(unreadable)? {
            Note::Start { input, parent } => self.start_by_mail(key, input, parent)?,
            Note::Signal { name, value } => {
                let signal =
                    |this: &mut Self, run: &mut Run| this.signal(run, &name, value, Origin::Mail);
                let cause = match self.with_run(key, signal)? {
                    Some(Ok(())) => return Ok(()),
                    Some(Err(Refusal::Full)) => Reason::MailboxFull,
                    Some(Err(_)) => Reason::Stopped,
                    None => Reason::Unknown("there is no such workflow".into()),
                };
                let target = format!("workflow {key:?}");
                self.remotes.actors().dead_letter(&target, &name, Failure::NotDelivered(cause));
            }
            Note::Cancel(parent) => {
                self.with_run(key, |this, run| match &run.head.parent {
                    Some(own) if *own == parent && run.head.end.is_none() => {
                        this.request_cancel(run)
                    }
                    _ => Ok(()),
                })?;
            }
            Note::ChildEnded(parent, outcome) => self.end_step(parent, outcome)?,
        }
        Ok(())
    }

    pub(super) fn signal(
        &mut self,
        run: &mut Run,
        name: &str,
        value: Payload,
        origin: Origin,
    ) -> Result<Result<(), Refusal>, Failure> {
        let head = &run.head;
        let has_line = |most| head.lines.contains_key(name) || head.lines.len() < most;
        let has_room = match origin {
            Origin::Client => has_line(LINES_MAX) && head.signals_waiting() < SIGNALS_MAX,
            Origin::Mail => has_line(MAILED_LINES_MAX),
        };
        if head.end.is_some() {
            return Ok(Err(Refusal::Ended));
        } else if !has_room {
            // Signals that the code ignores must not keep out the one that it waits for.
            let is_next = !head.lines.contains_key(name)
                && head.blocked.is_none()
                && head.resume_at.is_none();
            let listens = |run: &Run| run.machine.as_ref().is_some_and(|it| it.listens_to(name));
            if !(is_next && self.revive(run).is_ok() && listens(run)) {
                return Ok(Err(Refusal::Full));
            }
        }
        self.put_last(run, Event::new(EventKind::SignalReceived, 0, name).with(value));
        self.advance(run).map(Ok)
    }

    fn start_by_mail(
        &mut self,
        key: &Arc<str>,
        input: Payload,
        parent: Option<Caller>,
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
            self.annex.send(Note::ChildEnded(parent.clone(), refusal).to(&parent.key));
        }
        Ok(())
    }

    /// Ends a child's or an entity's step, unless the workflow no longer has that.
    fn end_step(&mut self, caller: Caller, outcome: Outcome) -> Result<(), Failure> {
        use EventKind::{ChildCompleted, ChildFailed, EntityReplied};
        let Caller { key, birth, step } = caller;
        let ended = self.with_run(&key, |this, run| {
            let event = match run.head.steps.get(&step).filter(|_| run.head.birth == birth) {
                Some(Open::Child { key, .. }) => {
                    let (kind, id) = split_key(key);
                    let event = Event::ended([ChildCompleted, ChildFailed], step, kind, outcome);
                    Event { target: id.into(), ..event }
                }
                Some(Open::Entity(name)) => Event::ended([EntityReplied; 2], step, name, outcome),
                _ => return Ok(()),
            };
            run.head.steps.remove(&step);
            this.put_last(run, event);
            this.advance(run)
        });
        ended.map(drop)
    }
}

fn entity_reply(reply: Option<Bytes>) -> Outcome {
    let cause = "the entity has handled the command, and its reply is over the limit";
    let reply = reply.and_then(|reply| Payload(reply).within_limit("the reply").ok());
    reply.ok_or_else(|| WorkflowError::of(ErrorKind::Limit, cause))
}
