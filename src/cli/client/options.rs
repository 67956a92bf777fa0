//! The options that all commands have which ask a node.

use std::{path::PathBuf, time::Duration};

use crate::codec::units::duration;

/// Where a command finds a node, and how it prints.
#[derive(clap::Args)]
#[command(next_help_heading = "Connection and output")]
pub(crate) struct Options {
    /// Any node's HTTP address [default: $GREENROOM_URL, or else http://127.0.0.1:8101]
    #[arg(long, global = true, conflicts_with = "config")]
    pub(super) url: Option<String>,
    /// Use the node that this file configures
    #[arg(short, long, global = true, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// A file with the node's token [default: $GREENROOM_HTTP_TOKEN, or else the configuration's]
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) token_file: Option<PathBuf>,
    /// The PEM certificates to trust for https [default: $GREENROOM_CA_FILE, or else the system's]
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) ca_file: Option<PathBuf>,
    /// How long to wait for the answer
    #[arg(long, global = true, default_value = "30s", value_parser = duration::parse)]
    pub(crate) timeout: Duration,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub(crate) json: bool,
}
