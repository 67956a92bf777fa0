//! Greenroom, a distributed actor system.

mod codec;
mod env;
mod ids;
mod transport;

#[cfg(any(test, feature = "sim"))]
mod sim;

pub use ids::{InvalidName, NodeName, ShardId};
