//! What a node can say of itself without asking another.

use std::time::Duration;

use super::Node;
use crate::{cache, membership::Liveness};

pub(crate) struct Readings {
    pub(crate) uptime: Duration,
    pub(crate) memory_bytes: u64,
    /// Those that gossip shows alive, this one included.
    pub(crate) live_nodes: usize,
    pub(crate) shards_led: usize,
    pub(crate) cache: cache::Status,
}

impl Node {
    pub(crate) fn readings(&self) -> Readings {
        let parts = &self.0.parts;
        let (view, roster) = (parts.membership.view(), parts.shards.roster());
        let shards = roster.iter().flat_map(|roster| roster.shards());
        Readings {
            uptime: parts.started.elapsed(),
            memory_bytes: parts.env.memory_bytes(),
            live_nodes: view
                .members
                .values()
                .filter(|it| it.liveness == Liveness::Live && !it.is_client())
                .count(),
            shards_led: shards.filter_map(|shard| parts.shards.serving(shard)).count(),
            cache: parts.copies.status(),
        }
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.0.parts.has_stopped()
    }
}
