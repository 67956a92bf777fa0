//! One entity in memory: how it is read from a shard, and what a command makes it write there.

use std::panic::catch_unwind;

use bytes::Bytes;

use super::{
    Effects, Entity, State, Stored,
    model::encode_old,
    records::{Events, Head, Published, Reminders, head_key, next_due, use_up},
    spec::EntityRules,
};
use crate::{
    actor::{Exit, Reason, catch_panic},
    codec::{
        self, BoxError,
        cbor::{self, Record},
        value,
    },
    remote::Remotes,
    runtime::{DurableMessage, OwnerId},
    shard::{self, Format, Table, Writes, prefix_end},
};

/// Half of what one log entry holds, which leaves room for the command's reply and messages.
const RECORD_BYTES_MAX: usize = 4 * 1024 * 1024;

/// They are kept in the entity's head, which is written whenever one changes.
const REMINDERS_MAX: usize = 256;

/// The built-in command that deletes an entity. No user's command can have this name.
pub(super) const DELETE: &str = "$delete";

pub(super) struct LoadedEntity<A: Entity> {
    state: A::State,
    /// Events so far.
    sequence: u64,
    exists: bool,
    /// The first sequence numbers of the event records since the snapshot.
    records: Vec<u64>,
    /// For an entity that is saved whole: its state before the command, to tell a change by.
    baseline: Option<Bytes>,
    pub(super) reminders: Reminders,
}

/// One command, from wherever it comes.
pub(super) struct EncodedCommand<'a> {
    pub(super) name: &'a str,
    pub(super) body: &'a [u8],
    /// The reminder that this is, and the time.
    pub(super) reminder: Option<(&'a str, u64)>,
}

/// Why a command has no outcome.
pub(super) enum CommandError {
    Refused(Reason),
    Panicked(Exit),
    /// It sends to this target, which has no room.
    Crowded(OwnerId),
}

impl<E: Into<Reason>> From<E> for CommandError {
    fn from(reason: E) -> Self {
        Self::Refused(reason.into())
    }
}

impl<'a> EncodedCommand<'a> {
    pub(super) fn new(name: &'a str, body: &'a [u8]) -> Self {
        Self { name, body, reminder: None }
    }
}

/// What a command has done to the entity, which the shard must now learn.
#[derive(Default)]
pub(super) struct CommandOutcome {
    pub(super) reply: Bytes,
    /// The new head's record, or `Some(None)` to delete it.
    pub(super) head: Option<Option<Bytes>>,
    /// Of the events' records.
    pub(super) writes: Writes,
    pub(super) messages: Vec<DurableMessage>,
    /// For the feed. Its times are filled in when it is submitted.
    pub(super) published: Option<Published>,
    /// The entity's earliest reminder, before and after the command.
    pub(super) due_before: Option<u64>,
    pub(super) due: Option<u64>,
    /// The versions in which it writes the state and events, if it does.
    pub(super) state_version: Option<u32>,
    pub(super) event_version: Option<u32>,
    /// Those of its messages and reminders.
    pub(super) formats: Vec<Format>,
}

impl CommandOutcome {
    pub(super) fn is_read(&self) -> bool {
        self.head.is_none() && self.bytes_beside_head() == 0 && self.published.is_none()
    }

    /// Roughly, and without the sender that each message will name.
    pub(super) fn bytes_beside_head(&self) -> usize {
        let published = self.published.iter().flat_map(|it| &it.events.events).map(Bytes::len);
        let messages = self.messages.iter().map(DurableMessage::bytes);
        self.writes.bytes() + published.chain(messages).sum::<usize>()
    }
}

impl<A: Entity> LoadedEntity<A> {
    /// A failure names the entity. Users' code runs in here, and may panic.
    pub(super) fn load(
        id: &OwnerId,
        stored: &shard::State,
        remotes: &Remotes,
    ) -> Result<Self, Reason> {
        let loaded = remotes.scope(|| Self::read(id, stored).map_err(codec::Error::new));
        loaded.map_err(|error| Reason::Unreadable(format!("{} {:?}: {error}", id.kind, id.key)))
    }

    /// Stands for an entity that cannot be read, well enough to delete it.
    pub(super) fn unreadable(id: &OwnerId, stored: &shard::State) -> Result<Self, Reason> {
        let unreadable = |error: crate::storage::Error| Reason::Unreadable(error.to_string());
        let head = stored.get(Table::Heads, &head_key(id)).map_err(unreadable)?;
        let head = head.and_then(|head| Head::from_record(&head).ok());
        let prefix = id.key(&[]);
        let events = stored
            .range(Table::Events, &prefix, &prefix_end(&prefix), usize::MAX)
            .map_err(unreadable)?;
        let records = events
            .iter()
            .filter_map(|(key, _)| key.last_chunk().copied().map(u64::from_be_bytes))
            .collect();
        let (sequence, reminders) =
            head.map(|head| (head.sequence, head.reminders)).unwrap_or_default();
        let blank = catch_unwind(Self::blank).map_err(|_| Reason::Panicked)??;
        Ok(Self { sequence, exists: true, records, reminders, ..blank })
    }

