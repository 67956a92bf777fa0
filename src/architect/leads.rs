//! The rule that moves leads off overloaded nodes, and lets them return. Pure.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{
    Action, Config,
    decision::{Proposal, figures},
    summary::Summary,
};
use crate::ids::{NodeName, ShardId};

/// A move must lower the busier node's message rate by this share, or it is not worth a pause.
/// So a shard that is too hot for any node stays where it is.
const GAIN_MIN: f64 = 0.1;

#[derive(Debug, PartialEq)]
pub(super) struct Move {
    pub(super) shard: ShardId,
    /// `None` for the ring's choice.
    pub(super) to: Option<NodeName>,
    pub(super) proposal: Proposal,
}

#[derive(Default)]
pub(super) struct Balancer {
    overloaded_since: BTreeMap<NodeName, Instant>,
    /// For each pinned shard, when it was last among the busiest of a node that had work.
    hot_at: BTreeMap<ShardId, Instant>,
}

impl Balancer {
    /// `nodes` are the live ones.
    pub(super) fn observe(
        &mut self,
        nodes: &BTreeMap<NodeName, Summary>,
        pins: &BTreeMap<ShardId, NodeName>,
        now: Instant,
        config: &Config,
    ) {
        let is_overloaded = |it: &Summary| {
            it.utilisation >= config.saturation && it.run_queue + it.mailbox_depth > 0
        };
        self.overloaded_since.retain(|node, _| nodes.get(node).is_some_and(is_overloaded));
        for (node, _) in nodes.iter().filter(|(_, summary)| is_overloaded(summary)) {
            self.overloaded_since.entry(node.clone()).or_insert(now);
        }
        self.hot_at.retain(|shard, _| pins.contains_key(shard));
        let working = || nodes.values().filter(|it| it.utilisation >= config.saturation / 4.0);
        for shard in pins.keys() {
            let hot_at = self.hot_at.entry(*shard).or_insert(now);
            if working().any(|summary| summary.hot.iter().any(|(hot, _)| hot == shard)) {
                *hot_at = now;
            }
        }
    }

    /// `replicas` gives the nodes that could lead a shard without copying it.
    pub(super) fn decide(
        &self,
        nodes: &BTreeMap<NodeName, Summary>,
        replicas: impl Fn(ShardId) -> Vec<NodeName>,
        now: Instant,
        config: &Config,
    ) -> Option<Move> {
        let mut sustained =
            self.overloaded_since.iter().filter(|(_, since)| now - **since >= config.move_after);
        let relief = sustained.find_map(|(node, _)| relieve(node, nodes, &replicas, config));
        relief.or_else(|| {
            let is_quiet = |(_, at): &(&ShardId, &Instant)| now - **at >= config.return_after;
            let (&shard, &at) =
                self.hot_at.iter().find(is_quiet).filter(|_| self.overloaded_since.is_empty())?;
            let proposal = Proposal {
                action: Action::ReturnLead,
                target: shard.to_string(),
                summary: format!(
                    "return the lead of shard {shard} to the ring's choice: it has gone quiet"
                ),
                evidence: figures([("quiet_seconds", (now - at).as_secs_f64())]),
                predicted: figures([("leads_moved", 1.0)]),
            };
            Some(Move { shard, to: None, proposal })
        })
    }
}

