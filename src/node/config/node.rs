//! What is one node's own.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{
    check::{invalid, label, within},
    load::Invalid,
};
use crate::ids::NodeName;

/// They travel in one value of gossip.
const CAPABILITIES_MAX: usize = 32;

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
    /// For gossip (UDP) and peers (TCP). Port 0 picks a free one.
    pub listen: SocketAddr,
    /// The address that other nodes see, if it is not `listen`.
    pub advertise: Option<SocketAddr>,
    /// Joins as a client, which calls the cluster and hosts no shards.
    pub client: bool,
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
            client: false,
        }
    }
}

impl NodeConfig {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        self.zone.iter().try_for_each(|zone| label("node.zone", zone))?;
        self.region.iter().try_for_each(|region| label("node.region", region))?;
        within("node.capabilities", self.capabilities.len(), 0..=CAPABILITIES_MAX)?;
        self.capabilities.iter().try_for_each(|it| label("node.capabilities", it))?;
        if self.data_dir.as_os_str().is_empty() {
            return invalid("node.data_dir", "it is empty", "name a folder, such as \"data/a\"");
        }
        if let Some(address) = self.advertise.filter(|it| it.ip().is_unspecified()) {
            return invalid(
                "node.advertise",
                format!("no node can connect to {address}"),
                "give the address that others see",
            );
        }
        Ok(())
    }
}
