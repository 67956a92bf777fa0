//! How an ask or a tell that has found no room joins its stream's [waitlist](super::waitlist).

use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{
    OutgoingCall, OutgoingCalls, SLOTS, StreamKey, stream::CallStream, waitlist::Waitlisted,
};
use crate::{actor::Reason, remote::wire::CallId};

impl OutgoingCalls {
    /// The ask is then [pending](Self::pending), like one that has found room.
    pub(in crate::remote) fn waitlist_ask(
        &self,
        key: &StreamKey,
        call: Box<OutgoingCall>,
    ) -> Result<CallId, Reason> {
        self.waitlist(key, Waitlisted { call, has_room: None })
    }

    pub(in crate::remote) fn waitlist_tell(
        &self,
        key: &StreamKey,
        call: Box<OutgoingCall>,
    ) -> Result<WaitingTell<'_>, Reason> {
        let (sender, has_room) = oneshot::channel();
        let id = self.waitlist(key, Waitlisted { call, has_room: Some(sender) })?;
        Ok(WaitingTell { calls: self, id: Some(id), has_room })
    }

    fn waitlist(&self, key: &StreamKey, waiting: Waitlisted) -> Result<CallId, Reason> {
        let mut group = self.group(key.hash);
        if group.is_closed {
            return Err(Reason::Stopped);
        } else if group.streams.len() as u64 >= SLOTS / 2 {
            return Err(Reason::MailboxFull);
        }
        let stream = self.find_or_open(&mut group, key);
        let join = |it: &mut CallStream| (it.join_waitlist(waiting), it.should_promote());
        let (call, should_promote) = group.with(stream, join).expect("it was just opened");
        // The answers that would have given it room may have come since it was refused.
        if should_promote {
            self.promote_and_send(&mut group, stream);
        }
        Ok(CallId { stream, call })
    }
}

/// Dropping it takes the tell back, unless that has left this node.
pub(in crate::remote) struct WaitingTell<'a> {
    calls: &'a OutgoingCalls,
    /// `None` once its sender knows whether it has room.
    id: Option<CallId>,
    has_room: oneshot::Receiver<Result<(), Reason>>,
}

impl WaitingTell<'_> {
    /// Resolves when the tell has room in its stream.
    pub(in crate::remote) async fn until_room(mut self, deadline: Instant) -> Result<(), Reason> {
        let heard = timeout_at(deadline, &mut self.has_room).await.map(Result::ok);
        let CallId { stream, call } = self.id.take().expect("only this takes it");
        let leave = |it: &mut CallStream| it.waitlist.leave(call);
        if heard.is_err() && self.calls.group(stream).with(stream, leave) == Some(true) {
            return Err(Reason::MailboxFull);
        }
        let has_room = heard.unwrap_or_else(|_| self.has_room.try_recv().ok());
        has_room.unwrap_or(Err(Reason::Stopped))
    }
}

impl Drop for WaitingTell<'_> {
    fn drop(&mut self) {
        if let Some(CallId { stream, call }) = self.id {
            self.calls.group(stream).with(stream, |it| it.withdraw(&self.calls.context, call));
        }
    }
}
