//! `status`: the cluster, as one node sees it.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::Value;

use super::{
    Failure,
    client::{Client, Options},
    output::{self, table},
};
use crate::node::{ClusterStatus, NodeState, NodeStatus, PoolStatus};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// List every shard's leader and replicas too
    #[arg(long)]
    shards: bool,
    #[command(flatten)]
    options: Options,
}

pub(super) async fn run(Arguments { shards, options }: Arguments) -> Result<(), Failure> {
    let client = Client::new(&options)?;
    if options.json {
        // Untyped, so that fields of a newer node pass through.
        return output::json(&client.get::<Value>("/v1/cluster").await?);
    }
    let (cluster, pools): (ClusterStatus, Vec<PoolStatus>) =
        tokio::try_join!(client.get("/v1/cluster"), client.get("/v1/pools"))?;
    let mut parts = vec![headline(&cluster), node_table(&cluster)];
    parts.extend((!pools.is_empty()).then(|| pool_table(&pools)));
    parts.extend(shards.then(|| shard_table(&cluster)));
    output::text(&parts.join("\n\n"))
}

fn headline(ClusterStatus { nodes, shards, all_connected, .. }: &ClusterStatus) -> String {
    let up = nodes.iter().filter(|node| node.state == NodeState::Up).count();
    let links = if *all_connected { "all connected" } else { "not all connected" };
    let shards = match (shards.iter().filter(|it| it.leader.is_some()).count(), shards.len()) {
        (_, 0) => "no cluster yet: /readyz and the log say why".into(),
        (led, all) => format!("{led} of {all} shards have a leader"),
    };
    format!("{up} of {} nodes up, {links}; {shards}", nodes.len())
}

fn node_table(cluster: &ClusterStatus) -> String {
    let row = |node: &NodeStatus| {
        let shards = || cluster.shards.iter();
        // A node that did not answer has no figures.
        let figure = |text: String| if node.memory_bytes == 0 { "-".into() } else { text };
        let uptime = humantime::format_duration(Duration::from_secs(node.uptime_seconds));
        [
            node.name.to_string(),
            node.state.to_string(),
            node.zone.clone().unwrap_or("-".into()),
            shards().filter(|it| it.leader.as_ref() == Some(&node.name)).count().to_string(),
            shards().filter(|it| it.replicas.contains(&node.name)).count().to_string(),
            figure(node.actors.to_string()),
            figure(node.cache.entries.to_string()),
            figure(ByteSize(node.memory_bytes).to_string()),
            figure(uptime.to_string()),
        ]
    };
    let head =
        ["NODE", "STATE", "ZONE", "LEADS", "REPLICAS", "ACTORS", "CACHED", "MEMORY", "UPTIME"];
    table(head, cluster.nodes.iter().map(row))
}

fn pool_table(pools: &[PoolStatus]) -> String {
    let rows = pools.iter().map(|pool| {
        let [workers, busy, queued] = [pool.workers, pool.busy, pool.queued].map(|n| n.to_string());
        [pool.name.clone(), pool.node.to_string(), workers, busy, queued]
    });
    table(["POOL", "NODE", "WORKERS", "BUSY", "QUEUED"], rows)
}

fn shard_table(cluster: &ClusterStatus) -> String {
    let rows = cluster.shards.iter().map(|shard| {
        let leader = shard.leader.as_ref().map_or("-", |it| it.as_str());
        let replicas: Vec<_> = shard.replicas.iter().map(|it| it.as_str()).collect();
        [shard.id.to_string(), leader.into(), replicas.join(" ")]
    });
    table(["SHARD", "LEADER", "REPLICAS"], rows)
}
