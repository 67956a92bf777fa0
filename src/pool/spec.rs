//! The description of a pool, and why one can be refused.

use std::{fmt, sync::Arc};

use crate::actor::SpawnError;

/// About 100 MB of idle workers: a larger bound is a slip.
const WORKERS_MAX: usize = 65_536;

/// Why a pool was not started or resized.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bounds are not `1 <= min <= max <= 65,536`.
    #[error(
        "pool {name:?} cannot have {min} to {max} workers: it needs 1 <= min <= max <= {WORKERS_MAX}"
    )]
    #[non_exhaustive]
    Bounds {
        /// The pool.
        name: String,
        /// The minimum that was asked for.
        min: usize,
        /// The maximum that was asked for.
        max: usize,
    },
    /// The size is outside the pool's bounds.
    #[error("pool {name:?} has {min} to {max} workers, so it cannot have {wanted}")]
    #[non_exhaustive]
    Size {
        /// The pool.
        name: String,
        /// Its minimum.
        min: usize,
        /// Its maximum.
        max: usize,
        /// The size that was asked for.
        wanted: usize,
    },
    /// No pool of this name runs on the node.
    #[error("no pool named {0:?} runs on this node")]
    Unknown(String),
    /// The name or the mailbox was refused, or one of the first workers did not start.
    #[error(transparent)]
    Spawn(#[from] SpawnError),
}

/// How to make a pool's workers, and how many there may be.
#[must_use]
pub struct PoolSpec<A> {
    pub(super) name: String,
    pub(super) factory: Arc<dyn Fn() -> A + Send + Sync>,
    pub(super) min: usize,
    pub(super) max: usize,
    pub(super) mailbox: Option<usize>,
}

impl<A> PoolSpec<A> {
    /// A pool of one worker. The name must be unique among the node's actors and pools. The
    /// factory runs on a scheduler, for each new worker and after each panic.
    pub fn new(name: impl AsRef<str>, factory: impl Fn() -> A + Send + Sync + 'static) -> Self {
        Self {
            name: name.as_ref().into(),
            factory: Arc::new(factory),
            min: 1,
            max: 1,
            mailbox: None,
        }
    }

    /// It starts with `min` workers, and can be resized up to `max`.
    pub fn workers(mut self, min: usize, max: usize) -> Self {
        self.min = min;
        self.max = max;
        self
    }

    /// The capacity of the mailbox that the workers share, in place of the node's.
    pub fn mailbox(mut self, capacity: usize) -> Self {
        self.mailbox = Some(capacity);
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let &Self { min, max, .. } = self;
        if 1 <= min && min <= max && max <= WORKERS_MAX {
            return Ok(());
        }
        Err(Error::Bounds { name: self.name.clone(), min, max })
    }
}

impl<A> fmt::Debug for PoolSpec<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PoolSpec({:?}, {} to {} workers)", self.name, self.min, self.max)
    }
}
