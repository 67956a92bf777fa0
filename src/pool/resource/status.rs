//! What a resource pool is doing, as plain data.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a pool's last check said.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It passed, or the first has yet to end.
    #[default]
    Healthy,
    /// It failed, with this cause.
    Sick(String),
}

/// The state of one resource pool.
///
/// The counters and times only grow. Between two readings, `held_time` over the time passed is the
/// mean number in use; `held_time` and `waiting_time` over `checkouts` are the mean loan and the
/// mean wait.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Unique among the node's resource pools.
    pub name: String,
    /// The least size that it may have.
    pub min: usize,
    /// The greatest size that it may have.
    pub max: usize,
    /// How many resources it lends at once.
    pub size: usize,
    /// Resources on loan, or being opened for a caller. Just after a shrink it can exceed `size`.
    pub in_use: usize,
    /// Callers that wait for one to come free.
    pub waiting: usize,
    /// Resources that it has lent.
    pub checkouts: u64,
    /// Checkouts that ended because all resources were in use. A larger size would help these.
    pub refusals: u64,
    /// Checkouts that ended because the source failed or was silent.
    pub failures: u64,
    /// The time that resources have been in use, up to this moment.
    pub held_time: Duration,
    /// The time that callers have waited, up to this moment.
    pub waiting_time: Duration,
    /// What its last check said.
    pub health: Health,
}
