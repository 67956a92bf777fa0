//! The calls to one target, in order.
//!
//! All calls in flight are on one path. A leader that refuses one refuses all later ones, so when
//! each has been answered or given up, those refused can go to the next leader in their order.
//! A call with a request key is never given up while there is time: it is sent again.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    call::{OutgoingCall, ReplySink},
    key::StreamKey,
    path::Path,
    permits::{PERMIT_COUNTS_FOR, Permit, Route},
    waitlist::{Waitlist, Waitlisted},
    window::CallWindow,
};
use crate::{
    actor::{Failure, Reason},
    codec::frame,
    env::{DeferredFlush, Flushable},
    ids::Term,
    remote::{
        Priority,
        admission::{LARGE_BYTES, Queued},
        batch::ReceivedCall,
        context::CallContext,
        request_numbers::OpenRequests,
        wire::{BATCH_CALLS_MAX, BatchHeader, CallAnswer, Frame, ReplyAddress, Target},
    },
    transport::LinkService,
};

/// The window: what one node may have on its way to, or in the mailbox of, one actor. A call
/// takes one credit or several.
const CREDITS: usize = 4096;
pub(super) const BYTES_MAX: usize = 4 * 1024 * 1024;

/// Calls share a message up to this size, which is what one of them can keep in memory.
const BATCH_BYTES_MAX: usize = 2048;

// A call that needs a permit travels alone.
const _: () = assert!(BATCH_BYTES_MAX <= LARGE_BYTES);

/// A tell that waits for room gets it when its sender can go on with a batch.
const CREDITS_TO_RESUME: usize = CREDITS * 3 / 4;

/// How long a tell waits for a leader or a connection. Longer than the slowest planned move.
const TELL_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the old leader's answers may trail the news of a new one.
const STRAGGLER_GRACE: Duration = Duration::from_secs(1);

/// How long an actor whose shard is moving waits for another shard that is not served. Ten times
/// a usual move; beyond it the two are probably waiting for each other.
const DEADLOCK_GRACE: Duration = Duration::from_millis(500);

pub(super) struct CallStream {
    pub(super) id: u64,
    pub(super) key: StreamKey,
    calls: CallWindow,
    next_call: u64,
    /// Calls before this one have been sent on the present path.
    unsent_from: u64,
    in_flight: usize,
    pub(super) bytes: usize,
    credits: usize,
    path: Option<Path>,
    /// Counts the paths, so that a late answer from an earlier one is not mistaken.
    path_number: u32,
    /// The path is in doubt, so nothing more goes down it.
    is_paused: bool,
    superseded_at: Option<Instant>,
    /// The latest term in which a call was redirected.
    ended_term: Option<Term>,
    /// Since when, and why, there has been no path.
    blocked: Option<(Instant, Reason)>,
    /// A thread is delivering calls to this node.
    pub(super) delivering: bool,
    /// The latest scheduler that has promised this stream a [`CallStream::flush_deferred`].
    deferred_by: Option<DeferredFlush>,
    pub(super) waitlist: Waitlist,
    /// Once it has had a large write.
    permits: Option<Box<StreamPermits>>,
}

#[derive(Default)]
struct StreamPermits {
    /// Where it waits for a permit.
    queued_at: Option<Route>,
    /// For its next call, which is about to be sent.
    next: Option<Permit>,
}

/// Calls whose target is on this node.
pub(in crate::remote) struct LocalBatch {
    pub(in crate::remote) target: Arc<Target>,
    pub(in crate::remote) header: BatchHeader,
    pub(in crate::remote) calls: Vec<ReceivedCall>,
}

