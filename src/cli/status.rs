//! `status`: the cluster's health, as one node sees it.

mod check;

use std::time::Duration;

use bytesize::ByteSize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};

use self::check::StatusCheck;
use super::{
    Failure,
    client::{Client, Options},
    output::{self, table},
};
use crate::{
    cluster::health::{Health, Traffic},
    cluster::{ClusterStatus, NodeState, NodeStatus, PoolStatus},
    codec::units::duration,
};

/// How often `--wait` fetches the status. Each time, every node is asked.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// List every shard's leader and replicas too
    #[arg(long)]
    shards: bool,
    /// How far back latency and errors are counted, up to 10m
    #[arg(long, default_value = "1m", value_name = "TIME", value_parser = duration::parse)]
    window: Duration,
    #[command(flatten)]
    check: StatusCheck,
    #[command(flatten)]
    options: Options,
}

/// The status, ready to be judged and printed.
struct FetchedStatus {
    health: Health,
    text: String,
    /// Untyped, so that fields of a newer node pass through.
    json: Map<String, Value>,
}

pub(super) async fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { check, options, .. } = &arguments;
    let client = Client::new(options)?;
    if !check.is_wanted {
        let FetchedStatus { text, json, .. } = fetch(&client, &arguments).await?;
        return if options.json { output::json(&json) } else { output::text(&text) };
    }
    let start = Instant::now();
    let wait = check.wait.unwrap_or_default();
    let (seen, failures) = loop {
        let (seen, failures) = match fetch(&client, &arguments).await {
            Ok(seen) => {
                let failures = check.failures(&seen.health);
                (Some(seen), failures)
            }
            // The node may be one that the deployment is about to start.
            Err(Failure::Failed(cause)) => (None, vec![cause]),
            Err(failure) => return Err(failure),
        };
        if failures.is_empty() || start.elapsed() >= wait {
            break (seen, failures);
        }
        sleep(POLL_INTERVAL.min(wait.saturating_sub(start.elapsed()))).await;
    };
    let printed = if options.json {
        let mut json = seen.map(|it| it.json).unwrap_or_default();
        let outcome = json!({ "passed": failures.is_empty(), "reasons": failures });
        json.insert("check".into(), outcome);
        output::json(&json)
    } else {
        seen.map_or(Ok(()), |it| output::text(&it.text))
    };
    // A closed pipe must not turn a failed check into a success.
    if failures.is_empty() {
        return printed;
    }
    let when = check.wait.map(|it| format!(" for {}", duration::format(it)));
    let reasons = failures.join("\n  ");
    Err(Failure::Failed(format!("the check failed{}:\n  {reasons}", when.unwrap_or_default())))
}

async fn fetch(client: &Client, arguments: &Arguments) -> Result<FetchedStatus, Failure> {
    let window = arguments.window.as_millis();
    let probe = arguments.check.has_limits();
    let path = format!("/v1/health?window={window}ms&probe={probe}");
    let (mut json, verdict, pools): (Map<String, Value>, Value, Vec<PoolStatus>) =
        tokio::try_join!(client.get("/v1/cluster"), client.get(&path), client.get("/v1/pools"))?;
    let cluster: ClusterStatus = typed(client, json.clone().into())?;
    let health: Health = typed(client, verdict.clone())?;
    json.insert("health".into(), verdict);

    let mut parts = vec![summary(&cluster, &health), node_table(&cluster)];
    parts.extend(upgrade_table(&cluster));
    parts.extend((!pools.is_empty()).then(|| pool_table(&pools)));
    parts.extend(arguments.shards.then(|| shard_table(&cluster)));
    Ok(FetchedStatus { health, text: parts.join("\n\n"), json })
}

fn typed<T: DeserializeOwned>(client: &Client, json: Value) -> Result<T, Failure> {
    serde_json::from_value(json).map_err(|error| client.no_node(&error.to_string()))
}