    fn blank() -> Result<Self, codec::Error> {
        Self::with(A::State::default(), 0, false, Reminders::new())
    }

    fn with(
        state: A::State,
        sequence: u64,
        exists: bool,
        reminders: Reminders,
    ) -> Result<Self, codec::Error> {
        let baseline =
            A::EVENT_VERSION.is_none().then(|| value::encode_unchecked(&state)).transpose()?;
        Ok(Self { state, sequence, exists, records: Vec::new(), baseline, reminders })
    }

    fn read(id: &OwnerId, stored: &shard::State) -> Result<Self, BoxError> {
        let Some(head) = stored.get(Table::Heads, &head_key(id))? else {
            return Ok(Self::blank()?);
        };
        let Head { version, sequence, state, reminders } = Head::from_record(&head)?;
        let state = Stored { version, bytes: &state }.read(A::State::VERSION, A::State::upgrade);
        let mut this = Self::with(
            state.map_err(|error| format!("its state: {error}"))?,
            sequence,
            true,
            reminders,
        )?;
        if sequence == 0 && A::EVENT_VERSION.is_none() {
            return Ok(this);
        }
        let from = id.key(&(sequence + 1).to_be_bytes());
        let to = prefix_end(&id.key(&[]));
        for (_, record) in stored.range(Table::Events, &from, &to, usize::MAX)? {
            let Events { version, events } = Events::from_record(&record)?;
            this.records.push(this.sequence + 1);
            for bytes in &events {
                this.sequence += 1;
                let event = A::read_event(Stored { version, bytes });
                A::apply(
                    &mut this.state,
                    &event.map_err(|error| format!("its event {}: {error}", this.sequence))?,
                );
            }
        }
        Ok(this)
    }

    /// After an error the entity may be half changed, and must be dropped, unless
    /// [`Self::survives`] says otherwise.
    pub(super) fn run(
        &mut self,
        id: &OwnerId,
        rules: &EntityRules<A>,
        remotes: &Remotes,
        command: &EncodedCommand<'_>,
        has_room: &dyn Fn(&OwnerId) -> bool,
    ) -> Result<CommandOutcome, CommandError> {
        // Inside the scope, so that its guard against panics in serde code takes none of these.
        let run = || Ok(catch_panic(|| self.execute(id, rules, remotes, command, has_room)));
        remotes.scope(run)?.unwrap_or_else(|exit| Err(CommandError::Panicked(exit)))
    }

    /// Events are applied only once their messages have room, so that refusal costs no reload.
    pub(super) fn survives(command: &EncodedCommand<'_>, error: &CommandError) -> bool {
        matches!(error, CommandError::Crowded(_))
            && A::EVENT_VERSION.is_some()
            && command.reminder.is_none()
    }

    fn execute(
        &mut self,
        id: &OwnerId,
        rules: &EntityRules<A>,
        remotes: &Remotes,
        command: &EncodedCommand<'_>,
        has_room: &dyn Fn(&OwnerId) -> bool,
    ) -> Result<CommandOutcome, CommandError> {
        let due_before = next_due(&self.reminders);
        let missed =
            command.reminder.map_or(0, |(name, now)| use_up(&mut self.reminders, name, now));
        let mut effects = Effects::<A>::new(id.key.clone(), remotes.clone(), missed);
        let reply = match rules.command(command.name) {
            Some(handler) => (handler.run)(&mut self.state, command.body, &mut effects)?,
            None if command.name == DELETE => {
                effects.delete();
                cbor::encode(&self.exists)?
            }
            None => {
                let cause = format!("{} has no command {:?}", id.kind, command.name);
                return Err(Reason::Unknown(cause).into());
            }
        };
        let Effects { events, messages, reminders, deletes, fault, formats, .. } = effects;
        fault.map_or(Ok(()), Err)?;
        if let Some(target) = messages.iter().map(DurableMessage::target).find(|it| !has_room(it)) {
            return Err(CommandError::Crowded(target));
        }

        let mut needs_head = command.reminder.is_some();
        for (name, reminder) in reminders {
            needs_head |= reminder.is_some() | self.reminders.remove(&name).is_some();
            self.reminders.extend(reminder.map(|reminder| (name, reminder)));
        }
        if reply.len() > RECORD_BYTES_MAX || self.reminders.len() > REMINDERS_MAX {
            return Err(Reason::TooLarge.into());
        }
        let encoded = Self::encode_events(&events)?;
        events.iter().for_each(|event| A::apply(&mut self.state, event));
        let first = self.sequence + 1;
        let events = encoded;
        self.sequence += events.events.len() as u64;

        let mut outcome =
            CommandOutcome { reply, messages, formats, due_before, ..CommandOutcome::default() };
        outcome.event_version = (!events.events.is_empty()).then_some(events.version);
        let is_news = !events.events.is_empty() || (deletes && self.exists);
        outcome.published = (rules.feed.is_some() && is_news).then(|| Published {
            key: id.key.clone(),
            sequence: first,
            events: events.clone(),
            deleted: deletes,
            time: 0,
            elapsed: 0,
        });
        if deletes {
            self.erase(id, &mut outcome)?;
        } else {
            self.save(id, rules, &events, needs_head, &mut outcome)?;
        }
        outcome.due = next_due(&self.reminders);
        Ok(outcome)
    }

