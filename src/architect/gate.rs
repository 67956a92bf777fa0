//! The gate before every action. It checks evidence, safety and benefit, records the decision, and
//! keeps an action that has failed from being tried again too soon.

use std::time::Duration;

use tokio::time::Instant;

use super::{Action, Config, DecisionLog, Mode, Outcome, decision::Figures, proposal::Proposal};
use crate::{actor::Backoff, collections::VecMap};

/// A recommendation or rejection is out of date when its rule has not made it for this long. The
/// slowest rules run every five seconds.
const OUTDATED_AFTER: Duration = Duration::from_secs(12);

/// One that comes back within this time is not recorded again, so that it cannot flood the log.
const REPEAT_AFTER: Duration = Duration::from_secs(600);

/// The longest cooldown, unless an action's first is longer; and the time after which its failures
/// are forgotten.
const COOLDOWN_MAX: Duration = Duration::from_secs(600);

/// Regimes that differ by more than this factor are different loads.
const REGIME_FACTOR: f64 = 1.5;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum GateResult {
    /// Nothing is done or recorded.
    Wait,
    Reject(String),
    Recommend,
    Apply,
}

/// `is_cooling_down` after a failure of the same action on the same target.
pub(super) fn judge(
    proposal: &Proposal,
    mode: Mode,
    is_cooling_down: bool,
    is_approved: bool,
) -> GateResult {
    if mode == Mode::Off || is_cooling_down || !proposal.signal.is_sustained() {
        return GateResult::Wait;
    }
    if let Some(violation) = &proposal.safety.violation {
        return GateResult::Reject(violation.clone());
    }
    match (proposal.benefit, mode) {
        (None, _) => GateResult::Recommend,
        (Some(benefit), _) if !benefit.is_enough() => {
            GateResult::Reject("that is too little to be worth it".into())
        }
        (Some(_), _) if proposal.is_advice => GateResult::Recommend,
        (Some(_), Mode::Recommend) if !is_approved => GateResult::Recommend,
        (Some(_), _) => GateResult::Apply,
    }
}

/// What the gate remembers, for all the rules of one node.
pub(crate) struct DecisionGate {
    pub(super) config: Config,
    /// When the present turn began.
    pub(super) now: Instant,
    pub(super) log: DecisionLog,
    untaken: VecMap<ActionKey, UntakenDecision>,
    cooldowns: VecMap<ActionKey, Cooldown>,
}

/// An action and its target.
type ActionKey = (Action, String);

fn key_of(proposal: &Proposal) -> ActionKey {
    (proposal.action, proposal.target.clone())
}

/// The last recommendation or rejection of an action.
struct UntakenDecision {
    id: u64,
    outcome: Outcome,
    proposed_at: Instant,
}

/// The time for which an action is not tried again.
struct Cooldown {
    failures: u32,
    until: Instant,
    regime: f64,
}

impl Cooldown {
    fn covers(&self, proposal: &Proposal) -> bool {
        self.regime.max(proposal.regime) <= self.regime.min(proposal.regime) * REGIME_FACTOR
    }
}

impl DecisionGate {
    pub(super) fn new(config: Config, log: DecisionLog, now: Instant) -> Self {
        log.close_all(false);
        Self { config, now, log, untaken: VecMap::new(), cooldowns: VecMap::new() }
    }

    /// Marks the decisions whose cause has passed, and forgets what is old.
    pub(super) fn expire(&mut self) {
        self.cooldowns.retain(|_, cooldown| self.now - cooldown.until < COOLDOWN_MAX);
        self.untaken.retain(|_, decision| {
            let age = self.now - decision.proposed_at;
            if age >= OUTDATED_AFTER {
                self.log.set_current(decision.id, false, false);
            }
            age < REPEAT_AFTER
        });
    }

    /// Judges a proposal and records the result. Returns the decision's id if it is to be applied.
    pub(super) fn submit(&mut self, proposal: &Proposal) -> Option<u64> {
        let key = key_of(proposal);
        let cooldown = self.cooldowns.get(&key);
        let is_cooling_down = cooldown.is_some_and(|it| self.now < it.until && it.covers(proposal));
        let earlier = self.untaken.get(&key);
        let approved = earlier.map(|it| it.id).filter(|&id| self.log.is_approved(id));
        let mode = self.config.mode_of(proposal.action);
        let (outcome, reason) = match judge(proposal, mode, is_cooling_down, approved.is_some()) {
            GateResult::Wait => return None,
            GateResult::Apply => {
                self.close_untaken(&key, approved);
                return Some(self.log.record(approved, proposal, Outcome::Pending, None));
            }
            GateResult::Reject(reason) => (Outcome::Rejected, Some(reason)),
            GateResult::Recommend => (Outcome::Recommended, None),
        };
        let can_be_approved = outcome == Outcome::Recommended && !proposal.is_advice;
        let same = earlier.filter(|it| it.outcome == outcome).map(|it| it.id);
        let id = same.filter(|&id| self.log.set_current(id, true, can_be_approved));
        let id = id.unwrap_or_else(|| {
            self.close_untaken(&key, None);
            self.log.record(None, proposal, outcome, reason)
        });
        self.untaken.insert(key, UntakenDecision { id, outcome, proposed_at: self.now });
        None
    }

    fn close_untaken(&mut self, key: &ActionKey, unless: Option<u64>) {
        if let Some(decision) = self.untaken.remove(key).filter(|it| Some(it.id) != unless) {
            self.log.set_current(decision.id, false, false);
        }
    }

    /// Records that the action has helped, and forgets its earlier failures.
    pub(super) fn verify(&mut self, id: u64, action: &Proposal, seen: &Figures, reason: String) {
        self.cooldowns.remove(&key_of(action));
        self.log.conclude(id, seen, Outcome::Verified, reason);
    }

    /// Each failure in a row quadruples the cooldown. Returns it.
    pub(super) fn begin_cooldown(&mut self, proposal: &Proposal, first: Duration) -> Duration {
        let key = key_of(proposal);
        let earlier = self.cooldowns.get(&key).filter(|it| it.covers(proposal));
        let failures = earlier.map_or(0, |it| it.failures);
        let backoff = Backoff::new(first, COOLDOWN_MAX.max(first));
        let span = backoff.delay(failures.saturating_mul(2), 0);
        let failures = failures.saturating_add(1);
        let until = self.now + span;
        self.cooldowns.insert(key, Cooldown { failures, until, regime: proposal.regime });
        span
    }
}
