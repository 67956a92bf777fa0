//! A node's configuration.

mod check;
mod load;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub use self::load::ConfigError;
#[cfg(any(test, feature = "sim"))]
pub(crate) use self::load::Document;
pub(super) use self::load::Settings;
use crate::{actor, architect, cache, entity, ids::NodeName};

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
    /// The defaults, then the TOML `file`, then `GREENROOM_<SECTION>_<KEY>` variables.
    ///
    /// # Errors
    /// Names the file and line, or the variable, and suggests a fix.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        load::load(file, std::env::vars_os())
    }
}

/// The `[cluster]` section.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClusterConfig {
    /// Nodes talk only to nodes with the same cluster name.
    pub name: String,
    /// Where to look for other nodes, as `host:port`. All must answer before a cluster is founded.
    pub seeds: Vec<String>,
    /// The fresh nodes that it takes to found the cluster: 1.
    pub bootstrap_expect: usize,
    /// Copies of each shard, as far as there are nodes: 3. It can be raised, but not lowered.
    pub replicas: usize,
    /// The number of shards: 64. Fixed when the cluster is founded.
    pub shards: u16,
    /// The time that a failover takes: 1 s. Keep it above four round trips between any two nodes.
    /// Fixed when the cluster is founded.
    #[serde(with = "crate::codec::units::duration")]
    pub lease: Duration,
    /// The pace of gossip: 250 ms. A node is suspected after about five of these without news.
    #[serde(with = "crate::codec::units::duration")]
    pub gossip_interval: Duration,
    /// How long a shard's actors may take to stop for a planned move before they are killed: 3 s.
    /// Callers wait meanwhile, so keep it below `actors.ask_timeout`.
    #[serde(with = "crate::codec::units::duration")]
    pub hand_over_timeout: Duration,
    /// The bytes of snapshots that a node sends in a second: 64 MiB.
    #[serde(with = "crate::codec::units::size")]
    pub snapshot_rate: u64,
}

impl Default for ClusterConfig {
    fn default() -> Self {
        Self {
            name: "greenroom".into(),
            seeds: Vec::new(),
            bootstrap_expect: 1,
            replicas: 3,
            shards: 64,
            lease: Duration::from_secs(1),
            gossip_interval: Duration::from_millis(250),
            hand_over_timeout: Duration::from_secs(3),
            snapshot_rate: 64 * 1024 * 1024,
        }
    }
}

/// The `[node]` section.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeConfig {
    /// Unique in the cluster, and bound to the data folder.
    pub name: NodeName,
    /// Replicas are spread over zones.
    pub zone: Option<String>,
    /// Replicas are spread over regions first.
    pub region: Option<String>,
    /// What this node can do, such as `gpu`. Jobs and routed calls can require a capability.
    pub capabilities: Vec<String>,
    /// Made if it is missing. A relative path starts from the working directory.
    pub data_dir: PathBuf,
    /// For gossip (UDP) and peers (TCP). It must be on loopback. Port 0 picks a free one.
    pub listen: SocketAddr,
    /// The address that other nodes see, if it is not `listen`.
    pub advertise: Option<SocketAddr>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            name: "local".parse().expect("it is a valid name"),
            zone: None,
            region: None,
            capabilities: Vec::new(),
            data_dir: "greenroom-data".into(),
            listen: (Ipv4Addr::LOCALHOST, 7101).into(),
            advertise: None,
        }
    }
}

/// The `[http]` section.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HttpConfig {
    /// It must be on loopback. Port 0 picks a free one.
    pub listen: SocketAddr,
    /// The largest request body: 1 MiB.
    #[serde(with = "crate::codec::units::size")]
    pub body_limit: u64,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, 8101).into(), body_limit: 1024 * 1024 }
    }
}
