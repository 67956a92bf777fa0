//! Whether this node does its part: its disk answers, and its replicas exist, vote and keep up.

use std::time::Duration;

use super::{Driver, Joining};
use crate::{
    env::Moment,
    ids::ShardId,
    shard::{Roster, layout, replica::Replica, report::Unreadiness, wire::Delays},
    storage::Space,
};

/// A node that has synced nothing for this long tries its disk, or a frozen one would go unnoticed
/// until it was needed.
const DISK_TRIAL_AFTER: Duration = Duration::from_secs(1);

/// A leader whose disk hangs keeps its lease but serves nothing, so after this it steps down.
/// Far above the longest sync seen on a healthy disk, 0.6 s.
const DISK_STALL: Duration = Duration::from_secs(5);

impl Driver {
    pub(super) fn try_idle_disk(&mut self, now: Moment) {
        // Its sync would save the writes that the checkers are to miss.
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::Sync) {
            return;
        }
        if self.writing.is_none() && now.since(self.last_sync_ended) >= DISK_TRIAL_AFTER {
            self.effects.round.batch.delete(Space::Meta, layout::DISK_TRIAL);
            self.effects.round.batch.require_sync();
        }
    }

    pub(super) fn is_stalled(&self, now: Moment) -> bool {
        self.disk_wait(now) > DISK_STALL
    }

    /// For how long a write or a read has been under way.
    fn disk_wait(&self, now: Moment) -> Duration {
        let write = self.writing.as_ref().map_or(Duration::ZERO, |it| now.since(it.since));
        write.max(self.timing.probe() * self.watchdog.probes_blocked())
    }

    pub(super) fn measure_delays(&mut self, now: Moment) {
        let voters = self.replicas.iter().filter(|(_, replica)| replica.votes());
        let lags = voters.map(|(shard, it)| it.lag(now).max(self.time_left_out(*shard, it, now)));
        // A disk that takes seconds for every sync is no better between two of them.
        let disk = self.disk_wait(now).max(self.last_sync_took);
        self.delays = Delays::new(disk, lags.max().unwrap_or_default());
    }

    /// A replica that hears nothing from its leader cannot measure its lag. Gossip tells it whether
    /// the shard goes on without it.
    fn time_left_out(&self, shard: ShardId, replica: &Replica, now: Moment) -> Duration {
        let silence = replica.caught_up_at().map(|at| now.since(at));
        let Some(silence) = silence.filter(|it| *it > self.timing.0) else { return Duration::ZERO };
        let view = self.shards.0.membership.view();
        let goes_on = self.shards.directory().live_claim(shard, &view).is_some_and(|claim| {
            let silent = || claim.replicas.iter().filter(|it| it.votes && !it.answers);
            silent().any(|it| it.id == replica.id())
                && silent().count() * 2 < claim.voters().count()
        });
        if goes_on { silence } else { Duration::ZERO }
    }

    pub(super) fn unreadiness(&mut self, now: Moment) -> Option<Unreadiness> {
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::Health) {
            return None;
        }
        let disk = self.delays.disk();
        let log = self.delays.log();
        let lags_alone = self.delays.longest() > self.timing.lag_max() && self.peers_keep_up();
        if self.is_stalled(now) || lags_alone && disk > self.timing.lag_max() {
            return Some(Unreadiness::Disk(disk));
        }
        let awaited = self.awaited_replicas();
        if awaited > 0 {
            return Some(Unreadiness::CatchingUp(awaited));
        }
        if lags_alone {
            return Some(Unreadiness::Behind(log));
        }
        self.joining = Joining::Done;
        None
    }

    /// Lag that all share is no node's own. A peer keeps up only if it is far better off, so that
    /// the first to pass the limit is not taken for the only one.
    fn peers_keep_up(&self) -> bool {
        let heard = || self.peers.all_delays();
        let prompt = heard().filter(|it| it.longest() < self.delays.longest() / 4).count();
        prompt > 0 && prompt * 2 >= heard().count()
    }

    /// How many replicas must still be made, get their vote or catch up, before it is first ready.
    fn awaited_replicas(&mut self) -> usize {
        if matches!(self.joining, Joining::Done) {
            return 0;
        }
        let me = self.shards.0.transport.identity();
        let is_current = |roster: &Roster| {
            roster.member_on(&me.name, me.store).is_some()
                && !self.is_roster_outdated
                && !self.is_reading_roster
                && self.replicas.get(&ShardId::CONTROL).and_then(|it| it.caught_up_at()).is_some()
        };
        let Some(roster) = self.shards.roster().filter(|roster| is_current(roster)) else {
            return self.replicas.values().filter(|it| it.caught_up_at().is_none()).count().max(1);
        };
        let is_assigned = |shard: &ShardId| roster.assigned(*shard).contains(&me.name);
        if matches!(self.joining, Joining::Roster) {
            self.joining =
                Joining::Shards(roster.shards_and_control().filter(is_assigned).collect());
        }
        let Joining::Shards(first) = &self.joining else { return 0 };
        // Shards are assigned a few at a time, but with so few nodes each is needed for every copy.
        let is_needed_everywhere = roster.staying() <= roster.replicas
            && !roster.draining.contains_key(&me.name)
            && self.shards.absent(&roster).is_empty();
        let is_awaited = |shard: &ShardId| {
            let Some(claim) = self.shards.directory().claim(*shard) else { return true };
            let mut mine = claim.replicas.iter().filter(|it| it.node == me.name);
            // The shard may still count on the vote of the data that this node has lost.
            if mine.clone().any(|it| it.store != me.store) {
                return true;
            }
            let must_vote = is_needed_everywhere || first.contains(shard) && is_assigned(shard);
            let is_counted_on = must_vote || mine.any(|it| it.votes);
            match self.replicas.get(shard) {
                None => is_counted_on,
                Some(replica) if must_vote && !replica.is_settled_voter() => true,
                Some(replica) => {
                    (is_counted_on || replica.votes()) && replica.caught_up_at().is_none()
                }
            }
        };
        roster.shards_and_control().filter(is_awaited).count()
    }
}
