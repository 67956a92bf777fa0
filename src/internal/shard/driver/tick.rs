//! What the driver does by the clock: timers at every tick, and probes and upkeep at every fourth.

use super::{Driver, TICKS_A_PROBE};
use crate::{
    env::Moment,
    ids::{NodeName, ShardId},
    shard::{moves::Fitness, replica::SteeringInput, report::DriverReport},
};

/// Shards that a node pauses at once to hand them over, unless it is stopping.
const HAND_OVERS_MAX: usize = 4;

/// Added to the rank of a node that declines leads, so that all others campaign before it.
const DECLINING_RANK: usize = 8;

impl Driver {
    pub(super) fn tick(&mut self) {
        let now = self.now();
        self.pauses.tick(now, self.timing.transfer());
        let leaving = self.shards.is_leaving();
        let stalled = self.is_stalled(now);
        let later = if self.decline.lasts(now) { DECLINING_RANK } else { 0 };
        let me = self.shards.name();
        for (shard, replica) in &mut self.replicas {
            if stalled && replica.is_leader() {
                tracing::warn!(%shard, "the disk has stalled; giving up the lead");
                replica.step_down(now, &mut self.effects);
            }
            let voters = self.targets.get(shard).map_or(&[][..], |target| &target.voters);
            let rank = voters.iter().position(|peer| peer.node == *me).unwrap_or(voters.len());
            let may_lead = *shard == ShardId::CONTROL || self.shards.is_release_accepted();
            replica.tick(
                now,
                (may_lead && !leaving && !stalled).then_some((rank + later) as u32),
                &mut self.effects,
            );
        }
        // After the replicas' ticks, so that a pause of this process is not taken for a stall.
        self.give_up_stalled_leads(now);
        let leads = |shard| self.replicas.get(&shard).is_some_and(|it| it.is_leader());
        self.peers.keep_appends_only_of(leads);
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(TICKS_A_PROBE) {
            self.watchdog.count_probe(&self.shards);
            self.measure_delays(now);
            self.try_idle_disk(now);
            self.probe_and_steer(now);
            self.peers.repeat_numbers(self.timing.transfer(), self.sender_report(now), now);
            self.publish_claims(now);
            self.gossip.read(
                &self.shards.0.membership.view(),
                self.shards.0.transport.cluster(),
                self.shards.directory(),
            );
            self.tidy(now);
            self.report(now);
        }
    }

    /// All leaders probe in the same tick, so that their heartbeats share packets.
    fn probe_and_steer(&mut self, now: Moment) {
        // Acting on a stale roster would undo what better informed leaders do.
        let is_informed = self.roster_version() >= self.peers.newest_roster;
        let leaving = self.shards.is_leaving();
        let fitness = |shard: ShardId, node: &NodeName| {
            let report = self.peers.report(node);
            // Its acknowledgements may come while its probes' link, which a transfer needs, is down.
            if !self.peers.is_heard(node, self.timing.transfer(), now) {
                Fitness::Silent
            } else if report.leaving {
                Fitness::Leaving
            } else if shard == ShardId::CONTROL
                || self.hooks.iter().all(|it| it.is_ready(shard, node))
            {
                let suits = self.hooks.iter().all(|it| it.suits(shard, node, leaving));
                if suits && !report.declines_leads { Fitness::Fit } else { Fitness::Unsuited }
            } else {
                Fitness::Behind
            }
        };
        let mut hand_overs = self.replicas.values().filter(|it| it.is_handing_over()).count();
        for (shard, replica) in self.replicas.iter_mut().filter(|(_, it)| it.is_leader()) {
            replica.probe(now, &mut self.effects);
            let input = SteeringInput {
                target: self.targets.get(shard).filter(|_| is_informed),
                leaving,
                may_hand_over: hand_overs < HAND_OVERS_MAX,
                fitness: &fitness,
            };
            let was_handing_over = replica.is_handing_over();
            replica.steer(&input, now, &mut self.effects);
            hand_overs += usize::from(replica.is_handing_over() && !was_handing_over);
        }
    }

    /// Forgets silent peers, and deletes the replicas that their shards have removed.
    fn tidy(&mut self, now: Moment) {
        self.peers.forget_silent(self.timing.lag_max(), now);
        let directory = &self.shards.0.directory;
        let removed = self.replicas.iter().filter(|(shard, replica)| {
            directory.claim(**shard).is_some_and(|claim| claim.has_removed(replica.id()))
        });
        let removed: Vec<_> = removed.map(|(shard, _)| *shard).collect();
        self.effects.senders.retain(|(shard, id), _| {
            !directory.claim(*shard).is_some_and(|claim| claim.has_removed(*id))
        });
        removed.into_iter().for_each(|shard| self.destroy(shard));
        self.snapshots.drop_abandoned();
        let replicas = self.replicas.len();
        self.replicas.values_mut().for_each(|replica| replica.share_memory_among(replicas));
    }

    fn report(&mut self, now: Moment) {
        for (shard, replica) in &self.replicas {
            if let Some(as_of) = replica.fresh_as_of().filter(|&at| self.pauses.trusts(at)) {
                self.shards.0.fresh.insert(*shard, (replica.slot(), as_of));
            }
        }
        let report = DriverReport {
            leads: self.replicas.values().filter(|replica| replica.is_leader()).count(),
            unreadiness: self.unreadiness(now),
        };
        self.shards.0.report.send_replace(Some(report));
        #[cfg(any(test, feature = "sim"))]
        if self.shards.env().is_simulated() {
            *self.shards.0.replica_facts.lock() =
                self.replicas.values().map(|it| it.facts()).collect();
        }
    }
}
