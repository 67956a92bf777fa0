//! Counts the shards that lack a leader or a replica, by what their leaders last claimed.

use serde::{Deserialize, Serialize};

use super::{
    Shards,
    directory::{Claim, ClaimedReplica, live_member},
};
use crate::{collections::VecSet, ids::ShardId, membership::View};

/// All is zero until there is a cluster.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ShardCounts {
    pub(crate) total: usize,
    pub(crate) leaderless: usize,
    /// Served, but with too few voters, or with one that is missing or behind.
    pub(crate) under_replicated: usize,
    /// Served, but not yet on the nodes that they are assigned to.
    pub(crate) moving: usize,
    pub(crate) roster_has_leader: bool,
    #[serde(default)]
    pub(crate) roster_is_under_replicated: bool,
}

/// A learner that is missing counts too. It may be a former voter, and until it is removed, some
/// replicas may not know that they can do without its vote.
fn is_under_replicated(claim: &Claim, voters_wanted: usize, view: &View) -> bool {
    #[cfg(test)]
    if crate::env::sabotage::is_off(crate::env::sabotage::Guard::Health) {
        return false;
    }
    let is_there = |replica: &ClaimedReplica| {
        live_member(view, &replica.node).is_some_and(|it| it.store == replica.store)
    };
    claim.voters().count() < voters_wanted
        || claim.replicas.iter().any(|it| !is_there(it) || it.votes && !it.keeps_up)
}

impl Shards {
    pub(crate) fn counts(&self) -> ShardCounts {
        let Some(roster) = self.roster() else { return ShardCounts::default() };
        let view = self.0.membership.view();
        let served = |shard| self.directory().live_claim(shard, &view);
        let control = served(ShardId::CONTROL);
        let mut counts = ShardCounts {
            total: roster.assignment.len(),
            roster_has_leader: control.is_some(),
            roster_is_under_replicated: control.is_some_and(|it| {
                is_under_replicated(&it, roster.voters_wanted(ShardId::CONTROL), &view)
            }),
            ..ShardCounts::default()
        };
        for shard in roster.shards() {
            let Some(claim) = served(shard) else {
                counts.leaderless += 1;
                continue;
            };
            let wanted = roster.voters_wanted(shard);
            counts.under_replicated += usize::from(is_under_replicated(&claim, wanted, &view));
            let voters: VecSet<_> = claim.voters().collect();
            counts.moving += usize::from(voters != VecSet::from_iter(roster.assigned(shard)));
        }
        counts
    }
}
