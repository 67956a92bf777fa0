//! What a local address points to: the part of an actor that outlives its instances.

use std::{
    any::type_name,
    collections::VecDeque,
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use super::{
    CallError, Dispatch, Failure, Label, Reason,
    any_actor::AnyActor,
    backlog::{Backlogged, MailboxSurvey, TypeCounts},
    control::Control,
    drop_catching_panic,
    latency::LatencySampler,
    mailbox::{Mailbox, Pushed, Refused, Ticket},
    message::{Instrumented, QueuedMessage, erase},
    signals,
    system::System,
};
use crate::trace::{self, ActiveSpan};

/// The messages of one queue whose types are looked at, while its senders wait.
const SURVEYED_MAX: usize = 128;

/// Saves an actor's state for the instance that follows it on another scheduler.
pub(super) type SaveState = Box<dyn Fn(AnyActor<'_>) + Send + Sync>;

pub(super) struct Cell {
    pub(super) mailbox: Mailbox<QueuedMessage>,
    pub(super) control: Arc<Control>,
    pub(super) system: Arc<System>,
    pub(super) label: Label,
    /// Set if the mailbox is a pool's, which its workers share.
    pub(super) dispatcher: Option<Arc<dyn Dispatch>>,
    /// Boxed again, to take one word in the many cells that have none.
    pub(super) save_state: Option<Box<SaveState>>,
    /// Used only under the mailbox's lock.
    pub(super) sampler: LatencySampler,
}

impl Cell {
    pub(super) fn new(
        system: &Arc<System>,
        control: Arc<Control>,
        label: Label,
        capacity: usize,
    ) -> Self {
        Self {
            mailbox: Mailbox::new(capacity),
            sampler: LatencySampler::new(control.id),
            control,
            system: Arc::clone(system),
            label,
            dispatcher: None,
            save_state: None,
        }
    }

    /// Queues `wrap(value)` if there is room, or at most `slack` too little. Says whether the
    /// receiver had to be signalled.
    #[inline]
    pub(super) fn try_post<V>(
        self: &Arc<Self>,
        value: V,
        slack: usize,
        wrap: impl FnOnce(V) -> QueuedMessage,
    ) -> Result<bool, (V, Reason)> {
        let pushed = match trace::is_active() {
            false => self.mailbox.try_push(value, slack, |value| self.sampled(wrap(value))),
            true => self.try_push_traced(value, slack, wrap),
        };
        match pushed {
            Ok(pushed) => Ok(self.announce(pushed)),
            Err((value, Refused::Full)) => Err((value, Reason::MailboxFull)),
            Err((value, Refused::Closed)) => Err((value, Reason::Stopped)),
        }
    }

    /// Waits for room, behind those who came first. It calls `make` once if it succeeds, and
    /// otherwise not at all.
    pub(super) async fn post_or_wait(
        self: &Arc<Self>,
        timeout: Duration,
        make: &mut (dyn FnMut() -> QueuedMessage + Send),
    ) -> Result<(), Reason> {
        let mut waiting = Waiting { cell: self, ticket: Ticket::default() };
        let mut step = self.step();
        let posting = poll_fn(|cx| {
            let wrap = |()| self.instrumented(make(), self.sampler.is_due(), step.take());
            match self.mailbox.push_or_wait((), &mut waiting.ticket, cx.waker(), wrap) {
                Ok(pushed) => {
                    self.announce(pushed);
                    Poll::Ready(Ok(()))
                }
                Err(((), Refused::Closed)) => Poll::Ready(Err(Reason::Stopped)),
                Err(((), Refused::Full)) => {
                    self.control.signal(signals::MAIL);
                    Poll::Pending
                }
            }
        });
        tokio::time::timeout(timeout, posting).await.unwrap_or(Err(Reason::MailboxFull))
    }

    #[cold]
    fn try_push_traced<V>(
        &self,
        value: V,
        slack: usize,
        wrap: impl FnOnce(V) -> QueuedMessage,
    ) -> Result<Pushed, (V, Refused)> {
        // Made before the lock is taken, since a span runs the subscriber's code.
        let mut step = self.step();
        let wrap = |value| self.instrumented(wrap(value), self.sampler.is_due(), step.take());
        self.mailbox.try_push(value, slack, wrap)
    }

    /// The span of a message, from now until its handler is done.
    fn step(&self) -> Option<ActiveSpan> {
        let sender = trace::current()?;
        let step = trace::step!(
            &sender.context,
            self.system.env.random(),
            "message",
            actor = self.label.as_str(),
            message_type = tracing::field::Empty
        );
        step.span.follows_from(&sender.span);
        Some(step)
    }

    #[inline]
    fn sampled(&self, queued: QueuedMessage) -> QueuedMessage {
        if self.sampler.is_due() { self.instrumented(queued, true, None) } else { queued }
    }

    #[cold]
    fn instrumented(
        &self,
        queued: QueuedMessage,
        is_timed: bool,
        step: Option<ActiveSpan>,
    ) -> QueuedMessage {
        let timing = is_timed.then(|| self.sampler.pick(&self.system.latencies));
        if is_timed || step.is_some() {
            erase(Instrumented { queued, timing, step })
        } else {
            queued
        }
    }

    /// Wakes the receiver if it needs that, and says whether it did.
    #[inline]
    fn announce(self: &Arc<Self>, pushed: Pushed) -> bool {
        if pushed.list {
            self.list();
        }
        match &self.dispatcher {
            Some(dispatcher) => {
                if pushed.signal {
                    self.note_backlog();
                }
                dispatcher.job_arrived();
            }
            None if pushed.signal => self.control.signal(signals::MAIL),
            None => {}
        }
        pushed.signal
    }

    /// Makes what is queued show in the node's status.
    pub(super) fn note_backlog(self: &Arc<Self>) {
        if self.mailbox.enlist() {
            self.list();
        }
    }

    #[cold]
    fn list(self: &Arc<Self>) {
        self.system.backlog.add(Arc::<Self>::downgrade(self));
    }

    /// Closes the mailbox and refuses what is left, in order, beginning with the receiver's batch.
    pub(super) fn close(&self, mut batch: VecDeque<QueuedMessage>, reason: &Reason) {
        self.mailbox.close(&mut batch);
        for mut queued in batch {
            if let Some(message_type) = queued.refuse(reason) {
                self.dead_letter(message_type, reason);
            }
            drop_catching_panic(queued);
        }
    }

    #[cold]
    pub(super) fn dead_letter(&self, message_type: &str, reason: &Reason) {
        let failure = Failure::NotDelivered(reason.clone());
        self.system.dead_letter(self.label.as_str(), message_type, failure);
    }

    /// Counts a tell that was refused as a dead letter, and hands it back.
    pub(super) fn undelivered<M>(&self, message: M, reason: Reason) -> CallError<M> {
        self.dead_letter(type_name::<M>(), &reason);
        CallError::NotDelivered(message, reason)
    }
}

impl Backlogged for Cell {
    fn listed_depth(&self) -> usize {
        self.mailbox.listed_depth()
    }

    fn fullness(&self) -> (usize, usize) {
        (self.mailbox.depth(), self.mailbox.capacity)
    }

    fn survey(&self) -> MailboxSurvey {
        if self.dispatcher.is_none() {
            self.control.survey();
        }
        let (depth, capacity) = self.fullness();
        MailboxSurvey {
            id: self.control.id,
            label: self.label.clone(),
            depth,
            capacity,
            handled: self.control.handled.load(Relaxed),
            types: self.mailbox.peek(count_types),
        }
    }
}

pub(super) fn count_types(messages: &VecDeque<QueuedMessage>) -> TypeCounts {
    let mut types = TypeCounts::new();
    // Odd, so that two types that take turns are both seen.
    let step = (messages.len() / SURVEYED_MAX) | 1;
    for message in messages.iter().step_by(step) {
        *types.entry(message.message_type()).or_default() += step;
    }
    types
}

/// Leaves the line when the sender stops waiting.
struct Waiting<'a> {
    cell: &'a Cell,
    ticket: Ticket,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.cell.mailbox.leave(&mut self.ticket);
    }
}
