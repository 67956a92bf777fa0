//! How an application describes a type of sharded actor.

use std::{fmt, sync::Arc, time::Duration};

use actix::{Actor, Context};

use super::packing::{HandOver, StateCodec};
use crate::{
    actor::Address,
    collections::VecSet,
    ids::{NodeName, ShardId, Term},
    remote::{Place, Protocol, Remotes},
};

/// Long enough to span the pauses of one user's visit.
const DEFAULT_IDLE: Duration = Duration::from_secs(120);

/// A type of sharded actor, to be given to a node's builder.
#[must_use]
pub struct ShardedSpec<A: Actor<Context = Context<A>>> {
    pub(super) protocol: Arc<Protocol<A>>,
    pub(super) factory: Box<Factory<A>>,
    pub(super) state_codec: Option<StateCodec<A>>,
    pub(super) settings: Settings,
}

/// The part of a [`ShardedSpec`] that does not depend on the actor's type.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) idle: Option<Duration>,
    pub(super) always_on: VecSet<Arc<str>>,
    pub(super) remembers: bool,
    /// Its actors are those of durable entities. They call no other, and lose nothing when they stop.
    /// In a hand-over they serve the shard's other actors until those have stopped.
    pub(super) is_durable: bool,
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
            state_codec: None,
            settings: Settings { idle: Some(DEFAULT_IDLE), ..Settings::default() },
        }
    }

    /// Stops an actor that has had no message for `idle`; `None` never does. The default is two
    /// minutes, and a node that is short of memory waits only a quarter of it, and counts the state
    /// as dropped. The actor's next message starts it afresh.
    pub fn passivate_after(mut self, idle: impl Into<Option<Duration>>) -> Self {
        self.settings.idle = idle.into();
        self
    }

    /// Keeps the actor of `key` running from the cluster's start, without any message and whatever
    /// ends it. This makes a cluster singleton: there is at most one, and while a majority lives it
    /// is back within a failover.
    pub fn always_on(mut self, key: &str) -> Self {
        self.settings.always_on.insert(key.into());
        self
    }

    /// Once an actor has been started, keeps it running until it stops itself: it is not
    /// passivated, and after a failover it is started again without waiting for a message.
    ///
    /// The key is written to the shard's log as the actor starts. Its first message does not wait
    /// for that, so a crash within that moment forgets it.
    pub fn remembered(mut self) -> Self {
        self.settings.remembers = true;
        self
    }

    /// On a planned move, passes each actor's state to its successor, which starts at once. The
    /// architect may then move a busy actor to another scheduler of its node in the same way.
    pub fn hand_over(mut self) -> Self
    where
        A: HandOver,
    {
        self.state_codec = Some(StateCodec::new());
        self
    }
}

impl<A: Actor<Context = Context<A>>> fmt::Debug for ShardedSpec<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedSpec").field("protocol", &self.protocol).finish_non_exhaustive()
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
