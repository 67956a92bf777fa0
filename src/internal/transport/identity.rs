//! Who is at the other end of a link, and what the link is for.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::ids::{Generation, NodeName, StoreId};

/// One incarnation of a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) cluster_name: String,
    pub(crate) name: NodeName,
    pub(crate) store: StoreId,
    pub(crate) generation: Generation,
    /// Where others reach it.
    pub(crate) address: SocketAddr,
}

/// Set in a client's generation, and far above any clock's. Every datagram names its sender's
/// generation, so a client can be told from a host before anything else is known of it.
const CLIENT_BIT: u64 = 1 << 52;

pub(crate) fn is_client(generation: Generation) -> bool {
    generation.0 & CLIENT_BIT != 0
}

pub(crate) fn client_generation(generation: Generation) -> Generation {
    Generation(generation.0 | CLIENT_BIT)
}

/// An entry of the address book.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    pub(crate) generation: Generation,
    /// A live peer holds its name against nodes at other addresses.
    pub(crate) live: bool,
}

/// Each lane has connections of its own, so that no lane's backlog delays another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    /// Raft's entries.
    Raft,
    Calls,
    Bulk,
    Topics,
    /// What leases and elections depend on: probes, votes and their answers. All of it is small.
    Probes,
}

impl Lane {
    pub(super) const COUNT: usize = Self::Probes as usize + 1;
}

/// Who gets a message. The number is its byte on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinkService {
    /// The transport's own requests and replies.
    Requests = 0,
    Raft = 1,
    Calls = 2,
    Topics = 3,
    /// What the two ends know of each other's starts.
    Starts = 4,
}

impl LinkService {
    /// In the order of their numbers.
    pub(super) const ALL: [Self; 5] =
        [Self::Requests, Self::Raft, Self::Calls, Self::Topics, Self::Starts];
}
