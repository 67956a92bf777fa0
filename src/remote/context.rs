//! What a node needs to send calls: its links, its view of the cluster, and who leads each shard.

use std::sync::Arc;

use super::{
    admission::Lateness, epochs::Epochs, outgoing::Permits, request_numbers::RequestNumbers,
    wire::Place,
};
use crate::{
    actor::{Actors, Reason},
    ids::{NodeName, ShardId, Term},
    membership::Membership,
    placement,
    transport::Transport,
};

pub(super) struct CallContext {
    pub(super) actors: Actors,
    pub(super) transport: Transport,
    pub(super) membership: Membership,
    pub(super) locator: Arc<dyn Locator>,
    pub(super) epochs: Epochs,
    pub(super) lateness: Lateness,
    pub(super) permits: Arc<Permits>,
    pub(super) requests: RequestNumbers,
}

impl CallContext {
    /// `None` for an actor of a node, and until this node knows how many shards there are.
    pub(super) fn shard_of(&self, place: &Place) -> Option<ShardId> {
        match place {
            Place::Keyed(key) => {
                Some(placement::shard_of(key.as_bytes(), self.locator.shard_count()?))
            }
            Place::Shard(shard) => Some(*shard),
            Place::Exported { .. } | Place::Named { .. } => None,
        }
    }

    pub(super) fn leader_of(&self, place: &Place) -> Option<Arc<Location>> {
        self.locator.locate(self.shard_of(place)?)
    }
}

/// Who leads a shard.
pub(crate) struct Location {
    pub(crate) node: NodeName,
    pub(crate) term: Term,
    /// False once the leader has stopped serving in that term.
    pub(crate) serving: bool,
    /// Replicas that the leader can reach.
    pub(crate) relays: Vec<NodeName>,
}

/// Knows who leads each shard.
pub(crate) trait Locator: Send + Sync + 'static {
    /// `None` until this node has a cluster.
    fn shard_count(&self) -> Option<u16>;

    fn locate(&self, shard: ShardId) -> Option<Arc<Location>>;

    /// A read goes to the shard's nearest replica, which may be on this node.
    fn count_read(&self, shard: ShardId, is_local: bool);

    /// Why a sharded type or its message was unknown, if that is because releases differ.
    fn withheld(&self, kind: &str, message: &str) -> Option<Reason>;

    fn changes(&self) -> tokio::sync::watch::Receiver<()>;
}
