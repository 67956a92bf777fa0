//! `workflow`: operates workflows.

use super::Failure;

#[derive(clap::Args)]
pub(super) struct Arguments {}

pub(super) async fn run(_: Arguments) -> Result<(), Failure> {
    Ok(())
}
