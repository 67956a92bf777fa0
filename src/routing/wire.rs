//! What nodes say to each other about routing, and how long they wait for it. A
//! request's name ends in its version.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::health::Health;
use crate::{
    collections::VecMap,
    transport::{Lane, PeerRequest},
};

/// How often a node that is routed to looks at its pools, and a node that routes at its peers. With
/// a second to tell that a pool is wedged, it leaves time to spread the news within two.
pub(super) const HEALTH_INTERVAL: Duration = Duration::from_millis(200);

/// A pool that has just started is in the reports after this. Until then none is called unknown.
pub(super) const REPORT_DELAY: Duration = Duration::from_millis(500);

/// How long a peer has for an answer that costs it nothing.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a [`WatchPools`] waits for a change. An idle cluster exchanges no more than that.
pub(super) const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Asks for a node's report as soon as its version is another than `seen`.
#[derive(Serialize, Deserialize)]
pub(super) struct WatchPools {
    pub(super) seen: Option<u64>,
}

impl PeerRequest for WatchPools {
    const NAME: &'static str = "routing.watch.1";
    const LANE: Lane = Lane::Calls;
    type Reply = Arc<PoolsReport>;
}

/// A node's pools that have a protocol.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct PoolsReport {
    /// Begins at random, so that no two runs of a node share one.
    pub(super) version: u64,
    pub(super) pools: VecMap<Arc<str>, PoolReport>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PoolReport {
    pub(super) health: Health,
    /// If it looks wedged, nothing else speaks against it: its jobs may only be long.
    pub(super) may_be_slow: bool,
    /// The version of the report in which it came to have this health.
    pub(super) since: u64,
    pub(super) workers: usize,
    /// Jobs that run or wait.
    pub(super) jobs: usize,
    /// Makes a report new whenever a router has told the pool something.
    pub(super) arrived: u64,
}

/// Raises the stamp under which a node holds a sticky key, if one is given, and asks for it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ClaimKey {
    pub(super) key: u128,
    pub(super) stamp: Option<u64>,
}

impl PeerRequest for ClaimKey {
    const NAME: &'static str = "routing.claim.1";
    const LANE: Lane = Lane::Calls;
    type Reply = Option<u64>;
}
