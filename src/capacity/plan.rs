//! From a history and the nodes' limits to a plan. It is a pure function of the two.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    Error, Estimate, History, Horizon, Refresh,
    forecast::{Forecast, Forecaster},
    measure::{self, LOAD},
};
use crate::collections::sort_by_key;

/// A factor beyond these is a slip, such as a percentage.
const GROWTH: std::ops::RangeInclusive<f64> = 0.01..=1000.0;

/// What a plan takes as given. The default is one node without limits, and no growth but the trend.
pub(crate) struct Assumptions {
    /// What if every measure were this many times its forecast: 1.5 is half as much again.
    pub(crate) growth: f64,
    /// The nodes that the cluster has.
    pub(crate) nodes: usize,
    /// The nodes that stay, however low the load.
    pub(crate) nodes_min: usize,
    /// How much of each measure one node has, before its reserve is taken off.
    pub(crate) limits: BTreeMap<String, f64>,
    /// Each horizon sees the history only up to its last refresh.
    pub(crate) is_scheduled: bool,
}

/// Forecasts at each horizon, and what runs out. Times are in milliseconds since 1970.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// The what-if factor, which is in every figure.
    pub growth: f64,
    /// The nodes that the cluster has.
    pub nodes: usize,
    /// The days that have history.
    pub history_days: usize,
    /// The end of the history.
    pub history_until_ms: i64,
    /// The length of one of its steps.
    pub step_hours: usize,
    /// How much of each measure the nodes can take, less a reserve.
    pub capacity: BTreeMap<String, f64>,
    /// The nearest first.
    pub horizons: Vec<Outlook>,
    /// What may run out within the longest horizon that has a forecast. The first runs out first.
    pub shortages: Vec<Shortage>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

/// The forecast for the week that ends at one horizon.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outlook {
    /// How far ahead that is.
    pub horizon: Horizon,
    /// The share of outcomes that its intervals are to hold.
    pub interval_percent: u8,
    /// How often a running cluster's is renewed.
    pub refresh: Refresh,
    /// The days of history that it needs. With fewer, it has no figures.
    pub days_needed: usize,
    /// The end of the history that it has seen.
    pub as_of_ms: i64,
    /// When it will see more, if it keeps to a calendar.
    pub next_refresh_ms: Option<i64>,
    /// The end of its week.
    pub until_ms: i64,
    /// The highest step of that week, by measure.
    pub peaks: BTreeMap<String, Estimate>,
    /// The nodes that those peaks need, if any measure has a limit.
    pub nodes: Option<Estimate>,
    /// The load in each step of that week.
    pub load_by_step: Vec<Estimate>,
}

/// A measure that may pass its [capacity](Plan::capacity).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shortage {
    /// Its name.
    pub measure: String,
    /// When the forecast passes it, if it does.
    pub expected_ms: Option<i64>,
    /// When the interval's upper end does.
    pub earliest_ms: i64,
}

