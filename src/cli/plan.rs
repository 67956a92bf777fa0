//! `plan`: forecasts load, memory and nodes.

use super::Failure;

#[derive(clap::Args)]
pub(super) struct Arguments {}

pub(super) async fn run(_: Arguments) -> Result<(), Failure> {
    Ok(())
}
