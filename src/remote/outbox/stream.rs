//! The calls to one target, in order.
//!
//! All calls in flight are on one path. A leader that refuses one refuses all later ones, so when
//! each has been answered or given up, those refused can go to the next leader in their order.
//! A call with a request key is never given up while there is time: it is sent again.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, time::Instant};

use super::{Full, Key, Outgoing, Sink, path::Path, window::Window};
use crate::{
    actor::{Failure, Reason},
    codec::frame,
    env::Cork,
    ids::Term,
    remote::{
        Remotes, Target,
        bundle::Arrived,
        wire::{Answer, BUNDLE_CALLS_MAX, Frame, Head, Origin},
    },
    transport::Service,
};

/// The window: what one node may have on its way to, or in the mailbox of, one actor.
const PLACES: usize = 4096;
const BYTES_MAX: usize = 4 * 1024 * 1024;

/// Calls share a message up to this size, which is what one of them can keep in memory.
const BUNDLE_BYTES_MAX: usize = 2048;

/// A sender that waits is woken when it can send a batch.
const PLACES_TO_RESUME: usize = PLACES * 3 / 4;

/// How long a tell waits for a leader or a connection. Longer than the slowest planned move.
const TELL_PATIENCE: Duration = Duration::from_secs(30);

/// How long the old leader's answers may trail the news of a new one.
const STRAGGLER_GRACE: Duration = Duration::from_secs(1);

/// How long an actor whose shard is moving waits for another shard that is not served. Ten times
/// a usual move; beyond it the two are probably waiting for each other.
const DEADLOCK_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Stream {
    id: u64,
    key: Key,
    calls: Window,
    next_call: u64,
    /// Calls before this one have been sent on the present path.
    unsent_from: u64,
    in_flight: usize,
    bytes: usize,
    places: usize,
    path: Option<Path>,
    /// Counts the paths, so that a late answer from an earlier one is not mistaken.
    paths: u32,
    /// The path is in doubt, so nothing more goes down it.
    held: bool,
    superseded_at: Option<Instant>,
    /// The latest term in which a call was refused.
    over: Option<Term>,
    /// Since when, and why, there has been no path.
    blocked: Option<(Instant, Reason)>,
    /// A thread is delivering calls to this node.
    delivering: bool,
    /// The latest scheduler to owe this stream an [`Stream::uncork`].
    corked_by: Option<Cork>,
    room: Option<Arc<Notify>>,
    /// Senders that were refused, and not yet told of room.
    refused: usize,
}

/// Calls for this node.
pub(super) type Local = (Arc<Target>, Head, Vec<Arrived>);

impl Stream {
    pub(super) fn new(id: u64, key: Key) -> Self {
        Self {
            id,
            key,
            calls: Window::default(),
            next_call: 0,
            unsent_from: 0,
            in_flight: 0,
            bytes: 0,
            places: 0,
            path: None,
            paths: 0,
            held: false,
            superseded_at: None,
            over: None,
            blocked: None,
            delivering: false,
            corked_by: None,
            room: None,
            refused: 0,
        }
    }

