//! The one loop that every rule goes through: observe, propose, pass the gate, act, verify, and
//! undo what did not help. A rule is pure; its caller brings the snapshot and the means to act.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    Action, Config, DecisionLog, Figures, Outcome,
    gate::{self, Benefit, Proposal, Verdict, number},
};
use crate::actor::Backoff;

/// A recommendation or rejection is out of date when its rule has not made it for this long. The
/// slowest rules run every five seconds.
const LAPSE: Duration = Duration::from_secs(12);

/// One that comes back within this time is not recorded again, so that it cannot flood the log.
const REPEAT_AFTER: Duration = Duration::from_secs(600);

/// The longest that an action is held back, unless its first hold is longer; and the time after
/// which its failures are forgotten.
const HOLD_MAX: Duration = Duration::from_secs(600);

/// Regimes that differ by more than this factor are different loads.
const REGIME_FACTOR: f64 = 1.5;

pub(super) trait Rule: Default {
    type Snapshot;
    type Change;

    /// The actions that may await their verification at once.
    const TRIALS_MAX: usize = 1;

    fn observe(&mut self, snapshot: &Self::Snapshot, config: &Config, now: Instant);

    /// In the order of preference. The first that passes the gate is taken.
    fn propose(&self, snapshot: &Self::Snapshot, config: &Config) -> Vec<Plan<Self::Change>>;

    /// `None` while it is too early to say.
    fn review(
        &mut self,
        trial: &mut Trial<Self::Change>,
        snapshot: &Self::Snapshot,
        config: &Config,
    ) -> Option<Finding<Self::Change>>;
}

/// A proposal, and the change that carries it out. Advice has none.
pub(super) type Plan<C> = (Proposal, Option<C>);

/// An action that has been taken, and not yet judged.
pub(super) struct Trial<C> {
    id: u64,
    began: Instant,
    pub(super) proposal: Proposal,
    pub(super) benefit: Benefit,
    pub(super) change: C,
    pub(super) age: Duration,
    /// Its age when it first showed, for an action that takes a while to.
    pub(super) shown_at: Option<Duration>,
}

impl<C> Trial<C> {
    /// Whether it has shown for `settle`, if it `shows` now.
    pub(super) fn has_settled(&mut self, shows: bool, settle: Duration) -> bool {
        shows && self.age >= *self.shown_at.get_or_insert(self.age) + settle
    }

    /// It helped, and the figure of its benefit is now `observed`.
    pub(super) fn helped(&self, observed: f64) -> Finding<C> {
        let figure = self.benefit.figure;
        let reason = format!("{} went to {}", figure.replace('_', " "), number(observed));
        Finding { observed: [(figure.to_owned(), observed)].into(), reason, failure: None }
    }

    /// It did not help: `undo` it, and do not try it again for `hold`, or longer if it keeps failing.
    pub(super) fn failed(
        &self,
        observed: f64,
        reason: impl Into<String>,
        undo: Option<C>,
        hold: Duration,
    ) -> Finding<C> {
        Finding { reason: reason.into(), failure: Some((undo, hold)), ..self.helped(observed) }
    }
}

pub(super) struct Finding<C> {
    observed: Figures,
    reason: String,
    failure: Option<(Option<C>, Duration)>,
}

impl<C> Finding<C> {
    /// Its figure was worked out, not measured.
    pub(super) fn estimated(self) -> Self {
        let observed =
            self.observed.into_iter().map(|(it, value)| (format!("estimated_{it}"), value));
        Self {
            observed: observed.collect(),
            reason: format!("by estimate, {}", self.reason),
            ..self
        }
    }

    pub(super) fn because(self, reason: String) -> Self {
        Self { reason, ..self }
    }

    pub(super) fn seeing(mut self, observed: Figures) -> Self {
        self.observed.extend(observed);
        self
    }
}

/// The gate's memory, for all the rules of one node.
pub(super) struct Governor {
    pub(super) config: Config,
    log: DecisionLog,
    notices: BTreeMap<(Action, String), Notice>,
    holds: BTreeMap<(Action, String), Hold>,
}

