//! What a command can do beside changing its entity.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use actix::{Handler, Message};

use super::{Entity, EventSourced, Sourced, records::Reminder};
use crate::{
    actor::Reason,
    remote::{KEY_BYTES_MAX, Remotes},
    runtime::{DurableMessage, MESSAGE_BYTES_MAX, OwnerId, millis},
    shard::Format,
};

/// Effects commit in one log entry with the entity's change, or not at all. One that cannot be
/// carried out, such as a message that no protocol lists, fails the whole command.
pub struct Effects<A: Entity> {
    key: Arc<str>,
    remotes: Remotes,
    missed: u64,
    pub(super) events: Vec<A::Event>,
    pub(super) messages: Vec<DurableMessage>,
    /// By name; `None` cancels.
    pub(super) reminders: Vec<(String, Option<Reminder>)>,
    /// What its messages and reminders need other nodes to know.
    pub(crate) formats: Vec<Format>,
    pub(super) deletes: bool,
    pub(super) fault: Option<Reason>,
}

impl<A: Entity> Effects<A> {
    pub(super) fn new(key: Arc<str>, remotes: Remotes, missed: u64) -> Self {
        Self {
            key,
            remotes,
            missed,
            events: Vec::new(),
            messages: Vec::new(),
            reminders: Vec::new(),
            formats: Vec::new(),
            deletes: false,
            fault: None,
        }
    }

    /// The entity's key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The cluster's time: the median of the members' wall clocks.
    pub fn now(&self) -> SystemTime {
        self.remotes.actors().env().cluster_time()
    }

    /// Sends `message` to the entity of type `B` and `key`. It is handled exactly once, after
    /// this entity's earlier messages to it; its reply is dropped.
    pub fn send<B, M>(&mut self, key: &str, message: M)
    where
        B: Entity + Handler<M>,
        M: Message + 'static,
    {
        let encoded = self.encode::<B>(key, &message);
        self.messages.extend(encoded);
    }

    /// Has this entity handle `message` once, after `delay`, even if it is passivated or moved by
    /// then. It replaces any reminder of the same name.
    pub fn remind<M>(&mut self, name: &str, delay: Duration, message: M)
    where
        A: Handler<M>,
        M: Message + 'static,
    {
        self.schedule(name, delay, None, &message);
    }

    /// Like [`remind`](Self::remind), once in every `period` until it is cancelled. Ticks that
    /// were missed come as one; see [`missed`](Self::missed).
    pub fn remind_every<M>(&mut self, name: &str, period: Duration, message: M)
    where
        A: Handler<M>,
        M: Message + 'static,
    {
        self.schedule(name, period, Some(period), &message);
    }

    /// Cancels the reminder of this name, if there is one.
    pub fn cancel_reminder(&mut self, name: &str) {
        self.reminders.push((name.into(), None));
    }

    /// In a recurring reminder, the earlier ticks that this one also stands for. Otherwise 0.
    pub fn missed(&self) -> u64 {
        self.missed
    }

    /// Deletes the entity's state and reminders after this command. Its messages are still sent.
    pub fn delete(&mut self) {
        self.deletes = true;
    }

    /// Sends a message that a higher layer has encoded, or fails the command.
    pub(crate) fn send_encoded(&mut self, message: Result<DurableMessage, Reason>) {
        match message {
            Ok(message) => self.messages.push(message),
            Err(reason) => self.fault = Some(reason),
        }
    }

    fn schedule(
        &mut self,
        name: &str,
        delay: Duration,
        period: Option<Duration>,
        message: &dyn std::any::Any,
    ) {
        if let Some(DurableMessage { name: command, body, .. }) = self.encode::<A>(name, message) {
            let due = millis(self.remotes.actors().env().latest_cluster_time())
                .saturating_add(delay.as_millis().try_into().unwrap_or(u64::MAX));
            let period =
                period.map(|period| period.as_millis().try_into().unwrap_or(u64::MAX).max(1));
            self.reminders.push((
                name.into(),
                Some(Reminder { due, period, command, body, is_parked: false }),
            ));
        }
    }

    fn encode<B: Entity>(
        &mut self,
        key: &str,
        message: &dyn std::any::Any,
    ) -> Option<DurableMessage> {
        let encoded =
            self.remotes.encode::<B>(message, MESSAGE_BYTES_MAX).and_then(|(kind, envelope)| {
                let fits = key.len() <= KEY_BYTES_MAX && envelope.body.len() <= MESSAGE_BYTES_MAX;
                let to = OwnerId { kind, key: key.into() };
                fits.then(|| DurableMessage::new(to, envelope.name.into(), envelope.body))
                    .ok_or(Reason::TooLarge)
            });
        let encoded = encoded.map_err(|reason| self.fault = Some(reason)).ok()?;
        self.formats.push(Format::command(&encoded.kind, &encoded.name));
        Some(encoded)
    }
}

impl<S: EventSourced> Effects<Sourced<S>> {
    /// Records that `event` has happened.
    pub fn emit(&mut self, event: S::Event) {
        self.events.push(event);
    }
}

impl<A: Entity> fmt::Debug for Effects<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Effects").field("key", &self.key).finish_non_exhaustive()
    }
}
