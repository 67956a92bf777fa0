//! Whenever the cluster says `healthy`, or every node says ready, the next node may be taken away.
//!
//! What is true comes from the replicas themselves and from the world, never from a claim.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::Verdict;
use crate::{
    ids::{ReplicaId, ShardId},
    shard::Holding,
    sim::history::{Look, Safety},
};

/// Replicas tell what they hold once a probe, so a fault counts only if so many looks in a row
/// have found it.
const LOOKS_IN_A_ROW: usize = 3;

/// The first shard that the loss of one more node would stop, if only the replicas for which
/// `counts` holds are of use. With one or two voters, no cluster can do more than have them all.
pub(crate) fn weakness(
    shards: impl Iterator<Item = ShardId>,
    replicas: &[(usize, &Holding)],
    voters_wanted: impl Fn(ShardId) -> usize,
    counts: impl Fn(usize, &Holding) -> bool,
) -> Option<String> {
    let mut by_shard = BTreeMap::<_, Vec<_>>::new();
    replicas.iter().for_each(|it| by_shard.entry(it.1.shard).or_default().push(*it));
    for shard in shards {
        let replicas = by_shard.remove(&shard).unwrap_or_default();
        let Some((_, newest)) = replicas.iter().max_by_key(|(_, it)| it.applied) else {
            return Some(format!("shard {shard} has no replica"));
        };
        let useful = replicas.iter().filter(|(node, holding)| counts(*node, holding));
        let useful: BTreeSet<ReplicaId> = useful.map(|(_, holding)| holding.id).collect();
        if newest.voters.len() < voters_wanted(shard) {
            return Some(format!("shard {shard} has only {} voters", newest.voters.len()));
        }
        for voters in [&newest.voters, &newest.outgoing] {
            let all = voters.len();
            let left = voters.intersection(&useful).count();
            if left < (all / 2 + 2).min(all) {
                return Some(format!("shard {shard} can count on {left} of its {all} voters"));
            }
        }
    }
    None
}

pub(super) fn healthy_is_safe(safety: &Safety) -> Verdict {
    for &(asked, answered) in &safety.healthy {
        let first = safety.looks.partition_point(|look| look.at <= asked);
        let last = safety.looks.partition_point(|look| look.at < answered);
        let around = safety.looks.get(first.saturating_sub(LOOKS_IN_A_ROW - 1)..last + 1);
        if let Some(why) = around.and_then(|looks| in_all(looks, |look| look.unsound.as_ref())) {
            return Err(format!("the cluster said healthy at {asked:.1?}, when {why}"));
        }
    }
    Ok(format!("any node could have stopped, each of the {} times", safety.healthy.len()))
}

pub(super) fn ready_is_safe(safety: &Safety) -> Verdict {
    if let Some((at, why)) = safety.ready_too_soon.first() {
        return Err(format!("at {at:.1?}, {why}"));
    }
    for looks in safety.looks.windows(LOOKS_IN_A_ROW) {
        if let Some(why) = in_all(looks, |look| look.missing.as_ref().filter(|_| look.all_ready)) {
            return Err(format!("every node said ready at {:.1?}, when {why}", looks[0].at));
        }
    }
    let ready = safety.looks.iter().filter(|look| look.all_ready).count();
    let ready = Duration::from_millis(ready as u64 * Look::EVERY.as_millis() as u64);
    Ok(format!("any node could have stopped, in all the {ready:?} that every node said ready"))
}

fn in_all(looks: &[Look], fault: impl Fn(&Look) -> Option<&String>) -> Option<&String> {
    looks.iter().map(fault).reduce(Option::and)?
}
