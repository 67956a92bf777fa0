//! Descriptions of a supervisor's children.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Backoff, restarts::Intensity, schedulers::Affinity};

/// When a supervisor restarts a child.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Restart {
    /// After a failure, and also when it stops itself.
    Permanent,
    /// After a failure only.
    #[default]
    Transient,
    /// Never.
    Temporary,
}

/// Which children a supervisor restarts along with the one that failed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Strategy {
    /// No others.
    #[default]
    OneForOne,
    /// All others.
    OneForAll,
    /// Those that were added after it.
    RestForOne,
}

/// How a supervisor treats one child.
#[derive(Debug, Clone, Default)]
pub(super) struct ChildSpec {
    pub(super) name: Option<Arc<str>>,
    pub(super) restart: Restart,
    pub(super) backoff: Backoff,
    pub(super) stop_timeout: Option<Duration>,
    pub(super) critical: bool,
    /// The hash of its key, under a partitioned supervisor.
    pub(super) key: u64,
}

impl ChildSpec {
    pub(super) fn named(name: &str) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }
}

/// How to make and supervise an actor.
#[must_use]
pub struct Spec<A> {
    pub(super) child_spec: ChildSpec,
    pub(super) factory: Box<dyn FnMut() -> A + Send + Sync>,
    pub(super) mailbox: Option<usize>,
    pub(super) scheduler: Affinity,
}

impl<A> Spec<A> {
    /// An actor that [`lookup`](super::Actors::lookup) finds under `name`, which must be unique on
    /// the node. The factory runs on the actor's scheduler, for the first start and each restart.
    pub fn new(name: impl AsRef<str>, factory: impl Fn() -> A + Send + Sync + 'static) -> Self {
        Self { child_spec: ChildSpec::named(name.as_ref()), ..Self::unnamed(factory) }
    }

    /// An actor that is reached only through its address.
    pub fn unnamed(factory: impl Fn() -> A + Send + Sync + 'static) -> Self {
        let factory = Box::new(factory);
        Self {
            child_spec: ChildSpec::default(),
            factory,
            mailbox: None,
            scheduler: Affinity::Anywhere,
        }
    }

    /// The mailbox's capacity, in place of the node's.
    pub fn mailbox(mut self, capacity: usize) -> Self {
        self.mailbox = Some(capacity);
        self
    }

    /// When it is restarted; by default, after a failure.
    pub fn restart(mut self, restart: Restart) -> Self {
        self.child_spec.restart = restart;
        self
    }

    /// The delays before its restarts.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.child_spec.backoff = backoff;
        self
    }

    /// How long it may take to stop, in place of the node's limit.
    pub fn stop_timeout(mut self, timeout: Duration) -> Self {
        self.child_spec.stop_timeout = Some(timeout);
        self
    }

    /// Runs it on the scheduler with this index, modulo their number. Messages between actors on
    /// one scheduler are cheapest. By default the schedulers take turns.
    pub fn scheduler(mut self, index: usize) -> Self {
        self.scheduler = Affinity::Index(index);
        self
    }

    /// Lets the architect restart it on another scheduler, between two messages, to even out their
    /// load. Its address and mailbox stay; its hooks and its factory run again, so it suits actors
    /// whose state is shared or can be loaded. This replaces a choice of
    /// [`scheduler`](Self::scheduler).
    pub fn movable(mut self) -> Self {
        self.scheduler = Affinity::Movable;
        self
    }

    /// For a child of the root that the node cannot do without: if it keeps failing, all actors
    /// stop and [`Actors::failed`](super::Actors::failed) resolves.
    pub fn critical(mut self) -> Self {
        self.child_spec.critical = true;
        self
    }
}

impl<A> fmt::Debug for Spec<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spec").field("terms", &self.child_spec).finish_non_exhaustive()
    }
}

/// How a supervisor treats its children, and how its own supervisor treats it.
#[derive(Debug, Clone)]
#[must_use]
pub struct SupervisorSpec {
    pub(super) child_spec: ChildSpec,
    pub(super) strategy: Strategy,
    pub(super) intensity: Option<Intensity>,
}

impl SupervisorSpec {
    /// A one-for-one supervisor. Its name must be unique among the node's actors and supervisors.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self {
            child_spec: ChildSpec::named(name.as_ref()),
            strategy: Strategy::default(),
            intensity: None,
        }
    }

    /// Which children are restarted together.
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.strategy = strategy;
        self
    }

    /// After `max_restarts` of its children within `window`, the next failure makes it stop them
    /// all and fail itself.
    pub fn intensity(mut self, max_restarts: u32, window: Duration) -> Self {
        self.intensity = Some(Intensity { max_restarts, window });
        self
    }

    /// When it is restarted itself; by default, after it has given up.
    pub fn restart(mut self, restart: Restart) -> Self {
        self.child_spec.restart = restart;
        self
    }

    /// The delays before its own restarts.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.child_spec.backoff = backoff;
        self
    }

    /// As [`Spec::critical`].
    pub fn critical(mut self) -> Self {
        self.child_spec.critical = true;
        self
    }
}
