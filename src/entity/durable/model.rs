//! What an application implements to have a durable entity.

use std::{convert::Infallible, marker::PhantomData};

use actix::{Actor, Context, Handler, Message, MessageResult};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::Effects;
use crate::codec::{self, BoxError, value};

/// The state of a durable entity. One that has never been written has its `Default`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the state of a durable entity",
    note = "derive `Default`, `Serialize` and `Deserialize`, and write `impl State for {Self} {{}}`"
)]
pub trait State: Default + Serialize + DeserializeOwned + 'static {
    /// Stored with the state. Raise it at every change of the type, even for a new field, which
    /// older code would lose. It is written only once every node reads it.
    const VERSION: u32 = 1;

    /// Reads a state of an earlier version; by default as it is. What is stored changes only with the next snapshot.
    fn upgrade(old: Stored<'_>) -> Result<Self, BoxError> {
        old.decode()
    }

    /// An earlier version, and this state in that version's form, to be stored in its place. The
    /// entity then stays writable during an upgrade, and the earlier release can come back.
    ///
    /// Give `None` for a state that [`State::upgrade`] would not get back from the old form.
    fn downgrade(&self) -> Option<(u32, impl Serialize)> {
        None::<(u32, ())>
    }
}

/// A command to a [`Durable`] entity, whose state is saved when a command has changed it.
#[diagnostic::on_unimplemented(
    message = "the durable entity `{Self}` does not handle the command `{M}`",
    note = "write `impl Command<{M}> for {Self}`, and list it with `.command::<{M}>(name)`"
)]
pub trait Command<M: Message>: State {
    /// The reply leaves once the change and the `effects` are durable. After a panic nothing of
    /// the command remains.
    fn handle(&mut self, command: M, effects: &mut Effects<Durable<Self>>) -> M::Result;
}

/// The state of a [`Sourced`] entity, which only events change.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not event-sourced",
    note = "implement `EventSourced` for it, or use `Durable<{Self}>` in place of `Sourced<{Self}>`"
)]
pub trait EventSourced: State {
    /// What has happened to an entity.
    type Event: Serialize + DeserializeOwned + 'static;

    /// Stored with each event. Raise it when old events need [`EventSourced::upgrade_event`].
    const EVENT_VERSION: u32 = 1;

    /// Runs when the event is new, and again at every recovery: it must depend on nothing else.
    fn apply(&mut self, event: &Self::Event);

    /// Reads an event of an earlier version.
    fn upgrade_event(old: Stored<'_>) -> Result<Self::Event, BoxError> {
        old.decode()
    }

    /// As [`State::downgrade`]. One command's events are stored in an earlier version only if all
    /// give the same.
    fn downgrade_event(_event: &Self::Event) -> Option<(u32, impl Serialize)> {
        None::<(u32, ())>
    }
}

/// A command to a [`Sourced`] entity.
#[diagnostic::on_unimplemented(
    message = "the event-sourced entity `{Self}` does not handle the command `{M}`",
    note = "write `impl Decide<{M}> for {Self}`, and list it with `.command::<{M}>(name)`"
)]
pub trait Decide<M: Message>: EventSourced {
    /// Turns the command into events, with [`Effects::emit`], and a reply, which leaves once they
    /// are durable. The events are applied after this returns.
    fn decide(&self, command: M, effects: &mut Effects<Sourced<Self>>) -> M::Result;
}

/// A state or an event as it was stored, or handed over.
#[derive(Debug, Clone, Copy)]
pub struct Stored<'a> {
    pub(in crate::entity) version: u32,
    pub(in crate::entity) bytes: &'a [u8],
}

impl Stored<'_> {
    /// The version under which it was written.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Reads it as `T`, usually a copy of the type as it was then.
    ///
    /// # Errors
    /// If it does not have that shape.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, BoxError> {
        Ok(value::decode(self.bytes)?)
    }

    pub(in crate::entity) fn read<T: DeserializeOwned>(
        self,
        current: u32,
        upgrade: fn(Self) -> Result<T, BoxError>,
    ) -> Result<T, BoxError> {
        match self.version.cmp(&current) {
            std::cmp::Ordering::Equal => self.decode(),
            std::cmp::Ordering::Less => upgrade(self),
            std::cmp::Ordering::Greater => Err(format!(
                "it has version {}, and this code knows only up to {current}",
                self.version
            )
            .into()),
        }
    }
}

