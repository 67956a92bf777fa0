//! A message that is encoded once, and can be offered to one node after another.

use std::{
    any::{Any, type_name},
    sync::Arc,
};

use bytes::Bytes;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Envelope, Place, Remotes, Target,
    outbox::{Key, Outgoing, Sink},
    protocol::DecodeReply,
    wire::CallId,
};
use crate::{
    actor::{Failure, Reason},
    ids::NodeName,
};

pub(crate) struct Dispatch {
    remotes: Remotes,
    kind: Arc<str>,
    envelope: Envelope,
    decode: DecodeReply,
}

/// An ask that is on its way. Dropping it frees its place in the window.
pub(crate) struct Pending<'a> {
    remotes: &'a Remotes,
    id: CallId,
    answer: oneshot::Receiver<Result<Bytes, Failure>>,
}

impl Dispatch {
    /// `message`, for an actor of type `A`.
    pub(crate) fn new<A: 'static>(remotes: &Remotes, message: &dyn Any) -> Result<Self, Reason> {
        let kind = remotes.kind::<A>().ok_or_else(|| super::no_protocol(type_name::<A>()))?;
        Ok(Self {
            remotes: remotes.clone(),
            kind: kind.name.clone(),
            envelope: kind.encode(remotes, message, super::BODY_BYTES_MAX)?,
            decode: kind.codec(message)?.decode_reply,
        })
    }

    /// Never waits for room.
    pub(crate) fn tell(&self, node: &NodeName, name: &Arc<str>) -> Result<(), Reason> {
        self.push(node, name, None, Sink::Tell).map(drop)
    }

    /// Never waits for room. The caller must end the ask by `deadline`.
    pub(crate) fn ask(
        &self,
        node: &NodeName,
        name: &Arc<str>,
        deadline: Instant,
    ) -> Result<Pending<'_>, Reason> {
        let (sink, answer) = oneshot::channel();
        let id = self.push(node, name, Some(deadline), Sink::Ask(sink))?;
        Ok(Pending { remotes: &self.remotes, id, answer })
    }

    /// Runs the user's serde code, so it belongs in the caller's own task.
    pub(crate) fn decode(&self, reply: &[u8]) -> Result<Box<dyn Any + Send>, Failure> {
        let decoded = self.remotes.scope(|| (self.decode)(reply));
        decoded.map_err(|error| Failure::OutcomeUnknown(error.into()))
    }

    fn push(
        &self,
        node: &NodeName,
        name: &Arc<str>,
        deadline: Option<Instant>,
        sink: Sink,
    ) -> Result<CallId, Reason> {
        let place = Place::Named { node: node.clone(), name: name.clone() };
        let key = Key::new(&self.remotes, Target { kind: self.kind.clone(), place });
        let call = Outgoing::new(self.envelope.clone(), deadline, sink, None);
        let pushed = self.remotes.0.outbox.push(&self.remotes, &key, call);
        pushed.map_err(
            |_| if self.remotes.is_closed() { Reason::Stopped } else { Reason::MailboxFull },
        )
    }
}

impl Pending<'_> {
    /// Safe to cancel. It resolves once.
    pub(crate) async fn answer(&mut self) -> Result<Bytes, Failure> {
        (&mut self.answer).await.unwrap_or(Err(Failure::OutcomeUnknown(Reason::Stopped)))
    }

    /// Takes the ask back, if it has not left this node.
    pub(crate) fn withdraw(&self) -> Option<Failure> {
        self.remotes.0.outbox.withdraw(self.remotes, self.id)
    }

    /// Stops waiting. An answer that has just come still counts.
    pub(crate) fn abandon(mut self) -> Result<Bytes, Failure> {
        let abandoned = self.remotes.0.outbox.abandon(self.remotes, self.id);
        let outcome = abandoned.map(Err).or_else(|| self.answer.try_recv().ok());
        outcome.unwrap_or(Err(Failure::OutcomeUnknown(Reason::Stopped)))
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.remotes.0.outbox.abandon(self.remotes, self.id);
    }
}
