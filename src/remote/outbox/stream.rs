//! The calls to one target, in order.
//!
//! All calls in flight are on one path. A leader that refuses one refuses all later ones, so when
//! each has been answered or given up, those refused can go to the next leader in their order.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::{Full, Key, path::Path};
use crate::{
    actor::{Failure, Reason},
    codec::frame,
    ids::Term,
    remote::{
        Letter, Remotes, Ticket,
        wire::{Answer, Call, CallId, Frame, Via},
    },
    transport::Service,
};

/// The window: what one node may have on its way to, or in the mailbox of, one actor.
const CALLS_MAX: usize = 1024;
const BYTES_MAX: usize = 4 * 1024 * 1024;

/// Counted for each call beside its body: about what it and its stream take in memory.
const CALL_OVERHEAD: usize = 512;

/// How long a tell waits for a leader or a connection. Longer than the slowest planned move.
const TELL_PATIENCE: Duration = Duration::from_secs(30);

/// How long the old leader's answers may trail the news of a new one.
const STRAGGLER_GRACE: Duration = Duration::from_secs(1);

/// Who waits for a call's outcome.
pub(in crate::remote) enum Sink {
    Tell,
    Ask(oneshot::Sender<Result<Bytes, Failure>>),
    Relay(Ticket),
}

pub(in crate::remote) struct Outgoing {
    letter: Letter,
    /// `None` for a tell.
    deadline: Option<Instant>,
    pub(in crate::remote) sink: Sink,
    in_flight: bool,
}

impl Outgoing {
    pub(in crate::remote) fn new(letter: Letter, deadline: Option<Instant>, sink: Sink) -> Self {
        Self { letter, deadline, sink, in_flight: false }
    }

    fn weight(&self) -> usize {
        self.letter.body.len() + CALL_OVERHEAD
    }
}

pub(super) struct Stream {
    id: u64,
    key: Key,
    calls: BTreeMap<u64, Outgoing>,
    next_call: u64,
    /// Calls before this one have been sent on the present path.
    unsent_from: u64,
    in_flight: usize,
    bytes: usize,
    path: Option<Path>,
    /// The path is in doubt, so nothing more goes down it.
    held: bool,
    superseded_at: Option<Instant>,
    /// The latest term in which a call was refused.
    over: Option<Term>,
    /// Since when, and why, there has been no path.
    blocked: Option<(Instant, Reason)>,
    /// A thread is delivering calls to this node.
    delivering: bool,
    room: Option<Arc<Notify>>,
}

impl Stream {
    pub(super) fn new(id: u64, key: Key) -> Self {
        Self {
            id,
            key,
            calls: BTreeMap::new(),
            next_call: 0,
            unsent_from: 0,
            in_flight: 0,
            bytes: 0,
            path: None,
            held: false,
            superseded_at: None,
            over: None,
            blocked: None,
            delivering: false,
            room: None,
        }
    }

