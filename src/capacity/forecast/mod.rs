//! Forecasts one series: a trend, times its cycles, with intervals from its own past errors.
//!
//! Errors are ratios, so the work is done on logarithms, of values raised by a small floor.

mod cycles;
#[cfg(test)]
mod tests;
mod trend;

use std::{ops::Range, rc::Rc};

use self::trend::Trend;
use super::{
    Estimate, History, Horizon,
    stats::{deviations, max, mean, median, or, quantile, spread},
};
use crate::collections::VecMap;

/// The share of the mean that is added to every value, so that zero has a logarithm.
const FLOOR: f64 = 0.05;

/// The past weeks whose errors set the intervals.
const TRIAL_WEEKS: usize = 16;

/// The past weeks that show how far a peak stands out.
const PEAK_WEEKS: usize = 5;

pub(super) struct Forecaster<'a> {
    /// Evenly spaced and not negative. A gap is NaN.
    values: &'a [f64],
    per_day: usize,
    /// By the number of values that each has seen.
    fits: VecMap<usize, Option<Rc<Fit>>>,
}

/// The cycles and levels that are learnt from the values before some origin.
struct Fit {
    /// What is added to every value, so that zero has a logarithm.
    floor: f64,
    /// For each step of the following week.
    factors: Vec<f64>,
    /// The level of each day, with the floor.
    days: Vec<f64>,
    /// The expected value of each step of that week.
    next_week: Vec<f64>,
    /// The highest of many noisy steps is above the highest expectation, by this factor.
    peak_excess: f64,
}

/// Steps count from the first that the forecast has not seen.
pub(super) struct Forecast {
    fit: Rc<Fit>,
    trend: Trend,
    per_day: usize,
    /// The share of cases that an interval is to hold.
    share: f64,
    /// Half the interval of a step in the first week.
    step_margin: f64,
    peak_margin: f64,
}

impl<'a> Forecaster<'a> {
    pub(super) fn new(values: &'a [f64], per_day: usize) -> Self {
        Self { values, per_day, fits: VecMap::new() }
    }

    pub(super) fn for_each_measure(history: &'a History) -> Vec<(&'a str, Self)> {
        let all = history.series.iter();
        all.map(|(name, values)| (&**name, Self::new(values, history.per_day()))).collect()
    }

    /// The days before `origin` that have a value, counted back from it.
    pub(super) fn days_before(&self, origin: usize) -> usize {
        let days = self.values[..origin].rchunks_exact(self.per_day);
        days.filter(|day| day.iter().any(|value| !value.is_nan())).count()
    }

    /// From the values before `origin` alone. `None` if they are too few.
    pub(super) fn forecast(&mut self, origin: usize, horizon: Horizon) -> Option<Forecast> {
        if self.days_before(origin) < horizon.days_needed() {
            return None;
        }
        let fit = self.fit(origin)?;
        let period = 7 * self.per_day;
        let values = self.values;
        let mut errors = Vec::new();
        let mut busy_errors = Vec::new();
        let mut peak_errors = Vec::new();
        for start in (1..=origin / period).map(|weeks| origin - weeks * period) {
            let week = &values[start..start + period];
            let is_known = |at: &usize| !week[*at].is_nan();
            if peak_errors.len() == TRIAL_WEEKS || !(0..period).any(|at| is_known(&at)) {
                continue;
            }
            let Some(past) = self.fit(start) else { break };
            let error =
                |actual: f64, expected: f64| ((actual + fit.floor) / (expected + fit.floor)).ln();
            let busy = quantile(past.next_week.iter().copied(), 0.75);
            for (&actual, &expected) in week.iter().zip(&past.next_week) {
                errors.push(error(actual, expected));
                busy_errors.extend((expected >= busy).then(|| error(actual, expected)));
            }
            let expected = max((0..period).filter(is_known).map(|at| past.next_week[at]));
            peak_errors.push(error(max(week.iter().copied()), past.peak(expected)));
        }
        if peak_errors.is_empty() {
            return None;
        }

        // The errors of one day go together, so a day counts as one sample.
        let share = f64::from(horizon.spec().interval_percent) / 100.0;
        let weeks = peak_errors.len() as f64;
        let step_margin =
            quantile(errors.iter().map(|it| it.abs()), share * (1.0 + 1.0 / (7.0 * weeks)));
        // A week has one peak. The errors of busy steps stand in for two more.
        let own = spread(peak_errors).powi(2);
        let variance = (own * weeks + 2.0 * or(spread(busy_errors), 0.0).powi(2)) / (weeks + 2.0);
        let peak_margin = deviations(share, weeks + 2.0) * variance.sqrt();
        let trend = Trend::fit(&fit.days, horizon.days());
        let per_day = self.per_day;
        Some(Forecast { fit, trend, per_day, share, step_margin, peak_margin })
    }