    pub(super) fn id(&self) -> u64 {
        self.id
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

    pub(super) fn push(&mut self, remotes: &Remotes, mut call: Outgoing) -> Result<u64, Box<Full>> {
        if self.places >= PLACES || self.bytes >= BYTES_MAX {
            self.refused = PLACES.min(self.refused + 1);
            return Err(Box::new(Full {
                call,
                room: Some(self.room.get_or_insert_default().clone()),
            }));
        }
        call.enter(remotes);
        self.bytes += call.weight();
        self.places += call.places();
        self.calls.push(self.next_call, call);
        self.next_call += 1;
        if self.in_flight == 0 && !self.delivering && self.corked_by.is_none() {
            self.choose_path(remotes);
        }
        Ok(self.next_call - 1)
    }

    /// Leaves what is unsent to `cork`'s next flush, if it is for another node. Says whether it did.
    pub(super) fn cork(&mut self, remotes: &Remotes, cork: Cork) -> bool {
        if self.corked_by == Some(cork) {
            return true;
        }
        let is_corked = !self.held && self.path.as_ref().is_some_and(|path| path.link.is_some());
        if is_corked {
            self.corked_by = Some(cork);
            cork.hold(remotes.0.clone(), self.id);
        }
        is_corked
    }

    /// Sends on the path that was chosen. Returns whether what is left needs another. A link that
    /// is only full is tried again at the next tick.
    pub(super) fn uncork(&mut self, remotes: &Remotes) -> bool {
        self.corked_by = None;
        self.transmit(remotes);
        let is_open = |path: &Path| path.link.is_some() && !path.is_closed();
        self.is_stalled() && (self.held || !self.path.as_ref().is_some_and(is_open))
    }

    /// Whether calls are waiting that neither an answer nor a scheduler will send.
    pub(super) fn is_stalled(&self) -> bool {
        self.in_flight == 0 && !self.calls.is_empty() && (self.held || self.corked_by.is_none())
    }

    /// Sends what can be sent. Calls for this node are returned: the caller delivers them and
    /// then calls [`Stream::delivered`].
    pub(super) fn send(&mut self, remotes: &Remotes) -> Option<Local> {
        if self.delivering || self.calls.len() == self.in_flight {
            return None;
        }
        if self.in_flight == 0 {
            self.choose_path(remotes);
        }
        self.send_on_path(remotes)
    }

    /// As [`Self::send`], right after a push, which has chosen the path.
    pub(super) fn send_on_path(&mut self, remotes: &Remotes) -> Option<Local> {
        self.corked_by = None;
        let path = self.path.as_ref().filter(|_| !self.held && !self.delivering)?;
        if path.link.is_some() {
            self.transmit(remotes);
            return None;
        }
        let head = self.head(remotes, path);
        let unsent = self.calls.from(self.unsent_from).take(BUNDLE_CALLS_MAX);
        let mut bytes = None;
        let unsent = unsent.take_while(|(_, call)| {
            let with_it = bytes.unwrap_or(0) + call.envelope.body.len();
            let fits = bytes.replace(with_it).is_none() || with_it <= BUNDLE_BYTES_MAX;
            // The next review fails one that is too late.
            fits && !call.is_too_late(remotes)
        });
        let mut calls = Vec::with_capacity(1);
        calls.extend(unsent.map(|(number, call)| call.arrived(number)));
        self.mark_sent(remotes, calls.len());
        self.delivering = !calls.is_empty();
        self.delivering.then(|| (self.key.target.clone(), head, calls))
    }

    /// Queues all that is unsent on the path's link, if it has one, while that has room.
    fn transmit(&mut self, remotes: &Remotes) {
        let mut now = None;
        while self.calls.len() > self.in_flight && !self.held {
            let Some(path @ Path { link: Some(link), .. }) = &self.path else { return };
            let head = self.head(remotes, path);
            let mut count = 0;
            let message = frame::build(|bytes| {
                frame::append(bytes, &Frame::Calls(head, self.key.target.aim()));
                let mut last = None;
                for (number, call) in self.calls.from(self.unsent_from).take(BUNDLE_CALLS_MAX) {
                    let fits =
                        count == 0 || bytes.len() + call.envelope.body.len() <= BUNDLE_BYTES_MAX;
                    // The next review fails one that is too late.
                    if !fits || call.is_too_late(remotes) {
                        break;
                    }
                    frame::append(bytes, &call.written(number, last, &mut now));
                    (last, count) = (Some(&*call), count + 1);
                }
            });
            if count == 0 || link.try_send(Service::Calls, self.id, message).is_err() {
                return;
            }
            self.mark_sent(remotes, count);
        }
    }

    fn head(&self, remotes: &Remotes, path: &Path) -> Head {
        let origin = Origin { stream: self.id, path: self.paths };
        Head { origin, via: path.via, stamp: remotes.0.epochs.stamp(self.key.hash) }
    }

    fn mark_sent(&mut self, remotes: &Remotes, count: usize) {
        for (number, call) in self.calls.from(self.unsent_from).take(count) {
            call.start_window(remotes);
            call.in_flight = true;
            (self.in_flight, self.unsent_from) = (self.in_flight + 1, number + 1);
        }
    }

    fn choose_path(&mut self, remotes: &Remotes) {
        (self.unsent_from, self.held, self.superseded_at) = (0, false, None);
        self.paths = self.paths.wrapping_add(1);
        let origin = self.calls.first().and_then(|call| call.origin.as_ref()?.tenancy());
        let chosen = Path::choose(remotes, &self.key, origin, self.over);
        let since = self.blocked.take().map(|(since, _)| since);
        self.blocked =
            chosen.as_ref().err().map(|why| (since.unwrap_or_else(Instant::now), why.clone()));
        self.path = chosen.ok();
    }

    pub(super) fn delivered(&mut self) {
        self.delivering = false;
    }

    pub(super) fn answered(&mut self, remotes: &Remotes, path: u32, call: u64, answer: Answer) {
        let Some(outgoing) = self.calls.get(call).filter(|it| it.in_flight && path == self.paths)
        else {
            return;
        };
        if matches!((&answer, &outgoing.sink), (Answer::Taken, Sink::Tell)) {
            // There is nobody to tell, so it need not be moved out.
            self.bytes -= outgoing.weight();
            self.places -= outgoing.places();
            self.in_flight -= 1;
            self.calls.discard(call);
            return self.offer_room();
        }
        match (&answer, self.path.as_ref().and_then(|path| path.via.term())) {
            (Answer::Redirect | Answer::AskAgain, Some(term)) => {
                if matches!(answer, Answer::AskAgain) {
                    outgoing.doubt();
                }
                outgoing.in_flight = false;
                self.in_flight -= 1;
                (self.over, self.held) = (Some(term), true);
            }
            _ => self.finish(remotes, call, answer),
        }
    }

    pub(super) fn abandon(&mut self, remotes: &Remotes, call: u64) -> Option<Failure> {
        let outgoing = self.remove(call)?;
        if outgoing.in_flight {
            remotes.0.epochs.advance();
        }
        Some(outgoing.judge(self.failure(outgoing.in_flight, Reason::Timeout)))
    }

    pub(super) fn withdraw(&mut self, remotes: &Remotes, call: u64) -> Option<Failure> {
        if self.calls.get(call)?.in_flight { None } else { self.abandon(remotes, call) }
    }

    /// Gives up on a path that is gone, and on calls that have waited too long.
    pub(super) fn review(&mut self, remotes: &Remotes, now: Instant) {
        if let Some(path) = self.path.as_ref().filter(|_| self.in_flight > 0) {
            let is_silent = path.is_silent();
            let is_superseded = path.is_superseded(remotes, &self.key);
            self.held =
                is_silent || is_superseded || (self.over.is_some() && self.over == path.via.term());
            // The old leader's lease is over, so it takes no more; but it may have taken some.
            let is_overdue = is_superseded
                && (is_silent || now >= *self.superseded_at.get_or_insert(now) + STRAGGLER_GRACE);
            if path.is_closed() {
                self.leave_path(remotes, Reason::Unreachable);
            } else if is_overdue {
                self.leave_path(remotes, Reason::Moved);
            }
        }
        if self.in_flight == self.calls.len() && self.key.may_relay {
            return;
        }
        let is_hopeless =
            self.blocked.as_ref().is_some_and(|(since, _)| now >= *since + TELL_PATIENCE);
        let grace = if self.key.from_within.is_some() { Duration::ZERO } else { DEADLOCK_GRACE };
        self.fail(remotes, Reason::Timeout, |call| match (&call.sink, call.deadline) {
            // Its caller has been told that it failed, and may have sent later ones.
            (Sink::Relay(responder), _) if responder.is_orphaned() => true,
            (_, Some(deadline)) if now >= deadline => true,
            (_, None) if is_hopeless => true,
            _ => call.is_too_late(remotes) || call.blocks_a_move(grace, now),
        });
    }

    fn leave_path(&mut self, remotes: &Remotes, reason: Reason) {
        self.fail(remotes, reason, |call| call.in_flight && !call.doubt());
        self.calls.from(0).for_each(|(_, call)| call.in_flight = false);
        (self.in_flight, self.held) = (0, true);
    }

    pub(super) fn close(mut self, remotes: &Remotes) {
        self.blocked = None;
        self.fail(remotes, Reason::Stopped, |_| true);
    }

    fn fail(&mut self, remotes: &Remotes, reason: Reason, is_lost: impl Fn(&mut Outgoing) -> bool) {
        let lost: Vec<_> =
            self.calls.from(0).filter_map(|(id, call)| is_lost(call).then_some(id)).collect();
        for id in lost {
            let in_flight = self.calls.get(id).is_some_and(|call| call.in_flight);
            self.finish(remotes, id, Answer::Failed(self.failure(in_flight, reason.clone())));
        }
    }

    fn failure(&self, in_flight: bool, reason: Reason) -> Failure {
        match &self.blocked {
            _ if in_flight => Failure::OutcomeUnknown(reason),
            Some((_, obstacle)) => Failure::NotDelivered(obstacle.clone()),
            None => Failure::NotDelivered(reason),
        }
    }

    fn finish(&mut self, remotes: &Remotes, call: u64, answer: Answer) {
        if let Some(outgoing) = self.remove(call) {
            if matches!(answer, Answer::Failed(Failure::OutcomeUnknown(_))) {
                remotes.0.epochs.advance();
            }
            outgoing.finish(remotes, &self.key.target, answer);
        }
    }

    fn remove(&mut self, call: u64) -> Option<Outgoing> {
        let outgoing = self.calls.remove(call)?;
        self.in_flight -= usize::from(outgoing.in_flight);
        self.bytes -= outgoing.weight();
        self.places -= outgoing.places();
        self.offer_room();
        Some(outgoing)
    }

    #[inline]
    fn offer_room(&mut self) {
        match &self.room {
            Some(room) if self.calls.is_empty() => room.notify_waiters(),
            Some(room) if self.refused > 0 && self.places <= PLACES_TO_RESUME => {
                self.refused -= 1;
                room.notify_one();
            }
            _ => {}
        }
    }
}
