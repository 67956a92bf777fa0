//! The `greenroom` command: the library's commands, for the sample application.

use std::process::ExitCode;

use greenroom::{cli::App, demo};

fn main() -> ExitCode {
    App::new("greenroom", env!("CARGO_PKG_VERSION")).hosts(demo::describe).run()
}
