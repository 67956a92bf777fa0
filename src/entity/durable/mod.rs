//! Durable entities: sharded actors whose state is in their shard's log.
//!
//! Each entity is an actor with a [`Transaction`](crate::runtime::Transaction) of its own. So a
//! command's change, the record of its request's key, its reminders and its outgoing messages
//! commit in one entry, and its reply leaves after that.

mod actor;
mod catalog;
mod catalog_service;
mod effects;
mod feed;
mod feed_pages;
mod host;
mod loaded;
mod model;
mod nearby;
mod parked;
mod records;
mod registry;
mod spec;
mod wake;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use self::model::encode_old;
pub use self::{
    catalog::Catalog,
    effects::Effects,
    feed::{Change, ChangeKind, Cursor, FeedError, Update},
    model::{Command, Decide, Durable, Entity, EventSourced, Sourced, State, Stored},
    parked::{Parked, ParkedMessage, ParkedPage, Party},
    spec::EntitySpec,
};
pub(crate) use self::{host::DurableDefinition, nearby::ReplicaReader, registry::DurableEntities};

/// The `[entities]` section.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// How long a caller's idempotency key is remembered, at least: one hour. Give every node the
    /// same value.
    #[serde(with = "crate::codec::units::duration")]
    pub key_retention: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self { key_retention: Duration::from_secs(3600) }
    }
}
