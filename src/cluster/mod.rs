//! A cluster's members: their state, what happens to them, and how one is removed.
//!
//! Start at [`Node::cluster_status`](crate::Node::cluster_status),
//! [`Node::events`](crate::Node::events) or [`Node::drain`](crate::Node::drain).

mod attention;
#[cfg(feature = "http")]
pub(crate) mod dashboard;
mod drain;
mod event;
mod event_stream;
#[cfg(any(test, feature = "http", feature = "sim"))]
pub(crate) mod health;
mod status;

#[cfg(feature = "http")]
pub(crate) use self::status::PoolStatus;
pub use self::{
    drain::Drain,
    event::Event,
    event_stream::Events,
    status::{ClusterStatus, NodeState, NodeStatus, ShardStatus},
};
pub use crate::shard::{DrainError, DrainState, DrainStatus, FormatStatus};
