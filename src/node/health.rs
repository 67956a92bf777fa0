//! A verdict on the whole cluster, with its reasons, and the figures of its recent requests.

use std::{collections::BTreeMap, fmt, time::Duration};

use futures_util::future::{join, join_all};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::{
    ClusterStatus, Node, NodeState,
    report::{Condition, Topic, gather},
    traffic::Tally,
};
use crate::{ids::NodeName, shard::ShardCounts};

/// A node whose schedulers have all been blocked for less may only be busy with long messages.
const WEDGED_AFTER: Duration = Duration::from_secs(3);

/// Longer than a failover. A probe that takes this long has failed.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// So many keys for each shard leave about one shard in nine million without one.
const PROBE_KEYS_A_SHARD: usize = 16;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Health {
    pub(crate) verdict: Verdict,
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
pub(crate) enum Verdict {
    /// Some keys get no answer.
    Unavailable,
    /// Every shard is served, with less in reserve than it should have.
    Degraded,
    /// Any one node can stop now, with no loss and no more than a failover, as far as the number of
    /// replicas allows.
    Healthy,
}

/// As in JSON.
impl fmt::Display for Verdict {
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

#[cfg(feature = "cli")]
impl Traffic {
    pub(crate) fn error_percent(&self) -> f64 {
        (self.errors * 100) as f64 / self.requests.max(1) as f64
    }
}

impl Node {
    /// Asks every live node, for up to a second. If none has had a request within `window`, and it
    /// `may_probe`, it then reads one key of every shard.
    pub(crate) async fn health(&self, window: Duration, may_probe: bool) -> Health {
        self.health_and_status(window, may_probe).await.0
    }

    pub(super) async fn health_and_status(
        &self,
        window: Duration,
        may_probe: bool,
    ) -> (Health, ClusterStatus) {
        let conditions = gather::<Condition>(&self.0.parts, Topic::Condition(window));
        let (status, conditions) = join(self.cluster_status(), conditions).await;
        let shards = self.0.parts.shards.counts();
        let mut findings = of_shards(&shards);
        findings.extend(of_nodes(&status, &conditions));
        // An unready node has given it already, with its reason.
        let is_new = |advice: &String| findings.iter().all(|(_, it)| !it.contains(advice));
        let advice = self.0.parts.shards.stranded().filter(is_new);
        findings.extend(advice.map(|advice| (Verdict::Degraded, advice)));

        let mut tally = conditions.values().fold(Tally::default(), |sum, it| sum.plus(&it.traffic));
        let probed = may_probe && tally.requests() == 0;
        if probed {
            tally = self.probe(shards.total).await;
        }
        let millis = |percent| Some(tally.percentile(percent)?.as_micros() as f64 / 1000.0);
        findings.sort_by_key(|(verdict, _)| *verdict);
        let health = Health {
            verdict: findings.first().map_or(Verdict::Healthy, |(verdict, _)| *verdict),
            reasons: findings.into_iter().map(|(_, reason)| reason).collect(),
            attention: self.0.parts.services.clocks.strays().iter().map(of_stray_clock).collect(),
            shards,
            traffic: Traffic {
                window_seconds: window.as_secs_f64(),
                probed,
                requests: tally.requests(),
                errors: tally.errors,
                p50_ms: millis(50),
                p99_ms: millis(99),
            },
        };
        (health, status)
    }

    /// A read of the cache crosses the network, a lease and a scheduler, and changes nothing.
    async fn probe(&self, shards: usize) -> Tally {
        let keys = (0..shards * PROBE_KEYS_A_SHARD).map(|n| format!("greenroom/probe/{n}"));
        let keys: BTreeMap<_, _> = keys.map(|key| (self.shard_of(&key), key)).collect();
        let reads = keys.into_values().map(|key| async move {
            let start = Instant::now();
            let read = timeout(PROBE_TIMEOUT, self.cache().get(&key)).await;
            (start.elapsed(), !matches!(read, Ok(Ok(_))))
        });
        let mut tally = Tally::default();
        for (latency, has_failed) in join_all(reads).await {
            tally.record(latency, has_failed);
        }
        tally
    }
}

fn of_stray_clock((node, ahead_ms): &(NodeName, i64)) -> String {
    let way = if *ahead_ms < 0 { "behind" } else { "ahead of" };
    format!("the clock of node {node} is {}s {way} the cluster's", ahead_ms.abs() / 1000)
}

fn of_shards(shards: &ShardCounts) -> Vec<(Verdict, String)> {
    let &ShardCounts { total, leaderless, under_replicated, roster_has_leader, .. } = shards;
    if total == 0 {
        return vec![(Verdict::Unavailable, "there is no cluster yet".into())];
    }
    let unled = format!("{leaderless} of {total} shards have no leader");
    let thin = format!("{under_replicated} of {total} shards are short of replicas");
    let frozen = "the list of members has no leader, so no node can join or be replaced";
    let findings = [
        (leaderless > 0).then_some((Verdict::Unavailable, unled)),
        (under_replicated > 0).then_some((Verdict::Degraded, thin)),
        (!roster_has_leader).then(|| (Verdict::Degraded, frozen.into())),
        // Whatever leaves shards short mostly does the same here, and need not be said twice.
        (shards.roster_is_under_replicated && under_replicated == 0)
            .then(|| (Verdict::Degraded, "the list of members is short of replicas".into())),
    ];
    findings.into_iter().flatten().collect()
}

fn of_nodes(
    status: &ClusterStatus,
    conditions: &BTreeMap<NodeName, Condition>,
) -> Vec<(Verdict, String)> {
    let findings = status.nodes.iter().filter_map(|node| {
        let leads = status.shards.iter().any(|it| it.leader.as_ref() == Some(&node.name));
        let (verdict, what) = match (node.state, conditions.get(&node.name)) {
            (_, Some(it)) if it.wedged_for >= WEDGED_AFTER => (
                if leads { Verdict::Unavailable } else { Verdict::Degraded },
                format!("has had every scheduler blocked for {}s", it.wedged_for.as_secs()),
            ),
            (NodeState::Up, Some(_)) => return None,
            (NodeState::Up, None) => (Verdict::Degraded, "did not report in time".into()),
            (NodeState::Joining, Some(Condition { unready: Some(why), .. })) => {
                (Verdict::Degraded, format!("is not ready: {why}"))
            }
            (state, _) => (Verdict::Degraded, format!("is {state}")),
        };
        Some((verdict, format!("node {} {what}", node.name)))
    });
    let mut findings: Vec<_> = findings.collect();
    // A node that is missing explains the connections that are.
    if status.nodes.iter().all(|it| conditions.contains_key(&it.name)) && !status.all_connected {
        findings.push((Verdict::Degraded, "some nodes have no connection to each other".into()));
    }
    findings
}
