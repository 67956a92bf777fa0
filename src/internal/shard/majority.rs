//! Notices shards that stay without a leader, and tells the operator what to do.
//!
//! A recovery can lose data, so it is advised only for shards whose voters are really missing.

use std::{convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep};

use super::{Roster, Shards, directory::live_member};
use crate::{
    collections::VecMap,
    ids::{NodeName, ShardId},
    membership::View,
    transport::Lane,
};

/// About as often as gossip can bring news.
const INTERVAL: Duration = Duration::from_millis(200);

/// A failover takes little more than one lease.
const LEASES_WITHOUT_LEADER: u32 = 5;

const COMPLAINT_INTERVAL: Duration = Duration::from_secs(30);

pub(super) const RECOVERY_ADVICE: &str = "start the missing nodes on their data folders; if that data is \
    gone for good, run `greenroom recover` on what is left, or `greenroom restore` on a backup";

pub(super) async fn watch(shards: &Shards, first_roster: &Roster) -> Infallible {
    let grace = first_roster.lease * LEASES_WITHOUT_LEADER + shards.0.config.hand_over_timeout;
    let mut last_led = VecMap::new();
    let mut last_present = VecMap::new();
    let mut complained = None::<Instant>;
    let mut has_advised = false;
    loop {
        sleep(INTERVAL).await;
        let view = shards.0.membership.view();
        let now = Instant::now();
        let is_leaderless = |&shard: &ShardId| {
            let last_led = last_led.entry(shard).or_insert(now);
            if shards.directory().live_claim(shard, &view).is_some() {
                *last_led = now;
            }
            now - *last_led > grace
        };
        let leaderless: Vec<_> = first_roster.shards_and_control().filter(is_leaderless).collect();

        let roster = shards.roster();
        let roster = roster.as_deref().unwrap_or(first_roster);
        let absent = shards.absent(roster);
        last_present.retain(|node, _| absent.contains(node));
        // An overloaded node drops out of gossip and loses connections too, but not for long.
        let is_gone =
            |node: &NodeName| now - *last_present.entry(node.clone()).or_insert(now) > grace / 2;
        let gone: Vec<_> = absent.into_iter().filter(is_gone).collect();
        let without_majority: Vec<_> = leaderless
            .iter()
            .copied()
            .filter(|&it| shards.lacks_majority(it, roster, &gone))
            .collect();
        let advice = (!without_majority.is_empty()).then(|| advice(&without_majority, &gone));

        if leaderless.is_empty() {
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
                    leaderless.len()
                ),
            }
            complained = Some(now);
        }
        has_advised = advice.is_some();
        *shards.0.lost_majority_advice.lock() = advice;
    }
}

fn advice(without_majority: &[ShardId], gone: &[NodeName]) -> String {
    let what = match without_majority.iter().filter(|&&shard| shard != ShardId::CONTROL).count() {
        0 => "the list of members, which can therefore not change".into(),
        count => format!("{count} of the shards"),
    };
    let missing: Vec<_> = gone.iter().map(NodeName::as_str).collect();
    let who = match missing.is_empty() {
        true => String::new(),
        false => format!(" (missing or without their data: {})", missing.join(", ")),
    };
    format!("no majority of replicas answers for {what}{who}; {RECOVERY_ADVICE}")
}

impl Roster {
    /// The members that gossip does not show alive on their data.
    pub(super) fn missing(&self, view: &View) -> Vec<NodeName> {
        let missing = self.members.iter().filter(|(name, member)| {
            live_member(view, name).is_none_or(|seen| seen.store != member.store)
        });
        missing.map(|(name, _)| name.clone()).collect()
    }
}

impl Shards {
    /// The members that neither gossip nor a connection shows alive on their data.
    pub(super) fn absent(&self, roster: &Roster) -> Vec<NodeName> {
        let mut missing = roster.missing(&self.0.membership.view());
        missing.retain(|node| {
            let link = self.0.transport.link(node, Lane::Probes);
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
}
