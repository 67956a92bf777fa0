//! What a node can say of itself without asking another.

use std::{collections::BTreeMap, time::Duration};

use super::{Node, traffic::Recent};
use crate::{
    architect::DecisionLog,
    cache,
    ids::NodeName,
    membership::{Liveness, View},
    shard::{Activity, ShardCounts},
};

pub(crate) struct Readings {
    pub(crate) uptime: Duration,
    pub(crate) memory_bytes: u64,
    /// Those that gossip shows alive, this one included.
    pub(crate) live_nodes: usize,
    pub(crate) suspected_nodes: usize,
    /// Those on the roster, alive or not.
    pub(crate) members: usize,
    pub(crate) missing_members: usize,
    pub(crate) draining_members: usize,
    pub(crate) shards_led: usize,
    pub(crate) cache: cache::Status,
}

fn is_live(view: &View, node: &NodeName) -> bool {
    view.members.get(node).is_some_and(|it| it.liveness == Liveness::Live)
}

impl Node {
    pub(crate) fn readings(&self) -> Readings {
        let parts = &self.0.parts;
        let view = parts.membership.view();
        let roster = parts.shards.roster();
        let shards = roster.iter().flat_map(|roster| roster.shards());
        let members = || roster.iter().flat_map(|roster| roster.members.keys());
        let hosts = || view.members.values().filter(|it| !it.is_client());
        let seen = |liveness| hosts().filter(|it| it.liveness == liveness).count();
        Readings {
            uptime: parts.started.elapsed(),
            memory_bytes: parts.env.memory_bytes(),
            live_nodes: seen(Liveness::Live),
            suspected_nodes: seen(Liveness::Suspect),
            members: members().count(),
            missing_members: members().filter(|it| !is_live(&view, it)).count(),
            draining_members: roster.as_ref().map_or(0, |roster| roster.draining.len()),
            shards_led: shards.filter_map(|shard| parts.shards.serving(shard)).count(),
            cache: parts.cache.status(),
        }
    }

    pub(crate) fn shard_counts(&self) -> ShardCounts {
        self.0.parts.shards.counts()
    }

    /// For how long the thread that runs Raft, gossip and the transport has had no turn.
    pub(crate) fn stalled_for(&self) -> Duration {
        self.0.parts.shards.stalled_for()
    }

    pub(crate) fn raft_activity(&self) -> &Activity {
        self.0.parts.shards.activity()
    }

    pub(crate) fn elections(&self) -> u64 {
        self.0.parts.shards.directory().elections()
    }

    /// The sharded actors and entities that are in memory, by type.
    pub(crate) fn activations(&self) -> Vec<(&str, usize)> {
        let each = self.0.parts.entities.all_species().map(|species| {
            let mut loads = BTreeMap::new();
            species.add_load(&mut loads);
            (&**species.name(), loads.values().map(|load| load.actors).sum())
        });
        let cache_actors = self.cache().actor_counts().iter().map(|(_, actors)| actors).sum();
        each.chain([(cache::Cache::PROTOCOL, cache_actors)]).collect()
    }

    /// The states of sharded actors that were not handed over, by type.
    pub(crate) fn lost_states(&self) -> Vec<(&str, u64)> {
        self.0.parts.entities.species().map(|it| (&**it.name(), it.lost_states())).collect()
    }

    pub(crate) fn decision_log(&self) -> &DecisionLog {
        &self.0.parts.scaling.decisions
    }

    pub(crate) fn traffic(&self) -> &Recent {
        &self.0.parts.traffic
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.0.parts.has_stopped()
    }
}
