//! What the driver does by the clock.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{Driver, TICKS_A_PROBE};
use crate::{
    env::Moment,
    ids::{NodeName, ShardId},
    shard::{
        moves::Fitness,
        readiness::Report,
        replica::{Replica, Surroundings},
    },
};

/// Shards that a node pauses at once to hand them over, unless it is stopping.
const HAND_OVERS_MAX: usize = 4;

/// A leader whose disk hangs keeps its lease but commits nothing, so after this it steps down.
/// Far above the longest sync seen on a healthy disk, 0.6 s.
const DISK_STALL: Duration = Duration::from_secs(5);

impl Driver {
    pub(super) fn is_leaving(&self) -> bool {
        self.shards.0.leaving.load(Relaxed)
    }

    pub(super) fn is_stalled(&self, now: Moment) -> bool {
        self.disk_wait(now) > DISK_STALL
    }

    pub(super) fn roster_version(&self) -> u64 {
        self.shards.0.roster.borrow().as_ref().map_or(0, |roster| roster.version)
    }

    pub(super) fn tick(&mut self) {
        let now = self.context.env.now();
        let leaving = self.is_leaving();
        let stalled = self.is_stalled(now);
        let me = &self.shards.0.transport.identity().name;
        for (shard, replica) in &mut self.replicas {
            if stalled && replica.is_leader() {
                tracing::warn!(%shard, "the disk has stalled; giving up the lead");
                replica.step_down(now, &mut self.effects);
            }
            let voters = self.targets.get(shard).map_or(&[][..], |target| &target.voters);
            let rank = voters.iter().position(|peer| peer.node == *me).unwrap_or(voters.len());
            let may_lead = *shard == ShardId::CONTROL || self.shards.is_cleared();
            replica.tick(
                now,
                (may_lead && !leaving && !stalled).then_some(rank as u32),
                &mut self.effects,
            );
        }
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(TICKS_A_PROBE) {
            self.measure_delays(now);
            self.try_idle_disk(now);
            self.probe_and_steer(now);
            self.claimed_shards().into_iter().for_each(|shard| self.publish_claim(shard, now));
            self.read_claims();
            self.tidy(now);
            self.report(now);
        }
    }

    /// All leaders probe in the same tick, so that their heartbeats share packets.
    fn probe_and_steer(&mut self, now: Moment) {
        // Acting on a stale roster would undo what better informed leaders do.
        let is_informed = self.roster_version() >= self.peers.newest_roster;
        let leaving = self.is_leaving();
        let fitness = |shard: ShardId, node: &NodeName| {
            if self.peers.is_leaving(node) {
                Fitness::Leaving
            } else if shard == ShardId::CONTROL
                || self.tenants.iter().all(|it| it.is_ready(shard, node))
            {
                let suits = self.tenants.iter().all(|it| it.suits(shard, node, leaving));
                if suits { Fitness::Fit } else { Fitness::Unsuited }
            } else {
                Fitness::Behind
            }
        };
        let mut hand_overs = self.replicas.values().filter(|it| it.is_handing_over()).count();
        for (shard, replica) in self.replicas.iter_mut().filter(|(_, it)| it.is_leader()) {
            replica.probe(now, &mut self.effects);
            let around = Surroundings {
                target: self.targets.get(shard).filter(|_| is_informed),
                leaving,
                may_hand_over: hand_overs < HAND_OVERS_MAX,
                fitness: &fitness,
            };
            let was_handing_over = replica.is_handing_over();
            replica.steer(&around, now, &mut self.effects);
            hand_overs += usize::from(replica.is_handing_over() && !was_handing_over);
        }
    }

    fn tidy(&mut self, now: Moment) {
        self.peers.forget_silent(self.timing.lag_max(), now);
        let directory = &self.shards.0.directory;
        let is_removed = |(shard, replica): &(&ShardId, &Replica)| {
            directory.claim(**shard).is_some_and(|claim| claim.has_removed(replica.id()))
        };
        let removed: Vec<_> = self.replicas.iter().filter(is_removed).map(|it| *it.0).collect();
        self.effects.senders.retain(|(shard, id), _| {
            !directory.claim(*shard).is_some_and(|claim| claim.has_removed(*id))
        });
        removed.into_iter().for_each(|shard| self.destroy(shard));
        self.snapshots.drop_abandoned();
    }

    fn report(&mut self, now: Moment) {
        for (shard, replica) in &self.replicas {
            replica
                .fresh_as_of()
                .map(|as_of| self.shards.0.fresh.insert(*shard, (replica.slot(), as_of)));
        }
        let report = Report {
            leads: self.replicas.values().filter(|replica| replica.is_leader()).count(),
            shortfall: self.shortfall(now),
        };
        self.shards.0.report.send_replace(Some(report));
        #[cfg(any(test, feature = "sim"))]
        if self.context.env.is_simulated() {
            *self.shards.0.holdings.lock() = self.replicas.values().map(Replica::holding).collect();
        }
    }
}
