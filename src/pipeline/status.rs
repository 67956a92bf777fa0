//! What a pipeline is doing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The state of one pipeline.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Unique on the node.
    pub name: String,
    /// The position of the next item that the producer will give.
    pub produced: u64,
    /// Every item before this position has been consumed, filtered out or rejected for good.
    pub settled: u64,
    /// The times that the producer failed.
    pub producer_failures: u64,
    /// In the order in which items pass them.
    pub stages: Vec<StageStatus>,
}

/// The state of one stage.
///
/// The counters and times only grow. The times are summed over the workers, so that four idle
/// workers starve for four seconds in each second.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StageStatus {
    /// Unique in its pipeline.
    pub name: String,
    /// Whether it calls an address, and has no workers of its own.
    pub is_remote: bool,
    /// The least concurrency it may have.
    pub min: usize,
    /// The most concurrency it may have.
    pub max: usize,
    /// The items that it works on at once: its workers, or its calls in flight.
    pub concurrency: usize,
    /// The most items that it holds.
    pub demand: usize,
    /// The items that it holds: waiting, in work, or done and not yet taken.
    pub held: usize,
    /// Items that it has taken.
    pub arrived: u64,
    /// Items that it has a result for.
    pub done: u64,
    /// Attempts that were made again.
    pub retries: u64,
    /// Items that it gave up on.
    pub rejected: u64,
    /// Why the latest attempt that failed did so.
    pub last_failure: Option<String>,
    /// The time spent on items.
    pub busy_time: Duration,
    /// The time spent idle for want of an item: what comes before it is slower.
    pub starved_time: Duration,
    /// The time spent idle because its results were not taken: what comes after it is slower.
    pub blocked_time: Duration,
}
