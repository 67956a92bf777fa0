//! The receiving node's duty to answer one call, exactly once.

use std::sync::Arc;

use actix::Message;
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    batch::{CallBatch, ReceivedCall},
    scope::scoped,
    wire::{BODY_BYTES_MAX, CallAnswer},
};
use crate::{
    actor::{Failure, Reason, RemoteDelivery},
    codec::value,
};

/// Says whether a call on a shard may run at this instant. Once shut, it stays shut.
pub(crate) trait AdmissionGate: Send + Sync + 'static {
    fn admits(&self) -> bool;
}

/// Answers one call. If it is dropped, the caller hears that the outcome is unknown.
///
/// It is four words long, so a mailbox holds it without an allocation.
pub(crate) struct Responder {
    batch: Arc<CallBatch>,
    gate: Option<Arc<dyn AdmissionGate>>,
    index: u32,
    answered: bool,
}

impl Responder {
    pub(super) fn new(batch: &Arc<CallBatch>, index: usize) -> Self {
        Self { batch: batch.clone(), gate: None, index: index as u32, answered: false }
    }

    /// The call's message, still encoded.
    pub(crate) fn body(&self) -> &Bytes {
        &self.call().envelope.body
    }

    fn call(&self) -> &ReceivedCall {
        &self.batch.calls[self.index as usize]
    }

    /// Whether the caller's node has given up on the call, and can no longer be answered.
    pub(super) fn is_orphaned(&self) -> bool {
        self.batch.link.as_ref().is_some_and(|link| !link.is_open())
    }

    /// From now on the message is sent back to its caller, to follow the shard, once `gate` shuts.
    pub(crate) fn guard(&mut self, gate: Arc<dyn AdmissionGate>) {
        self.gate = Some(gate);
    }

    /// Whether the handler may run now. If not, the call has been answered.
    pub(crate) fn begin(&mut self) -> bool {
        if self.is_gate_shut() {
            self.answer(CallAnswer::Redirect);
        } else if self.is_orphaned() || self.is_too_late() {
            self.answer(CallAnswer::Failed(Failure::NotDelivered(Reason::Timeout)));
        }
        !self.answered
    }

    fn is_too_late(&self) -> bool {
        let ReceivedCall { envelope, deadline, .. } = self.call();
        let (Some(queued), &Some(deadline)) = (self.batch.queued, deadline) else { return false };
        self.batch.node.lateness().sheds(envelope, queued, deadline)
    }

    pub(crate) fn reply(mut self, reply: Bytes) {
        self.answer(match self.call().deadline {
            None => CallAnswer::Taken,
            Some(_) if reply.len() <= BODY_BYTES_MAX => CallAnswer::Reply(reply),
            Some(_) => CallAnswer::Failed(Failure::OutcomeUnknown(Reason::TooLarge)),
        });
    }

    pub(crate) fn fail(mut self, failure: Failure) {
        self.answer(CallAnswer::Failed(failure));
    }

    pub(crate) fn redirect(mut self) {
        self.answer(CallAnswer::Redirect);
    }

    /// The lease ended while the call's write was on its way.
    pub(crate) fn ask_again(mut self) {
        self.answer(CallAnswer::AskAgain);
    }

    pub(crate) fn refuse(self, reason: Reason) {
        if self.is_gate_shut() { self.redirect() } else { self.fail(Failure::NotDelivered(reason)) }
    }

    fn is_gate_shut(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| !gate.admits())
    }

    pub(super) fn answer(&mut self, answer: CallAnswer) {
        if !std::mem::replace(&mut self.answered, true) {
            self.batch.answer(self.call().number, answer);
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if !self.answered {
            self.answer(CallAnswer::Failed(Failure::OutcomeUnknown(Reason::Stopped)));
        }
    }
}

/// A message in a mailbox, still encoded: users' decoding runs on the actor's scheduler, where it
/// cannot hold up Raft.
pub(super) struct EncodedMessage(pub(super) Responder);

impl<M: Message<Result: Serialize + DeserializeOwned> + DeserializeOwned> RemoteDelivery<M>
    for EncodedMessage
{
    fn wants_reply(&self) -> bool {
        self.0.call().deadline.is_some()
    }

    fn take(&mut self) -> Option<M> {
        let Self(responder) = self;
        let message = scoped(&*responder.batch.node, || value::decode(responder.body()));
        let message = responder.begin().then_some(message)?;
        match &message {
            Err(error) => {
                responder.answer(CallAnswer::Failed(Failure::NotDelivered(error.clone().into())))
            }
            Ok(_) if responder.call().deadline.is_none() => responder.answer(CallAnswer::Taken),
            Ok(_) => {}
        }
        message.ok()
    }

    fn finish(self, outcome: Result<M::Result, Failure>) {
        let responder = self.0;
        let encode = |reply| value::encode_transient(&reply, BODY_BYTES_MAX);
        match outcome.map(|reply| scoped(&*responder.batch.node, || encode(reply))) {
            Ok(Ok(reply)) => responder.reply(reply),
            Ok(Err(error)) => responder.fail(Failure::OutcomeUnknown(error.into())),
            Err(Failure::NotDelivered(reason)) => responder.refuse(reason),
            Err(unknown) => responder.fail(unknown),
        }
    }
}
