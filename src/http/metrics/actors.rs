//! Actors, schedulers, supervisors and topics.

use super::Sheet;
use crate::{actor::Fate, node::Node};

pub(super) fn add(sheet: &mut Sheet, node: &Node) {
    let actors = node.actors();
    let now = node.actors().status();
    sheet.gauge("actors", "Live actors", now.actors);
    sheet.gauge("mailbox_depth", "Messages that wait in all mailboxes", now.mailbox_depth);
    sheet.gauge("deepest_mailbox", "The most that wait in one mailbox", now.deepest_mailbox);
    sheet.counter("messages_handled", "Messages taken from mailboxes", now.handled);
    let sampled = vec![(Vec::new(), actors.latencies())];
    sheet.histogram("message_seconds", "From mailbox to the handler's end, sampled", sampled);
    let mut dead = sheet.by("reason", now.dead_letters);
    dead.counter("dead_letters", "Tells that were not delivered", |count| *count);
    let fates = actors.fates().counts();
    let count = |fate| fates.get(&fate).copied().unwrap_or(0);
    sheet.counter("actor_restarts", "Restarts of actors and workers", count(Fate::Restarted));
    sheet.counter("actors_given_up", "Failed ones that were not restarted", count(Fate::GivenUp));

    let online = now.schedulers.iter().filter(|it| !it.is_removed).count();
    sheet.gauge("schedulers", "Schedulers that take new actors", online);
    let mut each = sheet.by("scheduler", now.schedulers.iter().enumerate());
    each.gauge("scheduler_stalled_seconds", "For how long it has been blocked", |it| it.stalled);
    each.gauge("scheduler_utilisation", "The busy share of the last second", |it| it.utilisation);
    each.gauge("scheduler_run_queue", "Actors that wait for a turn", |it| it.run_queue);
    each.counter("scheduler_busy_seconds", "Time worked", |it| it.busy);

    let partitioned = actors.partitioned();
    let mut each = sheet.by("supervisor", partitioned.iter().map(|it| (&it.name, it)));
    each.gauge("supervisor_partitions", "Its partitions", |it| it.partitions.len());
    each.gauge("supervisor_children", "Its children", |it| it.total.children);
    each.counter("supervisor_restarts", "Restarts of failed children", |it| it.total.restarts);
    each.counter("supervisor_escalations", "Partitions taken down", |it| it.total.escalations);

    let topics = node.topics().status();
    sheet.gauge("topic_subscriptions", "Subscriptions on this node", topics.subscriptions);
    sheet.counter("topic_sent", "Publications sent to other nodes", topics.sent);
    sheet.counter("topic_skipped", "Those that could not be sent", topics.skipped);
    sheet.counter("topic_received", "Publications from other nodes", topics.received);
    let help = "Gaps that subscribers were told of because a node was out of reach";
    sheet.counter("topic_interruptions", help, topics.interruptions);
}
