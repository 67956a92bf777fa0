//! The receiving node's duty to answer one call, exactly once.

use std::sync::Arc;

use actix::Message;
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{
    BODY_BYTES_MAX, Remotes,
    wire::{Answer, CallId, Frame},
};
use crate::{
    actor::{Courier, Failure, Reason},
    codec::{cbor, frame},
    transport::{Link, Service},
};

/// Says whether a sharded actor may take a message at this instant. Once shut, it stays shut.
pub(crate) trait Gate: Send + Sync + 'static {
    fn admits(&self) -> bool;
}

/// Boxed, so that it takes one word in a mailbox.
pub(crate) struct Ticket(Box<Duty>);

struct Duty {
    remotes: Remotes,
    /// `None` for a call from this node.
    link: Option<Link>,
    id: CallId,
    /// `None` for a tell.
    deadline: Option<Instant>,
    gate: Option<Arc<dyn Gate>>,
    answered: bool,
    /// The message of a [`Parcel`], which then needs no allocation of its own.
    body: Bytes,
}

impl Ticket {
    pub(super) fn new(
        remotes: Remotes,
        link: Option<Link>,
        id: CallId,
        deadline: Option<Instant>,
    ) -> Self {
        Self(Box::new(Duty {
            remotes,
            link,
            id,
            deadline,
            gate: None,
            answered: false,
            body: Bytes::new(),
        }))
    }

    /// Whether the caller's node has given up on the call, and can no longer be answered.
    pub(super) fn is_orphaned(&self) -> bool {
        self.0.link.as_ref().is_some_and(|link| !link.is_open())
    }

    /// From now on the message is sent back to its caller, to follow the shard, once `gate` shuts.
    pub(crate) fn guard(&mut self, gate: Arc<dyn Gate>) {
        self.0.gate = Some(gate);
    }

    /// Whether the handler may run now. If not, the call has been answered.
    pub(crate) fn begin(&mut self) -> bool {
        if self.is_shut() {
            self.answer(Answer::Redirect);
        } else if self.is_orphaned() || self.0.deadline.is_some_and(|at| Instant::now() >= at) {
            self.answer(Answer::Failed(Failure::NotDelivered(Reason::Timeout)));
        }
        !self.0.answered
    }

    pub(crate) fn reply(mut self, reply: Bytes) {
        self.answer(match self.0.deadline {
            None => Answer::Taken,
            Some(_) if reply.len() <= BODY_BYTES_MAX => Answer::Reply(reply),
            Some(_) => Answer::Failed(Failure::OutcomeUnknown(Reason::TooLarge)),
        });
    }

    pub(crate) fn fail(mut self, failure: Failure) {
        self.answer(Answer::Failed(failure));
    }

    pub(crate) fn redirect(mut self) {
        self.answer(Answer::Redirect);
    }

    /// The lease ended while the call's write was on its way.
    pub(crate) fn ask_again(mut self) {
        self.answer(Answer::AskAgain);
    }

    pub(crate) fn refuse(self, reason: Reason) {
        if self.is_shut() { self.redirect() } else { self.fail(Failure::NotDelivered(reason)) }
    }

    fn is_shut(&self) -> bool {
        self.0.gate.as_ref().is_some_and(|gate| !gate.admits())
    }

    pub(super) fn answer(&mut self, answer: Answer) {
        let duty = &mut *self.0;
        if std::mem::replace(&mut duty.answered, true) {
            return;
        }
        match &duty.link {
            None => duty.remotes.0.outbox.answered(&duty.remotes, duty.id, answer),
            Some(link) => {
                let frame =
                    frame::encode(&Frame::Answer(duty.id, answer.map(|body| frame::Raw(body))));
                link.answer(Service::Calls, duty.id.stream, frame);
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.answer(Answer::Failed(Failure::OutcomeUnknown(Reason::Stopped)));
    }
}

/// A message in a mailbox, still encoded: users' decoding runs on the actor's scheduler, where it
/// cannot hold up Raft.
pub(super) struct Parcel(pub(super) Ticket);

impl Parcel {
    pub(super) fn new(mut ticket: Ticket, body: Bytes) -> Self {
        ticket.0.body = body;
        Self(ticket)
    }
}

impl<M: Message<Result: Serialize> + DeserializeOwned> Courier<M> for Parcel {
    fn wants_reply(&self) -> bool {
        self.0.0.deadline.is_some()
    }

    fn take(&mut self) -> Option<M> {
        let Self(ticket) = self;
        let body = std::mem::take(&mut ticket.0.body);
        let message = ticket.0.remotes.scope(|| cbor::decode(&body));
        let message = ticket.begin().then_some(message)?;
        match &message {
            Err(error) => {
                ticket.answer(Answer::Failed(Failure::NotDelivered(error.clone().into())))
            }
            Ok(_) if ticket.0.deadline.is_none() => ticket.answer(Answer::Taken),
            Ok(_) => {}
        }
        message.ok()
    }

    fn finish(self, outcome: Result<M::Result, Failure>) {
        let ticket = self.0;
        match outcome.map(|reply| ticket.0.remotes.scope(|| cbor::encode_passing(&reply))) {
            Ok(Ok(reply)) => ticket.reply(reply),
            Ok(Err(error)) => ticket.fail(Failure::OutcomeUnknown(error.into())),
            Err(Failure::NotDelivered(reason)) => ticket.refuse(reason),
            Err(unknown) => ticket.fail(unknown),
        }
    }
}
