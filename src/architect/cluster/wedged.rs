//! The rule that takes the leads from a node that gossips, but whose schedulers are all blocked.

use std::time::Duration;

use tokio::time::Instant;

use super::{Amendment, FIRST_HOLD, PATIENCE, SETTLE, Snapshot};
use crate::{
    architect::{
        Action, Config,
        gate::{Benefit, Guard, Proposal, Signal},
        governor::{Finding, Plan, Rule, Trial},
        streak::Streaks,
    },
    ids::NodeName,
};

#[derive(Default)]
pub(in crate::architect) struct Wedged {
    /// Shunned nodes that run again.
    recovered: Streaks<NodeName>,
}

impl Rule for Wedged {
    type Snapshot = Snapshot;
    type Change = Amendment;

    const TRIALS_MAX: usize = usize::MAX;

    fn observe(&mut self, snapshot: &Snapshot, _: &Config, now: Instant) {
        let runs =
            |node: &&NodeName| snapshot.nodes.get(*node).is_some_and(|it| it.wedged_seconds == 0);
        self.recovered.note_strictly(snapshot.shunned.iter().filter(runs).cloned(), now);
    }

    fn propose(&self, now: &Snapshot, config: &Config) -> Vec<Plan<Amendment>> {
        let wedged = now
            .nodes
            .iter()
            .filter(|(node, it)| it.wedged_seconds > 0 && !now.shunned.contains(*node));
        let evacuations = wedged.map(|(node, it)| {
            let seconds = it.wedged_seconds;
            let held = Duration::from_secs(it.wedged_seconds.into());
            let signal =
                Signal { held, held_min: config.stall_after, samples: seconds * 2, samples_min: 2 };
            let text = format!(
                "take the leads from {node}: all its schedulers have been blocked for {seconds} s"
            );
            // A message that blocks every node that gets it must not be passed round them all.
            let running = now
                .nodes
                .iter()
                .filter(|(node, it)| it.wedged_seconds == 0 && !now.shunned.contains(*node));
            let proposal = Proposal::new(Action::EvacuateNode, node, signal, text)
                .seeing([("stalled_seconds", seconds.into())])
                .guarded([Guard::at_least(
                    "the nodes that still run",
                    running.count(),
                    now.nodes.len().div_ceil(2),
                )])
                .expecting(Benefit::less("blocked_shards", now.leads_of(node) as f64, 0.0));
            (proposal, Some(Amendment::Shun(node.clone(), true)))
        });
        let returns = self.recovered.sustained(config.stall_after).map(|(node, signal)| {
            let text =
                format!("give {node} its leads back: it has run for {} s", signal.held.as_secs());
            let shunned = now.shunned.len() as f64;
            let proposal = Proposal::new(Action::ReadmitNode, node, signal, text)
                .expecting(Benefit::less("nodes_without_leads", shunned, shunned - 1.0));
            (proposal, Some(Amendment::Shun(node.clone(), false)))
        });
        evacuations.chain(returns).collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Amendment>,
        now: &Snapshot,
        _: &Config,
    ) -> Option<Finding<Amendment>> {
        let Amendment::Shun(node, is_shunned) = trial.change.clone() else { return None };
        let leads = now.leads_of(&node) as f64;
        let undo = Some(Amendment::Shun(node.clone(), !is_shunned));
        if is_shunned {
            // Those that have moved are better off, so it is not undone.
            let stuck = || trial.failed(leads, "some leads did not move", None, FIRST_HOLD);
            return if leads == 0.0 {
                Some(trial.helped(0.0))
            } else {
                (trial.age >= PATIENCE).then(stuck)
            };
        }
        let shunned = now.shunned.len() as f64;
        match now.nodes.get(&node).map_or(0, |it| it.wedged_seconds) {
            0 => (trial.age >= SETTLE * 2).then(|| trial.helped(shunned)),
            1..5 => None,
            _ => Some(trial.failed(shunned + 1.0, "it is blocked again", undo, FIRST_HOLD)),
        }
    }
}
