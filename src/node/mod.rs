//! A node: the builder that describes it, the thread that runs its layers, and the handle that an
//! application holds.

pub(crate) mod advertise;
mod application;
mod assembly;
mod builder;
mod calls;
#[cfg(feature = "forecast")]
mod capacity;
mod clocks;
mod decisions;
mod error;
mod handle;
pub(crate) mod identity;
mod layers;
mod lifecycle;
mod provisioners;
mod requests;
#[cfg(test)]
mod tests;

#[cfg(feature = "cli")]
pub(crate) use self::builder::StartSteps;
#[cfg(feature = "http")]
pub(crate) use self::requests::Supervision;
pub(crate) use self::{assembly::sharding, layers::Layers, requests::NodeRequest};
pub use self::{
    builder::Builder,
    error::{Error, NotReady},
    handle::Node,
};
