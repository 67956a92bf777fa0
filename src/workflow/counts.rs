//! What has become of the workflows on the shards that this node has led.
//!
//! They are counted before the commit, so one that a failover repeats is counted on both nodes.

#[cfg(feature = "http")]
use std::collections::BTreeMap;

use super::{Blockage, Blocked, Registry, Status, Workflows, limits::split_key, registry::Counts};

/// Stands for every type that this node has no code for, whose names nothing bounds.
const UNKNOWN: &str = "(unknown)";

const LABELS: [&str; 5] = ["started", "blocked", "completed", "failed", "cancelled"];

/// Workflows that a count names.
const EXAMPLES_MAX: usize = 5;

/// The workflows that wait for a person, as of a second or two ago.
#[derive(Debug, Clone, Default)]
pub(crate) struct Attention {
    pub(crate) blocked: Troubled,
    pub(crate) failed_compensations: Troubled,
}

/// The workflows that have one kind of trouble.
#[derive(Debug, Clone, Default)]
pub(crate) struct Troubled {
    pub(crate) count: u64,
    /// When the oldest became blocked, in milliseconds since 1970.
    pub(crate) oldest_ms: Option<u64>,
    /// A few of them, each as its type, a slash and its id.
    pub(crate) examples: Vec<String>,
}

impl Troubled {
    pub(super) fn add(&mut self, key: &str, since_ms: Option<u64>) {
        self.merge(&Self { count: 1, oldest_ms: since_ms, examples: vec![key.into()] });
    }

    fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.oldest_ms = self.oldest_ms.into_iter().chain(other.oldest_ms).min();
        let room = EXAMPLES_MAX - self.examples.len();
        self.examples.extend(other.examples.iter().take(room).cloned());
    }
}

impl Registry {
    /// `Running` stands for the start.
    pub(super) fn count(&self, key: &str, status: Status) {
        self.counts.count(self.counted_as(key, status));
    }

    pub(super) fn report_blocked(&self, key: &str, blockage: &Blockage) {
        let (kind, id) = split_key(key);
        let news = || Blocked { kind: kind.into(), id: id.into(), blockage: blockage.clone() };
        self.counts.post(self.counted_as(key, Status::Blocked), news);
    }

    fn counted_as(&self, key: &str, status: Status) -> (&'static str, &'static str) {
        let [started, blocked, completed, failed, cancelled] = LABELS;
        let label = match status {
            Status::Running => started,
            Status::Blocked => blocked,
            Status::Completed => completed,
            Status::Failed => failed,
            Status::Cancelled => cancelled,
        };
        (self.find(split_key(key).0).map_or(UNKNOWN, |spec| spec.name), label)
    }
}

impl Workflows {
    /// Of the shards that this node leads. It reads only memory.
    pub(crate) fn attention(&self) -> Attention {
        let mut all = Attention::default();
        for shard in self.registry.attention.lock().values() {
            all.blocked.merge(&shard.blocked);
            all.failed_compensations.merge(&shard.failed_compensations);
        }
        all
    }

    pub(crate) fn broadcast(&self) -> &Counts {
        &self.registry.counts
    }

    /// Zeros included, since a rate misses the rise with which a series first appears.
    #[cfg(feature = "http")]
    pub(crate) fn counts(&self) -> BTreeMap<(&'static str, &'static str), u64> {
        let kinds = self.registry.workflows.keys().copied();
        let zeros = kinds.flat_map(|kind| LABELS.map(|label| ((kind, label), 0)));
        let mut counts: BTreeMap<_, _> = zeros.chain([((UNKNOWN, "blocked"), 0)]).collect();
        counts.extend(self.broadcast().counts());
        counts
    }

    #[cfg(feature = "http")]
    pub(crate) fn task_queue_names(&self) -> Vec<&'static str> {
        self.registry.queue_names.iter().copied().collect()
    }
}
