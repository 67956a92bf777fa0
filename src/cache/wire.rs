//! What the copies of a cache shard say to each other, and its leader to near caches.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Version, table::WireItem};
use crate::{
    ids::{ShardId, Term},
    transport::{Lane, PeerRequest},
};

/// A batch is closed once it passes this, so that none holds up the others on its lane.
pub(super) const BATCH_BYTES: usize = 256 * 1024;

/// The changes that follow `after`. Answered with the version that the replica then has.
#[derive(Serialize, Deserialize)]
pub(super) struct Append {
    pub(super) shard: ShardId,
    pub(super) after: Version,
    /// The copy with which the leader began its term.
    pub(super) adopted: Option<Version>,
    pub(super) changes: Vec<(Arc<str>, Option<WireItem>)>,
}

/// One batch of a whole copy, sent on behalf of the leader of `term`.
#[derive(Serialize, Deserialize)]
pub(super) struct Refill {
    pub(super) shard: ShardId,
    pub(super) term: Term,
    pub(super) version: Version,
    pub(super) number: u64,
    pub(super) items: Vec<(Arc<str>, WireItem)>,
    pub(super) is_last: bool,
}

/// A new leader asks which version a replica has, and so shuts out earlier leaders.
#[derive(Serialize, Deserialize)]
pub(super) struct QueryVersion {
    pub(super) shard: ShardId,
    pub(super) term: Term,
}

/// A new leader asks to be refilled from a replica. Answered when that has been done, or failed.
#[derive(Serialize, Deserialize)]
pub(super) struct RequestRefill(pub(super) QueryVersion);

/// What a near cache is to drop.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Invalidate {
    Keys(Vec<Arc<str>>),
    Everything,
}

impl Default for Invalidate {
    fn default() -> Self {
        Self::Keys(Vec::new())
    }
}

impl PeerRequest for Invalidate {
    const NAME: &'static str = "cache.invalidate";
    /// Not behind a refill.
    const LANE: Lane = Lane::Calls;
    type Reply = ();
}

impl PeerRequest for Append {
    const NAME: &'static str = "cache.append";
    const LANE: Lane = Lane::Bulk;
    type Reply = Option<Version>;
}

impl PeerRequest for Refill {
    const NAME: &'static str = "cache.refill";
    const LANE: Lane = Lane::Bulk;
    type Reply = bool;
}

impl PeerRequest for QueryVersion {
    const NAME: &'static str = "cache.inquire";
    const LANE: Lane = Lane::Bulk;
    type Reply = Option<Version>;
}

impl PeerRequest for RequestRefill {
    const NAME: &'static str = "cache.fetch";
    const LANE: Lane = Lane::Bulk;
    type Reply = bool;
}
