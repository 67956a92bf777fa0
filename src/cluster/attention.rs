//! What waits for a person, anywhere in the cluster, in sentences.

use std::time::Duration;

use crate::{
    codec::units::duration,
    collections::VecMap,
    ids::NodeName,
    status::{NodeReport, Waiting},
};

/// A message is parked at its first failure, and the retries of the next moments may deliver it.
const PARKED_FOR: Duration = Duration::from_secs(3);

/// The workflows that one sentence names.
const EXAMPLES_MAX: usize = 5;

/// `stray_clocks` has how many milliseconds each is ahead.
pub(super) fn describe(
    reports: &VecMap<NodeName, NodeReport>,
    stray_clocks: &[(NodeName, i64)],
) -> Vec<String> {
    let sum = |of: fn(&NodeReport) -> &Waiting| Waiting::sum(reports.values().map(of));
    let parked = Some(sum(|it| &it.parked)).filter(|it| it.longest >= PARKED_FOR);
    let kinds = [
        (parked.unwrap_or_default(), "parked messages", "parked list"),
        (sum(|it| &it.blocked_workflows), "blocked workflows", "workflow list --status blocked"),
        (
            sum(|it| &it.failed_compensations),
            "workflows with failed compensations",
            "workflow list --failed-compensations",
        ),
    ];
    let waiting = kinds.iter().filter(|(waiting, ..)| waiting.count > 0);
    let short_of_memory = reports.iter().filter(|(_, report)| report.is_short_of_memory);
    waiting
        .map(|(waiting, what, command)| describe_waiting(waiting, what, command))
        .chain(short_of_memory.map(|(node, _)| {
            format!("node {node} is at its memory limit, and refuses new activations")
        }))
        .chain(stray_clocks.iter().map(describe_stray_clock))
        .collect()
}

fn describe_waiting(waiting: &Waiting, what: &str, command: &str) -> String {
    let Waiting { count, longest, examples } = waiting;
    let mut text = format!("{what}: {count}");
    if longest.as_secs() > 0 {
        let age = duration::format(Duration::from_secs(longest.as_secs()));
        text += &format!(", waiting for up to {age}");
    }
    let named: Vec<_> = examples.iter().take(EXAMPLES_MAX).map(|it| format!("{it:?}")).collect();
    if !named.is_empty() {
        let more = if *count > named.len() as u64 { ", …" } else { "" };
        text += &format!(" ({}{more})", named.join(", "));
    }
    format!("{text}; see `greenroom {command}`")
}

fn describe_stray_clock((node, ahead_ms): &(NodeName, i64)) -> String {
    let way = if *ahead_ms < 0 { "behind" } else { "ahead of" };
    format!("the clock of node {node} is {}s {way} the cluster's", ahead_ms.abs() / 1000)
}
