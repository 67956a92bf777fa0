//! Why a command ended early, and its exit code.

use std::process::ExitCode;

use super::logs;
use crate::{config::ConfigError, node::Error};

#[derive(Debug)]
pub(super) enum Failure {
    /// Exit 1.
    Failed(String),
    /// Exit 2: the arguments or the configuration must change.
    Usage(String),
    /// The reader of standard output has had enough, as `head` does. That is no failure of ours.
    OutputClosed,
}

impl Failure {
    pub(super) fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }

    pub(super) fn report(self) -> ExitCode {
        let (code, cause) = match self {
            Self::Failed(cause) => (1, cause),
            Self::Usage(cause) => (2, cause),
            Self::OutputClosed => return ExitCode::SUCCESS,
        };
        logs::note(tracing::Level::ERROR, "error: ", &cause);
        ExitCode::from(code)
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::Usage(error.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Config(_) => Self::Usage(error.to_string()),
            _ => Self::failed(error),
        }
    }
}
