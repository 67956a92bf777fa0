//! Which pool gets a call: pure functions of what is known of them.

use std::sync::Arc;

use super::{Distance, Health, Policy};
use crate::ids::NodeName;

/// One node's pool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct PoolId {
    pub(super) node: NodeName,
    pub(super) pool: Arc<str>,
}

#[derive(Debug, Clone)]
pub(super) struct Candidate {
    pub(super) pool_id: PoolId,
    /// The pool's place in the route.
    pub(super) preference: usize,
    pub(super) distance: Distance,
    pub(super) is_own: bool,
    pub(super) health: Health,
    pub(super) may_be_slow: bool,
    pub(super) epoch: HealthEpoch,
    pub(super) workers: usize,
    pub(super) jobs: usize,
}

/// Stays the same for as long as a pool's health and the link to its node do. A sticky key
/// is looked up again when it changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct HealthEpoch {
    pub(super) of_link: u64,
    pub(super) of_pool: u64,
}

/// Those that may get traffic. A node that is leaving still serves its own last calls, if no other
/// can.
pub(super) fn eligible(all: &[Candidate]) -> Vec<&Candidate> {
    let fitness = |it: &Candidate| match it.health {
        Health::Healthy => Some(3),
        Health::Failing => Some(2),
        Health::Wedged if it.may_be_slow => Some(1),
        Health::Leaving if it.is_own => Some(0),
        _ => None,
    };
    let Some(best) = all.iter().filter_map(fitness).max() else { return Vec::new() };
    all.iter().filter(|it| fitness(it) == Some(best)).collect()
}

/// Those of the most preferred pool, and of them the nearest if `prefers_near`.
pub(super) fn best(mut candidates: Vec<&Candidate>, prefers_near: bool) -> Vec<&Candidate> {
    let rank = |it: &Candidate| (it.preference, prefers_near.then_some(it.distance));
    let best = candidates.iter().map(|it| rank(it)).min();
    candidates.retain(|it| Some(rank(it)) == best);
    candidates
}

/// `turn` counts the choices so far, and breaks ties.
pub(super) fn pick<'a>(
    among: &[&'a Candidate],
    policy: Policy,
    turn: usize,
) -> Option<&'a Candidate> {
    let (before, after) = among.split_at(turn.checked_rem(among.len())?);
    let mut in_turn = after.iter().chain(before).copied();
    // With this call, so that of two idle pools the larger is preferred.
    let load = |it: &Candidate| (it.jobs as f64 + 1.0) / it.workers.max(1) as f64;
    match policy {
        Policy::RoundRobin => in_turn.next(),
        Policy::LeastLoad => in_turn.min_by(|one, other| load(one).total_cmp(&load(other))),
    }
}