    fn fit(&mut self, origin: usize) -> Option<Rc<Fit>> {
        let fit = || Fit::new(&self.values[..origin], self.per_day).map(Rc::new);
        self.fits.entry(origin).or_insert_with(fit).clone()
    }
}

impl Fit {
    fn new(values: &[f64], per_day: usize) -> Option<Self> {
        let period = 7 * per_day;
        let recent = values.iter().rev().copied().filter(|it| !it.is_nan()).take(4 * period);
        let floor = (FLOOR * mean(recent)).max(1e-9);
        let logs: Vec<_> = values.iter().map(|value| (value + floor).ln()).collect();
        let factors: Vec<_> = cycles::learn(&logs, per_day)?.into_iter().map(f64::exp).collect();
        let of_days = factors.rchunks_exact(per_day).cycle();
        let days = values.rchunks_exact(per_day).zip(of_days).map(|(day, factors)| {
            let known = || day.iter().zip(factors).filter(|(value, _)| !value.is_nan());
            mean(known().map(|(value, _)| value + floor)) / mean(known().map(|(_, &factor)| factor))
        });
        let mut days: Vec<_> = days.collect();
        days.reverse();
        let trend = Trend::fit(&days, Horizon::Week.days());
        let weeks = values.rchunks_exact(period).zip(days.rchunks_exact(7));
        let excesses = weeks.map(|(week, days)| {
            let midweek = median(days.iter().copied());
            let level = |at: usize| trend.grown(midweek, (at as f64 + 0.5) / per_day as f64 - 3.5);
            let known = (0..period).filter(|&at| !week[at].is_nan());
            let usual = max(known.map(|at| level(at) * factors[at]));
            (max(week.iter().copied()) + floor) / usual.max(floor)
        });
        let excesses: Vec<f64> = excesses.filter(|it| !it.is_nan()).take(PEAK_WEEKS).collect();
        let peak_excess = median(excesses.iter().copied());
        // The latest week counts for more, within limits.
        let peak_excess = peak_excess * (excesses[0] / peak_excess).clamp(0.8, 1.25).powf(0.3);
        let mut fit = Self { floor, factors, days, next_week: Vec::new(), peak_excess };
        fit.next_week = (0..period).map(|step| fit.expected(&trend, step)).collect();
        Some(fit)
    }

    fn peak(&self, highest_expected: f64) -> f64 {
        ((highest_expected + self.floor) * self.peak_excess - self.floor).max(0.0)
    }

    fn expected(&self, trend: &Trend, step: usize) -> f64 {
        let days_ahead = (step as f64 + 0.5) * 7.0 / self.factors.len() as f64;
        (trend.level(days_ahead) * self.factors[step % self.factors.len()] - self.floor).max(0.0)
    }
}

impl Forecast {
    pub(super) fn at(&self, step: usize) -> Estimate {
        self.around(self.fit.expected(&self.trend, step), self.step_margin, step)
    }

    /// The highest value of a week, if it falls within `steps`.
    pub(super) fn peak(&self, steps: Range<usize>) -> Estimate {
        let expected = steps.map(|step| (step, self.fit.expected(&self.trend, step)));
        let (step, highest) = expected.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
        self.around(self.fit.peak(highest), self.peak_margin, step)
    }

    fn around(&self, expected: f64, margin: f64, step: usize) -> Estimate {
        let drift = self.trend.drift(step as f64 / self.per_day as f64);
        let margin = margin.hypot(deviations(self.share, self.trend.freedom()) * drift);
        let moved = |by: f64| (expected + (expected + self.fit.floor) * by.exp_m1()).max(0.0);
        Estimate { expected, low: moved(-margin), high: moved(margin) }
    }
}
