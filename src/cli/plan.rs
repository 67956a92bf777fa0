//! `plan`: forecasts load, memory and nodes, from a cluster's history or from a file.

mod show;

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use axum::http::Method;
use jiff::Timestamp;
use serde_json::Value;

use super::{
    Failure,
    client::{Client, Options, escaped},
    output,
};
use crate::{
    capacity::{Assumptions, CsvOptions, History},
    codec::units::size,
};

/// Holds a row for each minute of the longest history.
const FILE_BYTES_MAX: u64 = 64 * 1024 * 1024;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// What if everything were this many times its forecast
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, conflicts_with_all = ["backtest", "export"])]
    growth: f64,
    /// Score the forecast on the history's own past, beside "same as last week"
    #[arg(long)]
    backtest: bool,
    /// Score only the forecasts from this date on, such as 2024-01-31
    #[arg(long, value_name = "DATE", requires = "backtest", value_parser = midnight)]
    from: Option<Timestamp>,
    /// Print the history as CSV
    #[arg(long, conflicts_with_all = ["backtest", "json"])]
    export: bool,
    #[command(flatten)]
    csv: CsvArguments,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[command(next_help_heading = "History from a file")]
struct CsvArguments {
    /// Read the history from this file, or from standard input for -, and ask no node
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    layout: CsvOptions,
    /// The nodes that the cluster has [default: 1]
    #[arg(long, value_name = "COUNT", requires = "csv")]
    nodes: Option<usize>,
    /// The load that one node can take, in the file's unit
    #[arg(long, value_name = "LOAD", requires = "csv")]
    node_load: Option<f64>,
    /// The memory of one node, such as 8GiB
    #[arg(long, value_name = "SIZE", requires = "csv", value_parser = size::parse)]
    node_memory: Option<u64>,
    /// The schedulers of one node, for a column headed cpu
    #[arg(long, value_name = "COUNT", requires = "csv")]
    node_cpu: Option<f64>,
}

pub(super) async fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { growth, backtest, from, export, csv, options } = arguments;
    let history = match &csv.csv {
        Some(file) => csv.read(file)?,
        None if backtest || export => {
            let client = Client::new(&options)?;
            let answer = client.ask(Method::GET, "/v1/plan/history").await?;
            if export {
                return output::bytes(&answer);
            }
            let history = History::from_csv(&answer, &CsvOptions::default());
            history.map_err(|_| Failure::failed(show::NOTHING_TO_SCORE))?
        }
        None => {
            let path = format!("/v1/plan?growth={}", escaped(&growth.to_string()));
            let client = Client::new(&options)?;
            return match options.json {
                // Untyped, so that fields of a newer node pass through.
                true => output::json(&client.get::<Value>(&path).await?),
                false => show::plan(&client.get(&path).await?, true),
            };
        }
    };
    if !export && !backtest {
        let plan = history.plan(&csv.assumptions(growth));
        let plan = plan.map_err(|error| Failure::Usage(error.to_string()))?;
        return if options.json { output::json(&plan) } else { show::plan(&plan, false) };
    }
    show::notes(&history.notes);
    if export {
        return output::bytes(history.to_csv().as_bytes());
    }
    match history.backtest(from) {
        scores if scores.is_empty() => Err(Failure::failed(show::NOTHING_TO_SCORE)),
        scores if options.json => output::json(&scores),
        scores => show::scores(&scores),
    }
}

impl CsvArguments {
    fn read(&self, file: &Path) -> Result<History, Failure> {
        let is_input = file == Path::new("-");
        let name = if is_input { "standard input".into() } else { file.display().to_string() };
        let refuse = |cause: &dyn std::fmt::Display| Failure::Usage(format!("{name}: {cause}"));
        let source: Box<dyn Read> = match is_input {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(file).map_err(|error| refuse(&error))?),
        };
        let mut bytes = Vec::new();
        source.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes).map_err(|error| refuse(&error))?;
        if bytes.len() as u64 > FILE_BYTES_MAX {
            return Err(refuse(&"it has over 64 MiB; export one row an hour"));
        }
        History::from_csv(&bytes, &self.layout).map_err(|error| refuse(&error))
    }

    fn assumptions(&self, growth: f64) -> Assumptions {
        let memory = self.node_memory.map(|bytes| bytes as f64);
        let mut given =
            Assumptions { growth, nodes: self.nodes.unwrap_or(1), ..Default::default() };
        for (measure, limit) in
            [("load", self.node_load), ("memory", memory), ("cpu", self.node_cpu)]
        {
            given.limits.extend(limit.map(|limit| (measure.to_owned(), limit)));
        }
        given
    }
}

fn midnight(date: &str) -> Result<Timestamp, &'static str> {
    format!("{date}T00:00:00Z").parse().map_err(|_| "write it as 2024-01-31")
}
