//! Calls that have found no room. They get it in the order in which they came, so none passes an
//! earlier one of its sender, and a sender that never pauses starves no other.
//!
//! Whoever brings the answer that frees their room sends them; other room is found at the next
//! review. An ask's caller is woken only by its answer, so a backlog costs little throughput.

use std::{collections::BTreeMap, time::Duration};

use tokio::{sync::oneshot, time::Instant};

use super::call::{OutgoingCall, ReplySink};
use crate::actor::{Failure, Reason};

pub(super) struct Waitlisted {
    pub(super) call: Box<OutgoingCall>,
    /// Tells the sender of a tell that it has room, or why it gets none.
    pub(super) has_room: Option<oneshot::Sender<Result<(), Reason>>>,
}

impl Waitlisted {
    fn refuse(self, reason: Reason) {
        match (self.has_room, self.call.sink) {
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
    has_sharded_caller: bool,
}

impl Waitlist {
    pub(super) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub(super) fn join(&mut self, number: u64, waiting: Waitlisted) {
        self.has_sharded_caller =
            waiting.call.fence.is_some() || (self.has_sharded_caller && !self.is_empty());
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
        if self.has_sharded_caller {
            let blocking = self.calls.extract_if(.., |_, it| it.call.blocks_a_move(grace, now));
            blocking.for_each(|(_, waiting)| waiting.refuse(Reason::MailboxFull));
        }
    }

    pub(super) fn close(self) {
        self.calls.into_values().for_each(|waiting| waiting.refuse(Reason::Stopped));
    }
}
