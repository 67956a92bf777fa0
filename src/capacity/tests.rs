use super::{
    history::{DAY, HOUR, date},
    *,
};

/// 1 January 2024.
const MONDAY: i64 = 1_704_067_200;

type Shape = (&'static str, fn(f64) -> f64);

/// One value every six hours, from its day.
fn history(days: i64, shapes: &[Shape]) -> History {
    let source = |&(measure, shape): &Shape| {
        let samples = (0..4 * days).map(|at| (MONDAY + at * 6 * HOUR, shape(at as f64 / 4.0)));
        (measure.to_owned(), samples.filter(|(_, value)| !value.is_nan()).collect())
    };
    History::new(6 * HOUR, &shapes.iter().map(source).collect::<Vec<_>>(), Vec::new())
}

fn limited(limits: &[(&str, f64)]) -> Assumptions {
    let limits = limits.iter().map(|&(measure, limit)| (measure.to_owned(), limit)).collect();
    Assumptions { limits, ..Assumptions::default() }
}

fn day(time_ms: i64) -> i64 {
    (time_ms / 1000 - MONDAY) / DAY
}

#[test]
fn each_horizon_has_its_interval_and_refresh_and_waits_for_enough_history() {
    let plan = |days| history(days, &[("load", |_| 50.0)]).plan(&Assumptions::default()).unwrap();
    let terms = |it: &Outlook| {
        format!("{} {} {} {}", it.horizon, it.interval_percent, it.refresh, it.days_needed)
    };
    assert_eq!(
        plan(0).horizons.iter().map(terms).collect::<Vec<_>>(),
        [
            "1 week 95 continuously 21",
            "1 month 80 daily 44",
            "3 months 70 weekly 105",
            "6 months 60 fortnightly 196",
            "1 year 50 monthly 379"
        ]
    );
    for (days, horizons) in [(0, 0), (20, 0), (21, 1), (43, 1), (44, 2), (378, 4), (379, 5)] {
        let plan = plan(days);
        let peaks: Vec<_> = plan.horizons.iter().filter_map(|it| it.peaks.get("load")).collect();
        assert_eq!((plan.history_days, peaks.len()), (days as usize, horizons));
        assert!(peaks.iter().all(|it| it.low > 49.99 && it.high < 50.01), "{peaks:?}");
    }
}

#[test]
fn the_measure_that_runs_out_first_is_named_with_its_day_and_growth_brings_it_forward() {
    let shapes: [Shape; 3] =
        [("load", |day| 100.0 + day), ("memory", |day| 10.0 * day), ("cpu", |_| 1.0)];
    let history = history(110, &shapes);
    let given =
        Assumptions { nodes: 2, ..limited(&[("load", 140.0), ("memory", 1000.0), ("cpu", 4.0)]) };
    let shortages = |plan: &Plan| -> Vec<_> {
        let day_of = |it: &Shortage| (day(it.expected_ms.unwrap() + 12 * HOUR * 1000) + 2) / 5 * 5;
        plan.shortages.iter().map(|it| format!("{} {}", it.measure, day_of(it))).collect()
    };
    let nodes = |plan: &Plan| -> Vec<_> {
        plan.horizons.iter().filter_map(|it| Some(it.nodes?.expected)).collect()
    };
    // Memory has 80 % of 2,000, and the load all of 280. The days are rounded to fives.
    let plan = history.plan(&given).unwrap();
    assert_eq!(shortages(&plan), ["memory 160", "load 180"]);
    assert_eq!(nodes(&plan), [2.0, 2.0, 3.0]);

    let plan = history.plan(&Assumptions { growth: 2.0, ..given }).unwrap();
    assert_eq!(shortages(&plan), ["load 110", "memory 110"]);
    assert_eq!(nodes(&plan), [4.0, 4.0, 6.0]);
}

#[test]
fn a_weekly_peak_runs_out_on_its_own_weekday() {
    let fridays = |day: f64| if day % 7.0 == 4.5 { 300.0 } else { 100.0 };
    let plan = history(28, &[("load", fridays)]).plan(&limited(&[("load", 200.0)]));
    assert_eq!(date(plan.unwrap().shortages[0].expected_ms.unwrap()), "Fri 2024-02-02 12:00");
}

#[test]
fn a_running_clusters_horizons_change_only_at_their_refreshes() {
    let given = Assumptions { is_scheduled: true, ..Assumptions::default() };
    let plan = |days| history(days, &[("load", |day| 100.0 + day * day)]).plan(&given).unwrap();
    let wednesday = plan(408);
    let thursday = plan(409);
    let dates =
        |it: &Outlook| (date(it.as_of_ms), it.next_refresh_ms.map(date).unwrap_or_default());
    let dates = wednesday.horizons.iter().map(dates).map(|(last, next)| format!("{last} {next}"));
    assert_eq!(
        dates.map(|it| it.replace(" 00:00", "")).collect::<Vec<_>>(),
        [
            "Wed 2025-02-12 ",
            "Wed 2025-02-12 Thu 2025-02-13",
            "Mon 2025-02-10 Mon 2025-02-17",
            "Mon 2025-02-03 Mon 2025-02-17",
            "Sat 2025-02-01 Sat 2025-03-01"
        ]
    );
    let pairs = wednesday.horizons.iter().zip(&thursday.horizons);
    let changed: Vec<_> = pairs.map(|(one, other)| one.peaks != other.peaks).collect();
    assert_eq!(changed, [true, true, false, false, false]);
    assert_eq!(day(plan(381).horizons[4].as_of_ms), 379, "it does not wait for the next month");
}

#[test]
fn a_measure_with_a_shorter_history_and_a_limit_with_none_are_named() {
    let young = |day| if day < 30.0 { f64::NAN } else { 1.0 };
    let history = history(60, &[("load", |_| 1.0), ("pool:mail", young)]);
    assert_eq!(
        history.plan(&limited(&[("memory", 1.0)])).unwrap().notes,
        [
            "\"pool:mail\" has too little history for 1 month and beyond",
            "\"memory\" has a limit, but no history"
        ]
    );
}

#[test]
fn an_assumption_that_cannot_work_is_refused() {
    let given = Assumptions::default;
    for (given, cause) in [
        (Assumptions { growth: 0.0, ..given() }, "such as 1.5, and not 0"),
        (Assumptions { growth: f64::NAN, ..given() }, "and not NaN"),
        (Assumptions { nodes: 0, ..given() }, "at least one node"),
        (limited(&[("load", 0.0)]), "limit of \"load\" must be above 0"),
    ] {
        let error = history(0, &[]).plan(&given).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_backtest_scores_only_what_its_forecasts_had_not_seen() {
    let doubles = |day| if day < 28.0 { 100.0 } else { 200.0 };
    let from = jiff::Timestamp::from_second(MONDAY + 28 * DAY).unwrap();
    let history = history(35, &[("load", doubles)]);
    let [Score { forecasts: 1, steps, peaks, .. }] = history.backtest(Some(from))[..] else {
        panic!("{:?}", history.backtest(Some(from)));
    };
    for Accuracy { error, last_week_error, coverage, .. } in [steps, peaks] {
        assert_eq!(((100.0 * error).round(), last_week_error, coverage), (50.0, 0.5, 0.0));
    }
    assert_eq!(history.backtest(None)[0].forecasts, 8);
}