fn summary(cluster: &ClusterStatus, health: &Health) -> String {
    let mut lines = vec![format!("{}: {}", health.verdict, headline(cluster))];
    for (mark, texts) in [("  -", &health.reasons), ("attention:", &health.attention)] {
        lines.extend(texts.iter().map(|it| format!("{mark} {}", it.replace('\n', r"\n"))));
    }
    let moving = health.shards.moving;
    lines.extend((moving > 0).then(|| format!("shards on the move: {moving}")));
    for node in &cluster.nodes {
        let counts = [
            ("actors' states lost", node.lost_states),
            ("actors' states dropped for want of memory", node.dropped_states),
            ("activations refused for want of memory", node.refused_activations),
        ];
        for (what, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            lines.push(format!("{what} since node {} started: {count}", node.name));
        }
    }
    lines.push(traffic(&health.traffic));
    lines.join("\n")
}

fn traffic(traffic: &Traffic) -> String {
    let &Traffic { window_seconds, probed, requests, errors, p50_ms, p99_ms } = traffic;
    let (Some(p50), Some(p99)) = (p50_ms, p99_ms) else {
        return format!("last {window_seconds}s: no requests");
    };
    let what = match probed {
        true => format!("no requests, so {requests} shards were probed"),
        false => format!("{requests} requests"),
    };
    let failed = format!("{errors} failed ({:.2}%)", traffic.error_percent());
    format!("last {window_seconds}s: {what}, {failed}, p50 {p50:.1}ms, p99 {p99:.1}ms")
}

fn headline(ClusterStatus { nodes, shards, all_connected, .. }: &ClusterStatus) -> String {
    let up = nodes.iter().filter(|node| node.state == NodeState::Up).count();
    let links = if *all_connected { "all connected" } else { "not all connected" };
    let shards = match (shards.iter().filter(|it| it.leader.is_some()).count(), shards.len()) {
        (_, 0) => "no cluster yet".into(),
        (led, all) => format!("{led} of {all} shards have a leader"),
    };
    format!("{up} of {} nodes up, {links}; {shards}", nodes.len())
}

fn node_table(cluster: &ClusterStatus) -> String {
    let row = |node: &NodeStatus| {
        let shards = || cluster.shards.iter();
        // A node that did not answer has no figures.
        let figure = |text: String| if node.memory_bytes == 0 { "-".into() } else { text };
        let uptime = duration::format(Duration::from_secs(node.uptime_seconds));
        [
            node.name.to_string(),
            match cluster.nodes.iter().any(|it| it.name == node.name) {
                true => node.state.to_string(),
                false => "client".into(),
            },
            node.zone.clone().unwrap_or("-".into()),
            shards().filter(|it| it.leader.as_ref() == Some(&node.name)).count().to_string(),
            shards().filter(|it| it.replicas.contains(&node.name)).count().to_string(),
            figure(node.actors.to_string()),
            figure(node.cache.entries.to_string()),
            figure(ByteSize(node.memory_bytes).to_string()),
            figure(uptime),
        ]
    };
    let head =
        ["NODE", "STATE", "ZONE", "LEADS", "REPLICAS", "ACTORS", "CACHED", "MEMORY", "UPTIME"];
    table(head, cluster.nodes.iter().chain(&cluster.clients).map(row))
}

/// What some members have and others lack, if there is any such thing.
fn upgrade_table(cluster: &ClusterStatus) -> Option<String> {
    let uneven: Vec<_> = cluster.formats.iter().filter(|it| !it.lacking.is_empty()).collect();
    let rows = uneven.iter().map(|format| {
        let version = |it: Option<u32>| it.map_or("-".into(), |it| it.to_string());
        let lacking: Vec<_> = format.lacking.iter().map(|it| it.as_str()).collect();
        let name = format.name.escape_debug().to_string();
        [name, version(format.in_use), version(format.newest), lacking.join(" ")]
    });
    (!uneven.is_empty()).then(|| table(["FORMAT", "IN USE", "NEWEST", "LACKING"], rows))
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
