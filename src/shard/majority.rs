//! Notices shards that stay without a leader, and tells the operator what to do.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep};

use super::{Roster, Shards, directory::Claim};
use crate::{
    ids::{NodeName, ShardId},
    membership::{Liveness, View},
};

/// About as often as gossip can bring news.
const INTERVAL: Duration = Duration::from_millis(200);

/// A failover takes little more than one lease.
const LEASES_WITHOUT_LEADER: u32 = 5;

const COMPLAINT_INTERVAL: Duration = Duration::from_secs(30);

pub(super) const WAY_BACK: &str = "start the missing nodes on their data folders; if that data is \
    gone for good, run `greenroom recover` on what is left, or `greenroom restore` on a backup";

pub(super) async fn watch(shards: &Shards, charter: &Roster) -> Infallible {
    let patience = charter.lease * LEASES_WITHOUT_LEADER + shards.0.config.hand_over_timeout;
    let (mut last_led, mut complained) = (BTreeMap::new(), None::<Instant>);
    loop {
        sleep(INTERVAL).await;
        let (view, now) = (shards.0.membership.view(), Instant::now());
        let is_stranded = |&shard: &ShardId| {
            let last_led = last_led.entry(shard).or_insert(now);
            if shards.live_leader(shard, &view).is_some() {
                *last_led = now;
            }
            now - *last_led > patience
        };
        let stranded: Vec<_> = charter.shards_and_control().filter(is_stranded).collect();
        let advice = (!stranded.is_empty()).then(|| advice(shards, &stranded));
        match &advice {
            Some(advice) if complained.is_none_or(|at| now - at >= COMPLAINT_INTERVAL) => {
                tracing::error!("{advice}");
                complained = Some(now);
            }
            None if complained.take().is_some() => tracing::info!("every shard has a leader again"),
            _ => {}
        }
        // A node whose own shards all work should keep its traffic.
        let is_affected = stranded.iter().any(|&shard| has_part_in(shards, shard));
        *shards.0.stranded.lock() = advice.filter(|_| is_affected);
    }
}

fn has_part_in(shards: &Shards, shard: ShardId) -> bool {
    let me = &shards.0.transport.identity().name;
    let Some(roster) = shards.roster() else { return true };
    shard != ShardId::CONTROL
        && match shards.directory().claim(shard) {
            Some(claim) => claim.voters().any(|voter| voter == me),
            None => roster.assignment[shard.index()].contains(me),
        }
}

fn advice(shards: &Shards, stranded: &[ShardId]) -> String {
    let what = match stranded.iter().filter(|&&shard| shard != ShardId::CONTROL).count() {
        0 => "the list of members, which can therefore not change".into(),
        count => format!("{count} of the shards"),
    };
    let missing = shards.roster().map(|roster| roster.missing(&shards.0.membership.view()));
    let missing: Vec<_> = missing.iter().flatten().map(NodeName::as_str).collect();
    let who = match missing.is_empty() {
        true => String::new(),
        false => format!(" (missing or without their data: {})", missing.join(", ")),
    };
    format!("no majority of replicas answers for {what}{who}; {WAY_BACK}")
}

impl Roster {
    /// The members that gossip does not show alive on their data.
    pub(super) fn missing(&self, view: &View) -> Vec<NodeName> {
        let missing = self.members.iter().filter(|(name, member)| {
            let seen = view.members.get(*name);
            !seen.is_some_and(|it| it.liveness == Liveness::Live && it.store == member.store)
        });
        missing.map(|(name, _)| name.clone()).collect()
    }
}

impl Shards {
    /// A claim outlives the process that made it, so it counts only while that one gossips it.
    fn live_leader(&self, shard: ShardId, view: &View) -> Option<NodeName> {
        let claim = self.directory().claim(shard).filter(|claim| claim.serving)?;
        let leader = view.members.get(&claim.leader).filter(|it| it.liveness == Liveness::Live)?;
        leader.values.contains_key(&Claim::gossip_key(shard)).then(|| claim.leader.clone())
    }
}
