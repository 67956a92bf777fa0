//! Actors, schedulers, supervisors and topics.

use super::page::MetricsPage;
use crate::{actor::RestartOutcome, node::Node, status::NodeReport};

pub(super) fn add(page: &mut MetricsPage, node: &Node, report: &NodeReport) {
    let actors = node.actors();
    let status = &report.actors;
    page.gauge("actors", "Live actors", status.actors);
    page.gauge("mailbox_depth", "Messages that wait in all mailboxes", status.mailbox_depth);
    page.gauge("deepest_mailbox", "The most that wait in one mailbox", status.deepest_mailbox);
    page.counter("messages_handled", "Messages taken from mailboxes", status.handled);
    let sampled = vec![(Vec::new(), actors.latencies())];
    page.histogram("message_seconds", "From mailbox to the handler's end, sampled", sampled);
    let mut dead = page.by("reason", &status.dead_letters);
    dead.counter("dead_letters", "Tells that were not delivered", |count| **count);
    let restart_outcomes = actors.restart_outcomes().counts();
    let count = |outcome| restart_outcomes.get(&outcome).copied().unwrap_or(0);
    page.counter(
        "actor_restarts",
        "Restarts of actors and workers",
        count(RestartOutcome::Restarted),
    );
    page.counter(
        "actors_given_up",
        "Failed ones that were not restarted",
        count(RestartOutcome::GivenUp),
    );

    let online = report.online_schedulers().count();
    page.gauge("schedulers", "Schedulers that take new actors", online);
    let mut each = page.by("scheduler", status.schedulers.iter().enumerate());
    each.gauge("scheduler_stalled_seconds", "For how long it has been blocked", |it| it.stalled);
    each.gauge("scheduler_utilisation", "The busy share of the last second", |it| it.utilisation);
    each.gauge("scheduler_run_queue", "Actors that wait for a turn", |it| it.run_queue);
    each.counter("scheduler_busy_seconds", "Time worked", |it| it.busy);

    let partitioned = actors.partitioned();
    let mut each = page.by("supervisor", partitioned.iter().map(|it| (&it.name, it)));
    each.gauge("supervisor_partitions", "Its partitions", |it| it.partitions.len());
    each.gauge("supervisor_children", "Its children", |it| it.total.children);
    each.counter("supervisor_restarts", "Restarts of failed children", |it| it.total.restarts);
    each.counter("supervisor_escalations", "Partitions taken down", |it| it.total.escalations);

    let topics = node.topics().status();
    page.gauge("topic_subscriptions", "Subscriptions on this node", topics.subscriptions);
    page.counter("topic_sent", "Publications sent to other nodes", topics.sent);
    page.counter("topic_skipped", "Those that could not be sent", topics.skipped);
    page.counter("topic_received", "Publications from other nodes", topics.received);
    let help = "Gaps that subscribers were told of because a node was out of reach";
    page.counter("topic_interruptions", help, topics.interruptions);
}
