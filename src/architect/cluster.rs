//! The architect's part in the whole cluster: it feeds the rules for leads and losses, carries out
//! their decisions through the roster, and follows each until it has taken effect.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    Config, Levers, Outcome,
    decision::{DecisionId, Proposal, figures},
    leads::{Balancer, Move},
    losses::{Losses, Verdict},
    summary::Summary,
};
use crate::{
    ids::{NodeName, ShardId},
    membership::Liveness,
    shard::{Roster, Shards},
};

/// After a move, summaries take this long to be measured and gossiped anew.
const SETTLE: Duration = Duration::from_secs(3);

/// A lead that has not moved by then will not: it outlasts the slowest hand-over.
const MOVE_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Overseer {
    balancer: Balancer,
    losses: Losses,
    /// One lead moves at a time, so that each move is measured before the next.
    moving: Option<Moving>,
    settled_at: Option<Instant>,
    replacing: Vec<(DecisionId, NodeName)>,
}

struct Moving {
    decision: DecisionId,
    shard: ShardId,
    since: Instant,
}

fn replicas_on(shards: &Shards, roster: &Roster, node: &NodeName) -> usize {
    let claims = roster.shards().filter_map(|shard| shards.directory().claim(shard));
    claims.filter(|claim| claim.voters().any(|voter| voter == node)).count()
}

/// An unreadable roster stops the node by way of the shards' own reads.
async fn amend(shards: &Shards, change: impl FnOnce(&mut Roster)) -> bool {
    shards.amend(change).await.unwrap_or(false)
}

impl Overseer {
    /// Every node observes, so that a new control leader does not start from nothing.
    pub(super) async fn step(&mut self, levers: &Levers, config: &Config, now: Instant) {
        let Some(roster) = levers.shards.roster() else { return };
        let view = levers.membership.view();
        let alive =
            |node: &NodeName| view.members.get(node).filter(|it| it.liveness == Liveness::Live);
        let summary = |node: &NodeName| {
            let staying =
                alive(node).filter(|it| !it.leaving && !roster.draining.contains_key(node));
            Some((node.clone(), Summary::of_member(staying?)?))
        };
        let nodes: BTreeMap<_, _> = roster.members.keys().filter_map(summary).collect();
        let gone = roster.members.keys().filter(|node| alive(node).is_none()).cloned().collect();
        self.balancer.observe(&nodes, &roster.pins, now, config);
        self.losses.observe(&gone, now);
        self.follow_move(levers, &roster, now).await;
        self.follow_replacements(levers, &roster);
        if levers.shards.serving(ShardId::CONTROL).is_none() {
            return;
        }

        let on = |node: &NodeName| replicas_on(&levers.shards, &roster, node);
        match self.losses.decide(nodes.len(), roster.replicas, on, now, config) {
            Some(Verdict::Replace(node, proposal)) => self.replace(levers, node, proposal).await,
            Some(Verdict::Reject(proposal)) => _ = levers.log.record(proposal, Outcome::Rejected),
            None => {}
        }

        let replicas =
            |shard: ShardId| roster.assignment.get(shard.index()).cloned().unwrap_or_default();
        if self.moving.is_none()
            && self.settled_at.is_none_or(|at| now >= at)
            && let Some(Move { shard, to, proposal }) =
                self.balancer.decide(&nodes, replicas, now, config)
            && amend(&levers.shards, |roster| roster.pin(shard, to)).await
        {
            self.moving = Some(Moving {
                decision: levers.log.record(proposal, Outcome::Pending),
                shard,
                since: now,
            });
        }
    }

    async fn replace(&mut self, levers: &Levers, node: NodeName, proposal: Proposal) {
        if amend(&levers.shards, |roster| roster.retire(&node)).await {
            self.replacing.push((levers.log.record(proposal, Outcome::Pending), node));
        }
    }

    async fn follow_move(&mut self, levers: &Levers, roster: &Roster, now: Instant) {
        let Some(Moving { decision, shard, since }) = self.moving else { return };
        let leader = levers.shards.directory().claim(shard).filter(|claim| claim.serving);
        let has_moved = leader
            .is_some_and(|claim| roster.ideal()[shard.index()].first() == Some(&claim.leader));
        let outcome = match has_moved {
            true => Outcome::Verified,
            false if now - since < MOVE_PATIENCE => return,
            false => {
                amend(&levers.shards, |roster| roster.pin(shard, None)).await;
                Outcome::Reverted
            }
        };
        levers.log.observe(decision, figures([("leads_moved", f64::from(has_moved))]), outcome);
        (self.moving, self.settled_at) = (None, Some(now + SETTLE));
    }

    fn follow_replacements(&mut self, levers: &Levers, roster: &Roster) {
        self.replacing.retain(|(decision, node)| {
            let left = replicas_on(&levers.shards, roster, node);
            let outcome = match left {
                0 => Outcome::Verified,
                // It came back, and was admitted again.
                _ if roster.members.contains_key(node) => Outcome::Reverted,
                _ => Outcome::Pending,
            };
            levers.log.observe(*decision, figures([("replicas", left as f64)]), outcome);
            outcome == Outcome::Pending
        });
    }
}
