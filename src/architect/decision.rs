//! The record of what the architect did, and why.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{env::SharedEnv, ids::NodeName};

/// Decisions that a node remembers; older ones are in its log output.
const KEPT_MAX: usize = 256;

/// Measurements by name.
pub type Figures = BTreeMap<String, f64>;

/// Rounds to what is worth showing.
pub(super) fn figures<const N: usize>(pairs: [(&str, f64); N]) -> Figures {
    pairs
        .into_iter()
        .map(|(name, value)| (name.to_owned(), (value * 1000.0).round() / 1000.0))
        .collect()
}

/// What the architect can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Multiply a pool's workers.
    AddWorkers,
    /// Remove workers that a pool does not need.
    RemoveWorkers,
    /// Move a shard's lead off an overloaded node.
    MoveLead,
    /// Give a moved lead back to the ring's choice.
    ReturnLead,
    /// Retire a lost node, and place its replicas on others.
    ReplaceNode,
}

/// What became of a decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// Called for by the load, but not taken, because it could not help or would not be safe.
    Rejected,
    /// Taken, and its effect has not been seen yet.
    Pending,
    /// The predicted effect was observed.
    Verified,
    /// It did not take effect and was undone, or a later decision overtook it.
    Reverted,
}

/// One decision, with its evidence.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    /// The node whose architect decided.
    pub node: NodeName,
    /// When, by that node's wall clock, in milliseconds since 1970.
    pub time_ms: u64,
    /// What it decided.
    pub action: Action,
    /// The pool's name, the shard's number or the node's name.
    pub target: String,
    /// The decision and its reason, in a sentence.
    pub summary: String,
    /// The measurements that it rests on.
    pub evidence: Figures,
    /// The effect that it should have.
    pub predicted: Figures,
    /// The same figures, as last seen afterwards.
    pub observed: Figures,
    /// What became of it.
    pub outcome: Outcome,
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

/// What a rule proposes.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Proposal {
    pub(super) action: Action,
    pub(super) target: String,
    pub(super) summary: String,
    pub(super) evidence: Figures,
    pub(super) predicted: Figures,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct DecisionId(u64);

/// Outlives restarts of the architect's actor.
#[derive(Clone)]
pub(crate) struct DecisionLog {
    node: NodeName,
    env: SharedEnv,
    kept: Arc<Mutex<VecDeque<(DecisionId, Decision)>>>,
}

impl DecisionLog {
    pub(crate) fn new(node: NodeName, env: SharedEnv) -> Self {
        Self { node, env, kept: Arc::default() }
    }

    /// Oldest first.
    pub(crate) fn all(&self) -> Vec<Decision> {
        self.kept.lock().iter().map(|(_, decision)| decision.clone()).collect()
    }

    pub(super) fn record(&self, proposal: Proposal, outcome: Outcome) -> DecisionId {
        let Proposal { action, target, summary, evidence, predicted } = proposal;
        tracing::info!(?evidence, "{summary}");
        let time = self.env.wall_clock().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let (node, time_ms, observed) =
            (self.node.clone(), time.as_millis() as u64, Figures::new());
        let decision = Decision {
            node,
            time_ms,
            action,
            target,
            summary,
            evidence,
            predicted,
            observed,
            outcome,
        };
        let mut kept = self.kept.lock();
        let id = DecisionId(kept.back().map_or(0, |(last, _)| last.0 + 1));
        if kept.len() == KEPT_MAX {
            kept.pop_front();
        }
        kept.push_back((id, decision));
        id
    }

    pub(super) fn observe(&self, id: DecisionId, observed: Figures, outcome: Outcome) {
        if let Some((_, decision)) = self.kept.lock().iter_mut().rfind(|(kept, _)| *kept == id) {
            (decision.observed, decision.outcome) = (observed, outcome);
        }
    }
}
