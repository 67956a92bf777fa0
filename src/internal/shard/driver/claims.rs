//! Publishes this node's claims, and reads the others' from gossip.

use std::collections::BTreeMap;

use super::Driver;
use crate::{
    env::Moment,
    ids::{NodeName, ShardId},
    membership::Liveness,
    shard::directory::Claim,
};

#[derive(Default)]
pub(super) struct Claims {
    published: BTreeMap<ShardId, Claim>,
    /// The gossip already read, by node.
    read: BTreeMap<NodeName, BTreeMap<String, String>>,
}

impl Driver {
    pub(super) fn publish_claim(&mut self, shard: ShardId, now: Moment) {
        let shared = &self.shards.0;
        let last = self.claims.published.get(&shard);
        let disk_answers = |node: &NodeName| {
            let is_me = *node == shared.transport.identity().name;
            let delays = if is_me { self.delays } else { self.peers.delays(node) };
            delays.disk() <= self.timing.lag_max()
        };
        let current = self.replicas.get(&shard).and_then(|it| it.claim(now, disk_answers));
        let claim = match (current, last) {
            (Some(claim), _) => claim,
            (None, None) => return,
            (None, Some(last))
                if shared.directory.claim(shard).is_some_and(|it| it.term > last.term) =>
            {
                self.claims.published.remove(&shard);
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
        self.claims.published.insert(shard, claim);
    }

    pub(super) fn read_claims(&mut self) {
        let view = self.shards.0.membership.view();
        self.claims.read.retain(|name, _| view.members.contains_key(name));
        for member in view.members.values() {
            let read = self.claims.read.entry(member.name.clone()).or_default();
            if *read == member.values {
                continue;
            }
            let fresh = member.values.iter().filter(|(key, value)| read.get(*key) != Some(value));
            for (shard, claim) in fresh.filter_map(|(key, value)| Claim::from_gossip(key, value)) {
                self.shards.0.directory.learn(shard, claim);
            }
            read.clone_from(&member.values);
        }
    }

    /// The shards whose claims may need publishing.
    pub(super) fn claimed_shards(&self) -> Vec<ShardId> {
        let led = self.replicas.iter().filter(|(_, it)| it.is_leader()).map(|(shard, _)| shard);
        let former = self.claims.published.keys();
        let is_led = |shard: &ShardId| self.replicas.get(shard).is_some_and(|it| it.is_leader());
        led.chain(former.filter(|shard| !is_led(shard))).copied().collect()
    }
}
