//! A distributed actor system: supervised actix actors on replicated shards, with an architect
//! that scales them.
//!
//! Tell a [`Builder`] what your program hosts, start a [`Node`], and call through an
//! [`Address`](actor::Address). The call is the same wherever in the cluster its target lives.
//!
//! ```
//! use greenroom::prelude::*;
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Default, Serialize, Deserialize)]
//! struct Counter(u64);
//!
//! impl State for Counter {}
//!
//! #[derive(Message, Serialize, Deserialize)]
//! #[rtype(u64)]
//! struct Add(u64);
//!
//! impl Command<Add> for Counter {
//!     fn handle(&mut self, Add(n): Add, _: &mut Effects<Durable<Self>>) -> u64 {
//!         self.0 += n;
//!         self.0
//!     }
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), BoxError> {
//!     let folder = tempfile::tempdir()?;
//!     let counters = Durable::<Counter>::named("counter").command::<Add>("add");
//!     let node = Node::builder(Config::standalone(&folder)).entity(counters).start().await?;
//!     node.ready(std::time::Duration::from_secs(30)).await?;
//!
//!     assert_eq!(node.sharded::<Durable<Counter>>("visits").ask(Add(2)).await?, 2);
//!     Ok(node.shutdown().await?)
//! }
//! ```
//!
//! `#[derive(Message)]` is actix's, and needs `actix = "0.13"` among your own dependencies.
//!
//! # A map
//!
//! | You want | Module | Describe it with | Reach it by |
//! |---|---|---|---|
//! | Supervised actors on one node | [`actor`] | [`Spec`](actor::Spec) | [`Node::actors`], or [`Actors::start`](actor::Actors::start) without a node |
//! | Workers behind one address | [`pool`] | [`PoolSpec`](pool::PoolSpec) | [`Node::pools`] |
//! | An actor on another node | [`remote`] | [`Protocol`](remote::Protocol) | [`Node::remote`] |
//! | The pools of all nodes as one | [`routing`] | [`RouteSpec`](routing::RouteSpec) | [`Node::routing`] |
//! | One actor for each key, in memory | [`entity`] | [`ShardedSpec`](entity::ShardedSpec) | [`Node::sharded`] |
//! | State for each key, on disk | [`entity`] | [`EntitySpec`](entity::EntitySpec) | [`Node::sharded`], [`Node::entities`] |
//! | Durable jobs | [`jobs`] | [`QueueSpec`](jobs::QueueSpec) | [`Node::queue`] |
//! | Sagas, signals and long waits | [`workflow`] | [`WorkflowSpec`](workflow::WorkflowSpec) | [`Node::workflow`] |
//! | Stages with back-pressure | [`pipeline`] | [`PipelineSpec`](pipeline::PipelineSpec) | [`Node::pipelines`] |
//! | Database connections | [`pool::resource`] | [`ResourceSpec`](pool::resource::ResourceSpec) | [`Node::resources`] |
//! | A shared cache | [`cache`] | | [`Node::cache`] |
//! | Publish and subscribe | [`topic`] | | [`Node::topic`] |
//!
//! To operate a cluster, see [`config`], [`cluster`], [`backup`], [`architect`] and [`trace`].
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `http` | With `cli` | `http`: the HTTP API, metrics and dashboard, as an axum router |
//! | `cli` | Yes | `cli`: all commands, for your own `main`; `demo`: the sample application |
//! | `sim` | Yes | `sim`: clusters on virtual time, under faults |
//! | `forecast` | Yes | `capacity`: forecasts of load and nodes |
//! | `deadpool` | Yes | `pool::resource::Deadpool` |
//!
//! # Names
//!
//! | Name | Always means |
//! |---|---|
//! | `…Spec` | A description. Each setter takes it and gives it back; bounds are `(min, max)`. |
//! | `…Config` | The configuration file or a section of it, with a field for each key |
//! | `lookup(name)` | The handle of something that runs on this node, or `None` |
//! | `status()` | A reading, as plain data that may gain fields |
//! | `resize`, `set_…` | A change while it runs |
//! | `keyed(key)` | The same call under an idempotency key |
//! | `recv()` | The next item of a subscription, or `None` at its end |
//! | `stop()` | Tells one thing to end, and does not wait |
//! | `shutdown()` | Ends a node or all its actors, and waits |
//!
//! # What may change
//!
//! Structs with public fields, enums and their variants with named fields may grow: start from
//! `Default`, and match with `..` and `_`. Only [`CallError`](actor::CallError) and
//! [`Either`](workflow::Either) are complete. Beside the standard library, signatures name only
//! actix, axum, bytes, deadpool, futures, serde and tokio.
//!
//! The serde forms of [`workflow::Event`] and [`workflow::Filter`] are for the nodes' own use. To
//! keep a history, use [`History::to_json`](workflow::History::to_json).

#![warn(missing_debug_implementations, missing_docs, unnameable_types, unreachable_pub)]
#![cfg_attr(not(feature = "cli"), allow(dead_code, reason = "some code serves only its parts"))]

pub mod actor;
pub mod architect;
pub mod backup;
pub mod cache;
pub mod capacity;
#[cfg(feature = "cli")]
pub mod cli;
pub mod cluster;
mod codec;
mod collections;
pub mod config;
#[cfg(feature = "cli")]
pub mod demo;
pub mod entity;
mod env;
#[cfg(feature = "http")]
pub mod http;
mod ids;
pub mod jobs;
#[cfg(all(doctest, feature = "cli", feature = "sim", feature = "deadpool"))]
mod manual;
mod node;
pub mod pipeline;
pub mod pool;
pub mod prelude;
pub mod remote;
pub mod routing;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
#[cfg(test)]
mod tests;
pub mod topic;
pub mod trace;
pub mod workflow;

// The private machinery of a cluster shares a folder but no parent module, because a module's path
// is its log target, and operators filter on `greenroom::shard`.
#[path = "internal/membership/mod.rs"]
mod membership;
#[path = "internal/placement/mod.rs"]
mod placement;
#[path = "internal/runtime/mod.rs"]
mod runtime;
#[path = "internal/shard/mod.rs"]
mod shard;
#[path = "internal/status/mod.rs"]
mod status;
#[path = "internal/storage/mod.rs"]
mod storage;
#[path = "internal/transport/mod.rs"]
mod transport;

pub use actix;
pub use codec::BoxError;
pub use config::root::Config;
pub use ids::{InvalidName, NodeName, ShardId};
pub use node::{Builder, Error, Node, NotReady};
