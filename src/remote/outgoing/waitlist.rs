//! Calls that have found no room. They get it in the order in which they came, so none passes an
//! earlier one of its sender, and a sender that never pauses starves no other.

use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{
    DeliverLocally, OutgoingCall, OutgoingCalls, SLOTS, StreamKey,
    stream::{CallStream, Waitlisted},
};
use crate::{actor::Reason, remote::wire::CallId};

/// Dropping it takes the call back, unless that has left this node.
pub(in crate::remote) struct WaitingCall<'a> {
    calls: &'a OutgoingCalls,
    /// `None` once its sender knows the verdict.
    id: Option<CallId>,
    is_ask: bool,
    verdict: oneshot::Receiver<Result<(), Reason>>,
}

impl OutgoingCalls {
    pub(in crate::remote) fn join_waitlist(
        &self,
        key: &StreamKey,
        call: Box<OutgoingCall>,
    ) -> Result<WaitingCall<'_>, Reason> {
        let mut group = self.group(key.hash);
        if group.is_closed {
            return Err(Reason::Stopped);
        } else if group.streams.len() as u64 >= SLOTS / 2 {
            return Err(Reason::MailboxFull);
        }
        let stream = self.find_or_open(&mut group, key);
        let (sender, verdict) = oneshot::channel();
        let is_ask = call.deadline.is_some();
        let call = Waitlisted { call: *call, verdict: sender };
        let join = |it: &mut CallStream| (it.join_waitlist(call), it.should_admit());
        let (call, should_admit) = group.with(stream, join).expect("it was just opened");
        // The answers that would have admitted it may have come since it was refused.
        if should_admit {
            group.admit_waiting(&self.context, stream);
        }
        Ok(WaitingCall { calls: self, id: Some(CallId { stream, call }), is_ask, verdict })
    }
}

impl WaitingCall<'_> {
    /// Resolves when the call has room in its stream, as after a push.
    pub(in crate::remote) async fn send(
        mut self,
        local: DeliverLocally<'_>,
        deadline: Instant,
    ) -> Result<CallId, Reason> {
        let heard = timeout_at(deadline, &mut self.verdict).await.map(Result::ok);
        let id @ CallId { stream, call } = self.id.take().expect("only this takes it");
        let mut group = self.calls.group(stream);
        if heard.is_err() && group.with(stream, |it| it.leave_waitlist(call)) == Some(true) {
            return Err(Reason::MailboxFull);
        }
        let verdict = heard.unwrap_or_else(|_| self.verdict.try_recv().ok());
        verdict.unwrap_or(Err(Reason::Stopped))?;
        self.calls.send(local, stream, group, CallStream::send);
        Ok(id)
    }
}

impl Drop for WaitingCall<'_> {
    fn drop(&mut self) {
        let Some(CallId { stream, call }) = self.id else { return };
        let end = if self.is_ask { CallStream::abandon } else { CallStream::withdraw };
        self.calls.group(stream).with(stream, |it| {
            if !it.leave_waitlist(call) {
                end(it, &self.calls.context, call);
            }
        });
    }
}
