//! Fills the first shard, so that its snapshots take long.

use std::{cell::Cell, rc::Rc, time::Duration};

use actix::Message;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use crate::{
    entity::{Command, Durable, Effects, EntitySpec, State},
    ids::ShardId,
    node::Node,
    sim::{plan::snapshot_bytes, world::Host},
};

/// Entities that share the bytes, so that a snapshot has many parts.
const BLOCKS: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Block(String);

impl State for Block {}

/// To this many bytes.
#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct Fill(usize);

impl Command<Fill> for Block {
    fn handle(&mut self, Fill(bytes): Fill, _: &mut Effects<Durable<Self>>) {
        self.0 = "x".repeat(bytes);
    }
}

pub(super) fn entity() -> EntitySpec<Durable<Block>> {
    Durable::<Block>::named("sim.ballast").command::<Fill>("fill")
}

#[derive(Default)]
pub(super) struct Ballast {
    /// What the shard is known to hold, as the time that a snapshot of it takes. `None` after an
    /// attempt that failed. An attempt that is under way holds a clone.
    held: Rc<Cell<Option<Duration>>>,
    was_wanted: bool,
}

impl Ballast {
    /// Makes one attempt to bring the shard to what is `wanted`, unless it is there.
    pub(super) fn adjust(&mut self, via: &Host, wanted: Duration) {
        self.was_wanted |= !wanted.is_zero();
        let is_busy = Rc::strong_count(&self.held) > 1;
        if !self.was_wanted || is_busy || self.held.get() == Some(wanted) {
            return;
        }
        let held = self.held.clone();
        held.set(None);
        via.spawn(async move |node| held.set(fill(&node, wanted).await.then_some(wanted)));
    }
}

async fn fill(node: &Node, sent_in: Duration) -> bool {
    if node.shard_of("").is_none() {
        return false;
    }
    let bytes = snapshot_bytes(node.config(), sent_in);
    let keys = (0..).map(|key: u64| key.to_string());
    let keys = keys.filter(|key| node.shard_of(key) == Some(ShardId(0))).take(BLOCKS);
    let fill = async |key: String| {
        node.sharded::<Durable<Block>>(&key).ask(Fill(bytes.div_ceil(BLOCKS))).await
    };
    try_join_all(keys.map(fill)).await.is_ok()
}
