//! What a node says of itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::traffic::RequestTally;
use crate::{
    actor::{self, SchedulerStatus},
    cache,
    ids::NodeName,
};

/// A node at one moment. It is sent to a node that asks, and is too large to be gossiped.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeReport {
    /// Another one means that the node has started again, and its times and counts with it.
    pub(crate) generation: u64,
    pub(crate) uptime: Duration,
    /// The resident memory of its process. Zero where the system does not tell.
    pub(crate) memory_bytes: u64,
    /// Why it should get no traffic, if it should not.
    pub(crate) unready: Option<String>,
    /// The other nodes that it has a connection to.
    pub(crate) connected: Vec<NodeName>,
    pub(crate) actors: actor::Status,
    /// The failures of its actors since its start.
    pub(crate) actor_failures: u64,
    /// For how long every scheduler has been blocked.
    pub(crate) wedged_for: Duration,
    /// The workers of all its pools.
    pub(crate) pool_workers: usize,
    /// Whether a pool at its maximum has a backlog.
    pub(crate) has_full_pool: bool,
    pub(crate) cache: cache::Status,
    /// The states of sharded actors that it has found lost since its start.
    pub(crate) lost_states: u64,
    /// The states that it has dropped since its start, for want of memory.
    pub(crate) dropped_states: u64,
    /// The activations that it has refused since its start, for the same reason.
    pub(crate) refused_activations: u64,
    /// Whether it has refused one lately.
    pub(crate) is_short_of_memory: bool,
    /// These three are of the shards that it leads. The node adds them, from its upper layers.
    pub(crate) parked: Waiting,
    pub(crate) blocked_workflows: Waiting,
    pub(crate) failed_compensations: Waiting,
    /// Its recent requests, as far back as was asked for.
    pub(crate) traffic: RequestTally,
    /// Its recent load, as far back as was asked for; the oldest first.
    pub(crate) history: Vec<LoadPoint>,
}

impl NodeReport {
    /// Those that take new actors.
    pub(crate) fn online_schedulers(&self) -> impl Iterator<Item = &SchedulerStatus> {
        self.actors.schedulers.iter().filter(|it| !it.is_removed)
    }

    /// The actors that wait for a turn, on all schedulers.
    pub(crate) fn run_queue(&self) -> usize {
        self.actors.schedulers.iter().map(|it| it.run_queue).sum()
    }

    fn busy_time(&self) -> Duration {
        self.actors.schedulers.iter().map(|it| it.busy).sum()
    }
}

/// Things of one kind that wait for a person.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Waiting {
    pub(crate) count: u64,
    /// The wait of the oldest. Zero if that is not known.
    pub(crate) longest: Duration,
    /// The names of a few.
    pub(crate) examples: Vec<String>,
}

impl Waiting {
    pub(crate) fn sum<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.count += part.count;
            sum.longest = sum.longest.max(part.longest);
            sum.examples.extend_from_slice(&part.examples);
        }
        sum
    }
}

/// One point of the dashboard's charts: the load between two reports.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LoadPoint {
    /// Since the node started, so that no wall clock has to be right.
    pub(super) at_ms: u64,
    messages_per_second: f32,
    /// The mean of the schedulers that take actors, from 0 to 1.
    utilisation: f32,
    run_queue: usize,
    mailbox_depth: usize,
    /// `None` if no message was timed.
    latency_p95_ms: Option<f32>,
    workers: usize,
}

impl LoadPoint {
    /// `after` must be from a later moment than `before`.
    pub(super) fn between(before: &NodeReport, after: &NodeReport, p95: Option<Duration>) -> Self {
        let seconds = (after.uptime - before.uptime).as_secs_f32();
        let handled = after.actors.handled.saturating_sub(before.actors.handled);
        let worked = after.busy_time().saturating_sub(before.busy_time()).as_secs_f32();
        let online = after.online_schedulers().count().max(1);
        Self {
            at_ms: after.uptime.as_millis() as u64,
            messages_per_second: handled as f32 / seconds,
            utilisation: (worked / seconds / online as f32).min(1.0),
            run_queue: after.run_queue(),
            mailbox_depth: after.actors.mailbox_depth,
            latency_p95_ms: p95.map(|it| it.as_secs_f32() * 1000.0),
            workers: after.pool_workers,
        }
    }
}
