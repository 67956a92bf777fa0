//! Scores the forecast on a history's own past, beside "same as last week".

use jiff::Timestamp;
use serde::Serialize;

use super::{Estimate, History, Horizon, forecast::Forecaster, stats::max};

/// How the forecasts of one measure at one horizon fared in the week that ends at that horizon.
#[derive(Debug, Serialize)]
pub(crate) struct Score {
    /// What was forecast.
    pub(crate) measure: String,
    /// How far ahead.
    pub(crate) horizon: Horizon,
    /// The share of outcomes that the intervals were to hold.
    pub(crate) interval_percent: u8,
    /// The days on which a forecast was made. Their weeks overlap.
    pub(crate) forecasts: usize,
    /// For each step of the week.
    pub(crate) steps: Accuracy,
    /// For the week's highest step.
    pub(crate) peaks: Accuracy,
}

/// Errors and widths are sums of sizes, over the sum of the outcomes.
#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Accuracy {
    /// The forecast's error.
    pub(crate) error: f64,
    /// The error of repeating the last week that the forecast had seen.
    pub(crate) last_week_error: f64,
    /// The share of outcomes that the intervals held.
    pub(crate) coverage: f64,
    /// The intervals' width.
    pub(crate) width: f64,
}

#[derive(Default)]
struct AccuracySums {
    cases: f64,
    held: f64,
    outcomes: f64,
    errors: f64,
    last_week_errors: f64,
    widths: f64,
}

impl History {
    /// Makes a forecast on each day, from the history before that day alone, and scores it. With
    /// `from`, earlier days are only learnt from. A horizon with nothing to score is left out. This
    /// computes for up to seconds, so keep it off the schedulers.
    pub(crate) fn backtest(&self, from: Option<Timestamp>) -> Vec<Score> {
        let first = from.map_or(0, |time| self.steps_until(time.as_second()));
        let mut scores = Vec::new();
        for (measure, mut forecaster) in Forecaster::for_each_measure(self) {
            let score = |horizon| self.score(measure, &mut forecaster, horizon, first);
            scores.extend(Horizon::ALL.into_iter().filter_map(score));
        }
        scores
    }

    fn score(
        &self,
        measure: &str,
        forecaster: &mut Forecaster<'_>,
        horizon: Horizon,
        first: usize,
    ) -> Option<Score> {
        let values = &self.series[measure];
        let per_day = self.per_day();
        let period = 7 * per_day;
        let reach = horizon.days() * per_day;
        let mut steps = AccuracySums::default();
        let mut peaks = AccuracySums::default();
        for origin in (first..=values.len().checked_sub(reach)?).step_by(per_day) {
            let Some(forecast) = forecaster.forecast(origin, horizon) else { continue };
            let last_week = &values[origin - period..origin];
            let ahead = &values[origin..];
            let week = reach - period..reach;
            for step in week.clone() {
                steps.add(ahead[step], last_week[step % period], forecast.at(step));
            }
            let [outcome, last] =
                [&ahead[week.clone()], last_week].map(|it| max(it.iter().copied()));
            peaks.add(outcome, last, forecast.peak(week));
        }
        Some(Score {
            measure: measure.to_owned(),
            horizon,
            interval_percent: horizon.spec().interval_percent,
            forecasts: peaks.cases as usize,
            steps: steps.accuracy()?,
            peaks: peaks.accuracy()?,
        })
    }
}

impl AccuracySums {
    /// Both methods are scored on the same cases.
    fn add(&mut self, outcome: f64, last_week: f64, Estimate { expected, low, high }: Estimate) {
        if !outcome.is_nan() && !last_week.is_nan() {
            self.cases += 1.0;
            self.held += f64::from((low..=high).contains(&outcome));
            self.outcomes += outcome;
            self.errors += (outcome - expected).abs();
            self.last_week_errors += (outcome - last_week).abs();
            self.widths += high - low;
        }
    }

    fn accuracy(&self) -> Option<Accuracy> {
        (self.outcomes > 0.0).then(|| Accuracy {
            error: self.errors / self.outcomes,
            last_week_error: self.last_week_errors / self.outcomes,
            coverage: self.held / self.cases,
            width: self.widths / self.outcomes,
        })
    }
}
