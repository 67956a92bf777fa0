//! What all nodes of a cluster share.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    check::{MIB, invalid, label, within},
    load::Invalid,
};
use crate::codec::Secret;

/// Each shard is a key in its leader's gossip, and a Raft group to keep alive.
const SHARDS_MAX: u16 = 512;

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
    /// Authenticates and encrypts all that nodes send each other.
    pub secret: Option<Secret>,
    /// A file that holds the secret.
    pub secret_file: Option<PathBuf>,
    /// Lets `node.listen` be beyond loopback without a secret.
    pub allow_insecure: bool,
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
            secret: None,
            secret_file: None,
            allow_insecure: false,
        }
    }
}

impl ClusterConfig {
    pub(super) fn check(&self, listen: SocketAddr) -> Result<(), Invalid> {
        let (millis, secs) = (Duration::from_millis, Duration::from_secs);
        label("cluster.name", &self.name)?;
        if let Some(seed) = self.seeds.iter().find(|seed| !is_host_and_port(seed)) {
            return invalid(
                "cluster.seeds",
                format!("{seed:?} is no host and port"),
                "write it like \"127.0.0.1:7101\"",
            );
        }
        within("cluster.bootstrap_expect", self.bootstrap_expect, 1..=100)?;
        within("cluster.replicas", self.replicas, 1..=9)?;
        within("cluster.shards", self.shards, 1..=SHARDS_MAX)?;
        within("cluster.lease", self.lease, millis(500)..=secs(60))?;
        within("cluster.gossip_interval", self.gossip_interval, millis(50)..=secs(10))?;
        within("cluster.hand_over_timeout", self.hand_over_timeout, millis(100)..=secs(600))?;
        within("cluster.snapshot_rate", self.snapshot_rate, MIB / 16..=MIB * MIB)?;
        let has_secret = self.secret.is_some() || self.secret_file.is_some();
        if !listen.ip().is_loopback() && !has_secret && !self.allow_insecure {
            let problem = format!("{listen} is beyond loopback, and there is no cluster secret");
            let suggestion = "set cluster.secret or cluster.secret_file; on a network that you trust, set cluster.allow_insecure = true";
            return invalid("node.listen", problem, suggestion);
        }
        Ok(())
    }
}

fn is_host_and_port(seed: &str) -> bool {
    let is_host = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    };
    match seed.parse::<std::net::SocketAddr>() {
        Ok(address) => address.port() != 0,
        Err(_) => seed.rsplit_once(':').is_some_and(|(host, port)| {
            is_host(host) && port.parse::<u16>().is_ok_and(|it| it != 0)
        }),
    }
}
