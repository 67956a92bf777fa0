//! The three checks before any action: evidence, safety and benefit. Pure.

use std::time::Duration;

use super::{Action, Figures, Mode, decision::figures};

/// What a rule wants done, with all that the gate needs to judge it.
#[derive(Debug, Clone)]
pub(super) struct Proposal {
    pub(super) action: Action,
    pub(super) target: String,
    /// What to do and why, in a sentence.
    text: String,
    pub(super) signal: Signal,
    pub(super) guards: Vec<Guard>,
    /// The architect has no means to carry it out.
    pub(super) is_advice: bool,
    /// Only advice can do without.
    pub(super) benefit: Option<Benefit>,
    pub(super) evidence: Figures,
    pub(super) predicted: Figures,
    /// A figure that tells kinds of load apart. What failed under one may be tried under another.
    pub(super) regime: f64,
}

/// How long, and in how many samples, the cause was seen; and how much of each is needed.
#[derive(Debug, Clone, Copy)]
pub(super) struct Signal {
    pub(super) held: Duration,
    pub(super) held_min: Duration,
    pub(super) samples: u32,
    pub(super) samples_min: u32,
}

/// Something that must hold after the action.
#[derive(Debug, Clone)]
pub(super) enum Guard {
    AtMost {
        what: &'static str,
        value: f64,
        limit: f64,
    },
    AtLeast {
        what: &'static str,
        value: f64,
        limit: f64,
    },
    /// A majority of a group's voters is alive.
    Quorum {
        live: usize,
        voters: usize,
    },
    /// Replicas are as well spread over zones and regions as before.
    Spread {
        is_kept: bool,
    },
    /// One more move is within the budget of a minute.
    Moves {
        made: usize,
        budget: usize,
    },
}

/// What the model expects of one figure.
#[derive(Debug, Clone, Copy)]
pub(super) struct Benefit {
    pub(super) figure: &'static str,
    pub(super) before: f64,
    pub(super) after: f64,
    pub(super) is_more_better: bool,
    /// The share of `before` by which it must improve.
    pub(super) gain_min: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Verdict {
    /// Nothing is done or recorded.
    Wait,
    Reject(String),
    Recommend,
    Apply,
}

/// `is_held_back` after a failure of the same action on the same target.
pub(super) fn judge(
    proposal: &Proposal,
    mode: Mode,
    is_held_back: bool,
    is_approved: bool,
) -> Verdict {
    if mode == Mode::Off || is_held_back || !proposal.signal.is_sustained() {
        return Verdict::Wait;
    }
    if let Some(danger) = proposal.guards.iter().find_map(Guard::danger) {
        return Verdict::Reject(danger);
    }
    match (proposal.benefit, mode) {
        (None, _) => Verdict::Recommend,
        (Some(benefit), _) if !benefit.is_enough() => {
            Verdict::Reject("that is too little to be worth it".into())
        }
        (Some(_), _) if proposal.is_advice => Verdict::Recommend,
        (Some(_), Mode::Recommend) if !is_approved => Verdict::Recommend,
        (Some(_), _) => Verdict::Apply,
    }
}

impl Proposal {
    pub(super) fn new(action: Action, target: impl ToString, signal: Signal, text: String) -> Self {
        let (guards, evidence, predicted) = Default::default();
        let target = target.to_string();
        Self {
            action,
            target,
            text,
            signal,
            guards,
            is_advice: false,
            benefit: None,
            evidence,
            predicted,
            regime: 0.0,
        }
    }

    pub(super) fn seeing<const N: usize>(mut self, evidence: [(&str, f64); N]) -> Self {
        self.evidence.extend(figures(evidence));
        self
    }

    pub(super) fn guarded(mut self, guards: impl IntoIterator<Item = Guard>) -> Self {
        self.guards.extend(guards);
        self
    }

    pub(super) fn predicting<const N: usize>(mut self, predicted: [(&str, f64); N]) -> Self {
        self.predicted.extend(figures(predicted));
        self
    }

    pub(super) fn expecting(self, benefit: Benefit) -> Self {
        let Benefit { figure, before, after, .. } = benefit;
        let this = self.seeing([(figure, before)]).predicting([(figure, after)]);
        Self { benefit: Some(benefit), ..this }
    }

    pub(super) fn is_safe(&self) -> bool {
        self.guards.iter().all(|guard| guard.danger().is_none())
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

impl Signal {
    pub(super) fn is_sustained(&self) -> bool {
        self.held >= self.held_min && self.samples >= self.samples_min
    }
}

impl Guard {
    pub(super) fn at_most(what: &'static str, value: usize, limit: usize) -> Self {
        Self::AtMost { what, value: value as f64, limit: limit as f64 }
    }

    pub(super) fn at_least(what: &'static str, value: usize, limit: usize) -> Self {
        Self::AtLeast { what, value: value as f64, limit: limit as f64 }
    }

    /// Written so that a figure that is not a number fails.
    pub(super) fn danger(&self) -> Option<String> {
        match *self {
            Self::AtMost { value, limit, .. } if value <= limit => None,
            Self::AtLeast { value, limit, .. } if value >= limit => None,
            Self::Quorum { live, voters } if live > voters / 2 => None,
            Self::Spread { is_kept: true } => None,
            Self::Moves { made, budget } if made < budget => None,
            Self::AtMost { what, value, limit } => Some(format!(
                "{what} would be {}, and may be at most {}",
                number(value),
                number(limit)
            )),
            Self::AtLeast { what, value, limit } => Some(format!(
                "{what} would be {}, and must be at least {}",
                number(value),
                number(limit)
            )),
            Self::Quorum { live, voters } => {
                Some(format!("only {live} of {voters} voters would be alive"))
            }
            Self::Spread { .. } => Some("it would crowd replicas into a zone or region".into()),
            Self::Moves { budget, .. } => {
                Some(format!("the budget of {budget} moves a minute is spent"))
            }
        }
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
