//! Publishes the claims of the shards that this node leads, and withdraws those that it has lost.

use super::Driver;
use crate::{
    collections::VecSet,
    env::Moment,
    ids::{NodeName, ShardId},
    membership::Liveness,
    shard::directory::Claim,
};

impl Driver {
    pub(super) fn publish_claim(&mut self, shard: ShardId, now: Moment) {
        let shared = &self.shards.0;
        let last = self.published.get(&shard);
        let disk_answers = |node: &NodeName| {
            let is_me = node == self.shards.name();
            let delays = if is_me { self.delays } else { self.peers.report(node).delays };
            delays.disk() <= self.timing.lag_max()
        };
        let current = self.replicas.get(&shard).and_then(|it| it.claim(now, disk_answers));
        let claim = match (current, last) {
            (Some(claim), _) => claim,
            (None, None) => return,
            (None, Some(last))
                if shared.directory.claim(shard).is_some_and(|it| it.term > last.term) =>
            {
                self.published.remove(&shard);
                return shared.membership.retract(&Claim::gossip_key(shard));
            }
            (None, Some(last)) => Claim { serving: false, ..last.clone() },
        };
        let claim = Claim { revision: last.map_or(0, |last| last.revision), ..claim };
        if last == Some(&claim) {
            return;
        }
        let claim = Claim { revision: claim.revision + 1, ..claim };
        shared.membership.publish(&Claim::gossip_key(shard), claim.to_gossip());
        for member in shared.membership.view().members.values() {
            if member.liveness == Liveness::Live && member.name != claim.leader {
                let packet = self.effects.outgoing.entry(member.name.clone()).or_default();
                packet.claims.push((shard, claim.clone()));
            }
        }
        shared.directory.learn(shard, claim.clone());
        self.published.insert(shard, claim);
    }

    /// Of every shard that it leads, or has a claim to.
    pub(super) fn publish_claims(&mut self, now: Moment) {
        let led = self.replicas.iter().filter(|(_, it)| it.is_leader()).map(|(shard, _)| shard);
        let shards: VecSet<_> = led.chain(self.published.keys()).copied().collect();
        shards.into_iter().for_each(|shard| self.publish_claim(shard, now));
    }
}
