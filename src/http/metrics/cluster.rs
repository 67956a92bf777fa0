//! The node, its view of the members and the shards, and its architect.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::Sheet;
use crate::node::{Node, Verdict};

pub(super) async fn add(sheet: &mut Sheet, node: &Node) {
    let is_ready = node.ready(Duration::ZERO).await.is_ok();
    let now = node.readings();
    sheet.gauge("ready", "1 if the node should get traffic", is_ready);
    sheet.gauge("uptime_seconds", "The time since the start", now.uptime.as_secs());
    sheet.gauge("memory_bytes", "The process's resident memory", now.memory_bytes);
    sheet.gauge("live_nodes", "Nodes that gossip shows alive", now.live_nodes);
    sheet.gauge("suspected_nodes", "Nodes of which gossip has no news", now.suspected_nodes);
    sheet.gauge("members", "Nodes that belong to the cluster", now.members);
    sheet.gauge("missing_members", "Members that are not alive", now.missing_members);
    sheet.gauge("draining_members", "Members that are being emptied", now.draining_members);
    sheet.gauge("shards_led", "Shards that this node serves", now.shards_led);
    let desired = node.desired_nodes().unwrap_or(now.live_nodes);
    sheet.gauge("desired_nodes", "Nodes that the architect wants", desired);
    add_raft(sheet, node);
    add_architect(sheet, node);
}

/// Asks the other nodes, as `/v1/health` does.
pub(super) async fn add_verdict(sheet: &mut Sheet, node: &Node) {
    let is_healthy = node.health(Duration::ZERO, false).await.verdict == Verdict::Healthy;
    sheet.gauge("healthy", "1 if any one node can stop now", is_healthy);
}

fn add_raft(sheet: &mut Sheet, node: &Node) {
    let shards = node.shard_counts();
    let raft = node.raft_activity();
    sheet.gauge("shards", "The cluster's shards", shards.total);
    sheet.gauge("shards_leaderless", "Shards that no live node serves", shards.leaderless);
    sheet.gauge("shards_under_replicated", "Shards short of replicas", shards.under_replicated);
    sheet.gauge("shards_moving", "Shards on their way to other nodes", shards.moving);
    sheet.gauge("roster_has_leader", "1 if the members can change", shards.roster_has_leader);
    sheet.counter("raft_elections", "Elections heard of, in all shards", node.elections());
    sheet.counter("raft_proposals", "Entries proposed as a leader", raft.proposals.load(Relaxed));
    sheet.counter("raft_snapshots", "Replicas received whole", raft.snapshots.load(Relaxed));
    let writes = vec![(Vec::new(), raft.writes.read())];
    sheet.histogram("raft_write_seconds", "The time to write and sync a round", writes);
}

fn add_architect(sheet: &mut Sheet, node: &Node) {
    let log = node.decision_log();
    let counts = log.bulletin().counts().into_iter().map(|((action, outcome), count)| {
        (vec![("action", action.to_string()), ("outcome", outcome)], count)
    });
    sheet.table(counts).counter("decisions", "The architect's decisions", |count| *count);
    let waiting = log.all().iter().filter(|it| it.awaits_approval).count();
    sheet.gauge("decisions_awaiting_approval", "Those that an operator can approve", waiting);
}
