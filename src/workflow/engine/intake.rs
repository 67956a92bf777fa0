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

/// How long a verdict on a queue holds, which takes a read to reach.
const VERDICT_KEPT_FOR: Duration = Duration::from_millis(20);

/// A queue's counts are halved at this sum, so they tell of its last few hundred tasks.
const TASKS_COUNTED: u32 = 256;

/// A type is refused when this many of its last 32 turns that sent found their target full…
const FULL_TARGETS_MAX: u32 = 24;

/// …until it has not sent for this long.
const FULL_TARGETS_KEPT_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Intake {
    queues: VecMap<&'static str, QueueUse>,
    /// By type.
    sends: VecMap<&'static str, Sends>,
}

#[derive(Default)]
struct QueueUse {
    /// Its recent tasks, by the type of their workflow.
    tasks: VecMap<&'static str, u32>,
    /// Whether it is behind, and when that was found.
    verdict: Option<(bool, Instant)>,
}

struct Sends {
    /// A bit for each turn.
    to_full_targets: u32,
    last: (Arc<str>, Instant),
}

impl Intake {
    pub(super) fn note_task(&mut self, kind: &'static str, queue: &'static str) {
        let tasks = &mut self.queues.entry(queue).or_default().tasks;
        *tasks.entry(kind).or_default() += 1;
        if tasks.values().sum::<u32>() >= TASKS_COUNTED {
            tasks.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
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
    /// Whether the type has at least half of an equal share of the recent tasks.
    fn is_filled_by(&self, kind: &str) -> bool {
        let all: u32 = self.tasks.values().sum();
        self.tasks.get(kind).is_some_and(|own| own * 2 * self.tasks.len() as u32 >= all)
    }
}

impl Engine<'_> {
    /// Whether a client may start the workflow `key`.
    pub(super) fn admits_start(&mut self, key: &str) -> Result<bool, Failure> {
        let Some(kind) = self.kind_of(key) else { return Ok(true) };
        let now = Instant::now();
        let ready_max = READY_MAX.div_ceil(self.transaction.shard().shard_count().into());
        for (queue, used) in self.intake.queues.iter_mut().filter(|(_, it)| it.is_filled_by(kind)) {
            let Some(partition) = self.task_queues.get(queue) else { continue };
            let is_behind = match used.verdict {
                _ if self.registry.queues_with_capacity.contains(queue) => false,
                Some((is_behind, at)) if now < at + VERDICT_KEPT_FOR => is_behind,
                _ => {
                    let status = partition.status(self.transaction)?;
                    let is_behind = status.ready >= ready_max && status.longest_wait >= WAIT_MAX;
                    used.verdict = Some((is_behind, now));
                    is_behind
                }
            };
            if is_behind || partition.is_full() {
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