/// The last recommendation or rejection.
struct Notice {
    id: u64,
    outcome: Outcome,
    seen: Instant,
    is_current: bool,
}

struct Hold {
    failures: u32,
    until: Instant,
    regime: f64,
}

impl Hold {
    fn covers(&self, proposal: &Proposal) -> bool {
        let one = self.regime;
        let other = proposal.regime;
        one.max(other) <= one.min(other) * REGIME_FACTOR
    }
}

impl Governor {
    pub(super) fn new(config: Config, log: DecisionLog) -> Self {
        log.close_all(false);
        Self { config, log, notices: BTreeMap::new(), holds: BTreeMap::new() }
    }

    /// Ends the notices whose cause has passed, and forgets what is old.
    pub(super) fn tidy(&mut self, now: Instant) {
        self.holds.retain(|_, hold| now - hold.until < HOLD_MAX);
        self.notices.retain(|_, notice| {
            if now - notice.seen >= LAPSE && std::mem::take(&mut notice.is_current) {
                self.log.set_current(notice.id, false, false);
            }
            now - notice.seen < REPEAT_AFTER
        });
    }

    /// Records what the gate says. Returns the decision's id if it is to be carried out.
    fn submit(&mut self, proposal: &Proposal, now: Instant) -> Option<u64> {
        let key = (proposal.action, proposal.target.clone());
        let hold = self.holds.get(&key).filter(|hold| now < hold.until && hold.covers(proposal));
        let approved =
            self.notices.get(&key).map(|it| it.id).filter(|&id| self.log.is_approved(id));
        let mode = self.config.mode_of(proposal.action);
        let (outcome, reason) =
            match gate::judge(proposal, mode, hold.is_some(), approved.is_some()) {
                Verdict::Wait => return None,
                Verdict::Apply => {
                    self.end_notice(&key, approved);
                    return Some(self.log.record(approved, proposal, Outcome::Pending, None));
                }
                Verdict::Reject(reason) => (Outcome::Rejected, Some(reason)),
                Verdict::Recommend => (Outcome::Recommended, None),
            };
        let can_be_approved = outcome == Outcome::Recommended && !proposal.is_advice;
        let known =
            self.notices.get(&key).filter(|notice| notice.outcome == outcome).map(|it| it.id);
        let id = known.filter(|&id| self.log.set_current(id, true, can_be_approved));
        let id = id.unwrap_or_else(|| {
            self.end_notice(&key, None);
            self.log.record(None, proposal, outcome, reason)
        });
        self.notices.insert(key, Notice { id, outcome, seen: now, is_current: true });
        None
    }

    fn end_notice(&mut self, key: &(Action, String), unless: Option<u64>) {
        if let Some(notice) = self.notices.remove(key).filter(|it| Some(it.id) != unless) {
            self.log.set_current(notice.id, false, false);
        }
    }

    /// Each failure in a row quadruples the hold. Returns it.
    fn hold_back(&mut self, proposal: &Proposal, first: Duration, now: Instant) -> Duration {
        let key = (proposal.action, proposal.target.clone());
        let earlier = self.holds.get(&key).filter(|hold| hold.covers(proposal));
        let failures = earlier.map_or(0, |hold| hold.failures);
        let span = Backoff::new(first, HOLD_MAX.max(first)).delay(failures.saturating_mul(2), 0);
        let failures = failures.saturating_add(1);
        let regime = proposal.regime;
        self.holds.insert(key, Hold { failures, until: now + span, regime });
        span
    }
}

/// A rule, and its actions that await verification.
pub(super) struct Governed<R: Rule> {
    pub(super) rule: R,
    trials: Vec<Trial<R::Change>>,
}

impl<R: Rule> Default for Governed<R> {
    fn default() -> Self {
        Self { rule: R::default(), trials: Vec::new() }
    }
}

impl<R: Rule> Governed<R> {
    pub(super) fn has_trials(&self) -> bool {
        !self.trials.is_empty()
    }

