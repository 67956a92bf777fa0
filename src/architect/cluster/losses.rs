//! The rule that gives up on a node that is gone.

use std::time::Duration;

use tokio::time::Instant;

use super::{Amendment, Snapshot};
use crate::{
    architect::{
        Action, Config,
        gate::{Benefit, Guard, Proposal},
        governor::{Finding, Plan, Rule, Trial},
        streak::Streaks,
    },
    ids::NodeName,
};

#[derive(Default)]
pub(in crate::architect) struct Losses {
    gone: Streaks<NodeName>,
}

/// The control shard has one on every member.
fn replicas_on(node: &NodeName, now: &Snapshot) -> f64 {
    let of_data = now.shards.iter().filter(|shard| shard.voters.contains(node)).count();
    (of_data + usize::from(now.members.contains(node))) as f64
}

impl Rule for Losses {
    type Snapshot = Snapshot;
    type Change = Amendment;

    /// The replicas of one lost node may be waiting for the next to be retired.
    const TRIALS_MAX: usize = usize::MAX;

    fn observe(&mut self, snapshot: &Snapshot, _: &Config, now: Instant) {
        self.gone.note_strictly(snapshot.gone.iter().cloned(), now);
    }

    /// Without enough live nodes for every replica the lost one is kept: dropping it would make no
    /// shard safer, and would cost a full copy if it returns.
    fn propose(&self, now: &Snapshot, config: &Config) -> Vec<Plan<Amendment>> {
        let plans = self.gone.sustained(config.replace_after).map(|(node, signal)| {
            let seconds = signal.held.as_secs();
            let text = format!(
                "place the replicas of {node} on other nodes: it has been gone for {seconds} s"
            );
            let proposal = Proposal::new(Action::ReplaceNode, node, signal, text)
                .seeing([("gone_seconds", seconds as f64), ("live_nodes", now.nodes.len() as f64)])
                .guarded([Guard::at_least(
                    "the live nodes, one for each replica,",
                    now.nodes.len(),
                    now.replicas,
                )])
                .expecting(Benefit::less("lost_replicas", replicas_on(node, now), 0.0));
            (proposal, Some(Amendment::Retire(node.clone())))
        });
        plans.collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Amendment>,
        now: &Snapshot,
        _: &Config,
    ) -> Option<Finding<Amendment>> {
        let Amendment::Retire(node) = &trial.change else { return None };
        match replicas_on(node, now) {
            0.0 => Some(trial.helped(0.0)),
            left if now.members.contains(node) && !now.gone.contains(node) => {
                Some(trial.failed(left, "the node has come back", None, Duration::from_secs(1)))
            }
            _ => None,
        }
    }
}