impl Assumptions {
    pub(super) fn check(&self) -> Result<(), Error> {
        let is_bad = |(_, limit): &(&String, &f64)| !(1e-9..=1e18).contains(*limit);
        let cause = if !GROWTH.contains(&self.growth) {
            let least = GROWTH.start();
            let most = GROWTH.end();
            let growth = self.growth;
            format!("growth is a factor from {least} to {most}, such as 1.5, and not {growth}")
        } else if self.nodes == 0 {
            "a cluster has at least one node".into()
        } else if let Some((measure, limit)) = self.limits.iter().find(is_bad) {
            format!("a node's limit of {measure:?} must be above 0 and below 1e18, and not {limit}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }

    fn usable(&self, measure: &str) -> Option<f64> {
        Some(self.limits.get(measure)? * measure::usable_share(measure))
    }

    /// Each end of the interval is that of the measure that needs the most.
    fn nodes_for(&self, peaks: &BTreeMap<String, Estimate>) -> Option<Estimate> {
        let most = |end: fn(&Estimate) -> f64| {
            let needs =
                peaks.iter().filter_map(|(name, peak)| Some(end(peak) / self.usable(name)?));
            Some(needs.reduce(f64::max)?.ceil().max(self.nodes_min as f64))
        };
        let low = most(|peak| peak.low)?;
        let high = most(|peak| peak.high)?;
        Some(Estimate { expected: most(|peak| peak.expected)?, low, high })
    }
}

impl Default for Assumptions {
    fn default() -> Self {
        Self { growth: 1.0, nodes: 1, nodes_min: 1, limits: BTreeMap::new(), is_scheduled: false }
    }
}

impl History {
    /// Forecasts every measure. This computes for up to seconds, so keep it off the schedulers.
    ///
    /// # Errors
    /// If an assumption cannot work.
    pub(crate) fn plan(&self, given: &Assumptions) -> Result<Plan, Error> {
        given.check()?;
        let mut forecasters = Forecaster::for_each_measure(self);
        let end = self.len();
        let mut notes = self.notes.clone();
        let history_days = most_days(&forecasters, end);
        let horizons = Horizon::ALL.map(|horizon| self.outlook(horizon, &mut forecasters, given));
        let mut capacity = BTreeMap::new();
        let mut shortages = Vec::new();
        for (name, forecaster) in &mut forecasters {
            let lacks = |it: &&Outlook| !it.peaks.is_empty() && !it.peaks.contains_key(*name);
            if let Some(Outlook { horizon, .. }) = horizons.iter().find(lacks) {
                notes.push(format!("{name:?} has too little history for {horizon} and beyond"));
            }
            if let Some(total) = given.usable(name).map(|each| each * given.nodes as f64) {
                capacity.insert((*name).to_owned(), total);
                shortages.extend(self.shortage(name, forecaster, total / given.growth));
            }
        }
        sort_by_key(&mut shortages, |it| (it.expected_ms.unwrap_or(i64::MAX), it.earliest_ms));
        if !given.is_scheduled {
            let unused = given.limits.keys().filter(|name| !self.series.contains_key(*name));
            notes.extend(unused.map(|name| format!("{name:?} has a limit, but no history")));
        }
        Ok(Plan {
            growth: given.growth,
            nodes: given.nodes,
            history_days,
            history_until_ms: self.time(end) * 1000,
            step_hours: 24 / self.per_day(),
            capacity,
            horizons: horizons.into(),
            shortages,
            notes,
        })
    }

    fn outlook(
        &self,
        horizon: Horizon,
        forecasters: &mut [(&str, Forecaster<'_>)],
        given: &Assumptions,
    ) -> Outlook {
        let end = self.len();
        let per_day = self.per_day();
        let days_needed = horizon.days_needed();
        let is_scheduled = given.is_scheduled && end > 0;
        let calendar = horizon.spec().refresh.around(self.time(end)).filter(|_| is_scheduled);
        // A horizon that has just got enough history does not wait for its next refresh.
        let origin = (calendar.map_or(end, |[last, _]| self.steps_until(last))..end)
            .step_by(per_day)
            .find(|&origin| most_days(forecasters, origin) >= days_needed)
            .unwrap_or(end);
        let week = (horizon.days() - 7) * per_day..horizon.days() * per_day;
        let mut peaks = BTreeMap::new();
        let mut load_by_step = Vec::new();
        for (name, forecaster) in forecasters {
            let Some(forecast) = forecaster.forecast(origin, horizon) else { continue };
            peaks.insert((*name).to_owned(), forecast.peak(week.clone()).times(given.growth));
            if *name == LOAD {
                load_by_step = week.clone().map(|at| forecast.at(at).times(given.growth)).collect();
            }
        }
        Outlook {
            horizon,
            interval_percent: horizon.spec().interval_percent,
            refresh: horizon.spec().refresh,
            days_needed,
            as_of_ms: self.time(origin) * 1000,
            next_refresh_ms: calendar.map(|[_, next]| next * 1000),
            until_ms: self.time(origin + week.end) * 1000,
            nodes: given.nodes_for(&peaks),
            peaks,
            load_by_step,
        }
    }

    /// From all the history. Each step is judged by the nearest horizon that reaches it.
    fn shortage(
        &self,
        name: &str,
        forecaster: &mut Forecaster<'_>,
        limit: f64,
    ) -> Option<Shortage> {
        let end = self.len();
        let per_day = self.per_day();
        let forecasts = Horizon::ALL.into_iter().map_while(|horizon| {
            Some((horizon.days() * per_day, forecaster.forecast(end, horizon)?))
        });
        let forecasts: Vec<(usize, Forecast)> = forecasts.collect();
        let passes = |side: fn(Estimate) -> f64| {
            let mut peaks = (0..).map_while(|step| {
                let (_, forecast) = forecasts.iter().find(|(reach, _)| step < *reach)?;
                Some(forecast.peak(step..step + 1))
            });
            Some(self.time(end + peaks.position(|peak| side(peak) > limit)?) * 1000)
        };
        let earliest_ms = passes(|peak| peak.high)?;
        Some(Shortage { measure: name.into(), expected_ms: passes(|it| it.expected), earliest_ms })
    }
}

fn most_days(forecasters: &[(&str, Forecaster<'_>)], origin: usize) -> usize {
    forecasters.iter().map(|(_, forecaster)| forecaster.days_before(origin)).max().unwrap_or(0)
}
