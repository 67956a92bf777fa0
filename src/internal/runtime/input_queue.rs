//! What waits for a service, by priority: work that has begun, then new calls, then listings.

use std::{collections::VecDeque, sync::Arc};

use actix::Message;
use parking_lot::Mutex;

use super::driver::Input;
use crate::{actor::Reason, remote::Priority};

/// An input is passed by at most this many of higher ranks once it is the first of its own. So work
/// that keeps itself going cannot shut out new calls, nor those the listings.
const PASSED_MAX: u32 = 8;

/// One for each [`Priority::rank`]. The tickets' mailbox or the callers' windows bound them.
#[derive(Default)]
pub(super) struct InputQueue(Mutex<[RankedInputs; 3]>);

#[derive(Default)]
struct RankedInputs {
    inputs: VecDeque<Input>,
    passed: u32,
}

/// Stands for one input in a mailbox or a channel, and is exchanged for whichever is then the most
/// urgent. If it is dropped instead, so is the least urgent.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Ticket(Option<Arc<InputQueue>>);

impl InputQueue {
    pub(super) fn push(self: &Arc<Self>, input: Input) -> Ticket {
        let priority = match &input {
            Input::Call(_, call) => call.envelope.priority(),
            _ => Priority::Begun,
        };
        self.0.lock()[priority.rank()].inputs.push_back(input);
        Ticket(Some(self.clone()))
    }

    fn pop_most_urgent(&self) -> Option<Input> {
        let mut ranks = self.0.lock();
        let is_overdue = |it: &RankedInputs| it.passed >= PASSED_MAX && !it.inputs.is_empty();
        let rank = ranks.iter().position(is_overdue);
        let rank = rank.or_else(|| ranks.iter().position(|it| !it.inputs.is_empty()))?;
        ranks[rank].passed = 0;
        for lower in ranks[rank + 1..].iter_mut().filter(|it| !it.inputs.is_empty()) {
            lower.passed += 1;
        }
        ranks[rank].inputs.pop_front()
    }

    fn pop_least_urgent(&self) -> Option<Input> {
        self.0.lock().iter_mut().rev().find_map(|it| it.inputs.pop_back())
    }
}

impl Ticket {
    pub(super) fn redeem(mut self) -> Input {
        let input = self.0.take().and_then(|queue| queue.pop_most_urgent());
        input.expect("each ticket has an input")
    }

    /// For a ticket that found no room.
    pub(super) fn refuse(mut self, reason: Reason) {
        let input = self.0.take().and_then(|queue| queue.pop_least_urgent());
        if let Some(Input::Call(_, mut call)) = input
            && let Some(responder) = call.responder.take()
        {
            responder.refuse(reason);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // Dropping an input tells whoever waits for it.
        drop(self.0.take().and_then(|queue| queue.pop_least_urgent()));
    }
}
