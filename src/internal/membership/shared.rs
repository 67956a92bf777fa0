//! What the membership's handle and its tasks share: settings, errors and state.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{View, filter::IncarnationFilter, record::OwnState};
use crate::{collections::VecSet, ids::NodeName, transport::Transport};

#[derive(Debug, Clone)]
pub(crate) struct Config {
    /// Each is `host:port`.
    pub(crate) seeds: Vec<String>,
    /// Port 0 stands for the transport's port.
    pub(crate) listen: SocketAddr,
    pub(crate) zone: Option<String>,
    pub(crate) region: Option<String>,
    pub(crate) capabilities: BTreeSet<String>,
    /// The first [`Member::values`](super::Member::values), which nobody sees this node without.
    pub(crate) values: BTreeMap<String, String>,
    /// A node is suspected after about five of these without news. 250 ms suits a data centre.
    pub(crate) gossip_interval: Duration,
}

/// Why a node cannot be, or stay, a member.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Error {
    /// The UDP port is taken, or the address is not this machine's.
    #[error("cannot listen for gossip on {address} (UDP): {cause}")]
    Listen { address: SocketAddr, cause: String },
    /// A seed belongs to another cluster or speaks another protocol, and no other seed accepted.
    #[error("seed {seed:?} refused this node, the dialer: {cause}")]
    Refused { seed: String, cause: String },
    /// Another live node had this node's name first.
    #[error(
        "the name {name:?} is in use by the live node at {holder}; give each node its own name"
    )]
    NameInUse { name: NodeName, holder: SocketAddr },
    /// Gossip could not start, or ended by itself.
    #[error("gossip has stopped: {0}")]
    Stopped(String),
}

pub(super) struct MembershipState {
    pub(super) transport: Transport,
    pub(super) own: Mutex<OwnState>,
    /// See [`Membership::remember`](super::Membership::remember).
    pub(super) remembered: watch::Sender<Vec<SocketAddr>>,
    /// Tells the gossip task that the view may be out of date.
    pub(super) view_is_stale: Notify,
    pub(super) view: watch::Sender<Arc<View>>,
    /// While set, only these incarnations are heard.
    pub(super) filter: Mutex<Option<IncarnationFilter>>,
    /// In a farewell, the peers that have yet to show that they know all that we know.
    pub(super) uninformed: Mutex<VecSet<SocketAddr>>,
    /// How gossip ended: `Ok` after a leave.
    pub(super) ended: watch::Sender<Option<Result<(), Error>>>,
}
