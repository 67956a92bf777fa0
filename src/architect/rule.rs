//! The one loop that every rule goes through: observe, propose, pass the gate, act, verify, and
//! undo what did not help. A rule is pure; its caller brings the sample and applies the changes.

use std::{collections::BTreeMap, time::Duration};

use futures_util::FutureExt;
use tokio::time::Instant;

use super::{
    Config, Outcome,
    decision::{Figures, add_figures},
    gate::DecisionGate,
    proposal::{Benefit, Candidate, Proposal, number},
};
use crate::codec::units::duration;

pub(crate) trait Rule: Default {
    /// What it is shown at each turn.
    type Sample;
    /// What its caller applies for it.
    type Change;

    /// The actions that may await their verification at once.
    const TRIALS_MAX: usize = 1;

    fn observe(&mut self, sample: &Self::Sample, config: &Config, now: Instant);

    /// In the order of preference. The first that passes the gate is taken.
    fn propose(&self, sample: &Self::Sample, config: &Config) -> Vec<Candidate<Self::Change>>;

    /// A rule that only advises has nothing to review.
    fn review(
        &mut self,
        _: &mut Trial<Self::Change>,
        _: &Self::Sample,
        _: &Config,
    ) -> Review<Self::Change> {
        None
    }
}

/// An action that has been taken, and not yet judged.
pub(crate) struct Trial<C> {
    /// Of its decision.
    id: u64,
    began: Instant,
    pub(super) proposal: Proposal,
    pub(super) benefit: Benefit,
    pub(super) change: C,
    pub(super) age: Duration,
    /// Its age when it first took effect, for an action that takes a while to.
    pub(super) effective_at: Option<Duration>,
}

/// `None` while it is too early to say.
pub(crate) type Review<C> = Option<TrialResult<C>>;

pub(crate) struct TrialResult<C> {
    observed: Figures,
    pub(super) reason: String,
    undo: Option<C>,
    /// `None` if the action has helped.
    cooldown: Option<Duration>,
}

impl<C> Trial<C> {
    /// Whether it `is_effective`, and first was at least `settle` ago.
    pub(super) fn has_settled(&mut self, is_effective: bool, settle: Duration) -> bool {
        is_effective && self.age >= *self.effective_at.get_or_insert(self.age) + settle
    }

    /// A figure of its proposal's evidence.
    pub(super) fn before(&self, figure: &str) -> f64 {
        self.proposal.evidence[figure]
    }

    /// It helped, and the figure of its benefit is now `observed`.
    pub(super) fn helped(&self, observed: f64) -> TrialResult<C> {
        let figure = self.benefit.figure;
        let reason = format!("{} went to {}", figure.replace('_', " "), number(observed));
        let result = TrialResult { observed: Figures::new(), reason, undo: None, cooldown: None };
        result.seeing(&[(figure, observed)])
    }

    /// It did not help: `undo` it, and do not try it again for `cooldown`, or longer if it keeps
    /// failing.
    pub(super) fn failed(
        &self,
        observed: f64,
        reason: &str,
        undo: Option<C>,
        cooldown: Duration,
    ) -> TrialResult<C> {
        let reason = reason.to_owned();
        TrialResult { reason, undo, cooldown: Some(cooldown), ..self.helped(observed) }
    }
}

impl<C> TrialResult<C> {
    /// Says that its figure was worked out, not measured.
    pub(super) fn estimated(mut self) -> Self {
        for (figure, value) in std::mem::take(&mut self.observed) {
            self.observed.insert(format!("estimated_{figure}"), value);
        }
        Self { reason: format!("by estimate, {}", self.reason), ..self }
    }

    pub(super) fn seeing(mut self, observed: &[(&str, f64)]) -> Self {
        add_figures(&mut self.observed, observed);
        self
    }
}

/// Applies a change, or says why it cannot.
type Apply<'a, C> = &'a dyn Fn(&C) -> Result<(), String>;

/// A rule, and its actions that await verification.
pub(crate) struct RuleRunner<R: Rule> {
    pub(super) rule: R,
    trials: Vec<Trial<R::Change>>,
}

impl<R: Rule> Default for RuleRunner<R> {
    fn default() -> Self {
        Self { rule: R::default(), trials: Vec::new() }
    }
}

impl<R: Rule> RuleRunner<R> {
    pub(super) fn has_trials(&self) -> bool {
        !self.trials.is_empty()
    }

