//! `chaos`: runs a scenario against real child processes, on loopback.
//!
//! The children are this executable's ordinary `node` command. Faults reach them only as signals
//! and through a proxy in this process, so a node has no fault switch that could be left on.

mod api;
mod limits;
mod links;
mod load;
mod nodes;
mod observe;
mod proxy;
mod run;

use std::{
    hash::{BuildHasher, RandomState},
    path::PathBuf,
};

use tokio::signal::unix::{SignalKind, signal};

use super::{Failure, output, signals::Signals};
use crate::sim::{Report, Scenario, plan::Plan};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The scenario file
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

pub(super) async fn run(arguments: Arguments) -> Result<(), Failure> {
    let scenario = Scenario::load(&arguments.scenario, &[])?;
    let seed = arguments.seed.unwrap_or_else(|| RandomState::new().hash_one(()) % 1_000_000);
    let mut plan = Plan::new(&scenario, seed);
    let limits = limits::apply(&scenario, &mut plan);
    output::note(&format!("{}, seed {seed}, on real processes", scenario.name()));
    limits.iter().for_each(|limit| output::note(&format!("note: {limit}")));

    let mut signals = Signals::catch()?;
    let mut hang_up = signal(SignalKind::hangup()).map_err(Failure::failed)?;
    let interrupted = async {
        tokio::select! { () = signals.next() => {} _ = hang_up.recv() => {} }
    };
    // Dropping the run, here or by a panic, kills the children and removes their folders.
    let (history, samples) = tokio::select! {
        biased;
        () = interrupted => Err(Failure::failed("interrupted; the nodes and their data are gone")),
        seen = run::run(&scenario, &plan, seed, arguments.logs.as_deref()) => seen,
    }?;
    let mut report = Report::new(&scenario, seed, &plan, &history, samples);
    report.checks.retain(|check| !limits::UNSEEN.contains(&&*check.name));
    report.passed = report.checks.iter().all(|check| check.passed);
    report.limits = limits;

    let printed = match arguments.json {
        true => output::json(&report),
        false => output::text(&format!("\n{report}")),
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
