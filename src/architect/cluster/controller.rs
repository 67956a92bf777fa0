//! Samples the cluster for its rules, and applies their changes through the roster and the
//! provisioner.

use std::{collections::VecDeque, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::Instant;

use super::{
    leads::{LeadMove, LeadsRule},
    lost_nodes::LostNodesRule,
    node_count::{NodeChange, NodeCountRule},
    provisioning::Provisioning,
    read_replicas::ReadReplicasRule,
    region::RegionRule,
    roster_change::RosterChange,
    sample::{ClusterSample, ShardSample},
    wedged_nodes::WedgedNodesRule,
};
use crate::{
    architect::{
        ArchitectContext, Config, gate::DecisionGate, node_load::NodeLoad, rule::RuleRunner,
    },
    ids::{NodeName, ShardId},
    membership::Liveness,
    shard::Roster,
};

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct ClusterController {
    lost_nodes: RuleRunner<LostNodesRule>,
    wedged_nodes: RuleRunner<WedgedNodesRule>,
    region: RuleRunner<RegionRule>,
    leads: RuleRunner<LeadsRule>,
    read_replicas: RuleRunner<ReadReplicasRule>,
    node_count: RuleRunner<NodeCountRule>,
    /// When each move of a lead or a read replica in the last minute began.
    moves: VecDeque<Instant>,
    provisioning: Provisioning,
}

impl ClusterController {
    pub(crate) async fn step(&mut self, context: &ArchitectContext, gate: &mut DecisionGate) {
        let shards = &context.layers.shards;
        let Some(roster) = shards.roster() else { return };
        let now = gate.now;
        self.moves.retain(|began| now - *began < MINUTE);
        let cluster = self.sample(context, &roster, &gate.config);
        let may_decide = shards.serving(ShardId::CONTROL).is_some();
        let commit = async |change: &RosterChange| change.commit(shards).await;
        self.lost_nodes.step(&cluster, gate, may_decide, &commit).await;
        self.wedged_nodes.step(&cluster, gate, may_decide, &commit).await;
        self.region.step(&cluster, gate, may_decide, &commit).await;

        let mut commit_move = async |change: &RosterChange| {
            self.moves.push_back(now);
            commit(change).await
        };
        let move_lead = async |it: &LeadMove| commit_move(&it.change).await;
        self.leads.step(&cluster, gate, may_decide, move_lead).await;
        self.read_replicas.step(&cluster, gate, may_decide, commit_move).await;

        let limit = gate.config.provision_timeout;
        let provision = async |it: &NodeChange| self.provisioning.begin(it, context, limit).await;
        self.node_count.step(&cluster, gate, may_decide, provision).await;
        self.finish_provisioning(context, &cluster, gate).await;
        context.desired_nodes.store(self.node_count.rule.desired(&cluster, &gate.config), Relaxed);
    }

    /// The roster names the node that is being added or removed. The control shard's leader clears
    /// that when its own work on it is over, and takes over the work of any other architect.
    async fn finish_provisioning(
        &mut self,
        context: &ArchitectContext,
        cluster: &ClusterSample,
        gate: &DecisionGate,
    ) {
        self.provisioning.observe_leader(context);
        let shards = &context.layers.shards;
        let Some(roster) = shards.roster() else { return };
        let Some((ordered, members)) = roster.provisioning() else { return };
        let is_busy = self.node_count.has_trials() || self.provisioning.is_running();
        if is_busy || shards.serving(ShardId::CONTROL).is_none() {
            return;
        }
        let is_draining = members.is_none() && roster.draining.contains_key(ordered);
        if self.provisioning.is_own(ordered) && !is_draining {
            // If this fails, the next turn tries again.
            _ = shards.amend(|roster| roster.end_provisioning(ordered)).await;
            return;
        }
        let (proposal, change) = NodeCountRule::inherit(ordered, members, cluster);
        let limit = gate.config.provision_timeout;
        if self.provisioning.carry_out(ordered, &change, context, limit).await.is_ok() {
            self.node_count.adopt(proposal, change, gate);
        }
    }

    fn sample(
        &self,
        context: &ArchitectContext,
        roster: &Roster,
        config: &Config,
    ) -> ClusterSample {
        let view = context.layers.membership.view();
        let members = || roster.members.keys();
        let alive =
            |name: &NodeName| view.members.get(name).filter(|it| it.liveness == Liveness::Live);
        let load = |name: &NodeName| {
            let staying =
                alive(name).filter(|it| !it.leaving && !roster.draining.contains_key(name));
            Some((name.clone(), NodeLoad::of_member(staying?)?))
        };
        let shard = |id: ShardId| {
            let claim = context.layers.shards.directory().claim(id)?;
            Some(ShardSample {
                leader: claim.serving.then(|| claim.leader.clone()),
                voters: claim.voters().cloned().collect(),
            })
        };
        let replicas_now = roster.replicas.min(roster.members.len());
        let provisioner = context.provisioner.as_ref();
        ClusterSample {
            nodes: members().filter_map(load).collect(),
            gone: members().filter(|name| alive(name).is_none()).cloned().collect(),
            members: members().cloned().collect(),
            sites: roster.sites(),
            replicas: roster.replicas,
            shards: roster.shards().map(|id| shard(id).unwrap_or_default()).collect(),
            pins: roster.pins.clone(),
            lead_region: roster.lead_region.clone(),
            shunned: roster.shunned.clone(),
            readers: roster.readers.clone(),
            moves: self.moves.len(),
            nodes_min: config.nodes_min.max(context.nodes_min).max(replicas_now),
            removable: provisioner
                .map(|it| members().filter(|name| it.may_remove(name)).cloned().collect()),
            is_provisioning: roster.provisioning().is_some(),
            removing: roster
                .provisioning()
                .filter(|(_, to)| to.is_none())
                .map(|(name, _)| name.clone()),
            ordered: self.provisioning.node.clone(),
            provision_error: self.provisioning.error(),
        }
    }
}
