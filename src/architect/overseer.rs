//! The architect's part in the whole cluster: it takes the snapshot for the cluster's rules, and
//! carries out their changes through the roster and the provisioner.

use std::{collections::VecDeque, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::Instant;

use super::{
    Config, Means,
    cluster::{
        Amendment, Shard, Snapshot,
        leads::{Leads, Move},
        losses::Losses,
        nodes::{self, Nodes},
        readers::Readers,
        region::Region,
        summary::Summary,
        wedged::Wedged,
    },
    errand::Errand,
    governor::{Governed, Governor},
};
use crate::{
    ids::{NodeName, ShardId},
    membership::Liveness,
    shard::{Roster, Shards},
};

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Overseer {
    losses: Governed<Losses>,
    wedged: Governed<Wedged>,
    region: Governed<Region>,
    leads: Governed<Leads>,
    readers: Governed<Readers>,
    nodes: Governed<Nodes>,
    /// When those of the last minute began.
    moves: VecDeque<Instant>,
    errand: Errand,
}

impl Overseer {
    pub(super) async fn step(&mut self, means: &Means, (governor, now): (&mut Governor, Instant)) {
        let Some(roster) = means.shards.roster() else { return };
        self.moves.retain(|began| now - *began < MINUTE);
        let snapshot = self.snapshot(means, &roster, &governor.config);
        let leads = means.shards.serving(ShardId::CONTROL).is_some();
        let amend = async |amendment: &Amendment| amend(&means.shards, amendment).await;
        self.losses.step(&snapshot, (governor, now), leads, &amend).await;
        self.wedged.step(&snapshot, (governor, now), leads, &amend).await;
        self.region.step(&snapshot, (governor, now), leads, &amend).await;

        let mut counted = async |amendment: &Amendment| {
            self.moves.push_back(now);
            amend(amendment).await
        };
        self.leads
            .step(&snapshot, (governor, now), leads, async |it: &Move| counted(&it.amendment).await)
            .await;
        self.readers.step(&snapshot, (governor, now), leads, &mut counted).await;

        let limit = governor.config.provision_timeout;
        let provision =
            async |change: &nodes::Change| self.errand.begin(change, means, limit).await;
        self.nodes.step(&snapshot, (governor, now), leads, provision).await;
        self.see_errand_through(means, &snapshot, (governor, now)).await;
        means.desired_nodes.store(self.nodes.rule.desired(&snapshot, &governor.config), Relaxed);
    }

    /// The control shard's leader ends its own errand when that is over, and takes over any other.
    async fn see_errand_through(
        &mut self,
        means: &Means,
        snapshot: &Snapshot,
        (governor, now): (&mut Governor, Instant),
    ) {
        self.errand.note_leader(means);
        let Some(roster) = means.shards.roster() else { return };
        let Some((node, members)) = roster.ordered() else { return };
        let is_busy = self.nodes.has_trials() || self.errand.is_running();
        if is_busy || means.shards.serving(ShardId::CONTROL).is_none() {
            return;
        }
        let is_draining = members.is_none() && roster.draining.contains_key(node);
        if self.errand.is_own(node) && !is_draining {
            // If this fails, the next turn tries again.
            _ = amend(&means.shards, &Amendment::EndErrand(node.clone())).await;
            return;
        }
        let (proposal, change) = Nodes::inherit(node, members, snapshot);
        let limit = governor.config.provision_timeout;
        if self.errand.carry_out(node, &change, means, limit).await.is_ok() {
            self.nodes.adopt((proposal, change), (governor, now));
        }
    }

    fn snapshot(&self, means: &Means, roster: &Roster, config: &Config) -> Snapshot {
        let view = means.membership.view();
        let alive =
            |node: &NodeName| view.members.get(node).filter(|it| it.liveness == Liveness::Live);
        let summary = |node: &NodeName| {
            let staying =
                alive(node).filter(|it| !it.leaving && !roster.draining.contains_key(node));
            Some((node.clone(), Summary::of_member(staying?)?))
        };
        let shard = |id: ShardId| {
            let claim = means.shards.directory().claim(id)?;
            Some(Shard {
                leader: claim.serving.then(|| claim.leader.clone()),
                voters: claim.voters().cloned().collect(),
            })
        };
        Snapshot {
            nodes: roster.members.keys().filter_map(summary).collect(),
            gone: roster.members.keys().filter(|node| alive(node).is_none()).cloned().collect(),
            members: roster.members.keys().cloned().collect(),
            sites: roster.sites(),
            replicas: roster.replicas,
            shards: roster.shards().map(|id| shard(id).unwrap_or_default()).collect(),
            pins: roster.pins.clone(),
            lead_region: roster.lead_region.clone(),
            shunned: roster.shunned.clone(),
            readers: roster.readers.clone(),
            moves: self.moves.len(),
            nodes_min: config
                .nodes_min
                .max(means.nodes_min)
                .max(roster.replicas.min(roster.members.len())),
            removable: means.provisioner.as_ref().map(|it| {
                roster.members.keys().filter(|node| it.may_remove(node)).cloned().collect()
            }),
            has_errand: roster.ordered().is_some(),
            removing: roster.ordered().filter(|(_, to)| to.is_none()).map(|(node, _)| node.clone()),
            ordered: self.errand.node().cloned(),
            provision_error: self.errand.error(),
        }
    }
}

/// An unreadable roster stops the node by way of the shards' own reads.
async fn amend(shards: &Shards, amendment: &Amendment) -> Result<(), String> {
    let mut was_so = false;
    let amended = shards.amend(|roster| {
        let before = roster.clone();
        match amendment.clone() {
            Amendment::Pin(shard, node) => roster.pin(shard, node),
            Amendment::Region(region) => roster.lead_region = region,
            Amendment::Shun(node, true) => _ = roster.shunned.insert(node),
            Amendment::Shun(node, false) => _ = roster.shunned.remove(&node),
            Amendment::Reader(shard, node, true) => _ = roster.readers.insert((shard, node)),
            Amendment::Reader(shard, node, false) => _ = roster.readers.remove(&(shard, node)),
            Amendment::Retire(node) => roster.retire(&node),
            Amendment::EndErrand(node) => roster.end_errand(&node),
        }
        was_so = *roster == before;
    });
    match amended.await.unwrap_or(false) || was_so {
        true => Ok(()),
        false => Err("the control shard did not confirm the change".into()),
    }
}
