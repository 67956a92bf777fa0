//! `drain`: moves everything off a node and removes it, with progress.

use axum::http::Method;
use serde_json::Value;

use super::{
    Failure,
    client::{Client, Options, escaped},
    output,
    signals::Signals,
};
use crate::{
    ids::NodeName,
    shard::{DrainError, DrainState, DrainStatus},
};

/// Room for the names of a thousand nodes.
const LINE_BYTES_MAX: usize = 256 * 1024;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The node's name, as `status` shows it. It may be down
    node: NodeName,
    /// Accept that shards then have fewer copies than cluster.replicas
    #[arg(long)]
    allow_fewer_replicas: bool,
    /// End the node's drain, and give it its share back
    #[arg(long, conflicts_with = "allow_fewer_replicas")]
    cancel: bool,
    #[command(flatten)]
    options: Options,
}

pub(super) async fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { node, allow_fewer_replicas, cancel, options } = arguments;
    let client = Client::new(&options)?;
    let path = format!("/v1/nodes/{}/drain", escaped(node.as_str()));
    let (status, outcome) = if cancel {
        (client.decode(&client.ask(Method::DELETE, &path).await?)?, "stays in the cluster")
    } else {
        let path = format!("{path}?follow=true&allow_fewer_replicas={allow_fewer_replicas}");
        let mut signals = Signals::catch()?;
        let status = tokio::select! {
            biased;
            () = signals.next() => Err(Failure::failed(format!("interrupted\n{GOES_ON}"))),
            status = follow(&client, &path) => status,
        };
        (status?, "is drained, and removed from the cluster")
    };
    output::report(options.json, &status, &format!("{node} {outcome}"))
}

const GOES_ON: &str = "  help: the drain goes on; run this again to follow it, or with --cancel";

fn hinted(failure: Failure, hint: &str) -> Failure {
    match failure {
        Failure::Failed(why) => Failure::Failed(format!("{why}\n{hint}")),
        other => other,
    }
}

async fn follow(client: &Client, path: &str) -> Result<DrainStatus, Failure> {
    let mut download = client.download(path).await.map_err(|failure| match &failure {
        Failure::Failed(why) if why.ends_with("(too_few_nodes)") => {
            hinted(failure, "  help: --allow-fewer-replicas allows them")
        }
        _ => failure,
    })?;
    let mut unread = Vec::new();
    let mut shown = None;
    while unread.len() < LINE_BYTES_MAX
        && let Some(bytes) =
            client.next_chunk(&mut download).await.map_err(|it| hinted(it, GOES_ON))?
    {
        unread.extend(bytes);
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<_> = unread.drain(..=end).collect();
            if let Some(error) = client.decode::<Value>(&line)?["error"].as_str() {
                return Err(hinted(Failure::failed(error), GOES_ON));
            }
            let status: DrainStatus = client.decode(&line)?;
            match status.state {
                DrainState::Removed => return Ok(status),
                DrainState::Staying => {
                    return Err(Failure::failed(DrainError::Cancelled(status.node)));
                }
                DrainState::Draining if shown.as_ref() == Some(&status) => {}
                DrainState::Draining => output::note(&progress(shown.insert(status))),
            }
        }
    }
    Err(client.no_node("its report on the drain has no end"))
}

fn progress(DrainStatus { node, leads, replicas, waiting_for, .. }: &DrainStatus) -> String {
    let down: Vec<_> = waiting_for.iter().map(NodeName::as_str).collect();
    let wait = match down.is_empty() {
        true => String::new(),
        false => format!("; moves to nodes that are down must wait: {}", down.join(", ")),
    };
    format!("draining {node}: {leads} leads and {replicas} replicas left{wait}")
}
