//! Whenever the cluster says `healthy`, or every node says ready, the next node may be taken away.
//!
//! What is true comes from the replicas themselves and from the world, never from a claim.

use super::CheckResult;
use crate::{
    collections::VecMap,
    ids::ShardId,
    shard::ReplicaFacts,
    sim::history::{SafetyLog, SafetySample},
};

/// A node learns what its peers' replicas hold only with each probe, so a weakness counts against
/// it only if so many samples in a row have found it.
const SAMPLES_IN_A_ROW: usize = 3;

/// The first shard that the loss of one more node would stop, if only the replicas for which
/// `counts` holds are of use. With one or two voters, no cluster can do more than have them all.
pub(crate) fn first_weak_shard(
    shards: impl Iterator<Item = ShardId>,
    replicas: &[(usize, &ReplicaFacts)],
    voters_wanted: &dyn Fn(ShardId) -> usize,
    counts: &dyn Fn(usize, &ReplicaFacts) -> bool,
) -> Option<String> {
    let mut by_shard = VecMap::<_, Vec<_>>::new();
    for &(node, replica) in replicas {
        by_shard.entry(replica.shard).or_default().push((node, replica));
    }
    for shard in shards {
        let replicas = by_shard.remove(&shard).unwrap_or_default();
        let Some((_, newest)) = replicas.iter().max_by_key(|(_, it)| it.applied) else {
            return Some(format!("shard {shard} has no replica"));
        };
        let useful = replicas.iter().filter(|(node, holding)| counts(*node, holding));
        let useful: Vec<_> = useful.map(|(_, holding)| holding.id).collect();
        if newest.voters.len() < voters_wanted(shard) {
            return Some(format!("shard {shard} has only {} voters", newest.voters.len()));
        }
        for voters in [&newest.voters, &newest.outgoing] {
            let all = voters.len();
            let left = voters.iter().filter(|voter| useful.contains(voter)).count();
            if left < (all / 2 + 2).min(all) {
                return Some(format!("shard {shard} can count on {left} of its {all} voters"));
            }
        }
    }
    None
}

pub(super) fn healthy_is_safe(safety: &SafetyLog) -> CheckResult {
    for &(asked, answered) in &safety.healthy {
        let first = safety.samples.partition_point(|sample| sample.at <= asked);
        let last = safety.samples.partition_point(|sample| sample.at < answered);
        let around = safety.samples.get(first.saturating_sub(SAMPLES_IN_A_ROW - 1)..last + 1);
        if let Some(why) =
            around.and_then(|samples| in_all(samples, |sample| sample.unsound.as_ref()))
        {
            return Err(format!("the cluster said healthy at {asked:.1?}, when {why}"));
        }
    }
    Ok(format!("any node could have stopped, each of the {} times", safety.healthy.len()))
}

pub(super) fn ready_is_safe(safety: &SafetyLog) -> CheckResult {
    if let Some((at, why)) = safety.ready_too_soon.first() {
        return Err(format!("at {at:.1?}, {why}"));
    }
    for samples in safety.samples.windows(SAMPLES_IN_A_ROW) {
        if let Some(why) =
            in_all(samples, |sample| sample.missing.as_ref().filter(|_| sample.all_ready))
        {
            return Err(format!("every node said ready at {:.1?}, when {why}", samples[0].at));
        }
    }
    let ready = safety.samples.iter().filter(|sample| sample.all_ready).count();
    let ready = SafetySample::INTERVAL * ready as u32;
    Ok(format!("any node could have stopped, in all the {ready:?} that every node said ready"))
}

/// The fault of the last sample, if every one has a fault.
fn in_all(
    samples: &[SafetySample],
    fault: impl Fn(&SafetySample) -> Option<&String>,
) -> Option<&String> {
    samples.iter().map(fault).reduce(Option::and)?
}
