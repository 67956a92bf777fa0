//! The daily and weekly cycles of a series, as one factor for each step of the week.

use augurs::{
    Fit,
    mstl::{MSTLModel, stlrs},
};

use crate::capacity::stats::{median, or};

/// Enough to outvote a holiday, and few enough to follow a change of habits.
const WEEKS: usize = 8;

/// The repeats of a cycle over which its shape is smoothed: the decomposition's usual number.
const SMOOTHING: usize = 11;

/// A value further from its usual than this many median deviations is pulled in to there.
const OUTLIER: f64 = 3.0;

/// The logarithms of the factors for the week that follows `logs`. `None` with data in fewer than
/// two weeks.
pub(super) fn learn(logs: &[f64], per_day: usize) -> Option<Vec<f64>> {
    let period = 7 * per_day;
    let has_data = |(_, week): &(usize, &[f64])| week.iter().any(|value| !value.is_nan());
    let mut weeks: Vec<_> =
        logs.rchunks_exact(period).enumerate().filter(has_data).take(WEEKS).collect();
    weeks.reverse();
    if weeks.len() < 2 {
        return None;
    }
    let mut stl = stlrs::StlParams::new();
    stl.seasonal_degree(0).seasonal_length(SMOOTHING);
    let mut mstl = stlrs::MstlParams::new();
    mstl.stl_params(stl);
    let clean = cleaned(&weeks, period);
    let periods = [per_day, period].into_iter().filter(|&period| period > 1).collect();
    let model = MSTLModel::naive(periods).mstl_params(mstl).fit(&clean).ok()?;
    let cycles = model.fit().seasonal();
    let last_week = (weeks.len() - 1) * period;
    let factor = |at| cycles.iter().map(|cycle| f64::from(cycle[last_week + at])).sum();
    Some((0..period).map(factor).collect())
}

/// The weeks, each with its age, end to end: without gaps, outliers and jumps in level, any of which
/// the decomposition would take for part of a cycle.
fn cleaned(weeks: &[(usize, &[f64])], period: usize) -> Vec<f64> {
    let mut levels = vec![0.0; weeks.len()];
    let mut usual = vec![0.0; period];
    for _ in 0..3 {
        for (level, (_, week)) in levels.iter_mut().zip(weeks) {
            *level = median(week.iter().zip(&usual).map(|(value, usual)| value - usual));
        }
        for (at, usual) in usual.iter_mut().enumerate() {
            let values = weeks.iter().zip(&levels).map(|((_, week), level)| week[at] - level);
            *usual = or(median(values), 0.0);
        }
    }
    let oddities = weeks.iter().zip(&levels).flat_map(|((_, week), level)| {
        week.iter().zip(&usual).map(move |(value, usual)| value - level - usual)
    });
    let oddities: Vec<_> = oddities.collect();
    let limit = OUTLIER * median(oddities.iter().map(|oddity| oddity.abs()));
    // Steady growth goes back in, or its rise within each week would pass for a cycle.
    let rises = weeks.windows(2).zip(levels.windows(2));
    let rise =
        median(rises.map(|(two, levels)| (levels[1] - levels[0]) / (two[0].0 - two[1].0) as f64));
    let clean = |(at, oddity): (usize, &f64)| {
        usual[at % period] + or(*oddity, 0.0).clamp(-limit, limit) + rise * (at / period) as f64
    };
    oddities.iter().enumerate().map(clean).collect()
}
