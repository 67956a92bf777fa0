//! `config check`: reads a configuration as a node would, and prints every setting in force.

use std::path::{Path, PathBuf};

use super::{Failure, output};
use crate::config::Config;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Check a file and the GREENROOM_ variables, and print every setting in force
    Check {
        /// The file. With none, only the defaults and the variables count
        file: Option<PathBuf>,
        /// The same, as the other commands take it
        #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
        config: Option<PathBuf>,
        /// Print JSON instead of TOML
        #[arg(long)]
        json: bool,
    },
}

pub(super) fn run(Command::Check { file, config, json }: Command) -> Result<(), Failure> {
    let config = load(file.or(config).as_deref())?;
    match json {
        true => output::json(&config)?,
        false => output::bytes(toml::to_string(&config).map_err(Failure::failed)?.as_bytes())?,
    }
    output::note("the configuration is valid");
    Ok(())
}

/// An empty file is valid, but more often it is what a failed template has left.
pub(super) fn load(file: Option<&Path>) -> Result<Config, Failure> {
    let config = Config::load(file)?;
    if let Some(file) = file
        && Config::load(None).is_ok_and(|without| without == config)
    {
        output::note(&format!("warning: {} changes no setting; is it empty?", file.display()));
    }
    Ok(config)
}
