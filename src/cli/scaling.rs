//! `scaling`: what the architects have decided and why, and the approval of a recommendation.

use axum::http::Method;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Failure,
    client::{Client, Options, escaped},
    output,
};
use crate::{
    architect::{Decision, Outcome},
    ids::NodeName,
};

/// The decisions that people are shown, unless they ask for more.
const SHOWN_BY_DEFAULT: usize = 20;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Show only so many of the latest [default: 20, and all with --json]
    #[arg(long, global = true, value_name = "N")]
    last: Option<usize>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show only the advice and the recommendations that still hold
    Advice,
    /// Let an architect act on its recommendation
    Approve {
        /// The decision, as the list shows it: a/17
        #[arg(value_parser = parse_decision)]
        decision: (NodeName, u64),
    },
}

#[derive(Deserialize)]
struct ScalingOverview {
    live_nodes: usize,
    desired_nodes: Option<usize>,
    mode: String,
}

fn parse_decision(text: &str) -> Result<(NodeName, u64), String> {
    let parts =
        text.rsplit_once('/').and_then(|(node, id)| Some((node.parse().ok()?, id.parse().ok()?)));
    parts.ok_or("write a node's name and a decision's number, such as a/17".into())
}

pub(super) async fn run(Arguments { command, last, options }: Arguments) -> Result<(), Failure> {
    let client = Client::new(&options)?;
    if let Some(Command::Approve { decision: (node, id) }) = &command {
        let path = format!("/v1/scaling/decisions/{}/{id}/approve", escaped(node.as_str()));
        let answer: Value = client.decode(&client.ask(Method::POST, &path).await?)?;
        let summary = answer["summary"].as_str().unwrap_or_default();
        return output::report(options.json, &answer, &format!("approved: {summary}"));
    }
    // Untyped, so that fields of a newer node pass through.
    let mut decisions: Vec<Value> = client.get("/v1/scaling/decisions").await?;
    if command.is_some() {
        decisions.retain(|it| it["outcome"] == "recommended" && it["is_current"] == true);
    }
    let last = last.unwrap_or(if options.json { usize::MAX } else { SHOWN_BY_DEFAULT });
    let hidden = decisions.drain(..decisions.len().saturating_sub(last)).count();
    if options.json {
        return output::json(&decisions);
    }

    let ScalingOverview { live_nodes, desired_nodes, mode } = client.get("/v1/scaling").await?;
    let desired = desired_nodes.map(|nodes| format!(", {nodes} wanted")).unwrap_or_default();
    let mut lines = vec![format!("mode {mode}; nodes: {live_nodes} alive{desired}\n")];
    lines.extend((hidden > 0).then(|| format!("({hidden} earlier ones: see --last)")));
    lines.extend(decisions.is_empty().then(|| "nothing to show".into()));
    for decision in decisions {
        lines.push(explain(&serde_json::from_value(decision).map_err(Failure::failed)?));
    }
    output::text(&lines.join("\n"))
}

fn explain(decision: &Decision) -> String {
    let Decision { node, id, outcome, summary, reason, .. } = decision;
    let end = match (outcome, reason) {
        _ if decision.awaits_approval => format!(". To do so: scaling approve {node}/{id}"),
        (Outcome::Rejected, Some(reason)) => format!(", but {reason}."),
        (_, Some(reason)) => format!(". Then {reason}."),
        (Outcome::Recommended, None) if !decision.is_current => ". This has passed.".into(),
        _ => ".".into(),
    };
    format!("{} {node}/{id} {outcome}: {summary}{end}", output::time(decision.time_ms))
}
