use std::f64::consts::TAU;

use super::*;

const PER_DAY: usize = 6;
const WEEK: usize = 7 * PER_DAY;

/// Busy in the day, and half as busy at weekends.
fn cycles(step: usize) -> f64 {
    let weekend = if step / PER_DAY % 7 > 4 { 0.5 } else { 1.0 };
    weekend * (1.0 + 0.7 * (TAU * step as f64 / PER_DAY as f64).sin())
}

fn series(days: usize, mut level: impl FnMut(f64) -> f64) -> Vec<f64> {
    (0..days * PER_DAY).map(|step| level(step as f64 / PER_DAY as f64) * cycles(step)).collect()
}

fn normal(rng: &mut fastrand::Rng) -> f64 {
    (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0
}

/// The error in the last week of `truth`, forecast from `seen`, which ends a horizon before that.
fn error(seen: &[f64], truth: &[f64], horizon: Horizon) -> f64 {
    let forecast = Forecaster::new(seen, PER_DAY).forecast(seen.len(), horizon).unwrap();
    let week = seen.len() + (horizon.days() - 7) * PER_DAY..seen.len() + horizon.days() * PER_DAY;
    let misses = week.clone().map(|at| (forecast.at(at - seen.len()).expected - truth[at]).abs());
    mean(misses) / mean(week.map(|at| truth[at]))
}

#[test]
fn cycles_are_carried_forward_on_a_level_that_is_flat_rises_compounds_or_falls() {
    let levels: [fn(f64) -> f64; 4] =
        [|_| 500.0, |day| 100.0 + day, |day| 1.008f64.powf(day), |day| 400.0 - day];
    for (case, level) in levels.into_iter().enumerate() {
        let truth = series(150 + 91, level);
        for horizon in [Horizon::Week, Horizon::Quarter] {
            let error = error(&truth[..150 * PER_DAY], &truth, horizon);
            assert!(error < 0.05, "case {case}, {horizon}: {error}");
        }
    }
}

#[test]
fn one_jump_in_level_is_followed_and_not_taken_for_growth() {
    for jump in [30.0, 59.0, 110.0] {
        let truth = series(120 + 91, |day| if day < jump { 100.0 } else { 200.0 });
        let error = error(&truth[..120 * PER_DAY], &truth, Horizon::Quarter);
        assert!(error < 0.05, "a jump on day {jump}: {error}");
    }
}

#[test]
fn an_outage_a_spike_and_gaps_leave_no_trace() {
    let truth = series(77, |_| 100.0);
    let mut rng = fastrand::Rng::with_seed(7);
    let mut seen = truth[..70 * PER_DAY].to_vec();
    seen.iter_mut().filter(|_| rng.u8(..10) == 0).for_each(|value| *value = f64::NAN);
    seen[4 * WEEK..6 * WEEK + 5].fill(f64::NAN);
    seen[65 * PER_DAY..66 * PER_DAY].fill(0.0);
    seen[61 * PER_DAY] = 1e6;
    let error = error(&seen, &truth, Horizon::Week);
    assert!(error < 0.01, "{error}");
}

#[test]
fn intervals_hold_about_their_share_and_the_forecast_beats_last_week() {
    for horizon in [Horizon::Week, Horizon::Month] {
        let mut held = vec![];
        let mut peaks_held = vec![];
        let mut misses = 0.0;
        let mut last_weeks = 0.0;
        for seed in 0..75 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut walk = 0.0;
            let all = series(70 + horizon.days(), |_| {
                walk += 0.004 * normal(&mut rng);
                1000.0 * (walk + 0.08 * normal(&mut rng)).exp()
            });
            let (seen, ahead) = all.split_at(70 * PER_DAY);
            let forecast = Forecaster::new(seen, PER_DAY).forecast(seen.len(), horizon).unwrap();
            let holds = |it: Estimate, outcome| f64::from((it.low..=it.high).contains(&outcome));
            let week = ahead.len() - WEEK..ahead.len();
            for step in week.clone() {
                held.push(holds(forecast.at(step), ahead[step]));
                misses += (forecast.at(step).expected - ahead[step]).abs();
                last_weeks += (seen[seen.len() - WEEK + step % WEEK] - ahead[step]).abs();
            }
            peaks_held.push(holds(forecast.peak(week.clone()), max(ahead[week].iter().copied())));
        }
        let share = f64::from(horizon.spec().interval_percent) / 100.0;
        for coverage in [mean(held), mean(peaks_held)] {
            assert!(
                (share - 0.04..=share.midpoint(1.02)).contains(&coverage),
                "{horizon}: {coverage}"
            );
        }
        assert!(misses < 0.9 * last_weeks, "{horizon}: {misses} against {last_weeks}");
    }
}

#[test]
fn no_history_however_odd_gives_a_figure_that_is_not_finite_or_out_of_order() {
    for seed in 0..80 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let per_day = [1, 2, 6][rng.usize(..3)];
        let days = rng.usize(21..150);
        let mut value = 0.0;
        let stickiness = rng.u8(1..60);
        let mut next = || {
            if rng.u8(..stickiness) == 0 {
                value = [0.0, f64::NAN, 1e-12, 1.0, 3.0, 1e18][rng.usize(..6)];
            }
            value
        };
        let values: Vec<_> = (0..days * per_day).map(|_| next()).collect();
        let mut forecaster = Forecaster::new(&values, per_day);
        for horizon in Horizon::ALL {
            let forecast = forecaster.forecast(values.len(), horizon);
            let has_enough = forecaster.days_before(values.len()) >= horizon.days_needed();
            assert_eq!(forecast.is_some(), has_enough, "seed {seed}");
            let (Some(forecast), end) = (forecast, horizon.days() * per_day) else { continue };
            for it in [forecast.at(0), forecast.at(end - 1), forecast.peak(end - 7 * per_day..end)]
            {
                let is_ordered = 0.0 <= it.low && it.low <= it.expected && it.expected <= it.high;
                assert!(is_ordered && it.high.is_finite(), "seed {seed}: {it:?}");
            }
        }
    }
}

#[test]
fn the_quantiles_are_those_of_the_tables() {
    for (share, freedom, table) in [(0.95, 1e9, 1.960), (0.95, 10.0, 2.228), (0.5, 4.0, 0.741)] {
        assert!((deviations(share, freedom) / table - 1.0).abs() < 0.01, "{share} {freedom}");
    }
}