impl CallStream {
    pub(super) fn new(id: u64, key: StreamKey) -> Self {
        Self {
            id,
            key,
            calls: CallWindow::default(),
            next_call: 0,
            unsent_from: 0,
            in_flight: 0,
            bytes: 0,
            credits: 0,
            path: None,
            path_number: 0,
            is_paused: false,
            superseded_at: None,
            ended_term: None,
            blocked: None,
            delivering: false,
            deferred_by: None,
            waitlist: Waitlist::default(),
            permits: None,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.calls.is_empty() && !self.delivering && self.waitlist.is_empty()
    }

    /// Gives the call back if there is no room, or if others wait for some.
    pub(super) fn push(
        &mut self,
        context: &CallContext,
        call: OutgoingCall,
    ) -> Result<u64, Box<OutgoingCall>> {
        if self.is_full() || !self.waitlist.is_empty() {
            return Err(Box::new(call));
        }
        self.add(context, self.next_call, call);
        self.next_call += 1;
        if self.in_flight == 0 && !self.delivering && self.deferred_by.is_none() {
            self.choose_path(context);
        }
        Ok(self.next_call - 1)
    }

    fn is_full(&self) -> bool {
        self.credits >= CREDITS || self.bytes >= BYTES_MAX
    }

    #[inline]
    fn add(&mut self, context: &CallContext, number: u64, mut call: OutgoingCall) {
        // A hand-over waits for the calls of the shard's own actors, so those wait for no permit.
        call.large.take_if(|_| self.key.from_within.is_some());
        if call.large.is_some() {
            self.permits.get_or_insert_default();
        }
        call.enter(context, &self.key.target);
        self.bytes += call.weight();
        self.credits += call.credits();
        call.number = number;
        self.calls.push(call);
    }

    pub(super) fn join_waitlist(&mut self, call: Waitlisted) -> u64 {
        self.waitlist.join(self.next_call, call);
        self.next_call += 1;
        self.next_call - 1
    }

    /// The priority of the first call that waits, if the window has room for it.
    pub(super) fn next_to_promote(&self) -> Option<Priority> {
        Some(self.waitlist.first().filter(|_| !self.is_full())?.envelope.priority())
    }

    /// Whether it is worth moving the first call that waits into the window.
    #[inline]
    pub(super) fn should_promote(&self) -> bool {
        let first = self.waitlist.first().filter(|_| !self.is_full());
        first.is_some_and(|call| call.deadline.is_some() || self.credits <= CREDITS_TO_RESUME)
    }

    pub(super) fn promote_next(&mut self, context: &CallContext) {
        let (number, Waitlisted { call, has_room }) = self.waitlist.pop().expect("a call waits");
        self.add(context, number, *call);
        if let Some(sender) = has_room {
            let _ = sender.send(Ok(()));
        }
    }

    /// Sends what it can without delivering anything. Says whether the rest needs [`Self::send`].
    pub(super) fn send_promoted(&mut self, context: &CallContext) -> bool {
        if self.in_flight == 0 && !self.delivering && !self.calls.is_empty() {
            self.choose_path(context);
        }
        self.transmit(context);
        let is_local = self.path.as_ref().is_some_and(|path| path.link.is_none());
        is_local && !self.delivering && self.calls.len() > self.in_flight
    }

    /// Leaves what is unsent to `deferred`'s next flush, if it is for another node. Says whether it did.
    pub(super) fn defer_flush(
        &mut self,
        owner: &Arc<impl Flushable>,
        deferred: DeferredFlush,
    ) -> bool {
        if self.deferred_by == Some(deferred) {
            return true;
        }
        let is_deferred =
            !self.is_paused && self.path.as_ref().is_some_and(|path| path.link.is_some());
        if is_deferred {
            self.deferred_by = Some(deferred);
            deferred.hold(owner.clone(), self.id);
        }
        is_deferred
    }

    /// Sends on the path that was chosen. Returns whether what is left needs another. A link that
    /// is only full is tried again at the next review.
    pub(super) fn flush_deferred(&mut self, context: &CallContext) -> bool {
        self.deferred_by = None;
        self.transmit(context);
        let is_open = |path: &Path| path.link.is_some() && !path.is_closed();
        self.is_stalled() && (self.is_paused || !self.path.as_ref().is_some_and(is_open))
    }

    /// Whether calls are waiting that no answer, scheduler or permit will send.
    pub(super) fn is_stalled(&self) -> bool {
        self.in_flight == 0
            && !self.calls.is_empty()
            && (self.is_paused || (self.deferred_by.is_none() && !self.awaits_permit()))
    }

    fn awaits_permit(&self) -> bool {
        self.permits.as_ref().is_some_and(|permits| permits.queued_at.is_some())
    }

    /// Like [`Self::send`], with the permit that it has waited for. It keeps none that it cannot use.
    pub(super) fn send_with_permit(
        &mut self,
        context: &CallContext,
        permit: Permit,
    ) -> Option<LocalBatch> {
        let permits = self.permits.as_mut()?;
        permits.queued_at.take_if(|route| *route == permit.route);
        permits.next = Some(permit);
        let batch = self.send(context);
        self.give_up_permit();
        batch
    }

    /// Whether the next call may be sent on the present path. If it needs a permit, it then has one.
    #[inline]
    fn has_permit(&mut self, context: &CallContext) -> bool {
        let (Some(permits), Some(path)) = (&mut self.permits, &self.path) else { return true };
        let Some(call) = self.calls.next(self.unsent_from).filter(|it| it.large.is_some()) else {
            return true;
        };
        let route = (self.key.target.kind.clone(), path.destination(context));
        permits.next.take_if(|permit| permit.route != route);
        if permits.next.is_none() && permits.queued_at.as_ref() != Some(&route) {
            permits.next = context.permits.take(&route, self.id, call.envelope.body.len());
            permits.queued_at = permits.next.is_none().then_some(route);
        }
        permits.next.is_some()
    }

    fn give_up_permit(&mut self) {
        if let Some(permits) = &mut self.permits {
            permits.next = None;
        }
    }

    /// Frees the permits of calls that only wait or are stuck, and sheds those that are too late for one.
    fn review_permits(&mut self, context: &CallContext, now: Instant) {
        for call in self.calls.from(0) {
            let is_waiting = call.envelope.priority() == Priority::Waiting;
            let is_stuck =
                |permit: &Permit| permit.sent.is_some_and(|sent| now >= sent + PERMIT_COUNTS_FOR);
            if let Some(large) = &mut call.large {
                large.permit.take_if(|permit| is_waiting || is_stuck(permit));
            }
        }
        if self.awaits_permit() && self.blocked.is_none() {
            // Inverted, since the wait for a permit is not that for the target.
            let kind = !xxh3_64(self.key.target.kind.as_bytes());
            let stream = self.key.hash;
            self.fail(context, Reason::MailboxFull, |call| match (&call.large, call.deadline) {
                (Some(large), Some(deadline)) if !call.in_flight => context.lateness.sheds(
                    &call.envelope,
                    Queued { since: large.made, kind, stream },
                    deadline,
                ),
                _ => false,
            });
        }
    }

    /// Sends what can be sent. Calls for this node are returned: the caller delivers them and
    /// then clears `delivering`.
    pub(super) fn send(&mut self, context: &CallContext) -> Option<LocalBatch> {
        if self.delivering || self.calls.len() == self.in_flight {
            return None;
        }
        if self.in_flight == 0 {
            self.choose_path(context);
        }
        self.send_on_path(context)
    }

    /// As [`Self::send`], right after a push, which has chosen the path.
    pub(super) fn send_on_path(&mut self, context: &CallContext) -> Option<LocalBatch> {
        self.deferred_by = None;
        let path = self.path.as_ref().filter(|_| !self.is_paused && !self.delivering)?;
        if path.link.is_some() {
            self.transmit(context);
            return None;
        }
        let header = self.header(context, path);
        if !self.has_permit(context) {
            return None;
        }
        let unsent = self.calls.from(self.unsent_from).take(BATCH_CALLS_MAX);
        let mut bytes = None;
        let unsent = unsent.take_while(|call| {
            let with_it = bytes.unwrap_or(0) + call.envelope.body.len();
            let fits = bytes.replace(with_it).is_none() || with_it <= BATCH_BYTES_MAX;
            // The next review fails one that is too late.
            fits && !call.is_too_late(context)
        });
        let mut calls = Vec::with_capacity(1);
        calls.extend(unsent.map(|call| call.to_received()));
        self.mark_sent(context, calls.len());
        self.give_up_permit();
        self.delivering = !calls.is_empty();
        self.delivering.then(|| LocalBatch { target: self.key.target.clone(), header, calls })
    }

    /// Queues all that is unsent on the path's link, if it has one, while that has room.
    fn transmit(&mut self, context: &CallContext) {
        let mut now = None;
        while self.calls.len() > self.in_flight && !self.is_paused {
            if self.path.as_ref().is_none_or(|path| path.link.is_none())
                || !self.has_permit(context)
            {
                return;
            }
            let Some(path @ Path { link: Some(link), .. }) = &self.path else { return };
            let header = self.header(context, path);
            let mut count = 0;
            let message = frame::build(|bytes| {
                frame::append(bytes, &Frame::Calls(header, self.key.target.to_wire()));
                let mut last = None;
                for call in self.calls.from(self.unsent_from).take(BATCH_CALLS_MAX) {
                    let fits =
                        count == 0 || bytes.len() + call.envelope.body.len() <= BATCH_BYTES_MAX;
                    // The next review fails one that is too late.
                    if !fits || call.is_too_late(context) {
                        break;
                    }
                    frame::append(bytes, &call.to_wire(last, &mut now));
                    last = Some(&*call);
                    count += 1;
                }
            });
            if count == 0 || link.try_send(LinkService::Calls, self.id, message).is_err() {
                return self.give_up_permit();
            }
            self.mark_sent(context, count);
        }
    }

    fn header(&self, context: &CallContext, path: &Path) -> BatchHeader {
        let origin = ReplyAddress { stream: self.id, path: self.path_number };
        BatchHeader { origin, via: path.via, stamp: context.epochs.stamp(self.key.hash) }
    }

    fn mark_sent(&mut self, context: &CallContext, count: usize) {
        for call in self.calls.from(self.unsent_from).take(count) {
            call.start_repeat_window(context);
            if let (Some(large), Some(permits)) = (&mut call.large, &mut self.permits) {
                large.permit = permits.next.take();
                large.permit.as_mut().expect("it has waited for its permit").sent =
                    Some(Instant::now());
            }
            call.in_flight = true;
            self.in_flight += 1;
            self.unsent_from = call.number + 1;
        }
    }

    fn choose_path(&mut self, context: &CallContext) {
        self.unsent_from = 0;
        self.is_paused = false;
        self.superseded_at = None;
        self.path_number = self.path_number.wrapping_add(1);
        let lease_info = self.calls.first().and_then(|call| call.fence.as_ref()?.lease_info());
        let chosen = Path::choose(context, &self.key, lease_info, self.ended_term);
        let since = self.blocked.take().map(|(since, _)| since);
        self.blocked =
            chosen.as_ref().err().map(|why| (since.unwrap_or_else(Instant::now), why.clone()));
        self.path = chosen.ok();
    }

    pub(super) fn answered(
        &mut self,
        context: &CallContext,
        path: u32,
        call: u64,
        answer: CallAnswer,
    ) {
        let Some(outgoing) =
            self.calls.get(call).filter(|it| it.in_flight && path == self.path_number)
        else {
            return;
        };
        if matches!((&answer, &outgoing.sink), (CallAnswer::Taken, ReplySink::Tell)) {
            // There is nobody to tell, so it need not be moved out.
            self.bytes -= outgoing.weight();
            self.credits -= outgoing.credits();
            self.in_flight -= 1;
            return self.calls.discard(call);
        }
        match (&answer, self.path.as_ref().and_then(|path| path.via.term())) {
            (CallAnswer::Redirect | CallAnswer::AskAgain, Some(term)) => {
                if matches!(answer, CallAnswer::AskAgain) {
                    outgoing.mark_in_doubt();
                }
                outgoing.land();
                self.in_flight -= 1;
                self.ended_term = Some(term);
                self.is_paused = true;
            }
            _ => self.finish(context, call, answer),
        }
    }

    pub(super) fn abandon(&mut self, context: &CallContext, call: u64) -> Option<Failure> {
        if self.waitlist.leave(call) {
            return Some(Failure::NotDelivered(Reason::MailboxFull));
        }
        let outgoing = self.remove(call)?;
        if outgoing.in_flight {
            context.epochs.advance();
        }
        Some(outgoing.report_as(self.failure(outgoing.in_flight, Reason::Timeout)))
    }

    pub(super) fn withdraw(&mut self, context: &CallContext, call: u64) -> Option<Failure> {
        let has_left = self.calls.get(call).is_some_and(|it| it.in_flight);
        if has_left { None } else { self.abandon(context, call) }
    }

    pub(super) fn add_open_requests(&mut self, context: &CallContext, open: &mut OpenRequests) {
        let is_durable = self.calls.first().is_some_and(|call| call.envelope.request.is_some());
        if is_durable && self.key.may_relay {
            let shard = context.shard_of(&self.key.target.place);
            let requests = self.calls.from(0).filter_map(|call| call.envelope.request.as_ref());
            requests.for_each(|request| open.add(request, shard));
        }
    }

    /// Gives up on a path that is gone, and on calls that have waited too long.
    pub(super) fn review(&mut self, context: &CallContext, now: Instant) {
        if let Some(path) = self.path.as_ref().filter(|_| self.in_flight > 0) {
            let is_silent = path.is_silent();
            let is_superseded = path.is_superseded(context, &self.key);
            self.is_paused = is_silent
                || is_superseded
                || (self.ended_term.is_some() && self.ended_term == path.via.term());
            // The old leader's lease is over, so it takes no more; but it may have taken some.
            let is_overdue = is_superseded
                && (is_silent || now >= *self.superseded_at.get_or_insert(now) + STRAGGLER_GRACE);
            if path.is_closed() {
                self.leave_path(context, Reason::Unreachable);
            } else if is_overdue {
                self.leave_path(context, Reason::Moved);
            }
        }
        if self.permits.is_some() {
            self.review_permits(context, now);
        }
        let grace = if self.key.from_within.is_some() { Duration::ZERO } else { DEADLOCK_GRACE };
        self.waitlist.refuse_what_blocks_a_move(grace, now);
        if self.in_flight == self.calls.len() && self.key.may_relay {
            return;
        }
        let is_hopeless =
            self.blocked.as_ref().is_some_and(|(since, _)| now >= *since + TELL_TIMEOUT);
        self.fail(context, Reason::Timeout, |call| match (&call.sink, call.deadline) {
            // Its caller has been told that it failed, and may have sent later ones.
            (ReplySink::Relay(responder), _) if responder.is_orphaned() => true,
            (_, Some(deadline)) if now >= deadline => true,
            (_, None) if is_hopeless => true,
            _ => call.is_too_late(context) || call.blocks_a_move(grace, now),
        });
        // Later tells get their own time.
        self.blocked.take_if(|_| is_hopeless);
    }

    fn leave_path(&mut self, context: &CallContext, reason: Reason) {
        self.fail(context, reason, |call| call.in_flight && !call.mark_in_doubt());
        self.calls.from(0).for_each(OutgoingCall::land);
        self.in_flight = 0;
        self.is_paused = true;
    }

    pub(super) fn close(mut self, context: &CallContext) {
        self.blocked = None;
        self.fail(context, Reason::Stopped, |_| true);
        self.waitlist.close();
    }

    fn fail(
        &mut self,
        context: &CallContext,
        reason: Reason,
        is_lost: impl Fn(&mut OutgoingCall) -> bool,
    ) {
        let lost = |call: &mut OutgoingCall| is_lost(call).then_some((call.number, call.in_flight));
        for (id, in_flight) in Vec::from_iter(self.calls.from(0).filter_map(lost)) {
            self.finish(context, id, CallAnswer::Failed(self.failure(in_flight, reason.clone())));
        }
    }

    fn failure(&self, in_flight: bool, reason: Reason) -> Failure {
        match &self.blocked {
            _ if in_flight => Failure::OutcomeUnknown(reason),
            Some((_, obstacle)) => Failure::NotDelivered(obstacle.clone()),
            None if self.awaits_permit() && reason == Reason::Timeout => {
                Failure::NotDelivered(Reason::MailboxFull)
            }
            None => Failure::NotDelivered(reason),
        }
    }

    fn finish(&mut self, context: &CallContext, call: u64, answer: CallAnswer) {
        if let Some(outgoing) = self.remove(call) {
            if matches!(answer, CallAnswer::Failed(Failure::OutcomeUnknown(_))) {
                context.epochs.advance();
            }
            outgoing.finish(context, &self.key.target, answer);
        }
    }

    fn remove(&mut self, call: u64) -> Option<OutgoingCall> {
        let outgoing = self.calls.remove(call)?;
        self.in_flight -= usize::from(outgoing.in_flight);
        self.bytes -= outgoing.weight();
        self.credits -= outgoing.credits();
        Some(outgoing)
    }
}
