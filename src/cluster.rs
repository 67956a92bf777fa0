//! A cluster's members: their state, what happens to them, and how one is removed.
//!
//! Start at [`Node::cluster_status`](crate::Node::cluster_status),
//! [`Node::events`](crate::Node::events) or [`Node::drain`](crate::Node::drain).

pub use crate::{
    node::{ClusterStatus, Drain, Event, Events, NodeState, NodeStatus, ShardStatus},
    shard::{DrainError, DrainState, DrainStatus, FormatStatus},
};