/// The move that leaves the busier of source and target with the least to do.
fn relieve(
    from: &NodeName,
    nodes: &BTreeMap<NodeName, Summary>,
    replicas: &impl Fn(ShardId) -> Vec<NodeName>,
    config: &Config,
) -> Option<Move> {
    let source = nodes.get(from)?;
    let moves = source.hot.iter().flat_map(|&(shard, rate)| {
        replicas(shard).into_iter().filter_map(move |to| {
            let target = nodes.get(&to).filter(|it| it.utilisation < config.saturation)?;
            let peak = source.rate.saturating_sub(rate).max(target.rate + rate);
            Some((peak, target.rate, shard, rate, to))
        })
    });
    let (peak, _, shard, rate, to) = moves.min()?;
    let proposal = Proposal {
        action: Action::MoveLead,
        target: shard.to_string(),
        summary: format!(
            "move the lead of shard {shard} from {from} to {to}: {from} is {:.0} % busy, and the shard takes {rate} of its {} messages a second",
            source.utilisation * 100.0,
            source.rate
        ),
        evidence: figures([
            ("utilisation", source.utilisation),
            ("run_queue", source.run_queue as f64),
            ("mailbox_depth", source.mailbox_depth as f64),
            ("node_messages_per_second", source.rate as f64),
            ("shard_messages_per_second", rate as f64),
            ("target_utilisation", nodes[&to].utilisation),
        ]),
        predicted: figures([("leads_moved", 1.0)]),
    };
    (peak as f64 <= source.rate as f64 * (1.0 - GAIN_MIN)).then_some(Move {
        shard,
        to: Some(to),
        proposal,
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn name(name: &str) -> NodeName {
        name.parse().unwrap()
    }

    fn node(utilisation: f64, hot: &[(u16, u64)]) -> Summary {
        let hot: Vec<_> = hot.iter().map(|&(shard, rate)| (ShardId(shard), rate)).collect();
        Summary {
            utilisation,
            run_queue: 3,
            mailbox_depth: 40,
            rate: hot.iter().map(|it| it.1).sum(),
            hot,
        }
    }

    /// The decision after `nodes`, named a, b and c, have looked the same for `seconds`.
    fn decision(
        nodes: [Summary; 3],
        pinned: &[u16],
        seconds: u64,
    ) -> Option<(u16, Option<NodeName>)> {
        let nodes: BTreeMap<_, _> = ["a", "b", "c"].map(name).into_iter().zip(nodes).collect();
        let pins = pinned.iter().map(|&shard| (ShardId(shard), name("b"))).collect();
        let (mut balancer, config, start) =
            (Balancer::default(), Config::default(), Instant::now());
        let end = start + Duration::from_secs(seconds);
        [start, end].into_iter().for_each(|now| balancer.observe(&nodes, &pins, now, &config));
        let decision = balancer.decide(&nodes, |_| nodes.keys().cloned().collect(), end, &config);
        decision.map(|it| (it.shard.0, it.to))
    }

    #[test]
    fn sustained_overload_moves_the_shard_that_evens_things_most_to_the_quietest_node() {
        let nodes =
            || [node(1.0, &[(1, 500), (2, 300), (3, 100)]), node(0.3, &[(4, 200)]), node(0.0, &[])];
        assert_eq!(decision(nodes(), &[], 4), None);
        assert_eq!(decision(nodes(), &[], 5), Some((1, Some(name("c")))));
    }

    #[test]
    fn skew_without_overload_moves_nothing() {
        assert_eq!(
            decision([node(0.5, &[(1, 500), (2, 500)]), node(0.0, &[]), node(0.0, &[])], &[], 60),
            None
        );
    }

    #[test]
    fn one_shard_too_hot_for_any_node_is_not_chased() {
        assert_eq!(
            decision([node(1.0, &[(1, 900), (2, 10)]), node(0.0, &[]), node(0.0, &[])], &[], 60),
            None
        );
    }

    #[test]
    fn no_lead_goes_to_a_saturated_node() {
        assert_eq!(
            decision([node(1.0, &[(1, 500), (2, 500)]), node(0.9, &[]), node(0.9, &[])], &[], 60),
            None
        );
    }

    #[test]
    fn a_lead_returns_only_when_its_shard_has_gone_quiet() {
        let nodes = |utilisation| [node(0.0, &[]), node(utilisation, &[(1, 500)]), node(0.0, &[])];
        assert_eq!(decision(nodes(0.5), &[1], 300), None);
        assert_eq!(decision(nodes(0.01), &[1], 299), None);
        assert_eq!(decision(nodes(0.01), &[1], 300), Some((1, None)));
    }
}
