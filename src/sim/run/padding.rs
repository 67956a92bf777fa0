//! The fault `slow_snapshots`: pads the first shard, so that its snapshots take long.

use std::time::Duration;

use futures_util::future::try_join_all;

use crate::{
    entity::Durable,
    ids::ShardId,
    node::Node,
    sim::{
        scenario::snapshot_bytes,
        workloads::counter::{Counter, CounterCommand::PadTo},
        world::{SimHost, Task},
    },
};

/// Entities that share the bytes, so that a snapshot has many parts.
const BLOCKS: usize = 16;

/// Sizes are given as the time that a snapshot of the shard takes.
#[derive(Default)]
pub(super) struct ShardPadding {
    /// The size that the last attempt aimed at.
    size: Duration,
    /// That attempt, until it has succeeded.
    attempt: Option<Task<bool>>,
}

impl ShardPadding {
    /// Makes one attempt to bring the shard to the `wanted` size, unless it is there.
    pub(super) fn adjust(&mut self, via: &SimHost, wanted: Duration) {
        if self.attempt.as_ref().is_some_and(|it| !it.has_ended()) {
            return;
        }
        let has_failed = self.attempt.take().is_some_and(|it| it.into_result() != Some(true));
        if has_failed || self.size != wanted {
            self.size = wanted;
            self.attempt = Some(via.spawn(async move |node| fill(&node, wanted).await));
        }
    }
}

async fn fill(node: &Node, sent_in: Duration) -> bool {
    if node.shard_of("").is_none() {
        return false;
    }
    let bytes = snapshot_bytes(node.config(), sent_in);
    let keys = (0..).map(|key: u64| format!("padding-{key}"));
    let keys = keys.filter(|key| node.shard_of(key) == Some(ShardId(0))).take(BLOCKS);
    let fill = async |key: String| {
        node.sharded::<Durable<Counter>>(&key).ask(PadTo(bytes.div_ceil(BLOCKS))).await
    };
    try_join_all(keys.map(fill)).await.is_ok()
}
