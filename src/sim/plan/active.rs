//! The faults that have begun and not ended, and what they add up to.
//!
//! Runners derive the state of nodes and links from all of them at once, so faults may overlap in
//! any way.

use std::collections::BTreeMap;

use super::faults::{Fault, FaultEdge, FaultEffect};
use crate::{
    collections::VecMap,
    sim::{names::Link, world::LinkFault},
};

#[derive(Default)]
pub(crate) struct ActiveFaults {
    /// By their place in the plan.
    faults: VecMap<usize, Fault>,
    pub(crate) links: BTreeMap<Link, LinkFault>,
}

impl ActiveFaults {
    /// Begins or ends the fault that is at `index` in the plan.
    pub(crate) fn apply(&mut self, index: usize, fault: &Fault, edge: FaultEdge) {
        match edge {
            FaultEdge::Begin => self.faults.insert(index, fault.clone()),
            FaultEdge::End => self.faults.remove(&index),
        };
        self.links.clear();
        for fault in self.faults.values() {
            for &link in &fault.links {
                let sum = self.links.entry(link).or_default();
                match fault.effect {
                    FaultEffect::Cut => sum.loss = 1.0,
                    FaultEffect::Loss(share) => sum.loss = sum.loss.max(share),
                    FaultEffect::Delay(by) => sum.delay += by,
                    FaultEffect::Reorder(by) => sum.reorder += by,
                    _ => {}
                }
            }
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Fault> {
        self.faults.values()
    }

    pub(crate) fn effects_on(&self, node: usize) -> impl Iterator<Item = FaultEffect> {
        self.iter().filter(move |fault| fault.nodes.contains(&node)).map(|fault| fault.effect)
    }

    /// Whether the node must not be started again yet.
    pub(crate) fn keeps_down(&self, node: usize) -> bool {
        use FaultEffect::*;
        self.effects_on(node)
            .any(|it| matches!(it, Crash | PowerLoss | Stop | Wipe | RollBack | FailedSync))
    }

    pub(crate) fn pauses(&self, node: usize) -> bool {
        self.effects_on(node).any(|effect| effect == FaultEffect::Pause)
    }
}
