//! What nodes say to each other about routing. A request's name ends in its version.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::Health;
use crate::transport::{Lane, Request};

/// How long a [`Watch`] waits for a change. An idle cluster exchanges no more than that.
pub(super) const HOLD: Duration = Duration::from_secs(5);

/// Asks for a node's report as soon as its version is another than `seen`.
#[derive(Serialize, Deserialize)]
pub(super) struct Watch {
    pub(super) seen: Option<u64>,
}

impl Request for Watch {
    const NAME: &'static str = "routing.watch.1";
    const LANE: Lane = Lane::Calls;
    type Reply = Arc<Report>;
}

/// A node's pools that have a protocol.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Report {
    /// Begins at random, so that no two runs of a node share one.
    pub(super) version: u64,
    pub(super) pools: BTreeMap<Arc<str>, PoolReport>,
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
pub(super) struct Claim {
    pub(super) key: u128,
    pub(super) stamp: Option<u64>,
}

impl Request for Claim {
    const NAME: &'static str = "routing.claim.1";
    const LANE: Lane = Lane::Calls;
    type Reply = Option<u64>;
}
