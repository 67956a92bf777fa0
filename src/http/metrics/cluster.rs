//! The node, its view of the members and the shards, and its architect.

use std::sync::atomic::Ordering::Relaxed;

use super::page::MetricsPage;
use crate::{
    ids::NodeName, membership::Liveness, node::Node, shard::ShardCounts, status::NodeReport,
};

pub(super) fn add(page: &mut MetricsPage, node: &Node, report: &NodeReport, shards: &ShardCounts) {
    let is_ready = report.unready.is_none() && !node.layers().has_stopped();
    page.gauge("ready", "1 if the node should get traffic", is_ready);
    page.gauge("uptime_seconds", "The time since the start", report.uptime.as_secs());
    page.gauge("memory_bytes", "The process's resident memory", report.memory_bytes);
    add_members(page, node);
    add_raft(page, node, shards);
    add_architect(page, node);
}

fn add_members(page: &mut MetricsPage, node: &Node) {
    let layers = node.layers();
    let view = layers.membership.view();
    let roster = layers.shards.roster();
    let members = || roster.iter().flat_map(|roster| roster.members.keys());
    let is_missing =
        |name: &&NodeName| view.members.get(*name).is_none_or(|it| it.liveness != Liveness::Live);
    let draining = roster.as_ref().map_or(0, |roster| roster.draining.len());
    let shards = roster.iter().flat_map(|roster| roster.shards());
    let led = shards.filter_map(|shard| layers.shards.serving(shard)).count();
    let live = node.count_nodes(Liveness::Live);
    let suspected = node.count_nodes(Liveness::Suspect);
    page.gauge("live_nodes", "Nodes that gossip shows alive", live);
    page.gauge("suspected_nodes", "Nodes of which gossip has no news", suspected);
    page.gauge("members", "Nodes that belong to the cluster", members().count());
    page.gauge(
        "missing_members",
        "Members that are not alive",
        members().filter(is_missing).count(),
    );
    page.gauge("draining_members", "Members that are being emptied", draining);
    page.gauge("shards_led", "Shards that this node serves", led);
    let desired = node.desired_nodes().unwrap_or(live);
    page.gauge("desired_nodes", "Nodes that the architect wants", desired);
}

fn add_raft(page: &mut MetricsPage, node: &Node, shards: &ShardCounts) {
    let raft = node.layers().shards.activity();
    let elections = node.layers().shards.directory().elections();
    page.gauge("shards", "The cluster's shards", shards.total);
    page.gauge("shards_leaderless", "Shards that no live node serves", shards.leaderless);
    page.gauge("shards_under_replicated", "Shards short of replicas", shards.under_replicated);
    page.gauge("shards_moving", "Shards on their way to other nodes", shards.moving);
    page.gauge("roster_has_leader", "1 if the members can change", shards.roster_has_leader);
    page.counter("raft_elections", "Elections heard of, in all shards", elections);
    page.counter("raft_proposals", "Entries proposed as a leader", raft.proposals.load(Relaxed));
    page.counter("raft_snapshots", "Replicas received whole", raft.snapshots.load(Relaxed));
    let writes = vec![(Vec::new(), raft.writes.read())];
    page.histogram("raft_write_seconds", "The time to write and sync a round", writes);
}

fn add_architect(page: &mut MetricsPage, node: &Node) {
    let log = &node.layers().architect.log;
    let counts = log.broadcast().counts().into_iter().map(|((action, outcome), count)| {
        (vec![("action", action.to_string()), ("outcome", outcome)], count)
    });
    page.table(counts).counter("decisions", "The architect's decisions", |count| *count);
    let waiting = log.all().iter().filter(|it| it.awaits_approval).count();
    page.gauge("decisions_awaiting_approval", "Those that an operator can approve", waiting);
}
