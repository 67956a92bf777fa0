//! A verdict on the whole cluster, with its reasons, and the figures of its recent requests.

use std::{fmt, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::status::{ClusterReport, NodeState};
use crate::{
    collections::{VecMap, sort_by_key},
    node::Node,
    shard::ShardCounts,
    status::{Lookback, NodeReport, RequestTally},
};

/// A node whose schedulers have all been blocked for less may only be busy with long messages.
const WEDGED_AFTER: Duration = Duration::from_secs(3);

/// Longer than a failover. A probe that takes this long has failed.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// So many keys for each shard leave about one shard in nine million without one.
const PROBE_KEYS_PER_SHARD: usize = 16;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Health {
    pub(crate) verdict: HealthVerdict,
    /// The gravest first. Empty exactly if the cluster is healthy.
    pub(crate) reasons: Vec<String>,
    /// What a person should look at, although it does not change the verdict.
    #[serde(default)]
    pub(crate) attention: Vec<String>,
    pub(crate) shards: ShardCounts,
    pub(crate) traffic: Traffic,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum HealthVerdict {
    /// Some keys get no answer.
    Unavailable,
    /// Every shard is served, with less in reserve than it should have.
    Degraded,
    /// Any one node can stop now, with no loss and no more than a failover, as far as the number of
    /// replicas allows.
    Healthy,
}

/// As in JSON.
impl fmt::Display for HealthVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The requests of all nodes that answered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub(crate) window_seconds: f64,
    /// There were no requests, and the figures are those of a probe.
    pub(crate) probed: bool,
    pub(crate) requests: u64,
    pub(crate) errors: u64,
    pub(crate) p50_ms: Option<f64>,
    pub(crate) p99_ms: Option<f64>,
}

impl Traffic {
    fn of(tally: &RequestTally, window: Duration) -> Self {
        let millis = |percent| Some(tally.percentile(percent)?.as_micros() as f64 / 1000.0);
        Self {
            window_seconds: window.as_secs_f64(),
            probed: false,
            requests: tally.requests(),
            errors: tally.errors,
            p50_ms: millis(50),
            p99_ms: millis(99),
        }
    }

    pub(crate) fn error_percent(&self) -> f64 {
        (self.errors * 100) as f64 / self.requests.max(1) as f64
    }
}

impl Node {
    /// Asks every live node, for up to a second. If none has had a request within `window`, and it
    /// `may_probe`, it then reads one key of every shard.
    pub(crate) async fn health(&self, window: Duration, may_probe: bool) -> Health {
        let lookback = Lookback { traffic: window, ..Lookback::default() };
        let report = self.cluster_report(lookback).await;
        let mut health = self.health_from(&report, self.layers().shards.counts(), window);
        if may_probe && health.traffic.requests == 0 {
            let tally = self.probe(health.shards.total).await;
            health.traffic = Traffic { probed: true, ..Traffic::of(&tally, window) };
        }
        health
    }

    /// For a caller that has counted the shards already. Asks every live node, for up to a second.
    #[cfg(feature = "http")]
    pub(crate) async fn is_healthy(&self, shards: ShardCounts) -> bool {
        let report = self.cluster_report(Lookback::default()).await;
        self.health_from(&report, shards, Duration::ZERO).verdict == HealthVerdict::Healthy
    }

    /// `window` is the one for which the report has the nodes' traffic.
    pub(super) fn health_from(
        &self,
        report: &ClusterReport,
        shards: ShardCounts,
        window: Duration,
    ) -> Health {
        let mut problems = shard_problems(&shards);
        problems.extend(node_problems(report));
        // An unready node has given it already, with its reason.
        let is_new = |advice: &String| problems.iter().all(|(_, it)| !it.contains(advice));
        let advice = self.layers().shards.lost_majority_advice().filter(is_new);
        problems.extend(advice.map(|advice| (HealthVerdict::Degraded, advice)));
        sort_by_key(&mut problems, |(verdict, _)| *verdict);

        let tally =
            report.nodes.values().fold(RequestTally::default(), |sum, it| sum.plus(&it.traffic));
        Health {
            verdict: problems.first().map_or(HealthVerdict::Healthy, |(verdict, _)| *verdict),
            reasons: problems.into_iter().map(|(_, reason)| reason).collect(),
            attention: report.status.attention.clone(),
            shards,
            traffic: Traffic::of(&tally, window),
        }
    }

    /// A read of the cache crosses the network, a lease and a scheduler, and changes nothing.
    async fn probe(&self, shards: usize) -> RequestTally {
        let keys = (0..shards * PROBE_KEYS_PER_SHARD).map(|n| format!("greenroom/probe/{n}"));
        let keys: VecMap<_, _> = keys.map(|key| (self.shard_of(&key), key)).collect();
        let reads = keys.into_values().map(|key| async move {
            let start = Instant::now();
            let read = timeout(PROBE_TIMEOUT, self.cache().get(&key)).await;
            (start.elapsed(), !matches!(read, Ok(Ok(_))))
        });
        let mut tally = RequestTally::default();
        for (latency, has_failed) in join_all(reads).await {
            tally.record(latency, has_failed);
        }
        tally
    }
}

fn shard_problems(shards: &ShardCounts) -> Vec<(HealthVerdict, String)> {
    let &ShardCounts { total, leaderless, under_replicated, roster_has_leader, .. } = shards;
    if total == 0 {
        return vec![(HealthVerdict::Unavailable, "there is no cluster yet".into())];
    }
    let unled = format!("{leaderless} of {total} shards have no leader");
    let thin = format!("{under_replicated} of {total} shards are short of replicas");
    let frozen = "the list of members has no leader, so no node can join or be replaced";
    let problems = [
        (leaderless > 0).then_some((HealthVerdict::Unavailable, unled)),
        (under_replicated > 0).then_some((HealthVerdict::Degraded, thin)),
        (!roster_has_leader).then(|| (HealthVerdict::Degraded, frozen.into())),
        // Whatever leaves shards short mostly does the same here, and need not be said twice.
        (shards.roster_is_under_replicated && under_replicated == 0)
            .then(|| (HealthVerdict::Degraded, "the list of members is short of replicas".into())),
    ];
    problems.into_iter().flatten().collect()
}

fn node_problems(ClusterReport { status, nodes }: &ClusterReport) -> Vec<(HealthVerdict, String)> {
    let problems = status.nodes.iter().filter_map(|node| {
        let leads = status.shards.iter().any(|it| it.leader.as_ref() == Some(&node.name));
        let (verdict, what) = match (node.state, nodes.get(&node.name)) {
            (_, Some(it)) if it.wedged_for >= WEDGED_AFTER => (
                if leads { HealthVerdict::Unavailable } else { HealthVerdict::Degraded },
                format!("has had every scheduler blocked for {}s", it.wedged_for.as_secs()),
            ),
            (NodeState::Up, _) => return None,
            (NodeState::Joining, Some(NodeReport { unready: Some(why), .. })) => {
                (HealthVerdict::Degraded, format!("is not ready: {why}"))
            }
            (state, _) => (HealthVerdict::Degraded, format!("is {state}")),
        };
        Some((verdict, format!("node {} {what}", node.name)))
    });
    let mut problems: Vec<_> = problems.collect();
    // A node that is missing explains the connections that are.
    if status.nodes.iter().all(|it| nodes.contains_key(&it.name)) && !status.all_connected {
        problems
            .push((HealthVerdict::Degraded, "some nodes have no connection to each other".into()));
    }
    problems
}
