//! What a rule asks of the gate: an action, with its evidence, its safety and its benefit. Pure.

use std::time::Duration;

use super::{
    Action,
    decision::{Figures, add_figures},
};

/// What a rule wants done, with all that the gate needs to judge it.
#[derive(Debug, Clone)]
pub(crate) struct Proposal {
    pub(super) action: Action,
    pub(super) target: String,
    /// What to do and why, in a sentence.
    text: String,
    pub(super) signal: LoadSignal,
    pub(super) safety: SafetyCheck,
    /// The architect has no means to carry it out.
    pub(super) is_advice: bool,
    /// Only advice can do without.
    pub(super) benefit: Option<Benefit>,
    pub(super) evidence: Figures,
    pub(super) predicted: Figures,
    /// A figure that tells kinds of load apart. What failed under one may be tried under another.
    pub(super) regime: f64,
}

/// A proposal, and the change that carries it out. Advice has none.
pub(crate) struct Candidate<C> {
    pub(super) proposal: Proposal,
    pub(super) change: Option<C>,
}

/// How long, and in how many samples, the cause was seen; and how much of each is needed.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct LoadSignal {
    pub(super) held: Duration,
    pub(super) held_min: Duration,
    pub(super) samples: u32,
    pub(super) samples_min: u32,
}

/// The result of checking what must hold after the action.
#[derive(Debug, Clone, Default)]
pub(crate) struct SafetyCheck {
    /// What would not hold, in words.
    pub(super) violation: Option<String>,
}

/// What the model expects of one figure.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Benefit {
    pub(super) figure: &'static str,
    pub(super) before: f64,
    pub(super) after: f64,
    pub(super) is_more_better: bool,
    /// The share of `before` by which it must improve.
    pub(super) gain_min: f64,
}

impl Proposal {
    pub(super) fn new(
        action: Action,
        target: impl ToString,
        signal: LoadSignal,
        text: String,
    ) -> Self {
        Self {
            action,
            target: target.to_string(),
            text,
            signal,
            safety: SafetyCheck::default(),
            is_advice: false,
            benefit: None,
            evidence: Figures::new(),
            predicted: Figures::new(),
            regime: 0.0,
        }
    }

    pub(super) fn seeing(mut self, evidence: &[(&str, f64)]) -> Self {
        add_figures(&mut self.evidence, evidence);
        self
    }

    pub(super) fn requiring(self, check: SafetyCheck) -> Self {
        Self { safety: self.safety.and(check), ..self }
    }

    pub(super) fn predicting(mut self, predicted: &[(&str, f64)]) -> Self {
        add_figures(&mut self.predicted, predicted);
        self
    }

    pub(super) fn expecting(self, benefit: Benefit) -> Self {
        let Benefit { figure, before, after, .. } = benefit;
        let this = self.seeing(&[(figure, before)]).predicting(&[(figure, after)]);
        Self { benefit: Some(benefit), ..this }
    }

    pub(super) fn by<C>(self, change: C) -> Candidate<C> {
        Candidate { proposal: self, change: Some(change) }
    }

    pub(super) fn into_advice<C>(self) -> Candidate<C> {
        Candidate { proposal: self, change: None }
    }

    pub(super) fn summary(&self) -> String {
        let Some(Benefit { figure, before, after, .. }) = self.benefit else {
            return self.text.clone();
        };
        let figure = figure.replace('_', " ");
        let before = number(before);
        let after = number(after);
        format!("{}; expect {figure} to go from {before} to {after}", self.text)
    }
}

impl LoadSignal {
    pub(super) fn is_sustained(&self) -> bool {
        self.held >= self.held_min && self.samples >= self.samples_min
    }
}

impl SafetyCheck {
    fn new(holds: bool, violation: std::fmt::Arguments<'_>) -> Self {
        Self { violation: (!holds).then(|| violation.to_string()) }
    }

    /// A value that is not a number fails.
    pub(super) fn at_most(what: &str, value: f64, limit: f64) -> Self {
        let holds = value <= limit;
        let [value, limit] = [value, limit].map(number);
        Self::new(holds, format_args!("{what} would be {value}, and may be at most {limit}"))
    }

    pub(super) fn count_at_most(what: &str, count: usize, limit: usize) -> Self {
        Self::at_most(what, count as f64, limit as f64)
    }

    pub(super) fn count_at_least(what: &str, count: usize, limit: usize) -> Self {
        let violation = format_args!("{what} would be {count}, and must be at least {limit}");
        Self::new(count >= limit, violation)
    }

    /// A majority of a group's voters is alive.
    pub(super) fn quorum(live: usize, voters: usize) -> Self {
        Self::new(live > voters / 2, format_args!("only {live} of {voters} voters would be alive"))
    }

    /// Replicas are as well spread over zones and regions as before.
    pub(super) fn spread(is_kept: bool) -> Self {
        Self::new(is_kept, format_args!("it would crowd replicas into a zone or region"))
    }

    /// One more move is within the budget of a minute.
    pub(super) fn moves(made: usize, budget: usize) -> Self {
        Self::new(made < budget, format_args!("the budget of {budget} moves a minute is spent"))
    }

    /// Both must hold. The first violation is the one that is reported.
    pub(super) fn and(self, other: Self) -> Self {
        Self { violation: self.violation.or(other.violation) }
    }
}

impl Benefit {
    pub(super) fn more(figure: &'static str, before: f64, after: f64) -> Self {
        Self { figure, before, after, is_more_better: true, gain_min: 0.0 }
    }

    pub(super) fn less(figure: &'static str, before: f64, after: f64) -> Self {
        Self { is_more_better: false, ..Self::more(figure, before, after) }
    }

    pub(super) fn by_at_least(self, gain_min: f64) -> Self {
        Self { gain_min, ..self }
    }

    pub(super) fn is_enough(&self) -> bool {
        let gain = self.gain_at(self.after);
        gain.is_finite() && gain > 0.0 && gain >= self.gain_min * self.before.abs()
    }

    /// The share of the predicted improvement that `observed` shows.
    pub(super) fn share_reached(&self, observed: f64) -> f64 {
        self.gain_at(observed) / self.gain_at(self.after)
    }

    fn gain_at(&self, value: f64) -> f64 {
        if self.is_more_better { value - self.before } else { self.before - value }
    }
}

/// With about three digits.
pub(super) fn number(value: f64) -> String {
    let scale = match value.abs() {
        100.0.. => 1.0,
        10.0.. => 10.0,
        _ => 100.0,
    };
    ((value * scale).round() / scale + 0.0).to_string()
}

/// A share, for a sentence.
pub(super) fn percent(share: f64) -> String {
    format!("{:.0} %", share * 100.0)
}

pub(super) fn mib(bytes: u64) -> f64 {
    bytes as f64 / (1024.0 * 1024.0)
}

/// Zero if there are no values.
pub(super) fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let add = |(sum, count), value| (sum + value, count + 1_u32);
    let (sum, count) = values.into_iter().fold((0.0, 0), add);
    sum / f64::from(count.max(1))
}
