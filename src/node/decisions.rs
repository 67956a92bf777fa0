//! Lists and approves the decisions of the cluster's architects.

use super::{Node, NodeRequest};
use crate::{
    architect::{ApprovalError, Decision},
    collections::sort_by_key,
    ids::NodeName,
};

impl Node {
    /// The latest decisions of the architect of every node that answers within a second, oldest
    /// first. A node keeps 512, on its disk.
    pub async fn decisions(&self) -> Vec<Decision> {
        let reports = self.0.layers.ask_all::<Vec<Decision>>(NodeRequest::Decisions).await;
        let mut decisions: Vec<_> = reports.into_values().flatten().collect();
        sort_by_key(&mut decisions, |decision| decision.time_ms);
        decisions
    }

    /// Approves a recommendation of any node. Its architect acts within seconds, with fresh
    /// figures, if the gate passes it again. The decision keeps its number.
    ///
    /// # Errors
    /// If there is no such decision, it does not await approval, or its node does not answer.
    pub async fn approve(&self, node: &NodeName, id: u64) -> Result<Decision, ApprovalError> {
        let layers = &self.0.layers;
        if node != self.name() && !layers.membership.view().members.contains_key(node) {
            return Err(ApprovalError::Unknown { node: node.clone(), id });
        }
        let answer = layers.ask(node, NodeRequest::Approve(id)).await;
        answer.unwrap_or_else(|| Err(ApprovalError::Unreachable(node.clone())))
    }

    /// The number of nodes that the cluster should have, as this node's architect sees it. `None`
    /// until it has seen the cluster.
    #[cfg(any(test, feature = "http"))]
    pub(crate) fn desired_nodes(&self) -> Option<usize> {
        let desired =
            self.0.layers.architect.desired_nodes.load(std::sync::atomic::Ordering::Relaxed);
        Some(desired).filter(|&nodes| nodes > 0)
    }
}
