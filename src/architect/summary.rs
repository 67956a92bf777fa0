//! What each architect tells the others of its node. Its size depends on nothing that users do.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{actor, entity::Load, ids::ShardId, membership::Member};

pub(super) const GOSSIP_KEY: &str = "load";

/// The busiest shards that are named. A move is chosen among them.
const HOT_MAX: usize = 8;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Summary {
    /// The mean over the schedulers.
    pub(super) utilisation: f64,
    pub(super) run_queue: usize,
    pub(super) mailbox_depth: usize,
    /// Messages a second, to all the shards that the node leads.
    pub(super) rate: u64,
    pub(super) hot: Vec<(ShardId, u64)>,
}

impl Summary {
    pub(super) fn of_actors(status: &actor::Status) -> Self {
        let schedulers = &status.schedulers;
        let utilisation =
            schedulers.iter().map(|it| it.utilisation).sum::<f64>() / schedulers.len() as f64;
        Self {
            // Rounded, so that an idle node's gossip does not change.
            utilisation: (utilisation * 100.0).round() / 100.0,
            run_queue: schedulers.iter().map(|it| it.run_queue).sum(),
            mailbox_depth: status.mailbox_depth,
            ..Self::default()
        }
    }

    /// Adds the shards' rates, from their loads `span` apart.
    pub(super) fn with_rates(
        mut self,
        before: &BTreeMap<ShardId, Load>,
        now: &BTreeMap<ShardId, Load>,
        span: Duration,
    ) -> Self {
        let rate = |(shard, load): (&ShardId, &Load)| {
            // A count starts anew with each lease.
            let earlier = before.get(shard).map_or(0, |it| it.messages);
            let messages = load.messages.checked_sub(earlier).unwrap_or(load.messages);
            (*shard, (messages as f64 / span.as_secs_f64()).round() as u64)
        };
        self.hot = now.iter().map(rate).filter(|(_, rate)| *rate > 0).collect();
        self.rate = self.hot.iter().map(|(_, rate)| rate).sum();
        self.hot.sort_by_key(|&(shard, rate)| (Reverse(rate), shard));
        self.hot.truncate(HOT_MAX);
        self
    }

    pub(super) fn to_gossip(&self) -> String {
        serde_json::to_string(self).expect("a summary holds only numbers")
    }

    pub(super) fn of_member(member: &Member) -> Option<Self> {
        serde_json::from_str(member.values.get(GOSSIP_KEY)?).ok()
    }
}
