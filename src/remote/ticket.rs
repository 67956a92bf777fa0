//! The receiving node's duty to answer one call, exactly once.

use std::sync::Arc;

use serde::Serialize;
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
}

impl Ticket {
    pub(super) fn new(
        remotes: Remotes,
        link: Option<Link>,
        id: CallId,
        deadline: Option<Instant>,
    ) -> Self {
        Self(Box::new(Duty { remotes, link, id, deadline, gate: None, answered: false }))
    }

    pub(super) fn remotes(&self) -> &Remotes {
        &self.0.remotes
    }

    /// Whether the caller can no longer be answered.
    pub(super) fn is_orphaned(&self) -> bool {
        self.0.link.as_ref().is_some_and(|link| !link.is_open())
    }

    /// From now on the message is sent back to its caller, to follow the shard, once `gate` shuts.
    pub(crate) fn guard(&mut self, gate: Arc<dyn Gate>) {
        self.0.gate = Some(gate);
    }

    pub(crate) fn redirect(mut self) {
        self.answer(Answer::Redirect);
    }

    pub(crate) fn refuse(mut self, reason: Reason) {
        let answer = if self.is_shut() {
            Answer::Redirect
        } else {
            Answer::Failed(Failure::NotDelivered(reason))
        };
        self.answer(answer);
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
                link.answer(
                    Service::Calls,
                    duty.id.stream,
                    frame::encode(&Frame::Answer(duty.id, answer)),
                );
            }
        }
    }
}

impl<R: Serialize> Courier<R> for Ticket {
    fn wants_reply(&self) -> bool {
        self.0.deadline.is_some()
    }

    fn take(&mut self) -> bool {
        let (answer, taken) = match self.0.deadline {
            _ if self.is_shut() => (Answer::Redirect, false),
            None => (Answer::Taken, true),
            Some(deadline) if Instant::now() < deadline => return true,
            Some(_) => (Answer::Failed(Failure::NotDelivered(Reason::Timeout)), false),
        };
        self.answer(answer);
        taken
    }

    fn finish(mut self, outcome: Result<R, Failure>) {
        let failed = |reason| Answer::Failed(Failure::OutcomeUnknown(reason));
        let answer = match outcome.map(|reply| self.0.remotes.scope(|| cbor::encode(&reply))) {
            Ok(Ok(reply)) if reply.len() <= BODY_BYTES_MAX => Answer::Reply(reply),
            Ok(Ok(_)) => failed(Reason::TooLarge),
            Ok(Err(error)) => failed(Reason::Encoding(error.to_string())),
            Err(Failure::NotDelivered(reason)) => return self.refuse(reason),
            Err(Failure::OutcomeUnknown(reason)) => failed(reason),
        };
        self.answer(answer);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.answer(Answer::Failed(Failure::OutcomeUnknown(Reason::Stopped)));
    }
}
