//! Decides whether a shard takes a client's new workflow. What has begun comes first, so a type is
//! refused while its own workflows pile up, and never for another type's. Time is an argument.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::state::Engine;
use crate::{actor::Failure, collections::VecMap, workflow::limits::split_key};

/// A task queue is behind when its oldest task has waited this long…
const WAIT_MAX: Duration = Duration::from_secs(1);

/// …and the shard has its part of this many ready. So a burst is taken whole, and workers never run
/// dry while starts are refused.
const READY_MAX: u64 = 8192;

/// A type that has been refused brings more than a burst. For this long it is refused at a part of
/// that wait and of those tasks: a backlog that never drains adds delay and reads of cold records.
const STRICT_FOR: Duration = Duration::from_secs(2);
const STRICT_PART: u32 = 8;

/// How long the figures of a queue's backlog hold, which take a read.
const BACKLOG_KEPT_FOR: Duration = Duration::from_millis(20);

/// A type must have this part of a queue's bound open before it is refused for that queue.
const PART_OF_BOUND: u64 = 4;

/// A type is refused when this many of its last 32 turns that sent found their target full…
const FULL_TARGETS_MAX: u32 = 24;

/// …until it has not sent for this long.
const FULL_TARGETS_KEPT_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Intake {
    queues: VecMap<String, QueueUse>,
    /// By type.
    sends: VecMap<&'static str, Sends>,
}

#[derive(Default)]
struct QueueUse {
    /// Its open tasks, by the type of their workflow. It counts only what has changed since the
    /// service was loaded, and so bounds the backlog's growth from then on.
    tasks: VecMap<&'static str, u64>,
    /// Its ready tasks and their longest wait, and when those were read.
    backlog: Option<(u64, Duration, Instant)>,
    /// By the types that have been refused for it.
    strict_until: VecMap<&'static str, Instant>,
}

struct Sends {
    /// A bit for each turn.
    to_full_targets: u32,
    last: (Arc<str>, Instant),
}

impl Intake {
    /// One workflow's [open tasks](super::records::Head::open_tasks) have changed.
    pub(super) fn note_tasks(&mut self, kind: &'static str, before: Vec<String>, now: &[String]) {
        for queue in now {
            *self.queues.entry(queue.clone()).or_default().tasks.entry(kind).or_default() += 1;
        }
        for queue in before {
            let count = self.queues.get_mut(&queue).and_then(|it| it.tasks.get_mut(kind));
            count.into_iter().for_each(|it| *it = it.saturating_sub(1));
        }
    }

    /// Turns of one workflow in a row count once, so that it cannot keep out its type.
    pub(super) fn note_send(
        &mut self,
        kind: &'static str,
        key: &Arc<str>,
        is_full: bool,
        now: Instant,
    ) {
        let new = || Sends { to_full_targets: 0, last: ("".into(), now) };
        let sends = self.sends.entry(kind).or_insert_with(new);
        if sends.last.0 != *key {
            sends.to_full_targets = sends.to_full_targets << 1 | u32::from(is_full);
            sends.last = (key.clone(), now);
        }
    }

    fn has_full_targets(&self, kind: &str, now: Instant) -> bool {
        self.sends.get(kind).is_some_and(|it| {
            it.to_full_targets.count_ones() >= FULL_TARGETS_MAX
                && now < it.last.1 + FULL_TARGETS_KEPT_FOR
        })
    }
}

impl QueueUse {
    /// The type's open tasks, if they are at least half of an equal share of all.
    fn filled_by(&self, kind: &str) -> Option<u64> {
        let all: u64 = self.tasks.values().sum();
        let types = self.tasks.values().filter(|it| **it > 0).count() as u64;
        self.tasks.get(kind).copied().filter(|own| *own > 0 && own * 2 * types >= all)
    }
}

impl Engine<'_> {
    /// Whether a client may start the workflow `key`.
    pub(super) fn admits_start(&mut self, key: &str) -> Result<bool, Failure> {
        let Some(kind) = self.kind_of(key) else { return Ok(true) };
        let now = Instant::now();
        let ready_max = READY_MAX.div_ceil(self.transaction.shard().shard_count().into());
        for (queue, used) in self.intake.queues.iter_mut() {
            let Some((own, partition)) = used.filled_by(kind).zip(self.task_queues.get(queue))
            else {
                continue;
            };
            if partition.is_full()
                && own * PART_OF_BOUND >= partition.status(self.transaction)?.capacity
            {
                return Ok(false);
            }
            let part = if used.strict_until.get(kind) > Some(&now) { STRICT_PART } else { 1 };
            let ready_max = ready_max.div_ceil(part.into());
            if own * PART_OF_BOUND < ready_max
                || self.registry.queues_with_capacity.contains(queue.as_str())
            {
                continue;
            }
            let (ready, wait, _) = match used.backlog {
                Some(kept @ (.., at)) if now < at + BACKLOG_KEPT_FOR => kept,
                _ => {
                    let status = partition.status(self.transaction)?;
                    *used.backlog.insert((status.ready, status.longest_wait, now))
                }
            };
            if ready >= ready_max && wait >= WAIT_MAX / part {
                used.strict_until.insert(kind, now + STRICT_FOR);
                return Ok(false);
            }
        }
        let shard = self.transaction.lease().shard();
        Ok(!self.intake.has_full_targets(kind, now) && self.turns.threads.has_room(kind, shard))
    }

    /// `None` if this node lacks the workflow's type.
    pub(super) fn kind_of(&self, key: &str) -> Option<&'static str> {
        self.registry.find(split_key(key).0).map(|spec| spec.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_targets_keep_a_type_out_only_if_many_of_its_workflows_meet_them_and_only_for_a_while() {
        let mut intake = Intake::default();
        let now = Instant::now();
        (0..100).for_each(|_| intake.note_send("a", &"a/0".into(), true, now));
        assert!(!intake.has_full_targets("a", now));
        (1..24).for_each(|id| intake.note_send("a", &format!("a/{id}").into(), true, now));
        assert!(intake.has_full_targets("a", now) && !intake.has_full_targets("b", now));
        assert!(!intake.has_full_targets("a", now + FULL_TARGETS_KEPT_FOR));
    }
}
