//! `/metrics`: this node's figures, read at each scrape.
//!
//! No label holds anything from a request, so callers cannot add series.

use std::{sync::atomic::AtomicU64, time::Duration};

use axum::{
    extract::{MatchedPath, Request, State},
    http::{
        HeaderMap,
        header::{ACCEPT, CONTENT_TYPE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tokio::time::Instant;

use crate::{
    actor::{PartitionedStatus, SchedulerStatus},
    node::Node,
    pipeline, pool,
};

type Labels = Vec<(&'static str, String)>;

/// The time that requests took, by route and status.
#[derive(Clone)]
pub(super) struct Requests(Family<Labels, Histogram>);

impl Requests {
    pub(super) fn new() -> Self {
        // From a quarter millisecond to 16 s.
        let buckets = || Histogram::new(exponential_buckets(0.00025, 4.0, 9));
        Self(Family::new_with_constructor(buckets))
    }
}

pub(super) async fn count(
    State(requests): State<Requests>,
    request: Request,
    next: Next,
) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("none", MatchedPath::as_str);
    let (route, start) = (escaped(route), Instant::now());
    let response = next.run(request).await;
    let labels = vec![("route", route), ("status", response.status().as_str().to_owned())];
    requests.0.get_or_create(&labels).observe(start.elapsed().as_secs_f64());
    response
}

pub(super) async fn scrape(
    State((node, requests)): State<(Node, Requests)>,
    headers: HeaderMap,
) -> Response {
    let mut sheet = Sheet(Registry::with_prefix("greenroom"));
    sheet.of_node(&node).await;
    sheet.of_actors(&node);
    sheet.of_pools(&node.pools().status());
    sheet.of_resources(&node.resources().status());
    sheet.of_pipelines(&node.pipelines().status());
    sheet.of_partitioned(&node.actors().partitioned());
    sheet.0.register("http_request_seconds", "The time from request to answer", requests.0);

    let mut text = String::new();
    encode(&mut text, &sheet.0).expect("writing to a string cannot fail");
    // The text is valid in both formats, but a browser shows only the older.
    let accepted = headers.get(ACCEPT).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let content_type = match accepted.contains("application/openmetrics-text") {
        true => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        false => "text/plain; version=0.0.4; charset=utf-8",
    };
    ([(CONTENT_TYPE, content_type)], text).into_response()
}

/// prometheus-client writes label values as they are.
fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}

struct Sheet(Registry);

impl Sheet {
    async fn of_node(&mut self, node: &Node) {
        let (now, is_ready) = (node.readings(), node.ready(Duration::ZERO).await.is_ok());
        self.gauge("ready", "1 if the node should get traffic", is_ready.into());
        self.gauge("uptime_seconds", "The time since the start", now.uptime.as_secs() as usize);
        self.gauge("memory_bytes", "The process's resident memory", now.memory_bytes as usize);
        self.gauge("live_nodes", "Nodes that gossip shows alive", now.live_nodes);
        let desired = node.desired_nodes().unwrap_or(now.live_nodes);
        self.gauge("desired_nodes", "Nodes that the architect wants", desired);
        self.gauge("shards_led", "Shards that this node serves", now.shards_led);
        self.gauge("cache_entries", "Cache entries, replicas included", now.cache.entries);
        self.gauge("cache_bytes", "The memory of those entries", now.cache.bytes);
        self.counter("cache_evictions", "Entries evicted to make room", now.cache.evictions);
        let near = node.cache().near_status();
        self.gauge("near_cache_bytes", "The memory of the near cache", near.bytes);
        self.counter("near_cache_hits", "Reads that the near cache answered", near.hits);
        self.counter("near_cache_misses", "Reads that it could not answer", near.misses);
        self.counter("cache_loads", "Loaders that were called", near.loads);
        self.counter("cache_failed_loads", "Those that failed or timed out", near.failed_loads);
    }

    fn of_actors(&mut self, node: &Node) {
        let now = node.actors().status();
        self.gauge("actors", "Live actors", now.actors);
        self.gauge("mailbox_depth", "Messages that wait in all mailboxes", now.mailbox_depth);
        self.gauge("deepest_mailbox", "The most that wait in one mailbox", now.deepest_mailbox);
        self.counter("messages_handled", "Messages taken from mailboxes", now.handled);
        let dead = now.dead_letters.iter().map(|(reason, &count)| (reason, count as f64));
        self.counters("dead_letters", "Tells that were not delivered", "reason", dead);

        let each =
            |figure: fn(&SchedulerStatus) -> f64| now.schedulers.iter().map(figure).enumerate();
        let (utilisation, run_queue) = (each(|it| it.utilisation), each(|it| it.run_queue as f64));
        let online = now.schedulers.iter().filter(|it| !it.is_removed).count();
        self.gauge("schedulers", "Schedulers that take new actors", online);
        let (by, stalled) = ("scheduler", each(|it| it.stalled.as_secs_f64()));
        self.gauges("scheduler_stalled_seconds", "For how long it has been blocked", by, stalled);
        self.gauges("scheduler_utilisation", "The busy share of the last second", by, utilisation);
        self.gauges("scheduler_run_queue", "Actors that wait for a turn", by, run_queue);
        self.counters(
            "scheduler_busy_seconds",
            "Time worked",
            by,
            each(|it| it.busy.as_secs_f64()),
        );
    }

    fn of_pools(&mut self, pools: &[pool::Status]) {
        let each =
            |figure: fn(&pool::Status) -> f64| pools.iter().map(move |it| (&it.name, figure(it)));
        let by = "pool";
        self.gauges("pool_workers", "The pool's size", by, each(|it| it.workers as f64));
        self.gauges("pool_busy_workers", "Workers with a job", by, each(|it| it.busy as f64));
        self.gauges("pool_queued_jobs", "Jobs that wait", by, each(|it| it.queued as f64));
        self.counters("pool_completed_jobs", "Jobs done", by, each(|it| it.completed as f64));
        self.counters("pool_panicked_jobs", "Jobs that failed", by, each(|it| it.panicked as f64));
    }

    fn of_resources(&mut self, pools: &[pool::resource::Status]) {
        use pool::resource::{Health, Status};
        let each = |figure: fn(&Status) -> f64| pools.iter().map(move |it| (&it.name, figure(it)));
        let (by, healthy) = ("pool", each(|it| f64::from(it.health == Health::Healthy)));
        self.gauges("resource_healthy", "1 if the last check passed", by, healthy);
        self.gauges("resource_size", "The pool's size", by, each(|it| it.size as f64));
        self.gauges("resource_in_use", "Resources on loan", by, each(|it| it.in_use as f64));
        self.gauges("resource_waiting", "Callers that wait", by, each(|it| it.waiting as f64));
        self.counters("resource_checkouts", "Loans", by, each(|it| it.checkouts as f64));
        self.counters("resource_refusals", "All was in use", by, each(|it| it.refusals as f64));
        self.counters("resource_failures", "The source failed", by, each(|it| it.failures as f64));
    }

    fn of_pipelines(&mut self, all: &[pipeline::Status]) {
        let stages =
            || all.iter().flat_map(|it| it.stages.iter().map(move |stage| (&it.name, stage)));
        let each = |figure: fn(&pipeline::StageStatus) -> f64| {
            stages().map(move |(name, it)| (format!("{name}/{}", it.name), figure(it)))
        };
        let by = "stage";
        self.gauges("stage_concurrency", "Items at once", by, each(|it| it.concurrency as f64));
        self.gauges("stage_held_items", "Items that it holds", by, each(|it| it.held as f64));
        self.counters("stage_done_items", "Items with a result", by, each(|it| it.done as f64));
        self.counters("stage_retries", "Repeated attempts", by, each(|it| it.retries as f64));
        self.counters("stage_rejected_items", "Given up", by, each(|it| it.rejected as f64));
        self.counters("stage_busy_seconds", "Worked", by, each(|it| it.busy_time.as_secs_f64()));
    }

    fn of_partitioned(&mut self, all: &[PartitionedStatus]) {
        let each = |figure: fn(&PartitionedStatus) -> f64| {
            all.iter().map(move |it| (&it.name, figure(it)))
        };
        let (by, partitions) = ("supervisor", each(|it| it.partitions.len() as f64));
        let children = each(|it| it.total.children as f64);
        let restarts = each(|it| it.total.restarts as f64);
        let escalations = each(|it| it.total.escalations as f64);
        self.gauges("supervisor_partitions", "Its partitions", by, partitions);
        self.gauges("supervisor_children", "Its children", by, children);
        self.counters("supervisor_restarts", "Restarts of failed children", by, restarts);
        self.counters("supervisor_escalations", "Partitions taken down", by, escalations);
    }

    fn gauge(&mut self, name: &str, help: &str, value: usize) {
        let gauge = Gauge::<i64>::default();
        gauge.set(value as i64);
        self.0.register(name, help, gauge);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        let counter = Counter::<u64>::default();
        counter.inc_by(value);
        self.0.register(name, help, counter);
    }

    fn gauges(&mut self, name: &str, help: &str, by: &'static str, values: impl Series) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in values.labelled(by) {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    fn counters(&mut self, name: &str, help: &str, by: &'static str, values: impl Series) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, value) in values.labelled(by) {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}

/// Figures that differ in one label.
trait Series {
    fn labelled(self, by: &'static str) -> impl Iterator<Item = (Labels, f64)>;
}

impl<L: ToString, I: Iterator<Item = (L, f64)>> Series for I {
    fn labelled(self, by: &'static str) -> impl Iterator<Item = (Labels, f64)> {
        self.map(move |(label, value)| (vec![(by, escaped(&label.to_string()))], value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stages_are_labelled_with_their_pipeline() {
        let stage = pipeline::StageStatus { name: "s".into(), held: 3, ..Default::default() };
        let all =
            [pipeline::Status { name: "p".into(), stages: vec![stage], ..Default::default() }];
        let (mut sheet, mut text) = (Sheet(Registry::default()), String::new());
        sheet.of_pipelines(&all);
        encode(&mut text, &sheet.0).unwrap();
        assert!(text.contains(r#"stage_held_items{stage="p/s"} 3"#), "{text}");
    }

    #[test]
    fn a_pools_name_stays_inside_its_label() {
        let pool = pool::Status { name: "a\"} 9\n\\".into(), workers: 2, ..Default::default() };
        let (mut sheet, mut text) = (Sheet(Registry::default()), String::new());
        sheet.of_pools(&[pool]);
        encode(&mut text, &sheet.0).unwrap();
        assert!(text.contains(r#"pool_workers{pool="a\"} 9\n\\"} 2"#), "{text}");
    }
}
