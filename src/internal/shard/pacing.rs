//! Advances the roster's assignment towards the ideal, a few moves at a time. Pure.

use crate::{
    collections::{VecSet, sort_by_key},
    ids::NodeName,
};

/// Shards whose replicas change at once. Each costs a snapshot and a copy of its cache.
const MOVES_MAX: usize = 8;

/// `voters` gives a shard's present voters, if it has a leader.
pub(super) fn advance(
    assignment: &mut [Vec<NodeName>],
    ideal: &[Vec<NodeName>],
    voters: impl Fn(usize) -> Option<VecSet<NodeName>>,
    is_live: impl Fn(&NodeName) -> bool,
) {
    let set = |nodes: &[NodeName]| nodes.iter().cloned().collect::<VecSet<_>>();
    let mut moving = 0;
    let mut candidates = Vec::new();
    for (shard, assigned) in assignment.iter_mut().enumerate() {
        let Some(present) = voters(shard) else { continue };
        let can_reach = |nodes: &[NodeName]| set(nodes).difference(&present).all(&is_live);
        if !can_reach(assigned) {
            // The move's target has died: undo it, keeping the order of preference.
            assigned.retain(|node| present.contains(node));
            assigned.extend(present.difference(&set(assigned)).cloned());
        }
        let is_moving = set(assigned) != present;
        moving += usize::from(is_moving);
        if *assigned == ideal[shard] || !can_reach(&ideal[shard]) {
            continue;
        }
        if is_moving || set(&ideal[shard]) == present {
            // It counts against `MOVES_MAX` already, or only its leader changes.
            assigned.clone_from(&ideal[shard]);
        } else {
            candidates.push((present.iter().filter(|node| is_live(node)).count(), shard));
        }
    }
    // Those with the fewest live replicas go first.
    sort_by_key(&mut candidates, |&candidate| candidate);
    for (_, shard) in candidates.into_iter().take(MOVES_MAX.saturating_sub(moving)) {
        assignment[shard].clone_from(&ideal[shard]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes<T: FromIterator<NodeName>>(names: &str) -> T {
        names.chars().map(|name| name.to_string().parse().unwrap()).collect()
    }

    fn advanced(assigned: &[&str], ideal: &str, present: &[&str], live: &str) -> Vec<String> {
        let mut assignment: Vec<Vec<_>> = assigned.iter().map(|names| nodes(names)).collect();
        let ideal = vec![nodes(ideal); assigned.len()];
        let is_live = |node: &NodeName| live.contains(node.as_str());
        advance(&mut assignment, &ideal, |shard| Some(nodes(present[shard])), is_live);
        assignment.iter().map(|nodes| nodes.iter().map(NodeName::as_str).collect()).collect()
    }

    #[test]
    fn only_a_few_shards_move_at_once() {
        let mut assigned = ["abc"; 20];
        assigned[..3].fill("abd");
        let after = advanced(&assigned, "abd", &["abc"; 20], "abcd");
        assert_eq!(after.iter().filter(|nodes| *nodes == "abd").count(), MOVES_MAX);
    }

    #[test]
    fn a_change_of_leader_needs_no_budget() {
        assert_eq!(advanced(&["abc"; 20], "cab", &["abc"; 20], "abc"), ["cab"; 20]);
    }

    #[test]
    fn shards_that_lost_a_replica_go_first() {
        let mut present = ["abc"; 20];
        present[19] = "abx";
        assert_eq!(advanced(&present, "abd", &present, "abcd")[19], "abd");
    }

    #[test]
    fn a_move_to_a_dead_node_is_undone_and_not_begun() {
        assert_eq!(advanced(&["dba", "abc"], "dba", &["abc"; 2], "abc"), ["bac", "abc"]);
    }
}
