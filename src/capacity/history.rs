//! Evenly spaced series of a cluster's measures.

use std::collections::BTreeMap;

#[cfg(any(test, feature = "http"))]
use jiff::Timestamp;

use super::stats::or;

pub(super) const HOUR: i64 = 60 * 60;
pub(super) const DAY: i64 = 24 * HOUR;

/// The longest horizon looks back two years for its growth.
pub(super) const DAYS_MAX: usize = 800;

/// Means over steps of an hour or more, for up to 800 days.
#[derive(Debug, Clone)]
pub(crate) struct History {
    /// The start of the first step, in seconds since 1970.
    first: i64,
    /// In seconds. A day has a whole number of steps.
    pub(super) step: i64,
    /// By measure, all of one length. A gap is NaN.
    pub(super) series: BTreeMap<String, Vec<f64>>,
    /// What was left out or merged on reading it.
    pub(crate) notes: Vec<String>,
}

/// A time in seconds since 1970, and a value.
pub(super) type Sample = (i64, f64);

impl History {
    /// A step has the mean of its samples. Sources of one measure are added up, as far as they have
    /// a value in that step.
    pub(super) fn new(
        step: i64,
        sources: &[(String, Vec<Sample>)],
        mut notes: Vec<String>,
    ) -> Self {
        let steps =
            || sources.iter().flat_map(|(_, all)| all).map(|(time, _)| time.div_euclid(step));
        let oldest = steps().min().unwrap_or(0);
        let end = steps().max().map_or(0, |last| last + 1);
        let kept = |at: &i64| end - at <= DAYS_MAX as i64 * DAY / step;
        let first = steps().filter(kept).min().unwrap_or(0);
        if first > oldest {
            notes.push(format!("only the last {DAYS_MAX} days are used"));
        }
        let mut series = BTreeMap::new();
        let length = (end - first) as usize;
        for (measure, samples) in sources.iter().filter(|(_, samples)| !samples.is_empty()) {
            let mut tallies = vec![(0.0, 0.0); length];
            for (time, value) in samples {
                if let Ok(at) = usize::try_from(time.div_euclid(step) - first) {
                    let (sum, count) = &mut tallies[at];
                    *sum += value;
                    *count += 1.0;
                }
            }
            let totals = series.entry(measure.clone()).or_insert_with(|| vec![f64::NAN; length]);
            for (total, (sum, count)) in totals.iter_mut().zip(tallies) {
                if count > 0.0 {
                    *total = or(*total, 0.0) + sum / count;
                }
            }
        }
        Self { first: first * step, step, series, notes }
    }

    /// One row a step and one column a measure, as [`from_csv`](Self::from_csv) reads it.
    #[cfg(any(test, feature = "http"))]
    pub(crate) fn to_csv(&self) -> String {
        let head = ["time".to_owned()].into_iter().chain(self.series.keys().cloned()).collect();
        let rows = (0..self.len()).map(|at| {
            let time = Timestamp::from_second(self.time(at)).unwrap_or_default();
            let values = self.series.values().map(|values| match values[at] {
                gap if gap.is_nan() => String::new(),
                value => value.to_string(),
            });
            [time.to_string()].into_iter().chain(values).collect::<Vec<_>>()
        });
        let mut writer = csv::Writer::from_writer(Vec::new());
        for row in [head].into_iter().chain(rows) {
            writer.write_record(row).expect("the rows are of one length, and go to memory");
        }
        String::from_utf8_lossy(&writer.into_inner().expect("they go to memory")).into_owned()
    }

    pub(super) fn len(&self) -> usize {
        self.series.values().next().map_or(0, Vec::len)
    }

    pub(super) fn per_day(&self) -> usize {
        (DAY / self.step) as usize
    }

    /// When a step starts.
    pub(super) fn time(&self, at: usize) -> i64 {
        self.first + at as i64 * self.step
    }

    /// How many steps have ended by `time`.
    pub(super) fn steps_until(&self, time: i64) -> usize {
        (time.saturating_sub(self.first) / self.step).clamp(0, self.len() as i64) as usize
    }
}

/// A time in milliseconds since 1970, for people.
#[cfg(feature = "cli")]
pub(crate) fn date(time_ms: i64) -> String {
    Timestamp::from_millisecond(time_ms).unwrap_or_default().strftime("%a %F %R").to_string()
}
