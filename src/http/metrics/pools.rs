//! Worker pools, the routers to them, resource pools and pipelines.

use super::page::MetricsPage;
use crate::{collections::VecMap, node::Node, pipeline, pool::resource, routing};

pub(super) fn add(page: &mut MetricsPage, node: &Node) {
    let pools = node.pools().status();
    let mut each = page.by("pool", pools.iter().map(|it| (&it.name, it)));
    each.gauge("pool_workers", "The pool's size", |it| it.workers);
    each.gauge("pool_busy_workers", "Workers with a job", |it| it.busy);
    each.gauge("pool_queued_jobs", "Jobs that wait", |it| it.queued);
    each.counter("pool_completed_jobs", "Jobs done", |it| it.completed);
    each.counter("pool_panicked_jobs", "Jobs that failed", |it| it.panicked);
    add_routers(page, node);
    add_resources(page, &node.resources().status());
    add_pipelines(page, &node.pipelines().status());
}

fn add_routers(page: &mut MetricsPage, node: &Node) {
    let routers = node.routing().routers();
    let mut each = page.by("pool", routers.iter().map(|(pool, it)| (pool, it)));
    each.counter("router_calls", "Tells and asks", |it| it.calls);
    each.counter("router_failovers", "Attempts after one was not delivered", |it| it.failovers);
    each.counter("router_repeats", "Attempts after an unknown outcome", |it| it.repeats);
    each.counter("router_failed_calls", "Calls that ended in an error", |it| it.failed);

    // Of several routers to one pool, the one that is worst off.
    let mut fewest = VecMap::new();
    for (pool, router) in &routers {
        let healthy = router.targets.iter().filter(|it| it.health == routing::Health::Healthy);
        let healthy = healthy.count();
        let least = fewest.entry(pool).or_insert(usize::MAX);
        *least = healthy.min(*least);
    }
    page.by("pool", fewest).gauge("router_healthy_targets", "Pools fit for traffic", |it| *it);
}

fn add_resources(page: &mut MetricsPage, pools: &[resource::Status]) {
    let mut each = page.by("pool", pools.iter().map(|it| (&it.name, it)));
    let is_healthy = |it: &&resource::Status| it.health == resource::Health::Healthy;
    each.gauge("resource_healthy", "1 if the last check passed", is_healthy);
    each.gauge("resource_size", "The pool's size", |it| it.size);
    each.gauge("resource_in_use", "Resources on loan", |it| it.in_use);
    each.gauge("resource_waiting", "Callers that wait", |it| it.waiting);
    each.counter("resource_checkouts", "Loans", |it| it.checkouts);
    each.counter("resource_refusals", "All was in use", |it| it.refusals);
    each.counter("resource_failures", "The source failed", |it| it.failures);
}

fn add_pipelines(page: &mut MetricsPage, all: &[pipeline::Status]) {
    let stages = all.iter().flat_map(|pipeline| {
        pipeline.stages.iter().map(move |it| (format!("{}/{}", pipeline.name, it.name), it))
    });
    let mut each = page.by("stage", stages);
    each.gauge("stage_concurrency", "Items at once", |it| it.concurrency);
    each.gauge("stage_held_items", "Items that it holds", |it| it.held);
    each.counter("stage_done_items", "Items with a result", |it| it.done);
    each.counter("stage_retries", "Repeated attempts", |it| it.retries);
    each.counter("stage_rejected_items", "Given up", |it| it.rejected);
    each.counter("stage_busy_seconds", "Worked", |it| it.busy_time);
}

#[cfg(test)]
mod tests {
    use super::{super::page::Format, *};

    #[test]
    fn stages_are_labelled_with_their_pipeline() {
        let stage = pipeline::StageStatus { name: "s".into(), held: 3, ..Default::default() };
        let all =
            [pipeline::Status { name: "p".into(), stages: vec![stage], ..Default::default() }];
        let mut page = MetricsPage::new();
        add_pipelines(&mut page, &all);
        let text = page.into_text(Format::Prometheus);
        assert!(text.contains(r#"stage_held_items{stage="p/s"} 3"#), "{text}");
    }
}
