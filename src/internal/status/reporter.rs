//! Gathers a node's report from its layers. It also keeps the last quarter of an hour in memory, so
//! that a dashboard opens on what led up to now.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    report::{LoadPoint, NodeReport},
    traffic::RecentRequests,
};
use crate::{
    actor::Actors,
    cache::Cache,
    entity::ShardedActors,
    ids::{NodeName, ShardId},
    membership::Membership,
    pipeline::Pipelines,
    pool::{Pools, resource::Resources},
    remote::Locator,
    shard::Shards,
    transport::{Lane, Transport},
};

/// Four times the interval at which the schedulers' counters are sampled.
const HISTORY_INTERVAL: Duration = Duration::from_secs(2);

/// A quarter of an hour, in 25 kB.
const LOAD_POINTS_KEPT: usize = 450;

/// One message in 64 is timed, so a percentile is taken over this many intervals.
const LATENCY_INTERVALS: usize = 5;

/// Several failovers of the default 64 shards.
const LEADER_CHANGES_KEPT: usize = 256;

/// How much of its past a node adds to its report.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Lookback {
    pub(crate) traffic: Duration,
    pub(crate) history: Duration,
}

/// A shard that another node has come to lead.
#[derive(Clone, Serialize)]
pub(crate) struct LeaderChange {
    /// Since this node started.
    at_ms: u64,
    shard: ShardId,
    from: NodeName,
    to: NodeName,
}

/// The layers that a node's report describes, and that its architect adjusts.
pub(crate) struct ObservedLayers {
    pub(crate) actors: Actors,
    pub(crate) pools: Pools,
    pub(crate) pipelines: Pipelines,
    pub(crate) resources: Resources,
    pub(crate) cache: Cache,
    pub(crate) entities: ShardedActors,
    pub(crate) shards: Shards,
    pub(crate) membership: Membership,
    pub(crate) transport: Transport,
    pub(crate) started: Instant,
    pub(crate) recent: RecentPast,
}

/// Each part has the oldest first.
#[derive(Default)]
pub(crate) struct RecentPast {
    /// Those of the HTTP API.
    pub(crate) requests: RecentRequests,
    pub(crate) leader_changes: Mutex<VecDeque<LeaderChange>>,
    load_points: Mutex<VecDeque<LoadPoint>>,
}

impl ObservedLayers {
    /// The node as it is now, without its past.
    pub(crate) fn report(&self) -> NodeReport {
        let me = self.transport.identity();
        let view = self.membership.view();
        let is_connected = |node: &&NodeName| {
            **node != me.name && self.transport.link(node, Lane::Calls).is_some()
        };
        let pools = self.pools.status();
        let actors = self.actors.status();
        NodeReport {
            generation: me.generation.0,
            uptime: self.started.elapsed(),
            memory_bytes: self.actors.env().memory_bytes(),
            unready: self.shards.unready(),
            connected: view.members.keys().filter(is_connected).cloned().collect(),
            actor_failures: self.actors.failure_count(),
            wedged_for: actors.wedged_for(),
            actors,
            pool_workers: pools.iter().map(|pool| pool.workers).sum(),
            has_full_pool: pools.iter().any(|pool| pool.workers == pool.max && pool.queued > 0),
            cache: self.cache.status(),
            lost_states: self.entities.lost_states(),
            dropped_states: self.entities.dropped_states(),
            refused_activations: self.entities.refused_activations(),
            is_short_of_memory: self.entities.is_refusing(),
            ..NodeReport::default()
        }
    }

    pub(crate) fn report_with_past(&self, lookback: Lookback) -> NodeReport {
        let since_ms = self.started.elapsed().saturating_sub(lookback.history).as_millis() as u64;
        let is_wanted = |point: &&LoadPoint| point.at_ms >= since_ms;
        let history = self.recent.load_points.lock().iter().filter(is_wanted).cloned().collect();
        NodeReport {
            traffic: self.recent.requests.within(lookback.traffic),
            history,
            ..self.report()
        }
    }

    /// Never ends.
    pub(crate) async fn record_history(self: Arc<Self>) {
        let mut before = NodeReport::default();
        let mut latencies = VecDeque::new();
        let mut leaders = Vec::new();
        loop {
            push_bounded(&mut latencies, LATENCY_INTERVALS, self.actors.latencies());
            sleep(HISTORY_INTERVAL).await;
            let report = self.report();
            let oldest = &latencies[0];
            let newest = self.actors.latencies();
            let p95 = (newest.count() > oldest.count()).then(|| newest.p95_since(oldest));
            let point = LoadPoint::between(&before, &report, p95);
            self.record_leader_changes(point.at_ms, &mut leaders);
            push_bounded(&mut self.recent.load_points.lock(), LOAD_POINTS_KEPT, point);
            before = report;
        }
    }

    /// `leaders` has the last node that was seen to serve each shard.
    fn record_leader_changes(&self, at_ms: u64, leaders: &mut Vec<Option<NodeName>>) {
        let directory = self.shards.directory();
        leaders.resize(directory.shard_count().unwrap_or(0).into(), None);
        for (shard, last) in (0..).map(ShardId).zip(leaders) {
            if let Some(claim) = directory.claim(shard)
                && claim.serving
                && last.as_ref() != Some(&claim.leader)
                && let Some(from) = last.replace(claim.leader.clone())
            {
                let change = LeaderChange { at_ms, shard, from, to: claim.leader.clone() };
                push_bounded(&mut self.recent.leader_changes.lock(), LEADER_CHANGES_KEPT, change);
            }
        }
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, most: usize, item: T) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(item);
}
