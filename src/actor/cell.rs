//! What a local address points to: the part of an actor that outlives its instances.

use std::{
    any::type_name,
    collections::VecDeque,
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use actix::Actor;

use super::{
    Actors, Crew, Label, Reason,
    control::Control,
    latency::Picker,
    letter::{Letter, Noted, seal},
    mailbox::{Mailbox, Place, Pushed, Refused},
    signals,
    status::{Backlogged, Queue, count_types},
};
use crate::trace::{self, Step};

/// Saves an actor's state for the instance that follows it on another scheduler.
pub(super) type Packer<A> = Box<dyn Fn(&mut A) + Send + Sync>;

pub(super) struct Cell<A: Actor> {
    pub(super) mailbox: Mailbox<Letter<A>>,
    pub(super) control: Arc<Control>,
    pub(super) actors: Actors,
    pub(super) name: Option<Arc<str>>,
    /// The workers that share the mailbox, if it is a pool's.
    pub(super) crew: Option<Arc<dyn Crew>>,
    /// Boxed again, to take one word in the many cells that have none.
    pub(super) packer: Option<Box<Packer<A>>>,
    /// Used only under the mailbox's lock.
    picker: Picker,
}

impl<A: Actor> Cell<A> {
    pub(super) fn new(
        actors: Actors,
        control: Arc<Control>,
        name: Option<Arc<str>>,
        capacity: usize,
    ) -> Self {
        let mailbox = Mailbox::new(capacity);
        let picker = Picker::new(control.id);
        Self { mailbox, control, actors, name, crew: None, packer: None, picker }
    }

    /// Says whether the receiver had to be signalled.
    #[inline]
    pub(super) fn try_post<V>(
        self: &Arc<Self>,
        value: V,
        slack: usize,
        wrap: impl FnOnce(V) -> Letter<A>,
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

    /// Waits for room, behind those who came first.
    pub(super) async fn post_in_line<V>(
        self: &Arc<Self>,
        value: V,
        timeout: Duration,
        wrap: impl Fn(V) -> Letter<A>,
    ) -> Result<(), (V, Reason)> {
        let mut in_line = InLine { cell: self, place: Place::default() };
        let mut unsent = Some(value);
        let mut step = self.step();
        let posting = poll_fn(|cx| {
            let Some(value) = unsent.take() else { return Poll::Ready(()) };
            let wrap = |value| match step.take() {
                None => self.sampled(wrap(value)),
                step => self.noted(wrap(value), self.picker.is_due(), step),
            };
            match self.mailbox.push_in_line(value, &mut in_line.place, cx.waker(), wrap) {
                Ok(pushed) => drop(self.announce(pushed)),
                Err((value, refused)) => {
                    unsent = Some(value);
                    if refused == Refused::Full {
                        self.control.signal(signals::MAIL);
                        return Poll::Pending;
                    }
                }
            }
            Poll::Ready(())
        });
        let in_time = tokio::time::timeout(timeout, posting).await.is_ok();
        let reason = if in_time { Reason::Stopped } else { Reason::MailboxFull };
        unsent.map_or(Ok(()), |value| Err((value, reason)))
    }

    #[cold]
    fn try_push_traced<V>(
        &self,
        value: V,
        slack: usize,
        wrap: impl FnOnce(V) -> Letter<A>,
    ) -> Result<Pushed, (V, Refused)> {
        // Made before the lock is taken, since a span runs the subscriber's code.
        let mut step = self.step();
        let wrap = |value| self.noted(wrap(value), self.picker.is_due(), step.take());
        self.mailbox.try_push(value, slack, wrap)
    }

    /// The span of a message, from now until its handler is done.
    fn step(&self) -> Option<Step> {
        let sender = trace::current()?;
        let random = || self.actors.core.env.random();
        let step = trace::step!(
            &sender.context,
            random(),
            "message",
            actor = self.label(),
            message_type = tracing::field::Empty
        );
        step.span.follows_from(&sender.span);
        Some(step)
    }

    #[inline]
    fn sampled(&self, letter: Letter<A>) -> Letter<A> {
        if self.picker.is_due() { self.noted(letter, true, None) } else { letter }
    }

    #[cold]
    fn noted(&self, letter: Letter<A>, is_timed: bool, step: Option<Step>) -> Letter<A> {
        let timing = is_timed.then(|| self.picker.pick(&self.actors.core.latencies));
        if is_timed || step.is_some() { seal(Noted { letter, timing, step }) } else { letter }
    }

    #[inline]
    fn announce(self: &Arc<Self>, pushed: Pushed) -> bool {
        if pushed.list {
            self.list();
        }
        match &self.crew {
            Some(crew) => {
                if pushed.signal {
                    self.note_backlog();
                }
                crew.arrived();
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
        self.actors.core.backlog.add(Arc::<Self>::downgrade(self));
    }

    /// Closes the mailbox and refuses what is left, in order, beginning with the receiver's batch.
    pub(super) fn close(&self, mut batch: VecDeque<Letter<A>>, reason: &Reason) {
        self.mailbox.close(&mut batch);
        for mut letter in batch {
            if let Some(message_type) = letter.refuse(reason) {
                self.dead_letter(message_type, reason);
            }
            // A message's destructor is the user's code.
            let _ = super::host::shielded(move || drop(letter));
        }
    }

    #[cold]
    pub(super) fn dead_letter(&self, message_type: &str, reason: &Reason) {
        self.actors.dead_letter(
            self.label(),
            message_type,
            super::Failure::NotDelivered(reason.clone()),
        );
    }

    pub(super) fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(type_name::<A>())
    }

    pub(super) fn owned_label(&self) -> Label {
        Label(self.name.clone(), type_name::<A>())
    }
}

impl<A: Actor> Backlogged for Cell<A> {
    fn listed_depth(&self) -> usize {
        self.mailbox.listed_depth()
    }

    fn fullness(&self) -> (usize, usize) {
        (self.mailbox.depth(), self.mailbox.capacity())
    }

    fn survey(&self) -> Queue {
        if self.crew.is_none() {
            self.control.survey();
        }
        let (depth, capacity) = self.fullness();
        Queue {
            id: self.control.id,
            label: self.owned_label(),
            depth,
            capacity,
            handled: self.control.handled.load(Relaxed),
            types: self.mailbox.peek(count_types),
        }
    }
}

/// Leaves the line when the sender stops waiting.
struct InLine<'a, A: Actor> {
    cell: &'a Cell<A>,
    place: Place,
}

impl<A: Actor> Drop for InLine<'_, A> {
    fn drop(&mut self) {
        self.cell.mailbox.leave(&mut self.place);
    }
}
