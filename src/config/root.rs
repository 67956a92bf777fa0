//! The whole configuration, with a field for each section.

use std::{path::Path, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    ClusterConfig, ConfigError, HttpConfig, LogConfig, NodeConfig,
    check::{MIB, invalid, within},
    error::Invalid,
    load::{self, Settings},
};
use crate::{actor, architect, cache, entity};

/// Everything that a node can be told. The default is a cluster of one, on loopback.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// What all nodes of a cluster share.
    pub cluster: ClusterConfig,
    /// What is this node's own.
    pub node: NodeConfig,
    /// The HTTP API.
    pub http: HttpConfig,
    /// The log of the `node` command.
    pub log: LogConfig,
    /// Schedulers, mailboxes and timeouts.
    pub actors: actor::Config,
    /// Durable entities.
    pub entities: entity::Config,
    /// The cache's memory.
    pub cache: cache::Config,
    /// When the architect acts.
    pub architect: architect::Config,
}

impl Config {
    /// A cluster of one that keeps its data in `data_dir`, on free loopback ports: for tests and
    /// first steps. It reads no variables.
    pub fn standalone(data_dir: impl AsRef<Path>) -> Self {
        let mut config = Self::default();
        config.node.data_dir = data_dir.as_ref().into();
        config.node.listen.set_port(0);
        config.http.listen.set_port(0);
        config
    }

    /// The defaults, then the TOML `file`, then `GREENROOM_<SECTION>_<KEY>` variables.
    ///
    /// # Errors
    /// Names the cause, and the file and line or the variable.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        load::load(file, std::env::vars_os())
    }
}

impl Settings for Config {
    fn check(&self) -> Result<(), Invalid> {
        let Self { cluster, node, http, log, actors, entities, cache, architect } = self;
        let secs = Duration::from_secs;
        cluster.check(node.listen)?;
        node.check()?;
        http.check()?;
        log.check()?;
        if http.listen == node.listen && node.listen.port() != 0 {
            return invalid(
                "http.listen",
                "it is the same as node.listen",
                "give each its own port",
            );
        }
        if let Err((key, rule)) = actors.check().and_then(|()| cache.check()) {
            return invalid(key, format!("it {rule}"), "leave it out for the default");
        }
        within("entities.key_retention", entities.key_retention, secs(10)..=secs(365 * 24 * 3600))?;
        within("cache.memory_limit", cache.memory_limit, MIB..=MIB * MIB * 16)?;
        super::architect::check(architect)
    }
}