    /// Takes over the verification of an action that has passed another architect's gate.
    pub(super) fn adopt(
        &mut self,
        (proposal, change): (Proposal, R::Change),
        (governor, now): (&mut Governor, Instant),
    ) {
        let Some(benefit) = proposal.benefit else { return };
        let id = governor.log.record(None, &proposal, Outcome::Pending, None);
        let age = Duration::ZERO;
        let shown_at = None;
        self.trials.push(Trial { id, began: now, proposal, benefit, change, age, shown_at });
    }

    /// One turn of the loop. Unless it `may_decide`, it only observes and verifies.
    pub(super) async fn step(
        &mut self,
        snapshot: &R::Snapshot,
        (governor, now): (&mut Governor, Instant),
        may_decide: bool,
        mut act: impl AsyncFnMut(&R::Change) -> Result<(), String>,
    ) {
        self.rule.observe(snapshot, &governor.config, now);
        let mut has_undone = false;
        for mut trial in std::mem::take(&mut self.trials) {
            trial.age = now - trial.began;
            let Some(finding) = self.rule.review(&mut trial, snapshot, &governor.config) else {
                self.trials.push(trial);
                continue;
            };
            let Finding { observed, reason, failure } = finding;
            let Some((undo, hold)) = failure else {
                governor.holds.remove(&(trial.proposal.action, trial.proposal.target));
                governor.log.conclude(trial.id, &observed, Outcome::Verified, reason);
                continue;
            };
            has_undone = true;
            let undone = match &undo {
                Some(undo) => {
                    act(undo).await.err().map(|why| format!(", and cannot be undone: {why}"))
                }
                None => None,
            };
            let hold = humantime::format_duration(governor.hold_back(&trial.proposal, hold, now));
            let reason =
                format!("{reason}{}; next try in {hold} or later", undone.unwrap_or_default());
            governor.log.conclude(trial.id, &observed, Outcome::Reverted, reason);
        }
        // After an undoing the snapshot is out of date.
        if !may_decide || has_undone {
            return;
        }
        // One action a turn, since each changes what is safe for the next.
        let trials_max = R::TRIALS_MAX.min(self.trials.len() + 1);
        for (mut proposal, change) in self.rule.propose(snapshot, &governor.config) {
            let is_busy = self.trials.len() >= trials_max
                || self.trials.iter().any(|trial| trial.proposal.target == proposal.target);
            if change.is_some() && is_busy {
                continue;
            }
            proposal.is_advice = change.is_none();
            let id = governor.submit(&proposal, now);
            let (Some(id), Some(change), Some(benefit)) = (id, change, proposal.benefit) else {
                continue;
            };
            if let Err(why) = act(&change).await {
                governor.hold_back(&proposal, Duration::from_secs(1), now);
                let reason = format!("it could not be carried out: {why}");
                governor.log.conclude(id, &Figures::new(), Outcome::Reverted, reason);
                continue;
            }
            let age = Duration::ZERO;
            let shown_at = None;
            self.trials.push(Trial { id, began: now, proposal, benefit, change, age, shown_at });
        }
    }
}

/// One rule for each of a changing number of named things.
pub(super) struct Fleet<R: Rule>(BTreeMap<String, Governed<R>>);

impl<R: Rule> Default for Fleet<R> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<R: Rule> Fleet<R> {
    pub(super) async fn step(
        &mut self,
        snapshots: impl IntoIterator<Item = (String, R::Snapshot)>,
        (governor, now): (&mut Governor, Instant),
        act: impl Fn(&R::Snapshot, &R::Change) -> Result<(), String>,
    ) {
        let mut gone = std::mem::take(&mut self.0);
        for (name, snapshot) in snapshots {
            let mut one = gone.remove(&name).unwrap_or_default();
            one.step(&snapshot, (governor, now), true, async |change| act(&snapshot, change)).await;
            self.0.insert(name, one);
        }
        for trial in gone.into_values().flat_map(|one| one.trials) {
            let reason = "its target went before it could be checked".into();
            governor.log.conclude(trial.id, &Figures::new(), Outcome::Reverted, reason);
        }
    }
}
