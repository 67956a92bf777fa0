//! What is one node's own.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{
    check::{invalid, label, within},
    error::Invalid,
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
    /// Where other nodes reach this one: an IP address or a host name, with a port if that is not
    /// the one of `listen`. Without it they use `listen`, or if that is `0.0.0.0` or `[::]`, the
    /// address from which this machine reaches the seeds.
    pub advertise: Option<String>,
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
        if self.data_dir.starts_with("~") {
            return invalid(
                "node.data_dir",
                "it begins with ~, which only a shell reads as the home folder",
                "write the whole path",
            );
        }
        self.advertised().map(drop)
    }

    /// What `advertise` says. Port 0 stands for the port that is bound.
    pub(crate) fn advertised(&self) -> Result<Option<(AdvertisedHost<'_>, u16)>, Invalid> {
        let Some(text) = self.advertise.as_deref().map(str::trim) else { return Ok(None) };
        let problem = match host_and_port(text) {
            None => format!("{text:?} is no address or host name"),
            Some((AdvertisedHost::Address(ip), _)) if ip.is_unspecified() || ip.is_multicast() => {
                format!("no node can connect to {text}")
            }
            Some((host, port)) => return Ok(Some((host, port.unwrap_or(self.listen.port())))),
        };
        let suggestion = r#"give what others see, as in "10.0.0.5", "[fd00::5]:7101" or "a.internal", or leave it out"#;
        Err(Invalid { key: "node.advertise", problem, suggestion: suggestion.into() })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AdvertisedHost<'a> {
    Address(IpAddr),
    Name(&'a str),
}

pub(super) fn host_and_port(text: &str) -> Option<(AdvertisedHost<'_>, Option<u16>)> {
    if let Ok(address) = text.parse::<SocketAddr>() {
        return Some((AdvertisedHost::Address(address.ip()), Some(address.port())));
    }
    let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
    if let Ok(ip) = bare.parse() {
        return Some((AdvertisedHost::Address(ip), None));
    }
    let (name, port) = match text.split_once(':') {
        Some((name, port)) => (name, Some(port.parse().ok()?)),
        None => (text, None),
    };
    // A resolver would make some address of a slip such as "10.0.5" or "7101".
    let is_name = name.contains(char::is_alphabetic)
        && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    is_name.then_some((AdvertisedHost::Name(name), port))
}
