//! How an application describes a type of sharded actor.

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use actix::{Actor, Context};
use serde::{Serialize, de::DeserializeOwned};

use super::{Definition, Species, Stored, luggage::Luggage, population::Population};
use crate::{
    actor::{Address, Async, AsyncActor},
    codec::BoxError,
    ids::{NodeName, ShardId, Term},
    remote::{Kind, Place, Protocol, Remotes},
    shard::{Format, Release, Releases},
};

/// Long enough to span the pauses of one user's visit.
const DEFAULT_IDLE: Duration = Duration::from_secs(120);

/// A type of sharded actor, to be given to a node's builder.
#[must_use]
pub struct ShardedSpec<A: Actor<Context = Context<A>>> {
    pub(super) protocol: Arc<Protocol<A>>,
    pub(super) factory: Box<Factory<A>>,
    pub(super) idle: Option<Duration>,
    pub(super) luggage: Option<Luggage<A>>,
    pub(super) always_on: BTreeSet<Arc<str>>,
    pub(super) remembers: bool,
    pub(super) is_built_in: bool,
}

type Factory<A> = dyn Fn(&Activation) -> A + Send + Sync;

impl<A: Actor<Context = Context<A>>> ShardedSpec<A> {
    /// `factory` makes the actor of one key. It runs at every activation and after a panic.
    pub fn new(
        protocol: Protocol<A>,
        factory: impl Fn(&Activation) -> A + Send + Sync + 'static,
    ) -> Self {
        Self {
            protocol: Arc::new(protocol),
            factory: Box::new(factory),
            idle: Some(DEFAULT_IDLE),
            luggage: None,
            always_on: BTreeSet::new(),
            remembers: false,
            is_built_in: false,
        }
    }

    /// Stops an actor that has had no message for `idle`; `None` never does. The default is two
    /// minutes, and a node that is short of memory waits only a quarter of it. The actor's next
    /// message starts it afresh.
    pub fn passivate_after(mut self, idle: impl Into<Option<Duration>>) -> Self {
        self.idle = idle.into();
        self
    }

    /// Keeps the actor of `key` running from the cluster's start, without any message and whatever
    /// ends it. This makes a cluster singleton: there is at most one, and while a majority lives it
    /// is back within a failover.
    pub fn always_on(mut self, key: &str) -> Self {
        self.always_on.insert(key.into());
        self
    }

    /// Once an actor has been started, keeps it running until it stops itself: it is not
    /// passivated, and after a failover it is started again without waiting for a message.
    ///
    /// The key is written to the shard's log as the actor starts. Its first message does not wait
    /// for that, so a crash within that moment forgets it.
    pub fn remembered(mut self) -> Self {
        self.remembers = true;
        self
    }

    /// For the library's own actors, which call no other. They are hidden from the HTTP API, and
    /// in a hand-over they serve the shard's other actors until those have stopped.
    pub(crate) fn built_in(mut self) -> Self {
        self.is_built_in = true;
        self
    }

    /// On a planned move, passes each actor's state to its successor, which starts at once. The
    /// architect may then move a busy actor to another scheduler of its node in the same way.
    pub fn hand_over(mut self) -> Self
    where
        A: HandOver,
    {
        self.luggage = Some(Luggage::new());
        self
    }
}

impl<A: Actor<Context = Context<A>>> fmt::Debug for ShardedSpec<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedSpec").field("protocol", &self.protocol).finish_non_exhaustive()
    }
}

impl<A: Actor<Context = Context<A>>> Definition for ShardedSpec<A> {
    fn kind(&self) -> Kind {
        Kind::of(&self.protocol)
    }

    fn describe(&self, release: &mut Release) {
        let kind = &self.protocol.name;
        let version = self.luggage.as_ref().map_or(1, |luggage| luggage.version);
        release.add(Format::actor(kind), version, Some(version));
        for message in self.protocol.message_names() {
            release.add(Format::message(kind, message), 1, None);
        }
    }

    fn into_species(self: Box<Self>, remotes: &Remotes, releases: &Releases) -> Arc<dyn Species> {
        Arc::new(Population::new(*self, remotes.clone(), releases.clone()))
    }
}

/// State that outlives a planned move, such as a live game or session. It does not outlive a
/// crash or passivation. Turn it on with [`ShardedSpec::hand_over`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hand over its state",
    note = "implement `HandOver` for the actor, or leave out `.hand_over()`"
)]
pub trait HandOver {
    /// What is passed on: it may be of any size, and hold addresses.
    type State: Serialize + DeserializeOwned;

    /// Passed on with the state. Raise it at every change of that type, even for a new field,
    /// which older code would lose. Moves to a node that knows only a lower one wait for its
    /// upgrade, unless [`HandOver::downgrade`] gives an older form.
    const VERSION: u32 = 1;

    /// Called after the last message and before the stop hooks. With `None` no successor is
    /// started until a message comes.
    fn hand_over(&mut self) -> Option<Self::State>;

    /// Called on the successor, fresh from the factory, before its start hook.
    fn take_over(&mut self, state: Self::State);

    /// Reads a state of an earlier version; by default as it is.
    ///
    /// # Errors
    /// If it cannot be read. That is counted as a lost state, and the successor starts afresh.
    fn upgrade(old: Stored<'_>) -> Result<Self::State, BoxError> {
        old.decode()
    }

    /// An earlier version, and the state in that version's form, to be passed on in its place.
    /// Nodes of the earlier release can then take it over, and that release can come back.
    ///
    /// Give `None` for a state that [`HandOver::upgrade`] would not get back from the old form.
    fn downgrade(_state: &Self::State) -> Option<(u32, impl Serialize)> {
        None::<(u32, ())>
    }
}

impl<T: AsyncActor + HandOver> HandOver for Async<T> {
    type State = T::State;

    const VERSION: u32 = T::VERSION;

    fn hand_over(&mut self) -> Option<T::State> {
        self.state_mut()?.hand_over()
    }

    fn take_over(&mut self, state: T::State) {
        if let Some(actor) = self.state_mut() {
            actor.take_over(state);
        }
    }

    fn upgrade(old: Stored<'_>) -> Result<Self::State, BoxError> {
        T::upgrade(old)
    }

    fn downgrade(state: &Self::State) -> Option<(u32, impl Serialize)> {
        T::downgrade(state)
    }
}

/// Tells a factory which actor to make.
pub struct Activation {
    pub(super) key: Arc<str>,
    pub(super) shard: ShardId,
    pub(super) term: Term,
    pub(super) remotes: Remotes,
}

impl Activation {
    /// The actor's key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The shard that the key belongs to.
    pub fn shard(&self) -> ShardId {
        self.shard
    }

    /// The node that it runs on.
    pub fn node(&self) -> &NodeName {
        self.remotes.node()
    }

    /// The address of any sharded actor. To give others its own, an actor should use this: the
    /// one from its context ends with the activation.
    pub fn sharded<B: Actor<Context = Context<B>>>(&self, key: &str) -> Address<B> {
        self.remotes.address(Place::Keyed(key.into()))
    }
}

impl fmt::Debug for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Activation")
            .field("key", &self.key)
            .field("shard", &self.shard)
            .finish_non_exhaustive()
    }
}
