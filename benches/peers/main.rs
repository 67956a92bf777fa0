//! Greenroom beside actix, ractor, kameo, Erlang, Redis, etcd, Temporal and DBOS, on the same work.
//! It needs Linux. It exits 1 if a result is wrong, but not if a ratio misses its target.
//!
//! `cargo bench --bench peers -- [ROW...] [--json] [--rounds N] [--alone] [--chart FILE]`
//!
//! In each round the sides take turns, each with fresh processes that end before the next start.

mod chart;
mod outcome;
#[path = "../rig/mod.rs"]
mod rig;
mod rows;
#[path = "../shared/mod.rs"]
mod shared;
mod sides;

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZero,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    process::ExitCode,
};

use clap::Parser;

use self::{
    outcome::{Rounds, RowResult},
    rows::{Row, RowGroup, STAGES, Turn},
    shared::{Options, number, refuse},
    sides::Side,
};

/// Greenroom and its peers on the same work.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// The rounds of which each figure is the median [default: 5, and 1 for durable_steady]
    #[arg(long)]
    rounds: Option<NonZero<usize>>,
    /// How long each load between processes lasts [default: 1500]
    #[arg(long, value_parser = clap::value_parser!(u64).range(50..=60_000))]
    millis: Option<u64>,
    /// Runs only our side, as for profiling
    #[arg(long, conflicts_with = "only")]
    alone: bool,
    /// Runs only this side
    #[arg(long, value_name = "SIDE")]
    only: Option<Side>,
    /// Writes an SVG of the ratios and their targets
    #[arg(long, value_name = "FILE", conflicts_with_all = ["alone", "only"])]
    chart: Option<PathBuf>,
}

fn main() -> ExitCode {
    if shared::is_node() {
        return rig::node::run(Default::default());
    }
    let arguments: Arguments = shared::arguments();
    let options = &arguments.options;
    options.check_names(&STAGES.iter().flat_map(|it| it.rows).map(|it| it.id).collect::<Vec<_>>());
    if let Some(file) = &arguments.chart
        && let Err(error) = std::fs::File::options().append(true).create(true).open(file)
    {
        refuse(&format!("cannot write the chart to {file:?}: {error}"));
    }
    let mut outcomes = Vec::new();
    let mut has_failed = false;
    for stage in STAGES {
        let rows: Vec<_> = stage.rows.iter().filter(|row| options.wants(row.id)).collect();
        let (measured, is_right) = measure(&rows, &stage, &arguments);
        outcomes.extend(measured);
        has_failed |= !is_right;
    }
    if options.json {
        println!("{}", serde_json::to_string_pretty(&outcomes).unwrap());
    } else {
        outcome::print_table(&outcomes, options.brief);
    }
    if let Some(file) = &arguments.chart {
        std::fs::write(file, chart::draw(&outcomes)).expect("the chart is written");
    }
    ExitCode::from(u8::from(has_failed))
}

/// Plays all rounds of one stage, and says whether every result was right. A side that fails has
/// no figures, and the others go on.
fn measure(rows: &[&Row], stage: &RowGroup, arguments: &Arguments) -> (Vec<RowResult>, bool) {
    let Arguments { options, .. } = arguments;
    let only = arguments.only.or(arguments.alone.then_some(Side::Greenroom));
    let sides = rows.iter().flat_map(|row| row.peers().chain([Side::Greenroom]));
    let sides: BTreeSet<_> = sides.filter(|&side| only.is_none_or(|only| only == side)).collect();
    let missing: BTreeMap<_, _> =
        sides.iter().filter_map(|&it| Some((it, it.missing(stage.setup)?))).collect();
    let mut sides: Vec<_> = sides.into_iter().filter(|it| !missing.contains_key(it)).collect();

    let mut figures = vec![Rounds::new(); rows.len()];
    let mut failed = Vec::new();
    let span = arguments.millis.unwrap_or(options.pick(1500, 150));
    for round in 0..arguments.rounds.map_or(options.pick(stage.rounds, 1), NonZero::get) {
        for &side in &sides {
            let turn = AssertUnwindSafe(|| {
                let mut turn = Turn::new(side, stage.setup, options, round, span);
                for (row, figures) in rows.iter().zip(&mut figures).filter(|it| it.0.has(side)) {
                    let figure = (row.measure)(&mut turn);
                    let name = side.name();
                    let Row { id, unit, .. } = row;
                    eprintln!("round {} of {id}: {name} {} {unit}", round + 1, number(figure));
                    figures.entry(side).or_default().push(figure);
                }
            });
            failed.extend(catch_unwind(turn).is_err().then_some(side));
        }
        sides.retain(|side| !failed.contains(side));
        // So that none is always the first.
        sides.reverse();
    }
    let outcomes = rows.iter().zip(figures).map(|(row, mut figures)| {
        figures.retain(|side, _| !failed.contains(side));
        RowResult::new(row, &figures, &missing, &failed)
    });
    (outcomes.collect(), failed.is_empty())
}