    /// One record has one version: an earlier one if all of `events` have a form in it.
    fn encode_events(events: &[A::Event]) -> Result<Events, codec::Error> {
        let current = A::EVENT_VERSION.unwrap_or_default();
        let limit = RECORD_BYTES_MAX / events.len().max(1);
        let old = events
            .iter()
            .map(|event| encode_old(A::old_event(event), current, A::read_event, limit));
        let old = old.collect::<Result<Option<Vec<_>>, _>>()?.unwrap_or_default();
        Ok(match old.first().map(|(version, _)| *version) {
            Some(version) if old.iter().all(|(other, _)| *other == version) => {
                Events { version, events: old.into_iter().map(|(_, event)| event).collect() }
            }
            _ => {
                let events = events.iter().map(|event| value::encode_within(event, limit));
                Events { version: current, events: events.collect::<Result<_, _>>()? }
            }
        })
    }

    fn save(
        &mut self,
        id: &OwnerId,
        rules: &EntityRules<A>,
        events: &Events,
        needs_head: bool,
        CommandOutcome { head: new_head, writes, state_version, .. }: &mut CommandOutcome,
    ) -> Result<(), Reason> {
        let first = self.sequence + 1 - events.events.len() as u64;
        let has_events = !events.events.is_empty();
        let needs_head = needs_head || (has_events && !self.exists);
        let since_snapshot = self.sequence + 1 - self.records.first().copied().unwrap_or(first);
        let wants_head =
            self.baseline.is_some() || (has_events && since_snapshot >= rules.snapshot_every);
        if needs_head || wants_head {
            let state = value::encode_unchecked(&self.state)?;
            if !needs_head && self.baseline.as_ref() == Some(&state) {
                return Ok(());
            }
            let mut head = self.head(usize::MAX)?;
            let mut record = head.to_record();
            if let excess @ 1.. = record.len().saturating_sub(RECORD_BYTES_MAX) {
                head = self.head(head.state.len().saturating_sub(excess))?;
                record = head.to_record();
            }
            *state_version = Some(head.version);
            // Refusing the command keeps the entity usable: it can still be made smaller.
            if record.len() > RECORD_BYTES_MAX {
                return Err(Reason::TooLarge);
            }
            *new_head = Some(Some(record));
            self.drop_records(id, writes);
            self.exists = true;
            self.baseline = self.baseline.take().and(Some(state));
        } else if has_events {
            writes.put(Table::Events, &id.key(&first.to_be_bytes()), events.to_record());
            self.records.push(first);
        }
        Ok(())
    }

    /// Reading the state back costs as much again, so one that has not changed never comes here.
    fn head(&self, state_limit: usize) -> Result<Head, codec::Error> {
        let current = A::State::VERSION;
        let old = encode_old(self.state.downgrade(), current, A::State::upgrade, state_limit)?;
        let (version, state) = match old {
            Some(old) => old,
            None => (current, value::encode_within(&self.state, state_limit)?),
        };
        Ok(Head { version, sequence: self.sequence, state, reminders: self.reminders.clone() })
    }

    fn erase(&mut self, id: &OwnerId, outcome: &mut CommandOutcome) -> Result<(), Reason> {
        outcome.head = self.exists.then_some(None);
        self.drop_records(id, &mut outcome.writes);
        *self = Self::blank()?;
        Ok(())
    }

    fn drop_records(&mut self, id: &OwnerId, writes: &mut Writes) {
        for first in self.records.drain(..) {
            writes.delete(Table::Events, &id.key(&first.to_be_bytes()));
        }
    }
}
