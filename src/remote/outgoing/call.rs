//! One outgoing call, and who waits for its answer.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{sync::oneshot, time::Instant};

use super::permits::Permit;
use crate::{
    actor::{Failure, Fence, Reason},
    codec::frame::Raw,
    env::Moment,
    remote::{
        Priority,
        admission::LARGE_BYTES,
        batch::ReceivedCall,
        context::CallContext,
        epochs::EpochStamp,
        responder::Responder,
        wire::{CallAnswer, Envelope, REPEAT_WINDOW, Target, WireCall},
    },
};

/// Counted for each call beside its body: about what it and its stream take in memory.
const CALL_OVERHEAD: usize = 1024;

/// Where the answer goes.
pub(in crate::remote) enum ReplySink {
    Tell,
    Ask(oneshot::Sender<Result<Bytes, Failure>>),
    Relay(Responder),
}

pub(in crate::remote) struct OutgoingCall {
    /// Its place in its stream.
    pub(super) number: u64,
    pub(super) envelope: Envelope,
    /// `None` for a tell.
    pub(super) deadline: Option<Instant>,
    pub(in crate::remote) sink: ReplySink,
    /// The sharded actor that makes the call, if one does.
    pub(super) fence: Option<Arc<dyn Fence>>,
    /// For a call that is being relayed, its caller's.
    pub(in crate::remote) first_stamp: Option<EpochStamp>,
    pub(super) in_flight: bool,
    /// When an envelope with a request key was first sent.
    first_sent: Option<Moment>,
    /// An earlier attempt may have been handled.
    may_have_run: bool,
    /// Since when it has kept its caller's shard from moving.
    blocking_since: Option<Instant>,
    /// Only for a call that needs a [permit](super::permits).
    pub(super) large: Option<Box<LargeWrite>>,
}

pub(super) struct LargeWrite {
    pub(super) made: Instant,
    /// While it is in flight, and counts.
    pub(super) permit: Option<Permit>,
}

impl OutgoingCall {
    pub(in crate::remote) fn new(
        envelope: Envelope,
        deadline: Option<Instant>,
        sink: ReplySink,
        fence: Option<Arc<dyn Fence>>,
    ) -> Self {
        let needs_permit = envelope.body.len() > LARGE_BYTES
            && envelope.request.as_ref().is_some_and(|it| it.priority != Priority::Begun);
        Self {
            large: needs_permit
                .then(|| Box::new(LargeWrite { made: Instant::now(), permit: None })),
            number: 0,
            envelope,
            deadline,
            sink,
            fence,
            first_stamp: None,
            in_flight: false,
            first_sent: None,
            may_have_run: false,
            blocking_since: None,
        }
    }

    pub(super) fn weight(&self) -> usize {
        self.envelope.body.len() + CALL_OVERHEAD
    }

    /// What it takes of its stream's window. Plain tells take least, since many must be on their
    /// way to keep the target busy. More asks would only delay each other's replies, and more
    /// durable tells would outrun their shard's room for uncommitted writes. A wait keeps
    /// nobody busy.
    pub(super) fn credits(&self) -> usize {
        match &self.envelope.request {
            Some(request) if request.priority == Priority::Waiting => 0,
            None if self.deadline.is_none() => 1,
            _ => 4,
        }
    }

    /// It is no longer in flight.
    pub(super) fn land(&mut self) {
        self.in_flight = false;
        if let Some(large) = &mut self.large {
            large.permit = None;
        }
    }

