//! A distributed actor system: supervised actix actors on replicated shards, with an architect
//! that scales them.
//!
//! Start with [`Node`] for a cluster, or with [`actor::Actors`] for local actors alone.

pub mod actor;
pub mod architect;
pub mod cache;
pub mod capacity;
#[cfg(feature = "cli")]
pub mod cli;
mod codec;
#[cfg(feature = "cli")]
pub mod demo;
pub mod entity;
mod env;
#[cfg(feature = "http")]
pub mod http;
mod ids;
pub mod jobs;
mod membership;
mod node;
pub mod pipeline;
mod placement;
pub mod pool;
pub mod remote;
pub mod routing;
mod shard;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
mod storage;
pub mod topic;
pub mod trace;
mod transport;
pub mod workflow;

pub use actix;
pub use codec::Secret;
pub use ids::{InvalidName, NodeName, ShardId};
pub use node::{
    Archive, Backup, Builder, ClusterConfig, ClusterStatus, Config, ConfigError, Drain, Error,
    Event, Events, HttpConfig, LogConfig, LogFormat, Node, NodeConfig, NodeState, NodeStatus,
    NotReady, PoolStatus, Recovery, ShardStatus,
};
pub use shard::{ArchiveError, DrainError, DrainState, DrainStatus, FormatStatus};

/// Compiles and runs the examples of the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/cache.md")]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/entities.md")]
#[doc = include_str!("../docs/sharding.md")]
#[doc = include_str!("../docs/releases.md")]
#[doc = include_str!("../docs/architect.md")]
#[doc = include_str!("../docs/capacity.md")]
#[doc = include_str!("../docs/http.md")]
#[doc = include_str!("../docs/jobs.md")]
#[doc = include_str!("../docs/pipelines.md")]
#[doc = include_str!("../docs/resources.md")]
#[doc = include_str!("../docs/routing.md")]
#[doc = include_str!("../docs/partitioned-supervisors.md")]
#[doc = include_str!("../docs/simulation.md")]
#[doc = include_str!("../docs/observability.md")]
#[doc = include_str!("../docs/topics.md")]
#[doc = include_str!("../docs/tracing.md")]
#[doc = include_str!("../docs/pools.md")]
#[doc = include_str!("../docs/actors.md")]
#[doc = include_str!("../docs/workflows.md")]
struct Manual;
