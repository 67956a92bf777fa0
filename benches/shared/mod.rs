//! What the benchmarks share: their arguments, medians and reports.

#![allow(dead_code, unused_imports, reason = "each benchmark uses a part")]

mod report;
pub mod saga;

use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;

pub use self::report::{Figure, Report};

/// Measures Greenroom, and checks every result.
#[derive(Parser)]
pub struct Options {
    /// What to measure. The default is everything
    pub names: Vec<String>,
    /// Prints JSON instead of a table
    #[arg(long)]
    pub json: bool,
    /// Small sizes and one round, to check the results only. It works in a debug build
    #[arg(long)]
    pub brief: bool,
    #[arg(long = "bench", hide = true)]
    _from_cargo: bool,
}

impl Options {
    pub fn pick<T>(&self, full: T, brief: T) -> T {
        if self.brief { brief } else { full }
    }

    pub fn wants(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|it| it == name)
    }

    /// Exits if a name is none of `known`.
    pub fn check_names(&self, known: &[&str]) {
        if let Some(name) = self.names.iter().find(|name| !known.contains(&name.as_str())) {
            refuse(&format!("there is no {name:?} here; there are: {}", known.join(", ")));
        }
    }
}

/// Exits at once under `cargo test --all-targets`, which passes neither `--bench` nor `--brief`.
pub fn arguments<T: Parser>() -> T {
    if !std::env::args().any(|it| ["--bench", "--brief", "--help"].contains(&it.as_str())) {
        std::process::exit(0);
    }
    T::parse()
}

pub fn refuse(problem: &str) -> ! {
    eprintln!("error: {problem}");
    std::process::exit(2)
}

/// Whether a benchmark has started this process as one of its nodes.
pub fn is_node() -> bool {
    std::env::args().nth(1).is_some_and(|it| it == "node")
}

pub type Scene = fn(&Options) -> Vec<Figure>;

/// The `main` of a benchmark that is a list of scenes. It fails if a figure misses its goal.
pub fn play(scenes: &[(&str, Scene)]) -> ExitCode {
    let options: Options = arguments();
    options.check_names(&scenes.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    let mut report = Report::new(&options);
    for (name, scene) in scenes.iter().filter(|(name, _)| options.wants(name)) {
        report.add(name, scene(&options));
    }
    report.end()
}

/// The figures of several rounds.
#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(figures: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<_> = figures.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let (&min, &max, count) = (sorted.first()?, sorted.last()?, sorted.len());
        Some(Self { median: f64::midpoint(sorted[(count - 1) / 2], sorted[count / 2]), min, max })
    }
}

/// Of no figures it is not a number, which meets no goal.
pub fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    Spread::of(figures).map_or(f64::NAN, |it| it.median)
}

/// At least three significant digits, with commas between thousands.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size >= 99.95 && size.is_finite() => {
            let mut text = format!("{size:.0}");
            for at in (1..text.len()).rev().skip(2).step_by(3) {
                text.insert(at, ',');
            }
            if value < 0.0 { format!("-{text}") } else { text }
        }
        _ if value.fract() == 0.0 => format!("{value}"),
        10.0.. => format!("{value:.1}"),
        1.0.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

/// The space taken, which leaves out what a file has only reserved.
#[cfg(unix)]
pub fn disk_bytes(folder: &std::path::Path) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let size = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(meta) if meta.is_dir() => disk_bytes(&entry.path()),
        meta => meta.map_or(0, |meta| meta.blocks() * 512),
    };
    entries.map(size).sum()
}
