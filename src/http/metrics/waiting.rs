//! The messages and the workflows that wait on the shards that this node leads.

use super::page::MetricsPage;
use crate::{node::Node, runtime::MessageBacklog, status::NodeReport};

pub(super) fn add(page: &mut MetricsPage, node: &Node, report: &NodeReport) {
    let MessageBacklog { outbox, inbox, parked } = node.layers().message_backlog();
    for (place, which, depth) in [
        ("outbox", "that their targets' shards have yet to take", outbox),
        ("inbox", "that their targets have yet to handle", inbox),
        ("parked", "that have failed, or wait behind one that has", parked),
    ] {
        let age = node.layers().time_since(depth.oldest);
        page.gauge(&format!("{place}_messages"), &format!("Messages {which}"), depth.messages);
        page.gauge(&format!("{place}_bytes"), "The size of those messages", depth.bytes);
        page.gauge(&format!("{place}_age_seconds"), "The time since the oldest was sent", age);
    }
    let blocked = &report.blocked_workflows;
    page.gauge("blocked_workflows", "Workflows whose code cannot go on", blocked.count);
    let help = "The longest time for which one has been blocked";
    page.gauge("blocked_workflows_age_seconds", help, blocked.longest);
    let help = "Workflows with a compensation that waits for an operator";
    page.gauge("workflows_with_failed_compensations", help, report.failed_compensations.count);
}
