//! Greenroom, a distributed actor system.

pub mod actor;
mod codec;
mod env;
mod ids;
mod membership;
mod node;
mod placement;
pub mod pool;
mod storage;
mod transport;

#[cfg(any(test, feature = "sim"))]
mod sim;

pub use ids::{InvalidName, NodeName, ShardId};
pub use node::ConfigError;
pub use storage::Error as StorageError;
