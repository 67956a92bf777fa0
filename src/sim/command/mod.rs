//! The simulator's command line.

mod output;
mod sweep;

use std::{
    io::{self, ErrorKind, Write},
    ops::RangeInclusive,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;

use self::output::{note, show};
use super::{Simulation, report::printable};

/// Plays a scenario against the production node code, on virtual time.
///
/// The same seed gives the same run. Exit 0 means that every check passed, 1 that one failed, and
/// 2 that the arguments or the scenario must change.
#[derive(Parser)]
#[command(version, arg_required_else_help = true)]
struct Arguments {
    /// A scenario file, or the name of a built-in scenario
    #[arg(required_unless_present = "list")]
    scenario: Option<String>,
    /// Play this seed
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Play the seeds from A up to but without B, on all cores; A..=B includes B
    #[arg(long, value_name = "A..B", value_parser = seeds, conflicts_with = "seed")]
    seeds: Option<RangeInclusive<u64>>,
    /// Print JSON in place of the summary
    #[arg(long)]
    json: bool,
    /// Also write the report as a page
    #[arg(long, value_name = "FILE", conflicts_with = "seeds")]
    html: Option<PathBuf>,
    /// List the built-in scenarios
    #[arg(long, exclusive = true)]
    list: bool,
}

impl Simulation {
    /// The whole of a simulator binary: reads the process's arguments, as `greenroom-sim` does.
    ///
    /// ```no_run
    /// greenroom::replayable!();
    ///
    /// fn main() -> std::process::ExitCode {
    ///     greenroom::sim::Simulation::default().main()
    /// }
    /// ```
    pub fn main(&self) -> ExitCode {
        match self.execute(Arguments::parse()) {
            Ok((output, passed)) => match writeln!(io::stdout(), "{output}") {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                    note(&format!("error: cannot write to standard output: {error}"));
                    ExitCode::FAILURE
                }
                _ => ExitCode::from(u8::from(!passed)),
            },
            Err(mistake) => {
                note(&format!("error: {mistake}"));
                ExitCode::from(2)
            }
        }
    }

    /// What to print, and whether all went well.
    fn execute(&self, arguments: Arguments) -> Result<(String, bool), String> {
        let Some(given) = arguments.scenario else {
            let lines = self.scenarios.keys().map(|name| {
                let scenario = self.built_in(name).map_err(|it| it.to_string())?;
                Ok(format!("{name:20}  {}", printable(&scenario.spec.description)))
            });
            return Ok((lines.collect::<Result<Vec<_>, String>>()?.join("\n"), true));
        };
        let file = Path::new(&given);
        let scenario = self.find(file).map_err(|it| it.to_string())?;
        if let Some(seeds) = arguments.seeds {
            if file.exists() && !file.is_file() && !self.scenarios.contains_key(&given) {
                return Err(format!(
                    "each seed reads {given:?} anew, so it must be a regular file"
                ));
            }
            let sweep = sweep::run(&given, seeds);
            return Ok((show(&sweep, arguments.json), sweep.passed));
        }
        let report = self.run_after(&scenario, arguments.seed, |is_replayable| {
            if !is_replayable {
                note("warning: replay is exact only on Linux, with `greenroom::replayable!()`");
            }
        });
        let mut went_well = report.passed;
        if let Some(file) = &arguments.html
            && let Err(error) = std::fs::write(file, report.to_html())
        {
            note(&format!("error: cannot write {}: {error}", file.display()));
            went_well = false;
        }
        Ok((show(&report, arguments.json), went_well))
    }
}

fn seeds(text: &str) -> Result<RangeInclusive<u64>, String> {
    let range = || {
        let (first, end) = text.split_once("..")?;
        let last = match end.strip_prefix('=') {
            Some(last) => last.parse().ok()?,
            None => end.parse::<u64>().ok()?.checked_sub(1)?,
        };
        Some(first.parse().ok()?..=last).filter(|range| !range.is_empty())
    };
    range().ok_or_else(|| "write a range that holds a seed, such as 0..100".into())
}
