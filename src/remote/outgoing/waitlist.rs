//! Calls that have found no room. They get it in the order in which they came, so none passes an
//! earlier one of its sender, and a sender that never pauses starves no other.
//!
//! Whoever frees the room sends them. An ask's caller is woken only by its answer, so a backlog
//! costs no throughput and is soon worked off.

use std::{collections::BTreeMap, time::Duration};

use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{OutgoingCall, OutgoingCalls, ReplySink, SLOTS, StreamKey, stream::CallStream};
use crate::{
    actor::{Failure, Reason},
    remote::wire::CallId,
};

pub(super) struct Waitlisted {
    pub(super) call: Box<OutgoingCall>,
    /// Tells the sender of a tell that it has room, or why it gets none.
    pub(super) verdict: Option<oneshot::Sender<Result<(), Reason>>>,
}

impl Waitlisted {
    fn refuse(self, reason: Reason) {
        match (self.verdict, self.call.sink) {
            (Some(sender), _) => drop(sender.send(Err(reason))),
            (None, ReplySink::Ask(caller)) => drop(caller.send(Err(Failure::NotDelivered(reason)))),
            (None, _) => unreachable!("only tells and asks wait"),
        }
    }
}

/// One stream's.
#[derive(Default)]
pub(super) struct Waitlist {
    calls: BTreeMap<u64, Waitlisted>,
    /// Since it was last empty, a sharded actor has had a call in it.
    has_fenced: bool,
}

impl Waitlist {
    pub(super) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub(super) fn join(&mut self, number: u64, waiting: Waitlisted) {
        self.has_fenced = waiting.call.fence.is_some() || (self.has_fenced && !self.is_empty());
        self.calls.insert(number, waiting);
    }

    /// Says whether the call was still waiting.
    pub(super) fn leave(&mut self, number: u64) -> bool {
        self.calls.remove(&number).is_some()
    }

    pub(super) fn first(&self) -> Option<&OutgoingCall> {
        self.calls.first_key_value().map(|(_, waiting)| &*waiting.call)
    }

    pub(super) fn pop(&mut self) -> Option<(u64, Waitlisted)> {
        self.calls.pop_first()
    }

    pub(super) fn refuse_what_blocks_a_move(&mut self, grace: Duration, now: Instant) {
        if self.has_fenced {
            let blocking = self.calls.extract_if(.., |_, it| it.call.blocks_a_move(grace, now));
            blocking.for_each(|(_, waiting)| waiting.refuse(Reason::MailboxFull));
        }
    }

    pub(super) fn close(self) {
        self.calls.into_values().for_each(|waiting| waiting.refuse(Reason::Stopped));
    }
}

impl OutgoingCalls {
    /// The ask is then [pending](Self::pending), like one that has found room.
    pub(in crate::remote) fn waitlist_ask(
        &self,
        key: &StreamKey,
        call: Box<OutgoingCall>,
    ) -> Result<CallId, Reason> {
        self.waitlist(key, Waitlisted { call, verdict: None })
    }

    pub(in crate::remote) fn waitlist_tell(
        &self,
        key: &StreamKey,
        call: Box<OutgoingCall>,
    ) -> Result<WaitingTell<'_>, Reason> {
        let (sender, verdict) = oneshot::channel();
        let id = self.waitlist(key, Waitlisted { call, verdict: Some(sender) })?;
        Ok(WaitingTell { calls: self, id: Some(id), verdict })
    }

    fn waitlist(&self, key: &StreamKey, waiting: Waitlisted) -> Result<CallId, Reason> {
        let mut group = self.group(key.hash);
        if group.is_closed {
            return Err(Reason::Stopped);
        } else if group.streams.len() as u64 >= SLOTS / 2 {
            return Err(Reason::MailboxFull);
        }
        let stream = self.find_or_open(&mut group, key);
        let join = |it: &mut CallStream| (it.join_waitlist(waiting), it.should_admit());
        let (call, should_admit) = group.with(stream, join).expect("it was just opened");
        // The answers that would have admitted it may have come since it was refused.
        if should_admit {
            self.admit_and_send(&mut group, stream);
        }
        Ok(CallId { stream, call })
    }
}

/// Dropping it takes the tell back, unless that has left this node.
pub(in crate::remote) struct WaitingTell<'a> {
    calls: &'a OutgoingCalls,
    /// `None` once its sender knows the verdict.
    id: Option<CallId>,
    verdict: oneshot::Receiver<Result<(), Reason>>,
}

impl WaitingTell<'_> {
    /// Resolves when the tell has room in its stream.
    pub(in crate::remote) async fn admitted(mut self, deadline: Instant) -> Result<(), Reason> {
        let heard = timeout_at(deadline, &mut self.verdict).await.map(Result::ok);
        let CallId { stream, call } = self.id.take().expect("only this takes it");
        let leave = |it: &mut CallStream| it.waitlist.leave(call);
        if heard.is_err() && self.calls.group(stream).with(stream, leave) == Some(true) {
            return Err(Reason::MailboxFull);
        }
        let verdict = heard.unwrap_or_else(|_| self.verdict.try_recv().ok());
        verdict.unwrap_or(Err(Reason::Stopped))
    }
}

impl Drop for WaitingTell<'_> {
    fn drop(&mut self) {
        if let Some(CallId { stream, call }) = self.id {
            self.calls.group(stream).with(stream, |it| it.withdraw(&self.calls.context, call));
        }
    }
}
