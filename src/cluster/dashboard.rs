//! The views of the cluster that only the dashboard reads. They are no API.

use std::{collections::VecDeque, time::Duration};

use serde::Serialize;

use super::{ClusterStatus, ShardStatus, health::Health};
use crate::{
    collections::VecMap,
    ids::{NodeName, ShardId},
    node::{Node, NodeRequest, Supervision},
    status::{LeaderChange, LoadPoint, Lookback},
};

/// The cluster at this moment, and its recent past.
#[derive(Serialize)]
pub(crate) struct LiveView {
    /// The node that answers. The times of `handovers` count from its start.
    node: NodeName,
    uptime_ms: u64,
    cluster: String,
    status: ClusterStatus,
    health: Health,
    moves: Vec<ShardMove>,
    handovers: VecDeque<LeaderChange>,
    /// Of the nodes that answered.
    recent: VecMap<NodeName, NodeChart>,
}

/// The parts of a node's report that its charts need.
#[derive(Serialize)]
struct NodeChart {
    generation: u64,
    uptime_ms: u64,
    failures: u64,
    samples: Vec<LoadPoint>,
}

/// A shard that is not yet where the roster wants it.
#[derive(Serialize)]
struct ShardMove {
    shard: ShardId,
    /// The live node that is to take the lead.
    lead: Option<NodeName>,
    adding: Vec<NodeName>,
    removing: Vec<NodeName>,
}

pub(crate) enum SupervisionError {
    UnknownNode,
    NoAnswer,
}

impl Node {
    /// Asks every live node for its last `span_ms`, for up to a second.
    pub(crate) async fn live_view(&self, span_ms: u64) -> LiveView {
        let layers = self.layers();
        let lookback = Lookback { history: Duration::from_millis(span_ms), ..Lookback::default() };
        let report = self.cluster_report(lookback).await;
        let health = self.health_from(&report, layers.shards.counts(), lookback.traffic);
        let roster = layers.shards.roster();
        let assignment = roster.as_ref().map_or(&[][..], |roster| &roster.assignment);
        let moves = moves(&report.status.shards, assignment, |it| report.nodes.contains_key(it));
        let charts = report.nodes.into_iter().map(|(node, report)| {
            let chart = NodeChart {
                generation: report.generation,
                uptime_ms: report.uptime.as_millis() as u64,
                failures: report.actor_failures,
                samples: report.history,
            };
            (node, chart)
        });
        LiveView {
            node: self.name().clone(),
            uptime_ms: layers.started.elapsed().as_millis() as u64,
            cluster: self.config().cluster.name.to_string(),
            status: report.status,
            health,
            moves,
            handovers: layers.recent.leader_changes.lock().clone(),
            recent: charts.collect(),
        }
    }

    pub(crate) async fn supervision(
        &self,
        node: &NodeName,
    ) -> Result<Supervision, SupervisionError> {
        let layers = self.layers();
        let is_listed = layers.shards.roster().is_some_and(|it| it.members.contains_key(node));
        if !is_listed && !layers.membership.view().members.contains_key(node) {
            return Err(SupervisionError::UnknownNode);
        }
        layers.ask(node, NodeRequest::Supervision).await.ok_or(SupervisionError::NoAnswer)
    }
}

fn moves(
    shards: &[ShardStatus],
    assignment: &[Vec<NodeName>],
    is_live: impl Fn(&NodeName) -> bool,
) -> Vec<ShardMove> {
    let beyond = |these: &[NodeName], those: &[NodeName]| -> Vec<NodeName> {
        these.iter().filter(|it| !those.contains(it)).cloned().collect()
    };
    let moves = shards.iter().zip(assignment).filter_map(|(shard, wanted)| {
        let leader = shard.leader.as_ref()?;
        let lead = wanted.first().filter(|&it| it != leader && is_live(it)).cloned();
        let adding = beyond(wanted, &shard.replicas);
        let removing = beyond(&shard.replicas, wanted);
        let is_moving = lead.is_some() || !adding.is_empty() || !removing.is_empty();
        is_moving.then_some(ShardMove { shard: shard.id, lead, adding, removing })
    });
    moves.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_shard_moves_while_it_differs_from_the_roster_but_not_towards_a_dead_leader() {
        let names = |all: &str| -> Vec<NodeName> {
            all.chars().map(|it| it.to_string().parse().unwrap()).collect()
        };
        let shards = [0, 1, 2, 3].map(|id| ShardStatus {
            id: ShardId(id),
            leader: names("a").pop(),
            replicas: names("abc"),
        });
        let wanted = ["acb", "bac", "cab", "adb"].map(names);
        assert_eq!(
            json!(moves(&shards, &wanted, |node| node.as_str() != "c")),
            json!([
                { "shard": 1, "lead": "b", "adding": [], "removing": [] },
                { "shard": 3, "lead": null, "adding": ["d"], "removing": ["c"] },
            ])
        );
    }
}