    /// For a frame in which it follows `last`. The clock is read once, into `now`, if at all.
    pub(super) fn to_wire(&self, last: Option<&Self>, now: &mut Option<Instant>) -> WireCall<'_> {
        let Envelope { name, body, request, trace } = &self.envelope;
        let left =
            |at: Instant| at.saturating_duration_since(*now.get_or_insert_with(Instant::now));
        WireCall {
            call: self.number,
            name: last.is_none_or(|last| last.envelope.name != *name).then_some(name),
            body: Raw(body),
            budget: self.deadline.map(left),
            request: request.clone(),
            trace: trace.clone(),
            first_stamp: self.first_stamp,
        }
    }

    /// For a target on this node.
    pub(super) fn to_received(&self) -> ReceivedCall {
        let Self { number, deadline, first_stamp, .. } = *self;
        ReceivedCall { number, envelope: self.envelope.clone(), deadline, first_stamp }
    }

    /// Called when it enters its stream, so that request keys are numbered in the order of sending.
    pub(super) fn enter(&mut self, context: &CallContext, target: &Target) {
        match (&self.sink, &mut self.envelope.request) {
            (ReplySink::Relay(_), Some(request)) if request.is_repeat => {
                self.start_repeat_window(context)
            }
            (ReplySink::Relay(_), _) | (_, None) => {}
            (_, Some(request)) => context.requests.assign(request, context.shard_of(&target.place)),
        }
    }

    /// Starts the time within which it may be sent again.
    pub(super) fn start_repeat_window(&mut self, context: &CallContext) {
        if self.envelope.request.is_some() {
            self.first_sent.get_or_insert_with(|| context.actors.env().now());
        }
    }

    /// Nothing is known of the attempt in flight. Returns whether its key makes another safe.
    pub(super) fn mark_in_doubt(&mut self) -> bool {
        self.may_have_run = true;
        self.envelope.request.as_mut().map(|request| request.is_repeat = true).is_some()
    }

    /// Whether the record of an earlier attempt might expire before the next is handled.
    pub(super) fn is_too_late(&self, context: &CallContext) -> bool {
        let is_old = |sent| context.actors.env().now().since(sent) > REPEAT_WINDOW;
        !self.in_flight && self.envelope.is_repeat() && self.first_sent.is_some_and(is_old)
    }

    /// Whether this is an ask for which a move has waited longer than `grace`. Its target may in
    /// turn be waiting for that move.
    pub(super) fn blocks_a_move(&mut self, grace: Duration, now: Instant) -> bool {
        let is_moving = |fence: &Arc<dyn Fence>| fence.lease_info().is_some_and(|it| it.is_moving);
        let blocks = !self.in_flight
            && self.deadline.is_some()
            && self.fence.as_ref().is_some_and(is_moving);
        blocks && now >= *self.blocking_since.get_or_insert(now) + grace
    }

    /// What to report of `failure`, given what may have happened before.
    pub(super) fn report_as(&self, failure: Failure) -> Failure {
        match failure {
            Failure::NotDelivered(reason) if self.may_have_run => Failure::OutcomeUnknown(reason),
            other => other,
        }
    }

    pub(super) fn finish(self, context: &CallContext, target: &Target, answer: CallAnswer) {
        let answer = match answer {
            CallAnswer::Failed(Failure::NotDelivered(unknown @ Reason::Unknown(_))) => {
                let withheld = context.locator.withheld(&target.kind, &self.envelope.name);
                CallAnswer::Failed(
                    self.report_as(Failure::NotDelivered(withheld.unwrap_or(unknown))),
                )
            }
            CallAnswer::Failed(failure) => CallAnswer::Failed(self.report_as(failure)),
            other => other,
        };
        match (self.sink, answer) {
            (ReplySink::Relay(mut responder), answer) => responder.answer(answer),
            (ReplySink::Ask(caller), CallAnswer::Reply(reply)) => drop(caller.send(Ok(reply))),
            (ReplySink::Ask(caller), CallAnswer::Failed(failure)) => {
                drop(caller.send(Err(failure)))
            }
            (ReplySink::Tell, CallAnswer::Failed(failure)) => {
                context.actors.dead_letter(&target.to_string(), &self.envelope.name, failure);
            }
            (ReplySink::Ask(_) | ReplySink::Tell, _) => {}
        }
    }
}
