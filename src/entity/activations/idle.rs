//! Finds the activations that are idle, and stops them: at their own idle time, or earlier for memory.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Activations, LedShard, LiveActor, Start};
use crate::{
    entity::{remembered, sharded::Settings},
    ids::ShardId,
};

/// Actors looked at in one sweep of one shard, which holds the shard's lock meanwhile.
const SWEEP_MAX: usize = 2048;

/// However many actors a shard has, each is looked at once in this many rounds of sweeps.
const ROUNDS_PER_PASS: usize = 4;

/// When memory is short, an actor is passivated after this part of its idle time…
const SHED_DIVISOR: u32 = 4;

/// …and a durable entity, which loses nothing by it, after this…
const SHED_DURABLE_AFTER: Duration = Duration::from_secs(3);

/// …or after this, if its place is needed.
const REPLACE_DURABLE_AFTER: Duration = Duration::from_millis(50);

/// An activation that could be stopped for its memory.
pub(in crate::entity) struct IdleActor {
    pub(in crate::entity) since: Instant,
    shard: ShardId,
    key: Arc<str>,
}

/// Goes through all activations of a type, and holds no lock between its parts.
pub(in crate::entity) struct IdleSearch<'a> {
    actors: &'a Activations,
    shards: Vec<Arc<LedShard>>,
    /// In the last of `shards`.
    from: Option<Arc<str>>,
}

impl IdleSearch<'_> {
    pub(in crate::entity) fn next_part(&mut self) -> Option<Vec<IdleActor>> {
        let idle_min = self.actors.shed_after(REPLACE_DURABLE_AFTER)?;
        let always_on = &self.actors.settings().always_on;
        let led = self.shards.last()?.clone();
        let shard = led.lease.shard();
        let now = Instant::now();
        let mut actors = led.lock();
        let mut unseen = actors.by_key.range_mut(self.from.take().unwrap_or_default()..);
        let mut found = Vec::new();
        for (key, actor) in unseen.by_ref().take(SWEEP_MAX) {
            if actor.idle_for(now) >= idle_min
                && !actor.address.is_closed()
                && !always_on.contains(key)
            {
                found.push(IdleActor { since: actor.idle_since, shard, key: key.clone() });
            }
        }
        self.from = unseen.next().map(|(key, _)| key.clone());
        if self.from.is_none() {
            self.shards.pop();
        }
        Some(found)
    }
}

impl LiveActor {
    /// Counted from the first look after its last message, so it errs towards busy.
    fn idle_for(&mut self, now: Instant) -> Duration {
        let handled = self.address.handled();
        if std::mem::replace(&mut self.handled, handled) != handled {
            self.idle_since = now;
        }
        now - self.idle_since
    }
}

impl Activations {
    /// The sweeps that the shard needs in one round.
    pub(in crate::entity) fn sweeps_due(&self, shard: ShardId) -> usize {
        let actors = self.shards.get(shard).map_or(0, |shard| shard.lock().by_key.len());
        actors.div_ceil(ROUNDS_PER_PASS * SWEEP_MAX).max(1)
    }

    /// Passivates the shard's idle actors, and restarts those that must keep running.
    pub(in crate::entity) fn sweep(&self, shard: ShardId) {
        let Some(shard) = self.shards.get(shard) else { return };
        let Settings { idle, always_on, remembers, .. } = self.settings();
        let lease = &shard.lease;
        let now = Instant::now();
        let mut to_passivate = Vec::new();
        let mut ended = Vec::new();
        let mut actors = shard.lock();
        if !lease.is_serving() {
            return;
        }
        let fence = actors.fence(Start::Owed).clone();
        if !actors.unstarted.is_empty() && self.is_in_use() {
            for key in std::mem::take(&mut actors.unstarted) {
                actors.by_key.entry(key).or_insert_with_key(|key| self.activate(&fence, key, None));
            }
        }
        let from = actors.swept_to.take().unwrap_or_default();
        let mut unswept = actors.by_key.range_mut(from..);
        for (key, actor) in unswept.by_ref().take(SWEEP_MAX) {
            let idle_for = actor.idle_for(now);
            if actor.address.is_closed() {
                match self.successor(&fence, key, actor) {
                    Some(successor) => *actor = successor,
                    None => ended.push(key.clone()),
                }
            } else if *remembers {
                actor.is_remembered =
                    actor.is_remembered || remembered::set(lease, self.name(), key, true);
            } else if idle.is_some_and(|limit| idle_for >= limit && !idle_for.is_zero())
                && !always_on.contains(key)
            {
                actor.idle_since = now;
                to_passivate.push(actor.address.clone());
            }
        }
        actors.swept_to = unswept.next().map(|(key, _)| key.clone());
        for key in ended {
            actors.by_key.remove(&key);
        }
        drop(actors);
        to_passivate.iter().for_each(|address| address.passivate());
    }

    /// Counts the actors that could be passivated early to free memory, and does so if `for_real`.
    pub(in crate::entity) fn shed(&self, for_real: bool) -> usize {
        let Some(idle_min) = self.shed_after(SHED_DURABLE_AFTER) else { return 0 };
        let now = Instant::now();
        let mut count = 0;
        let mut parts = self.search_idle();
        while let Some(part) = parts.next_part() {
            let idle = part.iter().filter(|actor| now - actor.since >= idle_min);
            count += idle.filter(|actor| !for_real || self.shed_if_still_idle(actor, now)).count();
        }
        count
    }

    pub(in crate::entity) fn search_idle(&self) -> IdleSearch<'_> {
        IdleSearch { actors: self, shards: self.shards.all(), from: None }
    }

    /// Says whether it was told to stop.
    pub(in crate::entity) fn shed_if_still_idle(&self, idle: &IdleActor, now: Instant) -> bool {
        let Some(shard) = self.shards.get(idle.shard) else { return false };
        let mut actors = shard.lock();
        let Some(actor) = actors.by_key.get_mut(&idle.key) else { return false };
        actor.idle_for(now);
        // In a hand-over its state is about to be passed on.
        if actor.idle_since != idle.since || !shard.lease.is_serving() {
            return false;
        }
        actor.idle_since = now;
        actor.address.shed();
        true
    }

    /// Frees what is left of one that was shed, without waiting for a sweep. Says whether it is gone.
    pub(in crate::entity) fn forget_if_ended(&self, idle: &IdleActor) -> bool {
        let Some(shard) = self.shards.get(idle.shard) else { return true };
        let mut actors = shard.lock();
        let is_gone = actors.by_key.get(&idle.key).is_none_or(|it| it.address.is_closed());
        if is_gone {
            actors.by_key.remove(&idle.key);
        }
        is_gone
    }

    /// For how long one must have been idle to be shed. `None` if none ever is.
    fn shed_after(&self, if_durable: Duration) -> Option<Duration> {
        let Settings { idle, remembers, is_durable, .. } = self.settings();
        let idle = idle.filter(|_| !remembers)?;
        Some(if *is_durable {
            if_durable
        } else {
            (idle / SHED_DIVISOR).max(REPLACE_DURABLE_AFTER)
        })
    }
}
