//! The rule that takes the leads from a node that gossips, but whose schedulers are all blocked.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    roster_change::{FIRST_COOLDOWN, RosterChange, SETTLE_TIME},
    sample::ClusterSample,
};
use crate::{
    architect::{
        Action, Config,
        condition::ConditionTrackers,
        proposal::{Benefit, Candidate, LoadSignal, Proposal, SafetyCheck},
        rule::{Review, Rule, Trial},
    },
    ids::NodeName,
};

#[derive(Default)]
pub(crate) struct WedgedNodesRule {
    /// Nodes that have lost their leads, and run again.
    recovered: ConditionTrackers<NodeName>,
}

impl Rule for WedgedNodesRule {
    type Sample = ClusterSample;
    type Change = RosterChange;

    const TRIALS_MAX: usize = usize::MAX;

    fn observe(&mut self, cluster: &ClusterSample, _: &Config, now: Instant) {
        let runs =
            |node: &&NodeName| cluster.nodes.get(*node).is_some_and(|it| it.wedged_seconds == 0);
        self.recovered.record_strictly(cluster.shunned.iter().filter(runs).cloned().collect(), now);
    }

    fn propose(&self, cluster: &ClusterSample, config: &Config) -> Vec<Candidate<RosterChange>> {
        let wedged = cluster
            .nodes
            .iter()
            .filter(|(node, it)| it.wedged_seconds > 0 && !cluster.shunned.contains(*node));
        let evacuations = wedged.map(|(node, it)| {
            let seconds = it.wedged_seconds;
            let held = Duration::from_secs(it.wedged_seconds.into());
            let signal = LoadSignal {
                held,
                held_min: config.stall_after,
                samples: seconds * 2,
                samples_min: 2,
            };
            let text = format!(
                "take the leads from {node}: all its schedulers have been blocked for {seconds} s"
            );
            // A message that blocks every node that gets it must not be passed round them all.
            let running = cluster.unblocked().count();
            let half = cluster.nodes.len().div_ceil(2);
            let proposal = Proposal::new(Action::EvacuateNode, node, signal, text)
                .seeing(&[("stalled_seconds", seconds.into())])
                .requiring(SafetyCheck::count_at_least("the nodes that still run", running, half))
                .expecting(Benefit::less("blocked_shards", cluster.leads_of(node) as f64, 0.0));
            proposal.by(RosterChange::Shun(node.clone(), true))
        });
        let returns = self.recovered.sustained(config.stall_after).map(|(node, signal)| {
            let text =
                format!("give {node} its leads back: it has run for {} s", signal.held.as_secs());
            let shunned = cluster.shunned.len() as f64;
            let proposal = Proposal::new(Action::ReadmitNode, node, signal, text)
                .expecting(Benefit::less("nodes_without_leads", shunned, shunned - 1.0));
            proposal.by(RosterChange::Shun(node.clone(), false))
        });
        evacuations.chain(returns).collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<RosterChange>,
        cluster: &ClusterSample,
        _: &Config,
    ) -> Review<RosterChange> {
        let RosterChange::Shun(node, is_shunned) = trial.change.clone() else { return None };
        let leads = cluster.leads_of(&node) as f64;
        let undo = Some(RosterChange::Shun(node.clone(), !is_shunned));
        if is_shunned {
            // The shards that have moved are better off, so it is not undone.
            return trial.helps_if(leads == 0.0, leads, "some leads did not move", None);
        }
        let shunned = cluster.shunned.len() as f64;
        match cluster.nodes.get(&node).map_or(0, |it| it.wedged_seconds) {
            0 => (trial.age >= SETTLE_TIME * 2).then(|| trial.helped(shunned)),
            1..5 => None,
            _ => Some(trial.failed(shunned + 1.0, "it is blocked again", undo, FIRST_COOLDOWN)),
        }
    }
}
