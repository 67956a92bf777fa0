//! Measures, resizes and checks an application's own pools, such as those of database connections.
//!
//! A [`Source`] is the existing pool. [`Resources::add`] puts a [`ResourcePool`] in front of it,
//! which limits and counts its checkouts. [`Replicated`] sends writes to one such pool and reads to
//! others. The feature `deadpool` has a source for any managed pool of that crate.

#[cfg(feature = "deadpool")]
mod deadpool;
mod error;
mod handle;
mod health;
mod limiter;
mod registry;
mod replicated;
mod source;
mod spec;
mod status;
#[cfg(test)]
mod tests;

#[cfg(feature = "deadpool")]
pub use self::deadpool::Deadpool;
pub use self::{
    error::{CheckoutError, Error},
    handle::{Checkout, ResourcePool},
    registry::Resources,
    replicated::Replicated,
    source::Source,
    spec::ResourceSpec,
    status::{Health, Status},
};
