//! One call in the outbox, and who waits for it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    actor::{Failure, Fence, Reason},
    codec::frame::Raw,
    env::Moment,
    remote::{
        Envelope, REPEAT_WINDOW, Remotes, Responder, Target,
        bundle::Arrived,
        epochs::Stamp,
        wire::{Answer, Written},
    },
};

/// Counted for each call beside its body: about what it and its stream take in memory.
const CALL_OVERHEAD: usize = 1024;

pub(in crate::remote) enum Sink {
    Tell,
    Ask(oneshot::Sender<Result<Bytes, Failure>>),
    Relay(Responder),
}

pub(in crate::remote) struct Outgoing {
    pub(super) envelope: Envelope,
    /// `None` for a tell.
    pub(super) deadline: Option<Instant>,
    pub(in crate::remote) sink: Sink,
    /// The sharded actor that makes the call, if one does.
    pub(super) origin: Option<Arc<dyn Fence>>,
    /// For a call that is being relayed, its caller's.
    pub(in crate::remote) first_stamp: Option<Stamp>,
    pub(super) in_flight: bool,
    /// When an envelope with a request key was first sent.
    first_sent: Option<Moment>,
    /// An earlier attempt may have been handled.
    may_have_run: bool,
    /// Since when it has kept its origin's shard from moving.
    blocking_since: Option<Instant>,
}

impl Outgoing {
    pub(in crate::remote) fn new(
        envelope: Envelope,
        deadline: Option<Instant>,
        sink: Sink,
        origin: Option<Arc<dyn Fence>>,
    ) -> Self {
        Self {
            envelope,
            deadline,
            sink,
            origin,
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

    /// What it takes of its stream's window. A teller needs more on their way to keep the target
    /// busy. Behind more asks a reply would only come later, and more durable tells would outrun
    /// their shard's room for uncommitted writes.
    pub(super) fn places(&self) -> usize {
        if self.deadline.is_some() || self.envelope.request.is_some() { 4 } else { 1 }
    }

    /// For a frame in which it follows `last`. The clock is read once, into `now`, if at all.
    pub(super) fn written(
        &self,
        call: u64,
        last: Option<&Self>,
        now: &mut Option<Instant>,
    ) -> Written<'_> {
        let Envelope { name, body, request, trace } = &self.envelope;
        let left =
            |at: Instant| at.saturating_duration_since(*now.get_or_insert_with(Instant::now));
        Written {
            call,
            name: last.is_none_or(|last| last.envelope.name != *name).then_some(name),
            body: Raw(body),
            budget: self.deadline.map(left),
            request: request.clone(),
            trace: trace.clone(),
            first_stamp: self.first_stamp,
        }
    }

    /// For a target on this node.
    pub(super) fn arrived(&self, number: u64) -> Arrived {
        let Self { deadline, first_stamp, .. } = *self;
        Arrived { number, envelope: self.envelope.clone(), deadline, first_stamp }
    }

    /// It has its place in a stream.
    pub(super) fn enter(&mut self, remotes: &Remotes) {
        match (&self.sink, &mut self.envelope.request) {
            (Sink::Relay(_), Some(request)) if request.is_repeat => self.start_window(remotes),
            (Sink::Relay(_), _) | (_, None) => {}
            (_, Some(request)) => request.number = remotes.0.requests.fetch_add(1, Relaxed),
        }
    }

    /// Starts the time within which it may be sent again.
    pub(super) fn start_window(&mut self, remotes: &Remotes) {
        if self.envelope.request.is_some() {
            self.first_sent.get_or_insert_with(|| remotes.0.actors.env().now());
        }
    }

    /// Nothing is known of the attempt in flight. Returns whether its key makes another safe.
    pub(super) fn doubt(&mut self) -> bool {
        self.may_have_run = true;
        self.envelope.request.as_mut().map(|request| request.is_repeat = true).is_some()
    }

    /// Whether the record of an earlier attempt might expire before the next is handled.
    pub(super) fn is_too_late(&self, remotes: &Remotes) -> bool {
        let is_old = |sent| remotes.0.actors.env().now().since(sent) > REPEAT_WINDOW;
        !self.in_flight && self.envelope.is_repeat() && self.first_sent.is_some_and(is_old)
    }

    /// Whether this is an ask for which a move has waited longer than `grace`. Its target may in
    /// turn be waiting for that move.
    pub(super) fn blocks_a_move(&mut self, grace: Duration, now: Instant) -> bool {
        let is_moving = |origin: &Arc<dyn Fence>| origin.tenancy().is_some_and(|it| it.is_moving);
        let blocks = !self.in_flight
            && self.deadline.is_some()
            && self.origin.as_ref().is_some_and(is_moving);
        blocks && now >= *self.blocking_since.get_or_insert(now) + grace
    }

    /// What to report of `failure`, given what may have happened before.
    pub(super) fn judge(&self, failure: Failure) -> Failure {
        match failure {
            Failure::NotDelivered(reason) if self.may_have_run => Failure::OutcomeUnknown(reason),
            other => other,
        }
    }

    pub(super) fn finish(self, remotes: &Remotes, target: &Target, answer: Answer) {
        let answer = match answer {
            Answer::Failed(Failure::NotDelivered(unknown @ Reason::Unknown(_))) => {
                let withheld = remotes.0.locator.withheld(&target.kind, &self.envelope.name);
                Answer::Failed(self.judge(Failure::NotDelivered(withheld.unwrap_or(unknown))))
            }
            Answer::Failed(failure) => Answer::Failed(self.judge(failure)),
            other => other,
        };
        match (self.sink, answer) {
            (Sink::Relay(mut responder), answer) => responder.answer(answer),
            (Sink::Ask(caller), Answer::Reply(reply)) => drop(caller.send(Ok(reply))),
            (Sink::Ask(caller), Answer::Failed(failure)) => drop(caller.send(Err(failure))),
            (Sink::Tell, Answer::Failed(failure)) => {
                remotes.0.actors.dead_letter(&target.to_string(), &self.envelope.name, failure);
            }
            (Sink::Ask(_) | Sink::Tell, _) => {}
        }
    }
}
