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
mod parts;
mod proxy;
mod run;
mod usage;

use std::{
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
};

use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use super::{Failure, output, signals::Signals};
use crate::{
    config::Document,
    sim::{Report, Scenario, plan::Plan, scenario::built_in},
};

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
struct Outcome<'a> {
    #[serde(flatten)]
    report: &'a Report,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    usage: &'a [usage::Period],
}

pub(super) async fn run(arguments: Arguments) -> Result<(), Failure> {
    let scenario = find(&arguments.scenario)?;
    let duration = scenario.spec.duration.0;
    let level_after = scenario.spec.expect.level_after;
    if level_after.is_some() && !cfg!(target_os = "linux") {
        let why = "`expect.level_after` needs Linux, to read the nodes' memory and open files";
        return Err(Failure::Usage(why.into()));
    }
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
    let run::Seen { history, samples, readings, verdicts } = tokio::select! {
        biased;
        () = interrupted => Err(Failure::failed("interrupted; the nodes and their data are gone")),
        seen = run::run(&scenario, &plan, seed, arguments.logs.as_deref()) => seen,
    }?;
    let mut report = Report::new(&scenario, seed, &plan, &history, samples);
    report.checks.retain(|check| !limits::UNSEEN.contains(&&*check.name));
    report.passed = report.checks.iter().all(|check| check.passed);
    report.limits = limits;
    verdicts.into_iter().for_each(|(name, verdict)| report.add_check(name, verdict));
    if let Some(from) = level_after {
        report.add_check("levels_off", usage::levels_off(&readings, from.0, duration));
    }
    let usage = usage::periods(&readings, duration);

    let printed = match arguments.json {
        true => output::json(&Outcome { report: &report, usage: &usage }),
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

/// A file wins over a built-in scenario of the same name.
fn find(given: &Path) -> Result<Scenario, Failure> {
    let name = given.to_string_lossy();
    match built_in().find(|(known, _)| *known == name) {
        Some((name, text)) if !given.is_file() => Ok(Scenario::parse(name, text, &[])?),
        None if !given.exists() && !name.contains(['/', '.']) => {
            let names: Vec<_> = built_in().map(|(name, _)| name).collect();
            let help = Document::suggest(&name, &names);
            let problem = format!("there is no file or built-in scenario {name:?}\n  help: {help}");
            Err(Failure::Usage(problem))
        }
        _ => Ok(Scenario::load(given, &[])?),
    }
}