/// What a `downgrade` hook gave, encoded. It is refused unless `upgrade` reads it.
pub(in crate::entity) fn encode_old<T: Serialize>(
    old: Option<(u32, impl Serialize)>,
    current: u32,
    upgrade: fn(Stored<'_>) -> Result<T, BoxError>,
    limit: usize,
) -> Result<Option<(u32, Bytes)>, codec::Error> {
    let Some((version, old)) = old else { return Ok(None) };
    if version >= current {
        let why = format!("a downgrade gave version {version}, which is not below {current}");
        return Err(codec::Error::new(why));
    }
    let read = |bytes: &[u8]| upgrade(Stored { version, bytes }).map_err(codec::Error::new);
    Ok(Some((version, value::encode_for(&old, read, limit)?)))
}

/// Names, in addresses, the entities whose state `S` is saved whole: `Address<Durable<S>>`.
#[derive(Debug)]
pub struct Durable<S>(Infallible, PhantomData<fn() -> S>);

/// Names, in addresses, the event-sourced entities of state `S`: `Address<Sourced<S>>`.
#[derive(Debug)]
pub struct Sourced<S>(Infallible, PhantomData<fn() -> S>);

/// [`Durable`] or [`Sourced`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a type of durable entity",
    note = "name the entity by its form: `Durable<{Self}>` or `Sourced<{Self}>`"
)]
pub trait Entity: Actor<Context = Context<Self>> + sealed::Form {}

pub(super) mod sealed {
    use super::*;

    /// What differs between the two forms.
    #[expect(unnameable_types, reason = "it seals `Entity`")]
    pub trait Form {
        type State: State;
        type Event: Serialize + DeserializeOwned + 'static;

        /// `None` if the state is saved whole.
        const EVENT_VERSION: Option<u32>;

        fn apply(state: &mut Self::State, event: &Self::Event);

        fn read_event(stored: Stored<'_>) -> Result<Self::Event, BoxError>;

        fn old_event(_: &Self::Event) -> Option<(u32, impl Serialize)> {
            None::<(u32, ())>
        }
    }
}

impl<S: State> Entity for Durable<S> {}

impl<S: State> sealed::Form for Durable<S> {
    type State = S;
    type Event = ();

    const EVENT_VERSION: Option<u32> = None;

    fn apply(_: &mut S, (): &()) {}

    fn read_event(_: Stored<'_>) -> Result<(), BoxError> {
        Err("it has events, and this type is no longer event-sourced".into())
    }
}

impl<S: EventSourced> Entity for Sourced<S> {}

impl<S: EventSourced> sealed::Form for Sourced<S> {
    type State = S;
    type Event = S::Event;

    const EVENT_VERSION: Option<u32> = Some(S::EVENT_VERSION);

    fn apply(state: &mut S, event: &S::Event) {
        state.apply(event);
    }

    fn read_event(stored: Stored<'_>) -> Result<S::Event, BoxError> {
        stored.read(S::EVENT_VERSION, S::upgrade_event)
    }

    fn old_event(event: &S::Event) -> Option<(u32, impl Serialize)> {
        S::downgrade_event(event)
    }
}

// The two types have no values. They are actors so that an entity has the same address type as
// every other target, and the compiler checks which messages it takes.

impl<S: State> Actor for Durable<S> {
    type Context = Context<Self>;
}

impl<S: EventSourced> Actor for Sourced<S> {
    type Context = Context<Self>;
}

impl<S: Command<M>, M: Message> Handler<M> for Durable<S> {
    type Result = MessageResult<M>;

    fn handle(&mut self, _: M, _: &mut Context<Self>) -> Self::Result {
        match self.0 {}
    }
}

impl<S: Decide<M>, M: Message> Handler<M> for Sourced<S> {
    type Result = MessageResult<M>;

    fn handle(&mut self, _: M, _: &mut Context<Self>) -> Self::Result {
        match self.0 {}
    }
}
