//! How managing a resource pool fails, and how a checkout does.

use crate::{codec::BoxError, pool::explain};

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
    #[error("resource pool {name:?} failed: {}", explain(&**cause))]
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
