//! What gossip says of the nodes, as far as queues care. It changes only when a node comes or goes.

use std::collections::BTreeSet;

use super::wire::WorkerNode;
use crate::{
    collections::VecMap,
    ids::{Generation, NodeName},
    membership::{Liveness, View},
};

#[derive(Default, PartialEq, Eq)]
pub(super) struct WorkerNodes(VecMap<NodeName, Presence>);

#[derive(PartialEq, Eq)]
struct Presence {
    generation: Generation,
    is_live: bool,
    is_leaving: bool,
    capabilities: BTreeSet<String>,
}

impl WorkerNodes {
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
    pub(super) fn is_gone(&self, node: &WorkerNode) -> bool {
        self.0.get(&node.name).is_some_and(|known| {
            known.generation > node.generation
                || (known.generation == node.generation && !known.is_live)
        })
    }

    pub(super) fn is_live(&self, node: &WorkerNode) -> bool {
        self.0.get(&node.name).is_some_and(|it| it.is_live && it.generation == node.generation)
    }

    /// Whether any node has it, even one that is down just now.
    pub(super) fn knows(&self, capability: &str) -> bool {
        self.0.values().any(|it| it.capabilities.contains(capability))
    }

    /// The nodes that may take jobs now.
    pub(super) fn able_to_work(
        &self,
        capability: Option<&str>,
    ) -> impl Iterator<Item = WorkerNode> {
        let able = self.0.iter().filter(move |(_, it)| {
            it.is_live
                && !it.is_leaving
                && capability.is_none_or(|name| it.capabilities.contains(name))
        });
        able.map(|(node, it)| WorkerNode { name: node.clone(), generation: it.generation })
    }
}
