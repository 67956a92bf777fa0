//! The description of a pool.

use std::{fmt, sync::Arc};

use super::Error;

/// About 100 MB of idle workers: a larger bound is a slip.
pub(super) const WORKERS_MAX: usize = 65_536;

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
        (self.min, self.max) = (min, max);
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
