//! The whole cluster, as one node sees it. Tests, commands and the HTTP API all read these values.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::attention;
use crate::{
    cache,
    collections::{VecMap, VecSet},
    ids::{NodeName, ShardId},
    membership::{Liveness, Member},
    node::{Node, NodeRequest},
    shard::FormatStatus,
    status::{Lookback, NodeReport},
};

/// A node that gossip has missed for this long is called down instead of suspect.
const DOWN_AFTER: Duration = Duration::from_secs(5);

/// The nodes and shards of a cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The length of `nodes`.
    pub node_count: usize,
    /// Whether every node answered, and has a connection to every other.
    pub all_connected: bool,
    /// The sum over the nodes that answered.
    pub total_actors: usize,
    /// The sum over the nodes that answered.
    pub total_memory_bytes: u64,
    /// The members, and the live nodes that are about to be; by name.
    pub nodes: Vec<NodeStatus>,
    /// By id. Empty until the node has a cluster.
    pub shards: Vec<ShardStatus>,
    /// The live clients, by name. They count in none of the figures above.
    #[serde(default)]
    pub clients: Vec<NodeStatus>,
    /// What the members' releases read, and what is in use; by name.
    #[serde(default)]
    pub formats: Vec<FormatStatus>,
    /// What waits for a person on the nodes that answered, in sentences: parked messages, blocked
    /// workflows, failed compensations, a lack of memory and stray clocks.
    #[serde(default)]
    pub attention: Vec<String>,
}

/// One node. Its figures are zero if it did not answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its name.
    pub name: NodeName,
    /// How it is doing.
    pub state: NodeState,
    /// Its zone.
    pub zone: Option<String>,
    /// Its region.
    pub region: Option<String>,
    /// Its live actors.
    pub actors: usize,
    /// The resident memory of its process.
    pub memory_bytes: u64,
    /// The time since it started.
    pub uptime_seconds: u64,
    /// What it holds of the cache.
    pub cache: cache::Status,
    /// The states of [sharded actors](crate::entity::HandOver) that it has found lost since its
    /// start.
    #[serde(default)]
    pub lost_states: u64,
    /// The sharded actors that it has stopped before their idle time since its start, for want of
    /// memory, and whose states were only in memory.
    #[serde(default)]
    pub dropped_states: u64,
    /// The activations that it has refused since its start, for want of memory.
    #[serde(default)]
    pub refused_activations: u64,
}

/// How a node is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NodeState {
    /// Alive, but not ready: it has just started, or its disk or its replicas lag.
    Joining,
    /// Alive and ready.
    Up,
    /// Not heard of lately, or not answering this node.
    Suspect,
    /// Handing over its work.
    Draining,
    /// Stopped, or silent for five seconds.
    Down,
}

/// As in JSON.
impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One shard.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShardStatus {
    /// Its number.
    pub id: ShardId,
    /// The node that serves it, if any does.
    pub leader: Option<NodeName>,
    /// The nodes that have a voting replica, by name. One that is down is listed, and one that has
    /// lost its data is not.
    pub replicas: Vec<NodeName>,
}

/// One pool on one node.
#[cfg(feature = "http")]
#[derive(Serialize, Deserialize)]
pub(crate) struct PoolStatus {
    pub(crate) name: String,
    pub(crate) node: NodeName,
    pub(crate) workers: usize,
    /// The workers that have a job.
    pub(crate) busy: usize,
    /// The jobs that wait.
    pub(crate) queued: usize,
}

/// The reports of the nodes that answered, and the status that follows from them.
pub(super) struct ClusterReport {
    pub(super) status: ClusterStatus,
    pub(super) nodes: VecMap<NodeName, NodeReport>,
}

fn state(seen: Option<&Member>, report: Option<&NodeReport>, is_drained: bool) -> NodeState {
    let Some(seen) = seen else { return NodeState::Down };
    match (seen.liveness, report) {
        (Liveness::Left, _) => NodeState::Down,
        (Liveness::Suspect, _) if seen.since.elapsed() >= DOWN_AFTER => NodeState::Down,
        (Liveness::Live, _) if seen.leaving || is_drained => NodeState::Draining,
        (Liveness::Suspect, _) | (Liveness::Live, None) => NodeState::Suspect,
        (Liveness::Live, Some(report)) if report.unready.is_none() => NodeState::Up,
        (Liveness::Live, Some(_)) => NodeState::Joining,
    }
}

