//! What lives on the shards: the cache, entities and workflows.

use super::Sheet;
use crate::node::Node;

pub(super) fn add(sheet: &mut Sheet, node: &Node) {
    let cache = node.readings().cache;
    let near = node.cache().near_status();
    sheet.gauge("cache_entries", "Cache entries, replicas included", cache.entries);
    sheet.gauge("cache_bytes", "The memory of those entries", cache.bytes);
    sheet.counter("cache_evictions", "Entries evicted to make room", cache.evictions);
    sheet.gauge("near_cache_bytes", "The memory of the near cache", near.bytes);
    sheet.counter("near_cache_hits", "Reads that the near cache answered", near.hits);
    sheet.counter("near_cache_misses", "Reads that it could not answer", near.misses);
    sheet.counter("cache_loads", "Loaders that were called", near.loads);
    sheet.counter("cache_failed_loads", "Those that failed or timed out", near.failed_loads);

    let help = "Sharded actors and entities in memory";
    sheet.by("type", node.activations()).gauge("activations", help, |count| *count);
    let help = "States of sharded actors that were not handed over";
    sheet.by("type", node.lost_states()).counter("lost_states", help, |count| *count);
    let workflows = node.workflows().counts().into_iter().map(|((kind, event), count)| {
        (vec![("type", kind.to_owned()), ("event", event.to_owned())], count)
    });
    let help = "Workflows that started, were blocked or ended here";
    sheet.table(workflows).counter("workflows", help, |count| *count);
}
