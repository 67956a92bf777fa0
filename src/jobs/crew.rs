//! What gossip says of the nodes, as far as queues care. It changes only when a node comes or goes.

use std::collections::{BTreeMap, BTreeSet};

use super::wire::Taker;
use crate::{
    ids::{Generation, NodeName},
    membership::{Liveness, View},
};

#[derive(Default, PartialEq, Eq)]
pub(super) struct Crew(BTreeMap<NodeName, Presence>);

#[derive(PartialEq, Eq)]
struct Presence {
    generation: Generation,
    is_live: bool,
    is_leaving: bool,
    capabilities: BTreeSet<String>,
}

impl Crew {
    pub(super) fn of(view: &View) -> Self {
        let all = view.members.values().filter(|it| !it.is_client()).map(|member| {
            let presence = Presence {
                generation: member.generation,
                is_live: member.liveness == Liveness::Live,
                is_leaving: member.leaving,
                capabilities: member.capabilities.clone(),
            };
            (member.name.clone(), presence)
        });
        Self(all.collect())
    }

    /// Whether it has died, left or been started again. One of which gossip has no news yet is not.
    pub(super) fn is_gone(&self, taker: &Taker) -> bool {
        self.0.get(&taker.node).is_some_and(|known| {
            known.generation > taker.generation
                || (known.generation == taker.generation && !known.is_live)
        })
    }

    pub(super) fn is_live(&self, taker: &Taker) -> bool {
        self.0.get(&taker.node).is_some_and(|it| it.is_live && it.generation == taker.generation)
    }

    /// Whether any node has it, even one that is down just now.
    pub(super) fn knows(&self, capability: &str) -> bool {
        self.0.values().any(|it| it.capabilities.contains(capability))
    }

    /// The nodes that may take jobs now.
    pub(super) fn able(&self, capability: Option<&str>) -> impl Iterator<Item = Taker> {
        let able = self.0.iter().filter(move |(_, it)| {
            it.is_live
                && !it.is_leaving
                && capability.is_none_or(|name| it.capabilities.contains(name))
        });
        able.map(|(node, it)| Taker { node: node.clone(), generation: it.generation })
    }
}
