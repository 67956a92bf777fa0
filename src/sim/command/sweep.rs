//! Many seeds at once. Each gets a process of its own, since tokio seeds its choices from a
//! process-wide counter: only so is a seed here the same run as that seed alone.

use std::{
    fmt,
    num::NonZero,
    ops::RangeInclusive,
    process::{Command, Stdio},
    time::Instant,
};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;

use super::output::note;
use crate::{
    collections::sort_by_key,
    sim::{Check, Report, report::printable},
};

/// Where standard error is no terminal, progress is a line for every so many seeds.
const PROGRESS_EVERY: u64 = 100;

#[derive(Default, Serialize)]
pub(super) struct Sweep {
    scenario: String,
    pub(super) passed: bool,
    seeds: u64,
    /// The sum over all seeds, each from when its cluster had formed.
    simulated_seconds: u64,
    real_seconds: f64,
    failures: Vec<Failure>,
    #[serde(skip)]
    simulated_millis: u64,
}

#[derive(Serialize)]
struct Failure {
    seed: u64,
    /// Those that failed.
    checks: Vec<Check>,
    replay: String,
}

pub(super) fn run(scenario: &str, seeds: RangeInclusive<u64>) -> Sweep {
    let total = (seeds.end() - seeds.start()).saturating_add(1);
    let started = Instant::now();
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} seeds, {eta} left {msg}");
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    let seeds = Mutex::new(seeds);
    let sweep = Mutex::new(Sweep::default());
    let work = || {
        for seed in std::iter::from_fn(|| seeds.lock().next()) {
            let (checks, millis) = play(scenario, seed);
            let mut sweep = sweep.lock();
            sweep.seeds += 1;
            sweep.simulated_millis += millis;
            if !checks.is_empty() {
                bar.suspend(|| {
                    note(&format!("seed {seed} failed: {}", printable(&checks[0].name)))
                });
                sweep.failures.push(Failure { seed, checks, replay: replay(scenario, seed) });
                bar.set_message(format!("({} failed)", sweep.failures.len()));
            }
            bar.inc(1);
            if bar.is_hidden() && sweep.seeds.is_multiple_of(PROGRESS_EVERY) {
                note(&format!("{} of {total} seeds", sweep.seeds));
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    bar.finish_and_clear();
    let mut sweep = sweep.into_inner();
    sort_by_key(&mut sweep.failures, |failure| failure.seed);
    Sweep {
        scenario: scenario.into(),
        passed: sweep.failures.is_empty(),
        simulated_seconds: sweep.simulated_millis / 1000,
        real_seconds: started.elapsed().as_secs_f64(),
        ..sweep
    }
}

/// The checks that failed, and the virtual milliseconds that the run took.
fn play(scenario: &str, seed: u64) -> (Vec<Check>, u64) {
    let output = std::env::current_exe().and_then(|program| {
        let arguments = ["--json", "--seed", &seed.to_string(), "--", scenario];
        Command::new(program).args(arguments).stdin(Stdio::null()).output()
    });
    let report = output.map_err(|error| format!("cannot start it: {error}")).and_then(|output| {
        serde_json::from_slice::<Report>(&output.stdout).map_err(|_| {
            let said = String::from_utf8_lossy(&output.stderr);
            format!("no report ({}): {}", output.status, said.lines().last().unwrap_or_default())
        })
    });
    match report {
        Ok(it) => (it.checks.into_iter().filter(|check| !check.passed).collect(), it.ended_ms),
        Err(problem) => (vec![Check::new("process", Err(problem))], 0),
    }
}

fn replay(scenario: &str, seed: u64) -> String {
    let program = std::env::args_os().next().unwrap_or_default();
    format!("{} {} --seed {seed}", quoted(&program.to_string_lossy()), quoted(scenario))
}

/// As one word for a POSIX shell.
fn quoted(word: &str) -> String {
    match word.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c)) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Failure { seed, checks, replay } in &self.failures {
            writeln!(f, "seed {seed} FAILED")?;
            for Check { name, detail, .. } in checks {
                writeln!(f, "  {}: {}", printable(name), printable(detail))?;
            }
            writeln!(f, "  replay: {}\n", printable(replay))?;
        }
        let Self { seeds, simulated_seconds, real_seconds, .. } = self;
        let name = printable(&self.scenario);
        let passed = seeds - self.failures.len() as u64;
        write!(f, "{name}: {passed} of {seeds} seeds passed; ")?;
        write!(f, "{simulated_seconds} s of virtual time in {real_seconds:.1} s")
    }
}
