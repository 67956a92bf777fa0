//! Plans and backtests, for people.

use bytesize::ByteSize;

use crate::{
    capacity::{Accuracy, Estimate, MEMORY, Outlook, Plan, Score, Shortage, date},
    cli::{
        Failure,
        output::{self, table},
    },
};

pub(super) const NOTHING_TO_SCORE: &str = "too little history for a backtest: it needs 21 days to \
    learn from, and 7 more to score, in which something is above zero";

/// Only the plan of a running cluster is refreshed.
pub(super) fn plan(plan: &Plan, is_live: bool) -> Result<(), Failure> {
    notes(&plan.notes);
    let (ready, lacking): (Vec<_>, Vec<_>) =
        plan.horizons.iter().partition(|it| !it.peaks.is_empty());
    let mut parts = Vec::new();
    if let Some(furthest) = ready.last() {
        parts.extend([
            headline(plan),
            horizons(&ready, is_live),
            first_shortage(plan, furthest, is_live),
        ]);
        parts.extend((!plan.capacity.is_empty()).then(|| capacity(plan)));
    }
    let lacking = lacking.iter().map(|Outlook { horizon, days_needed, .. }| {
        format!("Too little history for {horizon}: {} of {days_needed} days.", plan.history_days)
    });
    parts.extend(lacking.reduce(|lines, line| lines + "\n" + &line));
    output::text(&parts.join("\n\n"))
}

pub(super) fn scores(scores: &[Score]) -> Result<(), Failure> {
    let row = |score: &Score, of: &str, accuracy: Accuracy| {
        let Accuracy { error, last_week_error, coverage, width, .. } = accuracy;
        let [error, last_week, coverage, width] =
            [error, last_week_error, coverage, width].map(|it| format!("{:.1} %", 100.0 * it));
        let measure = score.measure.clone();
        let horizon = score.horizon.to_string();
        let forecasts = score.forecasts.to_string();
        let interval = format!("{} %", score.interval_percent);
        [measure, horizon, forecasts, of.into(), error, last_week, interval, coverage, width]
    };
    let rows =
        scores.iter().flat_map(|it| [row(it, "each step", it.steps), row(it, "peak", it.peaks)]);
    let head = [
        "MEASURE",
        "HORIZON",
        "FORECASTS",
        "OF",
        "ERROR",
        "LAST WEEK'S",
        "INTERVAL",
        "HELD",
        "WIDTH",
    ];
    output::text(&table(head, rows))
}

pub(super) fn notes(notes: &[String]) {
    for note in notes {
        output::note(&format!("note: {note}"));
    }
}

fn headline(plan: &Plan) -> String {
    let days = plan.history_days;
    let until = date(plan.history_until_ms);
    let step =
        if plan.step_hours == 1 { "hour".into() } else { format!("{} hours", plan.step_hours) };
    let growth =
        if plan.growth == 1.0 { String::new() } else { format!(", times {}", plan.growth) };
    format!(
        "{days} days of history, until {until}.\n\
         Each figure is for the busiest {step} of the week that ends at its horizon{growth}."
    )
}

fn horizons(outlooks: &[&Outlook], is_live: bool) -> String {
    let rows = outlooks.iter().map(|outlook| {
        let peak = |measure: &str| range(measure, outlook.peaks.get(measure));
        [
            outlook.horizon.to_string(),
            date(outlook.until_ms),
            format!("{} %", outlook.interval_percent),
            peak("load"),
            peak(MEMORY),
            range("nodes", outlook.nodes.as_ref()),
            if is_live { outlook.refresh.to_string() } else { String::new() },
        ]
    });
    let refreshed = if is_live { "REFRESHED" } else { "" };
    table(["HORIZON", "UNTIL", "INTERVAL", "LOAD", "MEMORY", "NODES", refreshed], rows)
}

fn first_shortage(plan: &Plan, furthest: &Outlook, is_live: bool) -> String {
    let nodes = if plan.nodes == 1 { "1 node".into() } else { format!("{} nodes", plan.nodes) };
    match plan.shortages.first() {
        Some(Shortage { measure, expected_ms: Some(time), .. }) => {
            format!("On {nodes}, {measure} runs out first: {}.", date(*time))
        }
        _ if plan.capacity.is_empty() && !is_live => {
            "Give --nodes with --node-load or --node-memory to see what runs out.".into()
        }
        _ => format!("On {nodes}, nothing is expected to run out within {}.", furthest.horizon),
    }
}

fn capacity(plan: &Plan) -> String {
    let rows = plan.capacity.iter().map(|(measure, &capacity)| {
        let shortage = plan.shortages.iter().find(|it| it.measure == *measure);
        [
            measure.clone(),
            figure(measure, capacity),
            range(measure, plan.horizons.first().and_then(|week| week.peaks.get(measure))),
            shortage.and_then(|it| it.expected_ms).map_or("-".into(), date),
            shortage.map_or("-".into(), |it| date(it.earliest_ms)),
        ]
    });
    table(["MEASURE", "CAPACITY", "NEXT WEEK", "RUNS OUT", "AT THE EARLIEST"], rows)
}

fn range(measure: &str, estimate: Option<&Estimate>) -> String {
    let Some(&Estimate { expected, low, high, .. }) = estimate else { return "-".into() };
    let [expected, low, high] = [expected, low, high].map(|value| figure(measure, value));
    if low == high { expected } else { format!("{expected} ({low} to {high})") }
}

fn figure(measure: &str, value: f64) -> String {
    match value {
        _ if measure == MEMORY => ByteSize(value as u64).to_string(),
        _ if value >= 100.0 || value.fract() == 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
