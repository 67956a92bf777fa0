//! What can go wrong for a publisher, and for a subscriber.

use super::limits::{CAPACITY_MAX, MESSAGE_BYTES_MAX, NAME_BYTES_MAX};
use crate::ids::NodeName;

/// Why nothing was published, or no subscription was made.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The topic's name is empty or too long.
    #[error("a topic's name has {bytes} bytes; use 1 to {NAME_BYTES_MAX}")]
    #[non_exhaustive]
    Name {
        /// The name's size.
        bytes: usize,
    },
    /// The message is too large.
    #[error("the message has {bytes} bytes; a topic carries at most {MESSAGE_BYTES_MAX}")]
    #[non_exhaustive]
    TooLarge {
        /// Its size as CBOR.
        bytes: usize,
    },
    /// The message's `Serialize` failed or panicked.
    #[error("the message cannot be encoded: {0}")]
    Encoding(String),
    /// A subscription cannot hold that many messages.
    #[error("a subscription cannot hold {capacity} messages; use 1 to {CAPACITY_MAX}")]
    #[non_exhaustive]
    Capacity {
        /// What was asked for.
        capacity: usize,
    },
    /// The node takes no more subscriptions.
    #[error("this node has {limit} subscriptions, which is the limit; drop some first")]
    #[non_exhaustive]
    TooManySubscriptions {
        /// How many it has.
        limit: usize,
    },
    /// These nodes are connected, but did not confirm in time.
    #[error("the subscription was not confirmed in time by the nodes {0:?}; try again")]
    Unconfirmed(Vec<NodeName>),
    /// The node has stopped.
    #[error("this node has stopped")]
    Stopped,
}

/// What a subscription yields in place of messages that it cannot. It goes on afterwards.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Gap {
    /// This many messages were dropped here, because the subscriber or its link was too slow.
    #[error("{0} messages were dropped, because the subscriber or its link was too slow")]
    Missed(u64),
    /// One message is not of the subscriber's type.
    #[error("a message cannot be decoded: {0}")]
    Undecodable(String),
    /// This node was out of reach, or did not know of the subscription yet, so any number of its
    /// messages may be missing here. If that holds for several nodes, it is one of them.
    #[error("messages may be missing, because node {0} was out of reach")]
    Interrupted(NodeName),
}