    /// Takes over the verification of an action that has passed another architect's gate.
    pub(super) fn adopt(&mut self, proposal: Proposal, change: R::Change, gate: &DecisionGate) {
        let id = gate.log.record(None, &proposal, Outcome::Pending, None);
        self.begin_trial(id, proposal, change, gate.now);
    }

    fn begin_trial(&mut self, id: u64, proposal: Proposal, change: R::Change, began: Instant) {
        let benefit = proposal.benefit.expect("only advice has no benefit, and it is not applied");
        let age = Duration::ZERO;
        self.trials.push(Trial { id, began, proposal, benefit, change, age, effective_at: None });
    }

    /// One turn of a rule whose changes are to this node, and so need no waiting.
    pub(super) fn step_locally(
        &mut self,
        sample: &R::Sample,
        gate: &mut DecisionGate,
        apply: Apply<'_, R::Change>,
    ) {
        let turn = self.step(sample, gate, true, async |change| apply(change));
        turn.now_or_never().expect("a turn waits for nothing but its changes");
    }

    /// One turn of the loop. Unless it `may_decide`, it only observes and verifies.
    pub(super) async fn step(
        &mut self,
        sample: &R::Sample,
        gate: &mut DecisionGate,
        may_decide: bool,
        mut apply: impl AsyncFnMut(&R::Change) -> Result<(), String>,
    ) {
        self.rule.observe(sample, &gate.config, gate.now);
        let mut has_undone = false;
        for mut trial in std::mem::take(&mut self.trials) {
            trial.age = gate.now - trial.began;
            let Some(result) = self.rule.review(&mut trial, sample, &gate.config) else {
                self.trials.push(trial);
                continue;
            };
            let TrialResult { observed, mut reason, undo, cooldown } = result;
            let Some(cooldown) = cooldown else {
                gate.verify(trial.id, &trial.proposal, &observed, reason);
                continue;
            };
            has_undone = true;
            if let Some(undo) = &undo
                && let Err(why) = apply(undo).await
            {
                reason += &format!(", and cannot be undone: {why}");
            }
            let cooldown = gate.begin_cooldown(&trial.proposal, cooldown);
            reason += &format!("; next try in {} or later", duration::format(cooldown));
            gate.log.conclude(trial.id, &observed, Outcome::Reverted, reason);
        }
        // After an undoing the sample is out of date.
        if !may_decide || has_undone {
            return;
        }
        // One action a turn, since each changes what is safe for the next.
        let trials_max = R::TRIALS_MAX.min(self.trials.len() + 1);
        for Candidate { mut proposal, change } in self.rule.propose(sample, &gate.config) {
            let is_busy = self.trials.len() >= trials_max
                || self.trials.iter().any(|trial| trial.proposal.target == proposal.target);
            if change.is_some() && is_busy {
                continue;
            }
            proposal.is_advice = change.is_none();
            let (Some(id), Some(change)) = (gate.submit(&proposal), change) else { continue };
            match apply(&change).await {
                Ok(()) => self.begin_trial(id, proposal, change, gate.now),
                Err(why) => {
                    gate.begin_cooldown(&proposal, Duration::from_secs(1));
                    let reason = format!("it could not be carried out: {why}");
                    gate.log.conclude(id, &Figures::new(), Outcome::Reverted, reason);
                }
            }
        }
    }
}

/// One instance of a rule for each of a changing number of named things on this node.
#[derive(Default)]
pub(crate) struct RuleRunners<R: Rule>(BTreeMap<String, RuleRunner<R>>);

impl<R: Rule> RuleRunners<R> {
    pub(super) fn step(
        &mut self,
        samples: impl IntoIterator<Item = (String, R::Sample)>,
        gate: &mut DecisionGate,
        apply: impl Fn(&R::Sample, &R::Change) -> Result<(), String>,
    ) {
        let mut gone = std::mem::take(&mut self.0);
        for (name, sample) in samples {
            let mut runner = gone.remove(&name).unwrap_or_default();
            runner.step_locally(&sample, gate, &|change| apply(&sample, change));
            self.0.insert(name, runner);
        }
        for trial in gone.into_values().flat_map(|runner| runner.trials) {
            let reason = "its target went before it could be checked".into();
            gate.log.conclude(trial.id, &Figures::new(), Outcome::Reverted, reason);
        }
    }
}