impl Node {
    /// Asks every live node, for up to a second.
    pub async fn cluster_status(&self) -> ClusterStatus {
        self.cluster_report(Lookback::default()).await.status
    }

    pub(super) async fn cluster_report(&self, lookback: Lookback) -> ClusterReport {
        let nodes = self.layers().ask_all(NodeRequest::Report(lookback)).await;
        ClusterReport { status: self.status_from(&nodes), nodes }
    }

    fn status_from(&self, reports: &VecMap<NodeName, NodeReport>) -> ClusterStatus {
        let layers = self.layers();
        let view = layers.membership.view();
        let roster = layers.shards.roster();
        let members = roster.iter().flat_map(|roster| roster.members.keys());
        let live = |is_client: bool| {
            let seen = view.members.values().filter(move |it| it.is_client() == is_client);
            seen.filter(|it| it.liveness == Liveness::Live).map(|it| &it.name)
        };
        let names: VecSet<_> = members.chain(live(false)).collect();

        let silent = NodeReport::default();
        let describe = |name: &NodeName| {
            let seen = view.members.get(name);
            let report = reports.get(name).unwrap_or(&silent);
            let listed = roster.as_ref().and_then(|roster| roster.members.get(name));
            let site =
                seen.map(|it| (&it.zone, &it.region)).or(listed.map(|it| (&it.zone, &it.region)));
            let is_drained = roster.as_ref().is_some_and(|it| it.draining.contains_key(name));
            NodeStatus {
                name: name.clone(),
                state: state(seen, reports.get(name), is_drained),
                zone: site.and_then(|(zone, _)| zone.clone()),
                region: site.and_then(|(_, region)| region.clone()),
                actors: report.actors.actors,
                memory_bytes: report.memory_bytes,
                uptime_seconds: report.uptime.as_secs(),
                cache: report.cache,
                lost_states: report.lost_states,
                dropped_states: report.dropped_states,
                refused_activations: report.refused_activations,
            }
        };
        let nodes: Vec<_> = names.iter().copied().map(describe).collect();
        let shards = roster.iter().flat_map(|roster| roster.shards()).map(|id| {
            let claim = layers.shards.directory().claim(id);
            let replicas: VecSet<_> =
                claim.iter().flat_map(|claim| claim.existing_voters(&view)).cloned().collect();
            let leader =
                layers.shards.directory().live_claim(id, &view).map(|it| it.leader.clone());
            ShardStatus { id, leader, replicas: replicas.into_iter().collect() }
        });
        let reaches_all = |name: &NodeName| {
            reports.get(name).is_some_and(|it| {
                names.iter().all(|&other| other == name || it.connected.contains(other))
            })
        };
        ClusterStatus {
            node_count: nodes.len(),
            all_connected: names.iter().all(|name| reaches_all(name)),
            total_actors: nodes.iter().map(|node| node.actors).sum(),
            total_memory_bytes: nodes.iter().map(|node| node.memory_bytes).sum(),
            nodes,
            shards: shards.collect(),
            clients: live(true).map(describe).collect(),
            formats: roster.as_ref().map(|roster| roster.formats()).unwrap_or_default(),
            attention: attention::describe(reports, &self.stray_clocks()),
        }
    }

    /// The nodes that gossip shows to be so, with this one and without clients.
    #[cfg(feature = "http")]
    pub(crate) fn count_nodes(&self, liveness: Liveness) -> usize {
        let view = self.layers().membership.view();
        view.members.values().filter(|it| !it.is_client() && it.liveness == liveness).count()
    }

    /// The pools of every node that answers within a second.
    #[cfg(feature = "http")]
    pub(crate) async fn cluster_pools(&self) -> Vec<PoolStatus> {
        use crate::pool;

        let reports = self.layers().ask_all::<Vec<pool::Status>>(NodeRequest::Pools).await;
        let pools = reports.into_iter().flat_map(|(node, pools)| {
            pools.into_iter().map(move |pool::Status { name, workers, busy, queued, .. }| {
                PoolStatus { name, node: node.clone(), workers, busy, queued }
            })
        });
        pools.collect()
    }
}
