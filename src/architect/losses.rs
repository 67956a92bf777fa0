//! The rule that gives up on a node that is gone. Pure.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::{
    Action, Config,
    decision::{Proposal, figures},
};
use crate::ids::NodeName;

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Replace(NodeName, Proposal),
    Reject(Proposal),
}

#[derive(Default)]
pub(super) struct Losses {
    gone_since: BTreeMap<NodeName, Instant>,
    /// Those whose replacement has been rejected, which is recorded only once.
    rejected: BTreeSet<NodeName>,
}

impl Losses {
    /// `gone` are the members that gossip does not show alive.
    pub(super) fn observe(&mut self, gone: &BTreeSet<NodeName>, now: Instant) {
        self.gone_since.retain(|node, _| gone.contains(node));
        self.rejected.retain(|node| gone.contains(node));
        for node in gone {
            self.gone_since.entry(node.clone()).or_insert(now);
        }
    }

    /// Without enough live nodes for every replica the lost one is kept: dropping it would make
    /// no shard safer, and would cost a full copy if it returns.
    pub(super) fn decide(
        &mut self,
        live: usize,
        wanted: usize,
        replicas_on: impl Fn(&NodeName) -> usize,
        now: Instant,
        config: &Config,
    ) -> Option<Verdict> {
        let has_room = live >= wanted;
        let (node, since) = self.gone_since.iter().find(|(node, since)| {
            now - **since >= config.replace_after && (has_room || !self.rejected.contains(node))
        })?;
        let (replicas, seconds) = (replicas_on(node), (now - *since).as_secs());
        let proposal = |summary, left: usize| Proposal {
            action: Action::ReplaceNode,
            target: node.to_string(),
            summary,
            evidence: figures([
                ("gone_seconds", seconds as f64),
                ("replicas", replicas as f64),
                ("live_nodes", live as f64),
            ]),
            predicted: figures([("replicas", left as f64)]),
        };
        if has_room {
            let summary = format!(
                "place the {replicas} replicas of {node} on other nodes: it has been gone for {seconds} s"
            );
            return Some(Verdict::Replace(node.clone(), proposal(summary, 0)));
        }
        self.rejected.insert(node.clone());
        let summary = format!(
            "keep waiting for {node}: {live} live nodes cannot hold {wanted} replicas; add a node"
        );
        Some(Verdict::Reject(proposal(summary, replicas)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_node_is_replaced_when_it_has_stayed_gone_and_another_can_take_its_replicas() {
        let (mut losses, start) = (Losses::default(), Instant::now());
        let mut at = |seconds, is_gone: bool, live| {
            let now = start + Duration::from_secs(seconds);
            losses.observe(&is_gone.then(|| "c".parse().unwrap()).into_iter().collect(), now);
            losses.decide(live, 3, |_| 64, now, &Config::default())
        };
        assert_eq!(
            [at(0, true, 3), at(50, false, 4), at(51, true, 3), at(110, true, 3)],
            [const { None }; 4]
        );
        assert!(matches!(at(111, true, 2), Some(Verdict::Reject(_))));
        assert_eq!(at(112, true, 2), None);
        assert!(matches!(at(113, true, 3), Some(Verdict::Replace(..))));
    }
}
