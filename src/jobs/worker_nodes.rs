//! What gossip says of the nodes, as far as queues care. It changes only when a node comes or goes.

use std::collections::BTreeSet;

use super::wire::WorkerNode;
use crate::{
    collections::VecMap,
    ids::{Generation, NodeName, StoreId},
    membership::{Liveness, View},
};

#[derive(Default, PartialEq, Eq)]
pub(super) struct WorkerNodes(VecMap<NodeName, Presence>);

#[derive(PartialEq, Eq)]
struct Presence {
    generation: Generation,
    store: StoreId,
    liveness: Liveness,
    is_leaving: bool,
    capabilities: BTreeSet<String>,
}

impl WorkerNodes {
    pub(super) fn of(view: &View) -> Self {
        let all = view.members.values().filter(|it| !it.is_client()).map(|member| {
            let presence = Presence {
                generation: member.generation,
                store: member.store,
                liveness: member.liveness,
                is_leaving: member.leaving,
                capabilities: member.capabilities.clone(),
            };
            (member.name.clone(), presence)
        });
        Self(all.collect())
    }

    /// Whether a later process has its folder. That gossip suspects it proves nothing, and one that
    /// has left may still have a thread in a handler.
    pub(super) fn has_restarted(&self, node: &WorkerNode) -> bool {
        self.0.get(&node.name).is_some_and(|known| {
            known.generation > node.generation && node.store.is_none_or(|it| it == known.store)
        })
    }

    pub(super) fn has_left(&self, node: &WorkerNode) -> bool {
        let known = self.0.get(&node.name);
        known.is_some_and(|it| it.generation == node.generation && it.liveness == Liveness::Left)
    }

    /// Whether it is live or suspected.
    pub(super) fn may_be_up(&self, node: &WorkerNode) -> bool {
        let known = self.0.get(&node.name);
        known.is_some_and(|it| it.generation == node.generation && it.liveness != Liveness::Left)
    }

    /// Whether any node has it, even one that is down just now.
    pub(super) fn knows(&self, capability: &str) -> bool {
        self.0.values().any(|it| it.capabilities.contains(capability))
    }

    /// The live nodes that may take jobs now.
    pub(super) fn able_to_work(
        &self,
        capability: Option<&str>,
    ) -> impl Iterator<Item = WorkerNode> {
        self.capable(capability, Liveness::Live)
    }

    /// The suspected ones, of which only gossip's datagrams may be lost.
    pub(super) fn perhaps_able_to_work(
        &self,
        capability: Option<&str>,
    ) -> impl Iterator<Item = WorkerNode> {
        self.capable(capability, Liveness::Suspect)
    }

    fn capable(
        &self,
        capability: Option<&str>,
        liveness: Liveness,
    ) -> impl Iterator<Item = WorkerNode> {
        let able = self.0.iter().filter(move |(_, it)| {
            it.liveness == liveness
                && !it.is_leaving
                && capability.is_none_or(|name| it.capabilities.contains(name))
        });
        able.map(|(node, it)| WorkerNode {
            name: node.clone(),
            generation: it.generation,
            store: Some(it.store),
        })
    }
}
