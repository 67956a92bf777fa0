//! Measures, resizes and checks an application's own pools, such as those of database connections.
//!
//! A [`Source`] is the existing pool. [`Resources::add`] puts a [`ResourcePool`] in front of it,
//! which limits and counts its checkouts. [`Replicated`] sends writes to one such pool and reads to
//! others. The feature `deadpool` has a source for any managed pool of that crate.

mod checked;
#[cfg(feature = "deadpool")]
mod deadpool;
mod gate;
mod health;
mod registry;
mod replicated;
mod spec;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[cfg(feature = "deadpool")]
pub use self::deadpool::Deadpool;
pub use self::{
    checked::{Checkout, ResourcePool},
    registry::Resources,
    replicated::Replicated,
    spec::ResourceSpec,
};
use crate::codec::BoxError;

/// An existing pool.
///
/// Its futures run in the context of the [host's runtime](crate::actor::Actors::host_runtime), so
/// the sockets and tasks that they make outlive any scheduler.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a source of resources",
    note = "wrap a pool of deadpool in `Deadpool::new(pool)`, or implement `Source`"
)]
pub trait Source: Send + Sync + 'static {
    /// A resource on loan, which goes back to the pool when it is dropped.
    type Item: Send;

    /// Lends a resource. No more are asked for at once than the size allows.
    fn get(&self) -> impl Future<Output = Result<Self::Item, BoxError>> + Send;

    /// Whether what is behind the pool works. It should not wait for a pooled resource, or a pool
    /// that is merely busy would count as sick.
    fn check(&self) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Makes room for `size` resources, and lets go of idle ones beyond that. It must not block. A
    /// pool that cannot be resized can do nothing here, if it was built for the largest size.
    fn resize(&self, size: usize);
}

/// Why a resource pool was not added, found or resized.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The specification cannot work.
    #[error("{0}")]
    Invalid(String),
    /// Another resource pool on this node has the name.
    #[error("a resource pool named {0:?} is already on this node")]
    NameTaken(String),
    /// The size is outside the pool's bounds.
    #[error("resource pool {name:?} has a size of {min} to {max}, so it cannot have {wanted}")]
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
    /// No resource pool of this name is on the node.
    #[error("no resource pool named {0:?} is on this node")]
    Unknown(String),
}

/// Why no resource was lent. Nothing was done, so it is always safe to try again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckoutError {
    /// As many callers wait as the pool's queue holds.
    #[error("resource pool {0:?} is all in use, and its queue is full")]
    QueueFull(String),
    /// No resource came free in time.
    #[error("resource pool {0:?} was all in use until the deadline")]
    Busy(String),
    /// The source failed, or did not answer in time.
    #[error("resource pool {name:?} failed: {}", super::explain(&**cause))]
    #[non_exhaustive]
    Failed {
        /// The pool.
        name: String,
        /// The source's own error.
        cause: BoxError,
    },
    /// A read found this replica sick, and had no other pool to go to.
    #[error("resource pool {name:?} is sick: {cause}")]
    #[non_exhaustive]
    Sick {
        /// The pool.
        name: String,
        /// What its last check said.
        cause: String,
    },
}

/// What a pool's last check said.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It passed, or the first has yet to end.
    #[default]
    Healthy,
    /// It failed, with this cause.
    Sick(String),
}

/// The state of one resource pool.
///
/// The counters and times only grow. Between two readings, `held_time` over the time passed is the
/// mean number in use; `held_time` and `waiting_time` over `checkouts` are the mean loan and the
/// mean wait.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Unique among the node's resource pools.
    pub name: String,
    /// The least size that it may have.
    pub min: usize,
    /// The greatest size that it may have.
    pub max: usize,
    /// How many resources it lends at once.
    pub size: usize,
    /// Resources on loan, or being opened for a caller. Just after a shrink it can exceed `size`.
    pub in_use: usize,
    /// Callers that wait for one to come free.
    pub waiting: usize,
    /// Resources that it has lent.
    pub checkouts: u64,
    /// Checkouts that ended because all resources were in use. A larger size would help these.
    pub refusals: u64,
    /// Checkouts that ended because the source failed or was silent.
    pub failures: u64,
    /// The time that resources have been in use, up to this moment.
    pub held_time: Duration,
    /// The time that callers have waited, up to this moment.
    pub waiting_time: Duration,
    /// What its last check said.
    pub health: Health,
}
