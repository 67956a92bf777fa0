//! The digest of a node's last few reports that its architect gossips. Its size has a bound,
//! whatever users do.

use serde::{Deserialize, Serialize};

use crate::{ids::ShardId, membership::Member};

pub(crate) const GOSSIP_KEY: &str = "load";

/// The shards that each list names. A move is chosen among them.
pub(crate) const LISTED_MAX: usize = 12;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Work is in hundredths of a scheduler, and shares are in percent, so that an idle node's gossip
/// does not change. What is zero or empty is left out.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeLoad {
    /// The most schedulers that it may have.
    pub(crate) schedulers: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) work: u32,
    /// It is saturated with work waiting, or its run queues are long and growing.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_pressed: bool,
    /// A pool at its maximum has a backlog.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) has_full_pool: bool,
    /// Its messages' latency, if that is above half of the goal.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) p95_ms: u32,
    /// For how long all its schedulers have been blocked.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) wedged_seconds: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) memory: u32,
    /// It has freed what it can, and is still short of memory.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) needs_memory: bool,
    /// Rounded down to a hundredth of `architect.actors`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) actors: u32,
    /// The work of its busiest shards.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) hot: Vec<(ShardId, u32)>,
    /// The actors of its fullest shards, if it has too many.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) full: Vec<(ShardId, u32)>,
    /// Its busiest sharded actor, and that one's work.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) hot_key: Option<(String, u32)>,
    /// Its reads of the nearest replica in a second: those that left the node, and all.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) reads: Vec<(ShardId, u32, u32)>,
}

impl NodeLoad {
    /// The utilisation that `work` would mean, on all the schedulers that it may have.
    pub(crate) fn share(&self, work: u32) -> f64 {
        f64::from(work) / 100.0 / f64::from(self.schedulers.max(1))
    }

    pub(crate) fn load(&self) -> f64 {
        self.share(self.work)
    }

    pub(crate) fn memory_share(&self) -> f64 {
        f64::from(self.memory) / 100.0
    }

    pub(crate) fn to_gossip(&self) -> String {
        serde_json::to_string(self).expect("a summary holds only plain data")
    }

    pub(crate) fn of_member(member: &Member) -> Option<Self> {
        serde_json::from_str(member.values.get(GOSSIP_KEY)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn a_summary_matches_its_fixtures() {
        Samples::default()
            .json::<NodeLoad>("summary", NodeLoad::to_gossip)
            .check("wire", "summaries");
    }
}
