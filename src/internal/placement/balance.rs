//! Evens out what the ring's luck leaves uneven.
//!
//! Neither step insists on a cap, because zones of unequal size force unequal loads. Each hands
//! load to an emptier node for as long as one can take it, which lowers the sum of squared loads
//! and so ends.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, VecDeque},
};

use super::spread::{NodeIndex, Topology};
use crate::collections::sort_by_key;

/// A node may hold one replica in ten more than another. Closer than that costs moves at each join.
const REPLICA_SLACK_DIVISOR: usize = 10;

/// Moves replicas to emptier nodes, never at the cost of spread, and leaves each shard's nodes in
/// the order of its walk.
pub(super) fn replicas(
    placed: &mut [Vec<NodeIndex>],
    walks: &[Vec<NodeIndex>],
    topology: &Topology,
) {
    let nodes = topology.nodes();
    let mut held = vec![BTreeSet::new(); nodes];
    for (shard, replicas) in placed.iter().enumerate() {
        for &node in replicas {
            held[node].insert(shard);
        }
    }

    // A node with nothing to give is passed over for the rest of a round. The nodes of a small zone
    // are always the fullest, and searching them again at every move would take most of the time.
    let mut moved = true;
    while std::mem::take(&mut moved) {
        let mut givers: BTreeSet<NodeIndex> = (0..nodes).collect();
        while let Some(&from) = givers.iter().min_by_key(|&&node| Reverse(held[node].len())) {
            let is_emptier = |&to: &NodeIndex| {
                let load = held[to].len();
                held[from].len() > load + (load / REPLICA_SLACK_DIVISOR).max(1)
            };
            // Always the lowest shard that can go: a choice that rests on loads changes with every
            // join, and doubles the moves in a large cluster.
            let next = held[from].iter().find_map(|&shard: &usize| {
                let slot = placed[shard].iter().position(|&node| node == from)?;
                let mut takers = walks[shard].iter().copied().filter(is_emptier);
                let to = takers.find(|&to| topology.may_replace(&placed[shard], slot, to))?;
                Some((shard, slot, to))
            });
            if let Some((shard, slot, to)) = next {
                placed[shard][slot] = to;
                held[from].remove(&shard);
                held[to].insert(shard);
                moved = true;
            } else {
                givers.remove(&from);
            }
        }
    }
    for (replicas, walk) in placed.iter_mut().zip(walks) {
        sort_by_key(replicas, |node| walk.iter().position(|other| other == node));
    }
}

/// Reorders each shard's nodes so that all lead about equally, and so that when one dies, its
/// leads fall evenly on the others.
pub(super) fn leads(placed: &mut [Vec<NodeIndex>], nodes: usize) {
    // A tenth either side of the share, rounded outwards. One less is fair too: with few shards a
    // node, finding a lead for every last node would reshuffle a third of them at each join.
    let tenths = |tenths: usize| placed.len() * tenths;
    let fair = (tenths(9) / (nodes * 10)).saturating_sub(1)..=tenths(11).div_ceil(nodes * 10);
    let mut lists: Vec<_> = placed.iter_mut().map(Vec::as_mut_slice).collect();
    even_out_firsts(&mut lists, nodes, |from, to| !fair.contains(&from) || !fair.contains(&to));

    let mut successors: Vec<_> = (0..nodes).map(|_| Vec::new()).collect();
    for replicas in placed {
        if let [leader, rest @ ..] = &mut replicas[..]
            && !rest.is_empty()
        {
            successors[*leader].push(rest);
        }
    }
    for lists in &mut successors {
        even_out_firsts(lists, nodes, |_, _| true);
    }
}

/// Reorders the lists so that nodes come first more evenly, for as long as that is possible between
/// two nodes whose counts are `worth_it`.
fn even_out_firsts(
    lists: &mut [&mut [NodeIndex]],
    nodes: usize,
    worth_it: impl Fn(usize, usize) -> bool,
) {
    loop {
        let mut first_in = vec![Vec::new(); nodes];
        for (index, list) in lists.iter().enumerate() {
            first_in[list[0]].push(index);
        }
        let loads: Vec<_> = first_in.iter().map(Vec::len).collect();
        let mut fullest_first: Vec<_> = (0..nodes).collect();
        sort_by_key(&mut fullest_first, |&node| Reverse(loads[node]));
        let mut givers = fullest_first.into_iter().take_while(|&node| loads[node] > 1);
        let next = givers.find_map(|from| {
            let wants =
                |to: NodeIndex| loads[to] + 1 < loads[from] && worth_it(loads[from], loads[to]);
            chain(from, wants, lists, &first_in)
        });
        let Some(chain) = next else { return };
        for (index, slot) in chain {
            lists[index][..=slot].rotate_right(1);
        }
    }
}

/// The shortest chain of hand-overs, each a list and the slot that becomes its first, that takes
/// one place from `from` and gives one to a node that `wants` it.
fn chain(
    from: NodeIndex,
    wants: impl Fn(NodeIndex) -> bool,
    lists: &[&mut [NodeIndex]],
    first_in: &[Vec<usize>],
) -> Option<Vec<(usize, usize)>> {
    let mut reached_by = vec![None; first_in.len()];
    let mut frontier = VecDeque::from([from]);
    while let Some(giver) = frontier.pop_front() {
        for &index in &first_in[giver] {
            for (slot, &taker) in lists[index].iter().enumerate() {
                if taker == from || reached_by[taker].is_some() {
                    continue;
                }
                reached_by[taker] = Some((index, slot));
                if wants(taker) {
                    let earlier = |&(index, _): &(usize, usize)| reached_by[lists[index][0]];
                    return Some(std::iter::successors(reached_by[taker], earlier).collect());
                }
                frontier.push_back(taker);
            }
        }
    }
    None
}
