//! The rule that gives up on a node that is gone.

use std::time::Duration;

use tokio::time::Instant;

use super::{roster_change::RosterChange, sample::ClusterSample};
use crate::{
    architect::{
        Action, Config,
        condition::ConditionTrackers,
        proposal::{Benefit, Candidate, Proposal, SafetyCheck},
        rule::{Review, Rule, Trial},
    },
    ids::NodeName,
};

#[derive(Default)]
pub(crate) struct LostNodesRule {
    gone: ConditionTrackers<NodeName>,
}

/// Counts the control shard too, which has a replica on every member.
fn replicas_on(node: &NodeName, cluster: &ClusterSample) -> f64 {
    let of_data = cluster.shards.iter().filter(|shard| shard.voters.contains(node)).count();
    (of_data + usize::from(cluster.members.contains(node))) as f64
}

impl Rule for LostNodesRule {
    type Sample = ClusterSample;
    type Change = RosterChange;

    /// The replicas of one lost node may be waiting for the next to be retired.
    const TRIALS_MAX: usize = usize::MAX;

    fn observe(&mut self, cluster: &ClusterSample, _: &Config, now: Instant) {
        self.gone.record_strictly(cluster.gone.iter().cloned().collect(), now);
    }

    /// Without enough live nodes for every replica the lost one is kept: dropping it would make no
    /// shard safer, and would cost a full copy if it returns.
    fn propose(&self, cluster: &ClusterSample, config: &Config) -> Vec<Candidate<RosterChange>> {
        let live = cluster.nodes.len();
        let candidates = self.gone.sustained(config.replace_after).map(|(node, signal)| {
            let seconds = signal.held.as_secs();
            let text = format!(
                "place the replicas of {node} on other nodes: it has been gone for {seconds} s"
            );
            let proposal = Proposal::new(Action::ReplaceNode, node, signal, text)
                .seeing(&[("gone_seconds", seconds as f64), ("live_nodes", live as f64)])
                .requiring(SafetyCheck::count_at_least(
                    "the live nodes, one for each replica,",
                    live,
                    cluster.replicas,
                ))
                .expecting(Benefit::less("lost_replicas", replicas_on(node, cluster), 0.0));
            proposal.by(RosterChange::Retire(node.clone()))
        });
        candidates.collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<RosterChange>,
        cluster: &ClusterSample,
        _: &Config,
    ) -> Review<RosterChange> {
        let RosterChange::Retire(node) = &trial.change else { return None };
        match replicas_on(node, cluster) {
            0.0 => Some(trial.helped(0.0)),
            left if cluster.members.contains(node) && !cluster.gone.contains(node) => {
                Some(trial.failed(left, "the node has come back", None, Duration::from_secs(1)))
            }
            _ => None,
        }
    }
}