    pub(super) fn key(&self) -> &Key {
        &self.key
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn is_idle(&self) -> bool {
        self.calls.is_empty() && !self.delivering
    }

    pub(super) fn push(&mut self, call: Outgoing) -> Result<u64, Box<Full>> {
        if self.calls.len() >= CALLS_MAX || self.bytes >= BYTES_MAX {
            return Err(Box::new(Full {
                call,
                room: Some(self.room.get_or_insert_default().clone()),
            }));
        }
        self.bytes += call.weight();
        self.calls.insert(self.next_call, call);
        self.next_call += 1;
        Ok(self.next_call - 1)
    }

    /// Sends what can be sent. Calls for this node are returned: the caller delivers them and
    /// then calls [`Stream::delivered`].
    pub(super) fn send(&mut self, remotes: &Remotes) -> Option<Vec<Call>> {
        if self.delivering || self.calls.len() == self.in_flight {
            return None;
        }
        if self.in_flight == 0 {
            (self.unsent_from, self.held, self.superseded_at) = (0, false, None);
            let chosen = Path::choose(remotes, &self.key, self.over);
            let since = self.blocked.take().map(|(since, _)| since);
            self.blocked =
                chosen.as_ref().err().map(|why| (since.unwrap_or_else(Instant::now), why.clone()));
            self.path = chosen.ok();
        }
        let path = self.path.as_ref().filter(|_| !self.held)?;
        let mut local = Vec::new();
        for (&number, outgoing) in self.calls.range_mut(self.unsent_from..) {
            let call = Call {
                id: CallId { stream: self.id, call: number },
                target: self.key.target.clone(),
                via: path.via,
                letter: outgoing.letter.clone(),
                budget: outgoing.deadline.map(|at| at.saturating_duration_since(Instant::now())),
            };
            match &path.link {
                None => local.push(call),
                Some(link) => {
                    if link
                        .try_send(Service::Calls, self.id, frame::encode(&Frame::Call(call)))
                        .is_err()
                    {
                        break;
                    }
                }
            }
            outgoing.in_flight = true;
            (self.in_flight, self.unsent_from) = (self.in_flight + 1, number + 1);
        }
        self.delivering = !local.is_empty();
        self.delivering.then_some(local)
    }

    pub(super) fn delivered(&mut self) {
        self.delivering = false;
    }

    /// Returns whether calls are now waiting with none in flight.
    pub(super) fn answered(&mut self, remotes: &Remotes, call: u64, answer: Answer) -> bool {
        let Some(outgoing) = self.calls.get_mut(&call).filter(|it| it.in_flight) else {
            return false;
        };
        match (answer, self.path.as_ref().map(|path| path.via)) {
            (Answer::Redirect, Some(Via::Leader(term))) => {
                outgoing.in_flight = false;
                self.in_flight -= 1;
                (self.over, self.held) = (Some(term), true);
            }
            (answer, _) => self.finish(remotes, call, answer),
        }
        self.in_flight == 0 && !self.calls.is_empty()
    }

    pub(super) fn abandon(&mut self, call: u64) -> Option<Failure> {
        let outgoing = self.remove(call)?;
        Some(self.failure(&outgoing, Reason::Timeout))
    }

    /// Gives up on a path that is gone, and on calls that have waited too long.
    pub(super) fn review(&mut self, remotes: &Remotes, now: Instant) {
        if let Some(path) = self.path.as_ref().filter(|_| self.in_flight > 0) {
            let (is_silent, is_superseded) =
                (path.is_silent(), path.is_superseded(remotes, &self.key));
            let is_refused = matches!(path.via, Via::Leader(term) if self.over == Some(term));
            self.held = is_silent || is_superseded || is_refused;
            // The old leader's lease is over, so it takes no more; but it may have taken some.
            let is_overdue = is_superseded
                && (is_silent || now >= *self.superseded_at.get_or_insert(now) + STRAGGLER_GRACE);
            if path.is_closed() {
                self.fail(remotes, Reason::Unreachable, |call| call.in_flight);
            } else if is_overdue {
                self.fail(remotes, Reason::Moved, |call| call.in_flight);
            }
        }
        let is_hopeless =
            self.blocked.as_ref().is_some_and(|(since, _)| now >= *since + TELL_PATIENCE);
        if is_hopeless || !self.key.may_relay {
            self.fail(remotes, Reason::Timeout, |call| match (&call.sink, call.deadline) {
                // Its caller has been told that it failed, and may have sent later ones.
                (Sink::Relay(ticket), _) if ticket.is_orphaned() => true,
                (_, Some(deadline)) => now >= deadline,
                (_, None) => is_hopeless,
            });
        }
    }

    pub(super) fn close(mut self, remotes: &Remotes) {
        self.blocked = None;
        self.fail(remotes, Reason::Stopped, |_| true);
    }

    fn fail(&mut self, remotes: &Remotes, reason: Reason, is_lost: impl Fn(&Outgoing) -> bool) {
        let lost = self.calls.iter().filter(|(_, call)| is_lost(call));
        let lost: Vec<_> =
            lost.map(|(&id, call)| (id, self.failure(call, reason.clone()))).collect();
        for (id, failure) in lost {
            self.finish(remotes, id, Answer::Failed(failure));
        }
    }

    fn failure(&self, call: &Outgoing, reason: Reason) -> Failure {
        match &self.blocked {
            _ if call.in_flight => Failure::OutcomeUnknown(reason),
            Some((_, obstacle)) => Failure::NotDelivered(obstacle.clone()),
            None => Failure::NotDelivered(reason),
        }
    }

    fn finish(&mut self, remotes: &Remotes, call: u64, answer: Answer) {
        let Some(Outgoing { sink, letter, .. }) = self.remove(call) else { return };
        match (sink, answer) {
            (Sink::Relay(mut ticket), answer) => ticket.answer(answer),
            (Sink::Ask(caller), Answer::Reply(reply)) => drop(caller.send(Ok(reply))),
            (Sink::Ask(caller), Answer::Failed(failure)) => drop(caller.send(Err(failure))),
            (
                Sink::Tell,
                Answer::Failed(Failure::NotDelivered(why) | Failure::OutcomeUnknown(why)),
            ) => {
                remotes.0.actors.dead_letter(&self.key.target.to_string(), &letter.name, why);
            }
            (Sink::Ask(_) | Sink::Tell, _) => {}
        }
    }

    fn remove(&mut self, call: u64) -> Option<Outgoing> {
        let outgoing = self.calls.remove(&call)?;
        self.in_flight -= usize::from(outgoing.in_flight);
        self.bytes -= outgoing.weight();
        match &self.room {
            Some(room) if self.calls.is_empty() => room.notify_waiters(),
            Some(room) => room.notify_one(),
            None => {}
        }
        Some(outgoing)
    }
}
