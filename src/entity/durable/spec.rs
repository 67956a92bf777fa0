//! How an application describes a type of durable entity.

use std::{fmt, sync::Arc, time::Duration};

use actix::{Handler, Message};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{Command, Decide, Durable, Effects, Entity, EventSourced, Sourced, State};
use crate::{
    codec::{self, value},
    remote::Protocol,
};

/// Starting again costs only a read from disk, so memory is given back soon.
const DEFAULT_IDLE: Duration = Duration::from_secs(30);

/// The least of a reply's limits: that of a workflow which has called.
const REPLY_BYTES_PREFERRED: usize = 256 * 1024;

/// Replaying this many takes well under a millisecond.
const DEFAULT_SNAPSHOT_EVERY: u64 = 100;

/// A type of durable entity, to be given to a node's builder.
/// [`Durable::named`] or [`Sourced::named`] makes one.
#[must_use]
pub struct EntitySpec<A: Entity> {
    pub(super) protocol: Protocol<A>,
    pub(super) rules: EntityRules<A>,
    pub(super) idle: Duration,
}

/// What it takes to run one type's commands.
pub(super) struct EntityRules<A: Entity> {
    pub(super) kind: Arc<str>,
    pub(super) commands: Vec<CommandHandler<A>>,
    pub(super) snapshot_every: u64,
    pub(super) feed: Option<Duration>,
}

pub(super) struct CommandHandler<A: Entity> {
    pub(super) name: Arc<str>,
    pub(super) run: Run<A>,
    /// Gives a command as format 1 encoded it.
    pub(super) to_compact: fn(&[u8]) -> Option<Bytes>,
}

impl<A: Entity> EntityRules<A> {
    pub(super) fn command(&self, name: &str) -> Option<&CommandHandler<A>> {
        self.commands.iter().find(|command| *command.name == *name)
    }
}

/// Decodes a command, handles it, and encodes the reply.
pub(super) type Run<A> = fn(
    &mut <A as super::model::sealed::Form>::State,
    &[u8],
    &mut Effects<A>,
) -> Result<Bytes, codec::Error>;

// The bounds are on the functions, where the compiler shows the traits' own advice.

impl<S> Durable<S> {
    /// Describes the type. Its name is stored with every entity, so it must never change.
    pub fn named(name: impl AsRef<str>) -> EntitySpec<Self>
    where
        S: State,
    {
        EntitySpec::new(name.as_ref())
    }
}

impl<S> Sourced<S> {
    /// Describes the type. Its name is stored with every entity, so it must never change.
    pub fn named(name: impl AsRef<str>) -> EntitySpec<Self>
    where
        S: EventSourced,
    {
        EntitySpec::new(name.as_ref())
    }
}

impl<A: Entity> EntitySpec<A> {
    fn new(name: &str) -> Self {
        let rules = EntityRules {
            kind: name.into(),
            commands: Vec::new(),
            snapshot_every: DEFAULT_SNAPSHOT_EVERY,
            feed: None,
        };
        Self { protocol: Protocol::new(name).durable(), rules, idle: DEFAULT_IDLE }
    }

    /// Drops an entity from memory when it has had no message for `idle`: 30 s by default.
    pub fn passivate_after(mut self, idle: Duration) -> Self {
        self.idle = idle;
        self
    }

    fn add<M>(mut self, name: &str, run: Run<A>) -> Self
    where
        A: Handler<M>,
        M: Message<Result: Serialize + DeserializeOwned + Send>
            + Serialize
            + DeserializeOwned
            + Send
            + 'static,
    {
        self.protocol = self.protocol.message::<M>(name);
        let to_compact = |body: &[u8]| value::to_compact(body, value::decode::<M>);
        self.rules.commands.push(CommandHandler { name: name.into(), run, to_compact });
        self
    }
}

impl<S: State> EntitySpec<Durable<S>> {
    /// Adds the command `M` under `name`. Reminders and messages between entities store that name.
    pub fn command<M>(self, name: &str) -> Self
    where
        S: Command<M>,
        M: Message<Result: Serialize + DeserializeOwned + Send>
            + Serialize
            + DeserializeOwned
            + Send
            + 'static,
    {
        self.add::<M>(name, |state, body, effects| {
            let reply = state.handle(value::decode::<M>(body)?, effects);
            value::encode_within(&reply, REPLY_BYTES_PREFERRED)
        })
    }
}

impl<S: EventSourced> EntitySpec<Sourced<S>> {
    /// Adds the command `M` under `name`. Reminders and messages between entities store that name.
    pub fn command<M>(self, name: &str) -> Self
    where
        S: Decide<M>,
        M: Message<Result: Serialize + DeserializeOwned + Send>
            + Serialize
            + DeserializeOwned
            + Send
            + 'static,
    {
        self.add::<M>(name, |state, body, effects| {
            let reply = state.decide(value::decode::<M>(body)?, effects);
            value::encode_within(&reply, REPLY_BYTES_PREFERRED)
        })
    }

    /// Stores the state, and deletes the events before it, after every `events`: 100 by default.
    pub fn snapshot_every(mut self, events: u64) -> Self {
        self.rules.snapshot_every = events;
        self
    }

    /// Also writes every event to the type's feed, which keeps it for at least `retention`.
    pub fn feed(mut self, retention: Duration) -> Self {
        self.rules.feed = Some(retention);
        self
    }
}

impl<A: Entity> fmt::Debug for EntitySpec<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EntitySpec").field("protocol", &self.protocol).finish_non_exhaustive()
    }
}
