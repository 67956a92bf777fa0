//! The latest decisions of one node, in memory and in its store.
//!
//! Each is a record in the space `Meta`, under `decision/` and its number in big-endian order.

use std::{collections::VecDeque, sync::Arc, time::SystemTime};

use parking_lot::Mutex;

use super::{Action, ApprovalError, Decision, Figures, Outcome, gate::Proposal};
use crate::{
    actor::Bulletin,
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
    let finite = figures.iter().filter(|(_, value)| value.is_finite());
    finite.map(|(name, value)| (name.clone(), (value * 1000.0).round() / 1000.0)).collect()
}

/// Outlives restarts of the architect's actor, and of the node.
#[derive(Clone)]
pub(crate) struct DecisionLog {
    node: NodeName,
    env: SharedEnv,
    store: Arc<dyn Store>,
    kept: Arc<Mutex<Kept>>,
    bulletin: Arc<Bulletin<(Action, String), Decision>>,
}

struct Kept {
    /// By id, each with whether it has been approved.
    decisions: VecDeque<(Decision, bool)>,
    last_id: u64,
}

impl Kept {
    fn find(&mut self, id: u64) -> Option<&mut (Decision, bool)> {
        self.decisions.iter_mut().rfind(|(decision, _)| decision.id == id)
    }
}

impl DecisionLog {
    /// A record that cannot be read is dropped: history is no reason to keep a node down.
    pub(crate) fn open(
        node: NodeName,
        env: SharedEnv,
        store: Arc<dyn Store>,
    ) -> Result<Self, storage::Error> {
        let records = store.view().scan(Space::Meta, &key(0), &key(u64::MAX), usize::MAX)?;
        let mut decisions = VecDeque::new();
        let mut last_id = 0;
        let mut batch = Batch::default();
        for (key, record) in records {
            last_id = key.last_chunk().copied().map_or(last_id, u64::from_be_bytes);
            match Decision::from_record(&record) {
                Ok(decision) => decisions.push_back((decision, false)),
                Err(error) => {
                    tracing::warn!(%error, "dropping a decision that cannot be read");
                    batch.delete(Space::Meta, key);
                }
            }
        }
        if !batch.is_empty() {
            drop(store.write(batch));
        }
        let kept = Arc::new(Mutex::new(Kept { decisions, last_id }));
        let log = Self { node, env, store, kept, bulletin: Arc::default() };
        log.close_all(true);
        Ok(log)
    }

    pub(super) fn node(&self) -> &NodeName {
        &self.node
    }

    /// Each decision when it is made and when it is concluded, counted by action and outcome.
    pub(crate) fn bulletin(&self) -> &Bulletin<(Action, String), Decision> {
        &self.bulletin
    }

    /// Oldest first.
    pub(crate) fn all(&self) -> Vec<Decision> {
        self.kept.lock().decisions.iter().map(|(decision, _)| decision.clone()).collect()
    }

    /// The architect acts on it when it next finds its cause, and the gate passes it again.
    pub(crate) fn approve(&self, id: u64) -> Result<Decision, ApprovalError> {
        let unknown = || ApprovalError::Unknown { node: self.node.clone(), id };
        let mut kept = self.kept.lock();
        let (decision, is_approved) = kept.find(id).ok_or_else(unknown)?;
        match decision.outcome {
            _ if *is_approved => {}
            Outcome::Recommended if decision.awaits_approval => {
                tracing::info!(id, "approved: {}", decision.summary);
                (*is_approved, decision.awaits_approval) = (true, false);
                decision.reason = Some("an operator has approved it".into());
            }
            Outcome::Recommended if decision.is_current => return Err(ApprovalError::Advice),
            Outcome::Recommended => return Err(ApprovalError::Lapsed),
            outcome => return Err(ApprovalError::Decided(outcome)),
        }
        Ok(decision.clone())
    }

    pub(super) fn is_approved(&self, id: u64) -> bool {
        self.kept.lock().find(id).is_some_and(|(_, is_approved)| *is_approved)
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
        let mut kept = self.kept.lock();
        let id = over.filter(|&id| kept.find(id).is_some()).unwrap_or(kept.last_id + 1);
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
        if let Some((earlier, _)) = kept.find(id) {
            *earlier = decision;
            self.save(earlier, None);
            return id;
        }
        let is_full = kept.decisions.len() >= KEPT_MAX;
        let oldest = kept.decisions.pop_front_if(|_| is_full);
        self.save(&decision, oldest.map(|(oldest, _)| oldest.id));
        kept.last_id = id;
        kept.decisions.push_back((decision, false));
        id
    }

    pub(super) fn conclude(&self, id: u64, observed: &Figures, outcome: Outcome, reason: String) {
        tracing::info!(id, %outcome, "{reason}");
        if let Some((decision, _)) = self.kept.lock().find(id) {
            (decision.observed, decision.outcome) = (rounded(observed), outcome);
            decision.reason = Some(reason);
            self.save(decision, None);
        }
    }

    /// Says that the cause of a recommendation or rejection holds again, or has passed, which ends
    /// its approval. Returns whether the log still has it.
    pub(super) fn set_current(&self, id: u64, is_current: bool, can_be_approved: bool) -> bool {
        let mut kept = self.kept.lock();
        let Some((decision, is_approved)) = kept.find(id) else { return false };
        if !is_current && std::mem::take(is_approved) {
            decision.reason = Some("it was approved, but its cause passed first".into());
        }
        decision.is_current = is_current;
        decision.awaits_approval = can_be_approved && !*is_approved;
        true
    }

    /// Ends what an architect that is gone had left open.
    pub(super) fn close_all(&self, has_node_restarted: bool) {
        for (decision, is_approved) in &mut self.kept.lock().decisions {
            (decision.is_current, decision.awaits_approval, *is_approved) = (false, false, false);
            if decision.outcome == Outcome::Pending {
                let is_undone = has_node_restarted && decision.action.is_local();
                decision.outcome = if is_undone { Outcome::Reverted } else { Outcome::Pending };
                decision.reason = Some("the architect restarted before it could check".into());
            }
        }
    }

    /// A write that fails stops the node, by way of the shards' next one.
    fn save(&self, decision: &Decision, dropped: Option<u64>) {
        let mut batch = Batch::default();
        batch.put(Space::Meta, key(decision.id), decision.to_record());
        dropped.into_iter().for_each(|id| batch.delete(Space::Meta, key(id)));
        batch.require_sync();
        drop(self.store.write(batch));
        self.bulletin.post((decision.action, decision.outcome.to_string()), || decision.clone());
    }
}
