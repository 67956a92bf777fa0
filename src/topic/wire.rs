//! What nodes say to each other about topics. The subscribing node dials; it sends changes of
//! interest, and all other frames come back on the same link.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::transport::{Lane, Link};

/// The transport's flow for changes of interest and their confirmations.
pub(super) const INTEREST_FLOW: u64 = 0;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Change(Change),
    /// The oldest unconfirmed change is in force. It has those of its new topics on which the
    /// listener may have published before.
    Confirmed(Vec<Arc<str>>),
    /// A topic, and a message in CBOR.
    Publication(Arc<str>, Bytes),
    /// So many publications of a topic were skipped at this point.
    Missed(Arc<str>, u64),
    /// The listener is stopping, and has sent so many `Publication` and `Missed` on this link. They
    /// travel in other flows, which this may overtake.
    Total(u64),
    /// The dialer has them all.
    Complete,
}

/// `ended` applies first, because a topic may be in both.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Change {
    pub(super) ended: Vec<Arc<str>>,
    pub(super) begun: Vec<Arc<str>>,
}

/// Whether this node subscribes on `link`.
pub(super) fn is_subscriber(link: &Link) -> bool {
    link.lane() == Lane::Topics && link.is_outgoing()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn frames_match_their_fixtures() {
        Samples::default().bincode::<Frame>("frame").check("wire", "topics");
    }
}
