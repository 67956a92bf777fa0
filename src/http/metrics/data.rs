//! What lives on the shards: the cache, entities and workflows.

use std::collections::BTreeMap;

use super::page::MetricsPage;
use crate::{cache::Cache, node::Node, status::NodeReport};

pub(super) fn add(page: &mut MetricsPage, node: &Node, report: &NodeReport) {
    let cache = report.cache;
    let near = node.cache().near_status();
    page.gauge("cache_entries", "Cache entries, replicas included", cache.entries);
    page.gauge("cache_bytes", "The memory of those entries", cache.bytes);
    page.counter("cache_evictions", "Entries evicted to make room", cache.evictions);
    page.gauge("near_cache_bytes", "The memory of the near cache", near.bytes);
    page.counter("near_cache_hits", "Reads that the near cache answered", near.hits);
    page.counter("near_cache_misses", "Reads that it could not answer", near.misses);
    page.counter("cache_loads", "Loaders that were called", near.loads);
    page.counter("cache_failed_loads", "Those that failed or timed out", near.failed_loads);

    let help = "Sharded actors and entities in memory";
    page.by("type", activations(node)).gauge("activations", help, |count| *count);
    let help = "States of sharded actors that were not handed over";
    let lost = node.layers().entities.application_types().map(|it| (it.name(), it.lost_states()));
    page.by("type", lost).counter("lost_states", help, |count| *count);
    let help = "States of sharded actors that were dropped for want of memory";
    let dropped =
        node.layers().entities.application_types().map(|it| (it.name(), it.dropped_states()));
    page.by("type", dropped).counter("dropped_states", help, |count| *count);
    let help = "Activations that were refused for want of memory";
    let refused =
        node.layers().entities.all_types().map(|it| (it.name(), it.refused_activations()));
    page.by("type", refused).counter("refused_activations", help, |count| *count);
    let workflows = node.workflows().counts().into_iter().map(|((kind, event), count)| {
        (vec![("type", kind.to_owned()), ("event", event.to_owned())], count)
    });
    let help = "Workflows that started, were blocked or ended here";
    page.table(workflows).counter("workflows", help, |count| *count);
}

/// The sharded actors and entities that are in memory, by type.
fn activations(node: &Node) -> Vec<(&str, usize)> {
    let each = node.layers().entities.all_types().map(|application_types| {
        let mut loads = BTreeMap::new();
        application_types.add_load(&mut loads);
        (&**application_types.name(), loads.values().map(|load| load.actors).sum())
    });
    let cache_actors = node.cache().actor_counts().iter().map(|(_, actors)| actors).sum();
    each.chain([(Cache::PROTOCOL, cache_actors)]).collect()
}
