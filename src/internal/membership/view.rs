//! The cluster, as this node sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use tokio::time::Instant;

use crate::{
    ids::{ClusterId, Generation, NodeName, StoreId},
    transport::is_client,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct View {
    /// One incarnation for each name; none of another cluster id. A node is forgotten ten minutes
    /// after its last news, and a client after half a minute.
    pub(crate) members: BTreeMap<NodeName, Member>,
    /// In the configured order.
    pub(crate) seeds: Vec<Seed>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Member {
    pub(crate) name: NodeName,
    pub(crate) store: StoreId,
    pub(crate) generation: Generation,
    pub(crate) address: SocketAddr,
    pub(crate) zone: Option<String>,
    pub(crate) region: Option<String>,
    pub(crate) capabilities: BTreeSet<String>,
    /// `None` while the node is fresh.
    pub(crate) cluster: Option<ClusterId>,
    pub(crate) liveness: Liveness,
    /// It has begun to leave, or has left.
    pub(crate) leaving: bool,
    /// When its liveness or its incarnation last changed, as seen here.
    pub(crate) since: Instant,
    pub(crate) values: BTreeMap<String, String>,
}

impl Member {
    /// It calls the cluster, and hosts nothing.
    pub(crate) fn is_client(&self) -> bool {
        is_client(self.generation)
    }
}

impl View {
    pub(crate) fn without_clients(&self) -> Self {
        let is_host = |name: &NodeName| !self.members.get(name).is_some_and(Member::is_client);
        let mut hosts = self.clone();
        hosts.members.retain(|name, _| is_host(name));
        hosts.seeds.iter_mut().for_each(|seed| seed.nodes.retain(is_host));
        hosts
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Liveness {
    Live,
    /// No news of late: dead, paused or cut off.
    Suspect,
    /// It said so itself.
    Left,
}

/// The outcome of the latest probe of a configured seed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Seed {
    pub(crate) seed: String,
    /// Who accepted us at its addresses, ourselves included.
    pub(crate) nodes: Vec<NodeName>,
    /// The clusters of those that are hosts.
    pub(crate) clusters: BTreeSet<ClusterId>,
    /// Why some address has not accepted us. `Some` until it is first probed.
    pub(crate) silent: Option<String>,
    pub(crate) listing: SeedStability,
}

/// How far a seed's addresses can be taken for all that it stands for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum SeedStability {
    /// It is an address, or a name for loopback.
    Fixed,
    /// It is a name whose addresses are unknown, or have changed in the last few seconds.
    #[default]
    Changing,
    /// It is a name that has given the same addresses for that long.
    Steady,
}
