//! A message that is encoded once, and can be offered to one node after another.

use std::{any::Any, sync::Arc};

use tokio::{sync::oneshot, time::Instant};

use super::{
    Envelope, Place, Remotes, Target,
    outgoing::{OutgoingCall, PendingAsk, ReplySink, StreamKey},
    protocol::DecodeReply,
    wire::{BODY_BYTES_MAX, CallId},
};
use crate::{
    actor::{Failure, Reason},
    ids::NodeName,
};

pub(crate) struct PreparedCall {
    remotes: Remotes,
    kind: Arc<str>,
    envelope: Envelope,
    decode: DecodeReply,
}

impl PreparedCall {
    /// `message`, for an actor of type `A`.
    pub(crate) fn new<A: 'static>(remotes: &Remotes, message: &dyn Any) -> Result<Self, Reason> {
        let (kind, envelope) = remotes.encode::<A>(message, BODY_BYTES_MAX)?;
        let decode = remotes.protocol::<A>()?.codec(message)?.decode_reply;
        Ok(Self { remotes: remotes.clone(), kind, envelope, decode })
    }

    /// Never waits for room.
    pub(crate) fn tell(&self, node: &NodeName, name: &Arc<str>) -> Result<(), Reason> {
        self.push(node, name, None, ReplySink::Tell).map(drop)
    }

    /// Never waits for room. The caller must end the ask by `deadline`.
    pub(crate) fn ask(
        &self,
        node: &NodeName,
        name: &Arc<str>,
        deadline: Instant,
    ) -> Result<PendingAsk<'_>, Reason> {
        let (sink, answer) = oneshot::channel();
        let id = self.push(node, name, Some(deadline), ReplySink::Ask(sink))?;
        Ok(self.remotes.0.outgoing.pending(id, answer))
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
        sink: ReplySink,
    ) -> Result<CallId, Reason> {
        let place = Place::Named { node: node.clone(), name: name.clone() };
        let key =
            StreamKey::new(&self.remotes.0.context, Target { kind: self.kind.clone(), place });
        let call = OutgoingCall::new(self.envelope.clone(), deadline, sink, None);
        let pushed = self.remotes.send(&key, call);
        pushed.map_err(
            |_| if self.remotes.is_closed() { Reason::Stopped } else { Reason::MailboxFull },
        )
    }
}
