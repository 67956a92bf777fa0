//! Job queues and task queues. Every node reports those of the whole cluster.

use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use tokio::time::timeout;

use super::page::{Labels, MetricsPage};
use crate::{jobs, node::Node, shard::ShardCounts};

/// The rest of a scrape matters most when shards do not answer, and must not wait for them.
const QUEUE_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) fn add(page: &mut MetricsPage, queues: Vec<(Labels, Option<jobs::Status>)>) {
    let mut each = page.table(queues.iter().map(|(labels, it)| (labels.clone(), it.is_some())));
    each.gauge("queue_answers", "1 if every shard reported on it in time", |it| *it);
    let mut each = page.table(queues.into_iter().filter_map(|(labels, it)| Some((labels, it?))));
    each.gauge("queue_ready_jobs", "Jobs that wait for a worker", |it| it.ready);
    each.gauge("queue_delayed_jobs", "Jobs that wait for their time", |it| it.delayed);
    each.gauge("queue_running_jobs", "Jobs that a worker has", |it| it.running);
    each.gauge("queue_dead_jobs", "Dead letters", |it| it.dead);
    each.gauge("queue_unreadable_jobs", "Jobs that no node can decode", |it| it.unreadable);
    each.gauge("queue_capacity", "The most jobs that it holds", |it| it.capacity);
    each.gauge("queue_paused", "1 if it holds back its jobs", |it| it.is_paused);
    each.gauge("queue_wait_seconds", "The longest wait of a ready job", |it| it.longest_wait);
    each.counter("queue_enqueued_jobs", "Jobs ever accepted", |it| it.enqueued);
    each.counter("queue_finished_jobs", "Jobs that ever succeeded", |it| it.finished);
    each.counter("queue_failed_attempts", "Attempts that ever failed", |it| it.failed_attempts);
}

/// Each queue's status, if it comes in time.
pub(super) async fn ask(node: &Node, shards: &ShardCounts) -> Vec<(Labels, Option<jobs::Status>)> {
    let mut asked = Vec::new();
    for name in node.queues().names() {
        let status = async move { node.queues().get_as::<()>(name).ok()?.status().await.ok() };
        asked.push(("jobs", name, status.boxed()));
    }
    for name in node.workflows().task_queue_names() {
        let status = async move { node.workflows().task_queue_status(name).await.ok() };
        asked.push(("activities", name, status.boxed()));
    }
    let can_answer = shards.total > 0 && shards.leaderless == 0;
    let mut answers = Vec::new();
    for (kind, name, status) in asked {
        let labels = vec![("kind", kind.to_owned()), ("queue", name.to_owned())];
        answers.push(async move {
            match can_answer {
                true => (labels, timeout(QUEUE_TIMEOUT, status).await.ok().flatten()),
                false => (labels, None),
            }
        });
    }
    join_all(answers).await
}
