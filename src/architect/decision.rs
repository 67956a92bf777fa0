//! The record of what the architect did, and why.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::Action;
use crate::ids::NodeName;

/// Measurements by name.
pub(super) type Figures = BTreeMap<String, f64>;

pub(super) fn add_figures(figures: &mut Figures, pairs: &[(&str, f64)]) {
    figures.extend(pairs.iter().map(|&(name, value)| (name.to_owned(), value)));
}

/// What became of a decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// Left to an operator: it is advice, or it waits for approval.
    Recommended,
    /// Called for by the load, but not taken, because it would not be safe or would not help.
    Rejected,
    /// Taken, and its effect has not been seen yet.
    Pending,
    /// It helped.
    Verified,
    /// It did not help or did not last, and was undone as far as that is possible.
    Reverted,
}

/// As in JSON.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One decision, with its evidence.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    /// The node whose architect decided.
    pub node: NodeName,
    /// Its number on that node, counted from 1.
    pub id: u64,
    /// When, by the cluster's time, in milliseconds since 1970.
    pub time_ms: u64,
    /// What it decided.
    pub action: Action,
    /// The name or number of what it acts on.
    pub target: String,
    /// The decision, its cause and what it expects, in a sentence.
    pub summary: String,
    /// The measurements that it rests on.
    pub evidence: BTreeMap<String, f64>,
    /// The effect that it should have.
    pub predicted: BTreeMap<String, f64>,
    /// The same figures, as seen afterwards.
    pub observed: BTreeMap<String, f64>,
    /// What became of it.
    pub outcome: Outcome,
    /// Why it has that outcome.
    pub reason: Option<String>,
    /// For one that was recommended or rejected: whether its cause still holds.
    pub is_current: bool,
    /// Whether an operator can approve it now.
    pub awaits_approval: bool,
}

/// Its summary and its reason.
impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            Some(reason) => write!(f, "{}; {reason}", self.summary),
            None => f.write_str(&self.summary),
        }
    }
}

/// Why a decision was not approved.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum ApprovalError {
    /// The cluster has no such node, or that node's log has no such decision.
    #[error("there is no decision {id} of node {node}")]
    #[non_exhaustive]
    Unknown {
        /// The node that was named.
        node: NodeName,
        /// The number that was named.
        id: u64,
    },
    /// It was taken or rejected.
    #[error("the decision is {0}; only a recommendation can be approved")]
    Decided(Outcome),
    /// Its cause has passed.
    #[error("the recommendation is out of date: its cause has passed")]
    Lapsed,
    /// The architect has no means to carry it out.
    #[error("the decision is advice, which the architect cannot carry out")]
    Advice,
    /// The node did not answer. The approval may have arrived, and is safe to repeat.
    #[error("node {0} does not answer")]
    Unreachable(NodeName),
}
