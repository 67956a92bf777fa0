//! What all the routers of a node share.

use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{sticky::StickyKeys, table::PoolTable};
use crate::{membership::Membership, remote::Remotes};

pub(super) struct RoutingState {
    pub(super) remotes: Remotes,
    pub(super) membership: Membership,
    pub(super) table: PoolTable,
    pub(super) sticky_keys: Arc<StickyKeys>,
    pub(super) stopped: CancellationToken,
    /// By then gossip has told this node of its peers.
    pub(super) warm_at: Instant,
}

impl RoutingState {
    /// Whether a pool or a key that no known node has can be taken to be nowhere.
    pub(super) fn knows_the_cluster(&self) -> bool {
        Instant::now() >= self.warm_at && self.table.covers(&self.membership.view())
    }
}
