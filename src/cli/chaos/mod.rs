//! `chaos`: runs a scenario against real child processes, on loopback.
//!
//! The children are this executable's ordinary `node` command. Faults reach them only as signals
//! and through a proxy in this process, so a node has no fault switch that could be left on.

mod api;
mod clients;
mod limits;
mod links;
mod nodes;
mod observe;
mod proxy;
mod run;
mod usage;
mod workloads;

use std::{
    hash::{BuildHasher, RandomState},
    path::PathBuf,
};

use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use super::{Failure, output, signals::Signals};
use crate::sim::{Check, Report, Simulation, plan::RunPlan};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A scenario file, or the name of a built-in scenario
    scenario: PathBuf,
    /// Decides the faults and the load, but not the processes' timing [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as a page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Keep each node's log in this folder
    #[arg(long, value_name = "FOLDER")]
    logs: Option<PathBuf>,
}

#[derive(Serialize)]
struct JsonOutput<'a> {
    #[serde(flatten)]
    report: &'a Report,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    usage: &'a [usage::Period],
}

pub(super) async fn run(arguments: Arguments) -> Result<(), Failure> {
    let scenario = Simulation::default().find(&arguments.scenario)?;
    let duration = scenario.spec.duration.0;
    let level_after = scenario.spec.expect.level_after;
    if level_after.is_some() && !cfg!(target_os = "linux") {
        let why = "`expect.level_after` needs Linux, to read the nodes' memory and open files";
        return Err(Failure::Usage(why.into()));
    }
    let seed = arguments.seed.unwrap_or_else(|| RandomState::new().hash_one(()) % 1_000_000);
    let mut plan = RunPlan::new(&scenario, seed);
    let limits = limits::apply(&scenario, &mut plan);
    output::note(&format!("{}, seed {seed}, on real processes", scenario.name));
    for limit in &limits {
        output::note(&format!("note: {limit}"));
    }

    let mut signals = Signals::catch()?;
    let mut hang_up = signal(SignalKind::hangup()).map_err(Failure::failed)?;
    let interrupted = async {
        tokio::select! { () = signals.next() => {} _ = hang_up.recv() => {} }
    };
    // Dropping the run, here or by a panic, kills the children and removes their folders.
    let (mut history, readings) = tokio::select! {
        biased;
        () = interrupted => Err(Failure::failed("interrupted; the nodes and their data are gone")),
        seen = run::run(&scenario.spec, &plan, seed, arguments.logs.as_deref()) => seen,
    }?;
    if let Some(from) = level_after {
        let result = usage::levels_off(&readings, from.0, duration);
        history.checks.push(Check::new("levels_off", result));
    }
    let mut report = Report::new(&scenario, seed, &plan, &history);
    report.checks.retain(|check| !limits::UNCHECKED.contains(&&*check.name));
    report.passed = report.checks.iter().all(|check| check.passed);
    report.limits = limits;
    let usage = usage::periods(&readings, duration);

    let printed = match arguments.json {
        true => output::json(&JsonOutput { report: &report, usage: &usage }),
        false if usage.is_empty() => output::text(&format!("\n{report}")),
        false => output::text(&format!("\n{}\n\n{report}", usage::table(&usage))),
    };
    if let Some(file) = &arguments.html {
        std::fs::write(file, report.to_html()).map_err(|error| {
            Failure::failed(format!("cannot write {}: {error}", file.display()))
        })?;
    }
    let failed = report.checks.iter().filter(|check| !check.passed).map(|check| &*check.name);
    match failed.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => printed,
        names => Err(Failure::failed(format!(
            "failed: {names}\n  help: --seed {seed} repeats the faults and the load, and --logs \
             keeps the nodes' logs"
        ))),
    }
}
