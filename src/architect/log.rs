//! The latest decisions of one node, in memory and in its store.
//!
//! Each is a record in the space `Meta`, under `decision/` and its number in big-endian order.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;

use super::{Action, ApprovalError, Decision, Outcome, decision::Figures, proposal::Proposal};
use crate::{
    actor::CountedBroadcast,
    codec::cbor::Record,
    env::SharedEnv,
    ids::NodeName,
    storage::{self, Batch, Space, Store},
};

/// About 300 KB, which is sent whole to whoever asks. Older ones are in the node's log output.
const KEPT_MAX: usize = 512;

const PREFIX: &[u8] = b"decision/";

impl Record for Decision {}

fn key(id: u64) -> Vec<u8> {
    [PREFIX, &id.to_be_bytes()].concat()
}

/// Rounds to what is worth showing. JSON has no word for what is not finite.
fn rounded(figures: &Figures) -> Figures {
    let mut figures = figures.clone();
    figures.retain(|_, value| value.is_finite());
    figures.values_mut().for_each(|value| *value = (*value * 1000.0).round() / 1000.0);
    figures
}

/// Outlives restarts of the architect's actor, and of the node.
#[derive(Clone)]
pub(crate) struct DecisionLog {
    node: NodeName,
    env: SharedEnv,
    store: Arc<dyn Store>,
    kept: Arc<Mutex<RecentDecisions>>,
    broadcast: Arc<CountedBroadcast<(Action, String), Decision>>,
}

#[derive(Default)]
struct RecentDecisions {
    /// By id.
    decisions: VecDeque<Decision>,
    /// The ids of those that an operator has approved.
    approved: BTreeSet<u64>,
    last_id: u64,
}

fn find(decisions: &mut VecDeque<Decision>, id: u64) -> Option<&mut Decision> {
    decisions.iter_mut().rfind(|decision| decision.id == id)
}

impl DecisionLog {
    /// A record that cannot be read is dropped: history is no reason to keep a node down.
    pub(crate) fn open(
        node: NodeName,
        env: SharedEnv,
        store: Arc<dyn Store>,
    ) -> Result<Self, storage::Error> {
        let records = store.view().scan(Space::Meta, &key(0), &key(u64::MAX), usize::MAX)?;
        let mut kept = RecentDecisions::default();
        let mut batch = Batch::default();
        for (key, record) in records {
            kept.last_id = key.last_chunk().copied().map_or(kept.last_id, u64::from_be_bytes);
            match Decision::from_record(&record) {
                Ok(decision) => kept.decisions.push_back(decision),
                Err(error) => {
                    tracing::warn!(%error, "dropping a decision that cannot be read");
                    batch.delete(Space::Meta, key);
                }
            }
        }
        if !batch.is_empty() {
            drop(store.write(batch));
        }
        let kept = Arc::new(Mutex::new(kept));
        let log = Self { node, env, store, kept, broadcast: Arc::default() };
        log.close_all(true);
        Ok(log)
    }

    pub(super) fn node(&self) -> &NodeName {
        &self.node
    }

    /// Each decision when it is made and when it is concluded, counted by action and outcome.
    pub(crate) fn broadcast(&self) -> &CountedBroadcast<(Action, String), Decision> {
        &self.broadcast
    }

    /// Oldest first.
    pub(crate) fn all(&self) -> Vec<Decision> {
        self.kept.lock().decisions.iter().cloned().collect()
    }

    /// The architect acts on it when it next finds its cause, and the gate passes it again.
    pub(crate) fn approve(&self, id: u64) -> Result<Decision, ApprovalError> {
        let unknown = || ApprovalError::Unknown { node: self.node.clone(), id };
        let RecentDecisions { decisions, approved, .. } = &mut *self.kept.lock();
        let decision = find(decisions, id).ok_or_else(unknown)?;
        match decision.outcome {
            _ if approved.contains(&id) => {}
            Outcome::Recommended if decision.awaits_approval => {
                tracing::info!(id, "approved: {}", decision.summary);
                approved.insert(id);
                decision.awaits_approval = false;
                decision.reason = Some("an operator has approved it".into());
            }
            Outcome::Recommended if decision.is_current => return Err(ApprovalError::Advice),
            Outcome::Recommended => return Err(ApprovalError::Lapsed),
            outcome => return Err(ApprovalError::Decided(outcome)),
        }
        Ok(decision.clone())
    }

