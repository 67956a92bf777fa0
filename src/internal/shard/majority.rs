//! Notices shards that stay without a leader, and tells the operator what to do.
//!
//! A recovery can lose data, so it is advised only for shards whose voters are really missing.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep};

use super::{Roster, Shards, directory::Claim};
use crate::{
    ids::{NodeName, ShardId},
    membership::{Liveness, View},
    transport::Lane,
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
    let mut last_led = BTreeMap::new();
    let mut last_present = BTreeMap::new();
    let mut complained = None::<Instant>;
    let mut has_advised = false;
    loop {
        sleep(INTERVAL).await;
        let view = shards.0.membership.view();
        let now = Instant::now();
        let is_unled = |&shard: &ShardId| {
            let last_led = last_led.entry(shard).or_insert(now);
            if shards.live_leader(shard, &view).is_some() {
                *last_led = now;
            }
            now - *last_led > patience
        };
        let unled: Vec<_> = charter.shards_and_control().filter(is_unled).collect();

        let roster = shards.roster();
        let roster = roster.as_deref().unwrap_or(charter);
        let absent = shards.absent(roster);
        last_present.retain(|node, _| absent.contains(node));
        // An overloaded node drops out of gossip and loses connections too, but not for long.
        let is_gone =
            |node: &NodeName| now - *last_present.entry(node.clone()).or_insert(now) > patience / 2;
        let gone: Vec<_> = absent.into_iter().filter(is_gone).collect();
        let stranded: Vec<_> =
            unled.iter().copied().filter(|&it| shards.lacks_majority(it, roster, &gone)).collect();
        let advice = (!stranded.is_empty()).then(|| advice(&stranded, &gone));

        if unled.is_empty() {
            if complained.take().is_some() {
                tracing::info!("every shard has a leader again");
            }
        } else if complained.is_none_or(|at| now - at >= COMPLAINT_INTERVAL)
            || advice.is_some() && !has_advised
        {
            match &advice {
                Some(advice) => tracing::error!("{advice}"),
                None => tracing::warn!(
                    "{} shards have no leader, although a majority of their replicas is there: \
                     those are catching up or overloaded, or have slow disks or links",
                    unled.len()
                ),
            }
            complained = Some(now);
        }
        has_advised = advice.is_some();
        *shards.0.stranded.lock() = advice;
    }
}

fn advice(stranded: &[ShardId], gone: &[NodeName]) -> String {
    let what = match stranded.iter().filter(|&&shard| shard != ShardId::CONTROL).count() {
        0 => "the list of members, which can therefore not change".into(),
        count => format!("{count} of the shards"),
    };
    let missing: Vec<_> = gone.iter().map(NodeName::as_str).collect();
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
    /// The members that neither gossip nor a connection shows alive on their data.
    pub(super) fn absent(&self, roster: &Roster) -> Vec<NodeName> {
        let mut missing = roster.missing(&self.0.membership.view());
        missing.retain(|node| {
            let link = self.0.transport.link(node, Lane::Raft);
            link.is_none_or(|link| link.peer().store != roster.members[node].store)
        });
        missing
    }

    /// Whether half or more of the shard's last known voters are `gone`, retired or wiped.
    fn lacks_majority(&self, shard: ShardId, roster: &Roster, gone: &[NodeName]) -> bool {
        let store_of = |node: &NodeName| {
            roster.members.get(node).filter(|_| !gone.contains(node)).map(|member| member.store)
        };
        let are_there: Vec<_> = match self.directory().claim(shard) {
            Some(claim) => {
                let voters = claim.replicas.iter().filter(|it| it.votes);
                voters.map(|it| store_of(&it.node) == Some(it.store)).collect()
            }
            None => roster.assigned(shard).iter().map(|node| store_of(node).is_some()).collect(),
        };
        are_there.iter().filter(|&&is_there| is_there).count() * 2 <= are_there.len()
    }

    /// A claim outlives the process that made it, so it counts only while that one gossips it.
    pub(super) fn live_leader(&self, shard: ShardId, view: &View) -> Option<NodeName> {
        let claim = self.directory().claim(shard).filter(|claim| claim.serving)?;
        let leader = view.members.get(&claim.leader).filter(|it| it.liveness == Liveness::Live)?;
        leader.values.contains_key(&Claim::gossip_key(shard)).then(|| claim.leader.clone())
    }
}
