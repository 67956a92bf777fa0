//! What a caller can ask of a shard, and the replies.

use std::time::Duration;

use actix::Message;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{
    Version,
    claims::{ClaimId, ClaimReply, LoadOutcome},
    node_set::{NodeHash, NodeSet},
    table::{STRIPES, WireItem, stripe_of},
};
use crate::ids::Term;

/// An operation on a key.
#[derive(Serialize, Deserialize)]
pub(super) struct CacheCall {
    /// The key's stripe. It comes first, so that the node's thread can pick the actor without
    /// decoding the rest.
    #[serde(rename = "0")]
    stripe: u8,
    #[serde(rename = "1")]
    pub(super) key: SmolStr,
    #[serde(rename = "2")]
    pub(super) operation: Operation,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Operation {
    /// These nodes' near caches are to hear of the value's next change.
    Get(NodeSet),
    Delete,
    Set(Bytes, Option<Duration>, Condition),
    /// As `Get`, but if there is no value, asks for the right to load one.
    Claim(NodeHash, Option<ClaimId>),
    Renew(ClaimId),
    /// Ends a claim that has nothing to store.
    Release(ClaimId, Option<LoadOutcome>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Condition {
    Always,
    /// `None`: only if the key has no value.
    Version(Option<Version>),
    /// Only if this claim still stands.
    Claimed(NodeHash, ClaimId),
}

#[derive(Serialize, Deserialize)]
pub(super) enum CacheReply {
    Found(Option<WireItem>, Term),
    Deleted(bool),
    Written(Version),
    Conflict(Option<WireItem>),
    TooLarge {
        limit: usize,
    },
    Claimed(ClaimReply),
    /// Whether the claim still stood.
    Held(bool),
    /// The lead left between the mailbox and the handler. Nothing was done, and the call follows it.
    Moved,
}

impl Message for CacheCall {
    type Result = CacheReply;
}

impl CacheCall {
    pub(super) fn new(key: &str, operation: Operation) -> Self {
        Self { stripe: stripe_of(key) as u8, key: key.into(), operation }
    }

    pub(super) fn stripe_in(encoded: &[u8]) -> usize {
        encoded.first().map_or(0, |&stripe| usize::from(stripe) % STRIPES)
    }
}

impl Operation {
    /// Whether it does no harm a second time.
    pub(super) fn is_repeatable(&self) -> bool {
        !matches!(self, Self::Delete | Self::Set(_, _, Condition::Always | Condition::Version(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::frame;

    #[test]
    fn a_calls_stripe_can_be_read_without_decoding_it() {
        for key in (0..200).map(|key| key.to_string()) {
            let encoded = frame::encode(&CacheCall::new(&key, Operation::Delete));
            assert_eq!(CacheCall::stripe_in(&encoded), stripe_of(&key));
        }
        assert_eq!([&[][..], &[255]].map(CacheCall::stripe_in), [0, 15]);
    }
}