    pub(super) fn is_approved(&self, id: u64) -> bool {
        self.kept.lock().approved.contains(&id)
    }

    /// Adds a decision, or rewrites the recommendation `over`. Returns its id.
    pub(super) fn record(
        &self,
        over: Option<u64>,
        proposal: &Proposal,
        outcome: Outcome,
        reason: Option<String>,
    ) -> u64 {
        let time =
            self.env.cluster_time().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let RecentDecisions { decisions, approved, last_id } = &mut *self.kept.lock();
        let id = over.filter(|&id| find(decisions, id).is_some()).unwrap_or(*last_id + 1);
        let decision = Decision {
            node: self.node.clone(),
            id,
            time_ms: time.as_millis() as u64,
            action: proposal.action,
            target: proposal.target.clone(),
            summary: proposal.summary(),
            evidence: rounded(&proposal.evidence),
            predicted: rounded(&proposal.predicted),
            observed: Figures::new(),
            outcome,
            reason,
            is_current: outcome != Outcome::Pending,
            awaits_approval: outcome == Outcome::Recommended && !proposal.is_advice,
        };
        match proposal.is_advice {
            false => tracing::info!(id, %outcome, "{decision}"),
            true => tracing::warn!(id, "{decision}"),
        }
        if let Some(earlier) = find(decisions, id) {
            *earlier = decision;
            self.save(earlier, None);
            return id;
        }
        let is_full = decisions.len() >= KEPT_MAX;
        let dropped = decisions.pop_front_if(|_| is_full).map(|oldest| oldest.id);
        approved.retain(|&id| Some(id) != dropped);
        self.save(&decision, dropped);
        *last_id = id;
        decisions.push_back(decision);
        id
    }

    pub(super) fn conclude(&self, id: u64, observed: &Figures, outcome: Outcome, reason: String) {
        tracing::info!(id, %outcome, "{reason}");
        if let Some(decision) = find(&mut self.kept.lock().decisions, id) {
            decision.observed = rounded(observed);
            decision.outcome = outcome;
            decision.reason = Some(reason);
            self.save(decision, None);
        }
    }

    /// Says that the cause of a recommendation or rejection holds again, or has passed, which ends
    /// its approval. Returns whether the log still has it.
    pub(super) fn set_current(&self, id: u64, is_current: bool, can_be_approved: bool) -> bool {
        let RecentDecisions { decisions, approved, .. } = &mut *self.kept.lock();
        let Some(decision) = find(decisions, id) else { return false };
        if !is_current && approved.remove(&id) {
            decision.reason = Some("it was approved, but its cause passed first".into());
        }
        decision.is_current = is_current;
        decision.awaits_approval = can_be_approved && !approved.contains(&id);
        true
    }

    /// Closes the decisions that were open when the architect's actor, or the whole node, stopped.
    pub(super) fn close_all(&self, has_node_restarted: bool) {
        let mut kept = self.kept.lock();
        kept.approved.clear();
        for decision in &mut kept.decisions {
            decision.is_current = false;
            decision.awaits_approval = false;
            if decision.outcome == Outcome::Pending {
                let is_undone = has_node_restarted && decision.action.is_local();
                decision.outcome = if is_undone { Outcome::Reverted } else { Outcome::Pending };
                decision.reason = Some("the architect restarted before it could check".into());
            }
        }
    }

    /// The write is not awaited: a store that fails stops the node by itself.
    fn save(&self, decision: &Decision, dropped: Option<u64>) {
        let mut batch = Batch::default();
        batch.put(Space::Meta, key(decision.id), decision.to_record());
        if let Some(id) = dropped {
            batch.delete(Space::Meta, key(id));
        }
        batch.require_sync();
        drop(self.store.write(batch));
        self.broadcast.post((decision.action, decision.outcome.to_string()), || decision.clone());
    }
}
