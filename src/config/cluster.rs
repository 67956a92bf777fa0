//! What all nodes of a cluster share.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    check::{MIB, invalid, label, within},
    error::Invalid,
    node::host_and_port,
};
use crate::{codec::Secret, transport::Keyring};

/// Each shard is a key in its leader's gossip, and a Raft group to keep alive.
const SHARDS_MAX: u16 = 512;

/// Whoever records a handshake can try guesses at leisure.
const SECRET_CHARS_MIN: usize = 16;

/// Each is tried on every datagram and dial of a stranger. A rotation needs one.
const ACCEPTED_MAX: usize = 4;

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
    /// Authenticates and encrypts all that nodes send each other. At least 16 characters.
    pub secret: Option<Secret>,
    /// A file that holds the secret.
    pub secret_file: Option<PathBuf>,
    /// Secrets that other nodes may use while the secret is being changed.
    pub accepted_secrets: Vec<Secret>,
    /// Files that each hold one more of those.
    pub accepted_secret_files: Vec<PathBuf>,
    /// Lets in nodes without a secret although this one has one, while a running cluster is being
    /// given its first. Anyone can join meanwhile.
    pub accept_unsecured: bool,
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
            accepted_secrets: Vec::new(),
            accepted_secret_files: Vec::new(),
            accept_unsecured: false,
            allow_insecure: false,
        }
    }
}

impl ClusterConfig {
    pub(super) fn check(&self, listen: SocketAddr) -> Result<(), Invalid> {
        let millis = Duration::from_millis;
        let secs = Duration::from_secs;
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
        let keyring = self.keyring()?;
        if listen.ip().to_canonical().is_loopback()
            || !keyring.accepts_unsecured()
            || self.allow_insecure
        {
            return Ok(());
        }
        if keyring.current().is_some() {
            let problem = format!("it lets anyone join at {listen}, which is beyond loopback");
            let suggestion = "remove it; while the cluster is given its first secret, keep cluster.allow_insecure = true";
            return invalid("cluster.accept_unsecured", problem, suggestion);
        }
        let problem = format!("{listen} is beyond loopback, and there is no cluster secret");
        let suggestion = "set cluster.secret or cluster.secret_file; on a network that you trust, set cluster.allow_insecure = true";
        invalid("node.listen", problem, suggestion)
    }

    /// Reads the files of secrets.
    pub(crate) fn keyring(&self) -> Result<Keyring, Invalid> {
        let key = if self.secret.is_some() { "cluster.secret" } else { "cluster.secret_file" };
        let current = usable(key, self.secret.as_ref(), self.secret_file.as_deref())?;
        let in_place = "cluster.accepted_secrets";
        let in_files = "cluster.accepted_secret_files";
        let given = &self.accepted_secrets;
        let files = &self.accepted_secret_files;
        if given.len() + files.len() > ACCEPTED_MAX {
            let key = if given.is_empty() { in_files } else { in_place };
            let problem = format!("at most {ACCEPTED_MAX} can be accepted beside the current one");
            invalid(key, problem, "remove those that no node uses any more")?;
        }
        let given = given.iter().map(|secret| usable(in_place, Some(secret), None));
        let files = files.iter().map(|file| usable(in_files, None, Some(file.as_path())));
        let accepted: Result<Vec<_>, _> =
            given.chain(files).filter_map(Result::transpose).collect();
        Ok(Keyring::new(current.as_ref(), &accepted?, self.accept_unsecured))
    }
}

fn usable(
    key: &'static str,
    given: Option<&Secret>,
    file: Option<&Path>,
) -> Result<Option<Secret>, Invalid> {
    let problem = match Secret::choose(given, file) {
        Ok(Some(secret)) if secret.expose().chars().count() < SECRET_CHARS_MIN => {
            format!("the secret is too short: it needs {SECRET_CHARS_MIN} characters or more")
        }
        Ok(secret) => return Ok(secret),
        Err(cause) => cause.to_string(),
    };
    let suggestion = match given.and(file) {
        Some(_) => "set only one of cluster.secret and cluster.secret_file",
        None => "give one line of random text, such as `openssl rand -base64 32` prints",
    };
    Err(Invalid { key, problem, suggestion: suggestion.into() })
}

fn is_host_and_port(seed: &str) -> bool {
    matches!(host_and_port(seed), Some((_, Some(1..))))
}
