//! Where the schedulers' time goes. It is sampled, so that most turns cost no reading of the clock.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use crate::ids::ShardId;

/// A scheduler times about one turn in this much work…
const WORK_A_SAMPLE: Duration = Duration::from_millis(1);

/// …and of the shortest turns, one in this many.
const STRIDE_MAX: u32 = 256;

/// More than a scheduler can sample in a second.
const ACTORS_MAX: usize = 8192;

/// An actor's name, or else its type's.
#[derive(Debug, Clone)]
pub(crate) enum Label {
    Name(Arc<str>),
    /// As a function, which fits beside a name in two words.
    Type(fn() -> &'static str),
}

impl Label {
    pub(super) fn of<A>(name: Option<Arc<str>>) -> Self {
        name.map_or(Self::Type(std::any::type_name::<A>), Self::Name)
    }

    pub(crate) fn is_name(&self) -> bool {
        matches!(self, Self::Name(_))
    }

    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Name(name) => name,
            Self::Type(name) => name(),
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The time that one actor, or one pool's workers, took of one scheduler.
#[derive(Clone)]
pub(crate) struct SchedulerUsage {
    pub(crate) id: u64,
    pub(crate) label: Label,
    pub(crate) shard: Option<ShardId>,
    pub(crate) mover: Option<MoveHandle>,
    pub(crate) scheduler: usize,
    pub(crate) time: Duration,
}

pub(super) trait Movable: Send + Sync {
    fn move_to(&self, scheduler: usize);
}

/// Moves an actor that allows it to another scheduler.
#[derive(Clone)]
pub(crate) struct MoveHandle(pub(super) Weak<dyn Movable>);

impl MoveHandle {
    /// It restarts on that scheduler as soon as it has no work in hand.
    pub(crate) fn move_to(&self, scheduler: usize) {
        if let Some(actor) = self.0.upgrade() {
            actor.move_to(scheduler);
        }
    }
}

/// One scheduler's samples since they were last taken; `None` until somebody wants them.
#[derive(Default)]
pub(super) struct Profile(Mutex<Option<BTreeMap<u64, SchedulerUsage>>>);

impl Profile {
    pub(super) fn add(&self, id: u64, time: Duration, describe: impl FnOnce() -> SchedulerUsage) {
        if let Some(usages) = &mut *self.0.lock()
            && usages.len() < ACTORS_MAX
        {
            usages.entry(id).or_insert_with(describe).time += time;
        }
    }

    pub(super) fn take(&self) -> impl Iterator<Item = SchedulerUsage> {
        self.0.lock().replace(BTreeMap::new()).unwrap_or_default().into_values()
    }
}

/// Picks the turns to time. Each stands for those that were skipped before it.
pub(super) struct TurnSampler {
    left: u32,
    weight: u32,
    mean: Duration,
    /// Even strides would fall into step with a ring of actors.
    jitter: fastrand::Rng,
}

impl TurnSampler {
    pub(super) fn new() -> Self {
        Self { left: 1, weight: 1, mean: WORK_A_SAMPLE, jitter: fastrand::Rng::with_seed(1) }
    }

    /// The number of turns that the next one stands for, if it is to be timed.
    #[inline]
    pub(super) fn next(&mut self) -> Option<u32> {
        self.left -= 1;
        (self.left == 0).then(|| self.draw())
    }

    pub(super) fn learn(&mut self, turn: Duration) {
        self.mean = (self.mean * 7 + turn) / 8;
    }

    #[cold]
    fn draw(&mut self) -> u32 {
        let stride = WORK_A_SAMPLE.as_nanos() / self.mean.as_nanos().max(1);
        self.left = self.jitter.u32(1..2 * (stride as u32).clamp(1, STRIDE_MAX));
        std::mem::replace(&mut self.weight, self.left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_turns_are_timed_and_they_give_each_actor_of_a_ring_its_share() {
        let costs = [100, 100, 200, 1600].map(Duration::from_nanos);
        let mut sampler = TurnSampler::new();
        let mut times = [Duration::ZERO; 4];
        let mut timed = 0;
        for turn in 0..2_000_000 {
            if let Some(weight) = sampler.next() {
                sampler.learn(costs[turn % 4]);
                times[turn % 4] += costs[turn % 4] * weight;
                timed += 1;
            }
        }
        assert!(timed < 10_000, "{timed}");
        for (time, cost) in times.into_iter().zip(costs) {
            let share = time.div_duration_f64(cost * 500_000);
            assert!((0.9..1.1).contains(&share), "{share}");
        }
    }
}
