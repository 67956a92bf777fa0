//! The level of a series without its cycles: where it is, where it goes, and how far it strays.

use crate::capacity::stats::{mean, median, or, spread};

/// Growth is measured over twice the horizon, and over this at least.
const GROWTH_DAYS_MIN: usize = 91;

/// The level now is a blend of the medians over the last so many days.
const LEVEL_DAYS: [usize; 4] = [3, 7, 14, 28];

/// Growth within this many standard errors of none is taken for chance.
const CHANCE: f64 = 2.0;

/// The share of the last day's excess that is left a day later.
const FADING: f64 = 0.6;

pub(super) struct Trend {
    level: f64,
    growth: Growth,
    /// How far the last day was above the level.
    excess: f64,
    /// The variance that a week adds to the level's logarithm.
    wander: f64,
    /// The weeks of history that the growth was fitted to.
    weeks: f64,
}

/// By a steady amount or by a steady rate, each as far as it fits the past.
#[derive(Clone, Copy)]
struct Growth {
    /// What a day adds to the level.
    amount: f64,
    /// What a day adds to its logarithm.
    rate: f64,
    /// The weight of `rate`.
    compounding: f64,
}

impl Trend {
    /// `days` has the level of each day, oldest first, and some are known.
    pub(super) fn fit(days: &[f64], horizon_days: usize) -> Self {
        let known = days.iter().enumerate().rev().filter(|(_, level)| !level.is_nan());
        let first = known.take(GROWTH_DAYS_MIN.max(2 * horizon_days)).last();
        let days = &days[first.map_or(0, |(at, _)| at)..];
        let weeks = days.len() as f64 / 7.0;
        let growth = Growth::fit(days);

        let weekly = days.rchunks_exact(7).rev().map(|week| median(week.iter().copied()));
        let weekly: Vec<_> = weekly.collect();
        let variance = |apart: usize| {
            let pairs = weekly.iter().zip(weekly.iter().skip(apart));
            let surprises = pairs.map(|(&from, &to)| {
                (to - growth.after(from, 7.0 * apart as f64)) / to.midpoint(from)
            });
            // The growth was fitted to these same weeks, and has taken a part of their surprise.
            spread(surprises).powi(2) * weeks / (weeks - apart as f64)
        };
        // What is as large over one week as over many is noise, and mostly does not add up.
        let apart = (weekly.len() / 3).max(2);
        let short = or(variance(1), 0.0);
        let wander = ((variance(apart) - short) / (apart - 1) as f64).max(short / 4.0);

        // A few weeks say little of their own wandering, so they must show more.
        let chance =
            (CHANCE / 7.0).powi(2) * wander / weeks * (1.0 + 4.0 / (weeks - 2.0).max(0.01));
        let trust = (1.0 - chance / growth.rate.powi(2)).max(0.0);
        let growth = Growth { amount: growth.amount * trust, rate: growth.rate * trust, ..growth };
        let as_of_now = days.iter().enumerate();
        let as_of_now =
            as_of_now.map(|(at, &day)| growth.after(day, (days.len() - at) as f64 - 0.5));
        let as_of_now: Vec<_> = as_of_now.collect();
        let level = blended_level(&as_of_now);
        let excess = or(as_of_now[days.len() - 1] - level, 0.0);
        Self { level, growth, excess, wander, weeks }
    }

    pub(super) fn level(&self, days_ahead: f64) -> f64 {
        self.growth.after(self.level, days_ahead) + self.excess * FADING.powf(days_ahead)
    }

    pub(super) fn grown(&self, level: f64, days: f64) -> f64 {
        self.growth.after(level, days)
    }

    /// The standard deviation of the level's logarithm, beyond that of the first week: from its
    /// wandering, from the error of the growth, and from not knowing whether that compounds.
    pub(super) fn drift(&self, days_ahead: f64) -> f64 {
        let ahead = (days_ahead / 7.0 - 0.5).max(0.0);
        let [steady, compound] = self.growth.both_after(self.level, days_ahead);
        let weight = self.growth.compounding;
        let doubt =
            weight * (1.0 - weight) * ((compound - steady) / compound.midpoint(steady)).powi(2);
        (self.wander * (ahead + ahead.powi(2) / self.weeks) + or(doubt, 0.0)).sqrt()
    }

    /// The degrees of freedom behind the drift.
    pub(super) fn freedom(&self) -> f64 {
        (self.weeks - 1.0).clamp(2.0, 4.0)
    }
}

impl Growth {
    fn fit(days: &[f64]) -> Self {
        // One jump in level is in a third of these pairs at most, so it is not taken for growth.
        let lag = 7 * (days.len() / 28).max(1);
        let pairs = || days.iter().copied().zip(days.iter().copied().skip(lag));
        let amount = or(median(pairs().map(|(from, to)| to - from)) / lag as f64, 0.0);
        let rate = or(median(pairs().map(|(from, to)| (to / from).ln())) / lag as f64, 0.0);
        let undecided = Self { amount, rate, compounding: 0.5 };
        let [steady, compound] = [0, 1].map(|kind| {
            mean(pairs().map(|(from, to)| {
                (to - undecided.both_after(from, lag as f64)[kind]).abs() / to.midpoint(from)
            }))
        });
        // The odds of the two, with a week as one observation.
        let odds = (compound / steady).powf(days.len() as f64 / 7.0);
        Self { compounding: or(1.0 / (1.0 + odds), 0.0), ..undecided }
    }

    fn both_after(self, level: f64, days: f64) -> [f64; 2] {
        [(level + self.amount * days).max(0.0), level * (self.rate * days).min(50.0).exp()]
    }

    fn after(self, level: f64, days: f64) -> f64 {
        let [steady, compound] = self.both_after(level, days);
        steady + (compound - steady) * self.compounding
    }
}

/// A long median suits a level that returns, and a short one a level that moves on. Each counts by
/// how well it foretold the following week in the past.
fn blended_level(days: &[f64]) -> f64 {
    let recent = |end: usize, span: usize| {
        median(days[..end].iter().rev().copied().filter(|it| !it.is_nan()).take(span))
    };
    let mut sum = 0.0;
    let mut weights = 0.0;
    for span in LEVEL_DAYS {
        let ends = (7..days.len()).rev().take(56);
        let misses = ends.map(|end| {
            let level = recent(end, span);
            mean(days[end..].iter().take(7).map(|day| (day - level).abs() / day.midpoint(level)))
        });
        let weight = (1e-6 + or(mean(misses), 0.0)).powi(-4);
        sum += weight * recent(days.len(), span);
        weights += weight;
    }
    sum / weights
}
