//! The settings of the `node` command's log.

use serde::{Deserialize, Serialize};

use super::{check::invalid, error::Invalid};

/// Membership reports in our own words all that chitchat has to say.
const FILTER: &str = "info,chitchat=off";

const LEVELS: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];

/// The `[log]` section. An embedded node ignores it: its lines go to the host's subscriber.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LogConfig {
    /// The form of a line.
    pub format: LogFormat,
    /// A level, and levels by module, as in `info,greenroom::shard=debug`. `RUST_LOG` replaces it.
    pub filter: String,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { format: LogFormat::default(), filter: FILTER.into() }
    }
}

impl LogConfig {
    /// The parts of a filter, without the spaces that people put around them.
    pub(crate) fn directives(filter: &str) -> impl Iterator<Item = String> {
        let tidy = |part: &str| part.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        filter.split(',').map(tidy).filter(|it| !it.is_empty())
    }

    /// Stricter than tracing, which takes a misspelt level for a module and then logs nothing.
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let is_level = |text: &str| LEVELS.iter().any(|it| it.eq_ignore_ascii_case(text));
        let is_module = |text: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_:-.".contains(c))
        };
        let is_wrong = |part: &String| match part.split_once('=') {
            Some((module, level)) => !is_module(module) || !is_level(level),
            None => !is_level(part),
        };
        let problem = match Self::directives(&self.filter).find(is_wrong) {
            Some(part) => format!("{part:?} is neither a level nor module=level"),
            None if Self::directives(&self.filter).next().is_none() => "it is empty".into(),
            None => return Ok(()),
        };
        let levels = LEVELS.join(", ");
        let example =
            format!("write it like \"info,greenroom::shard=debug\"; the levels are {levels}");
        invalid("log.filter", problem, example)
    }
}

/// The form of a log line.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LogFormat {
    /// For people.
    #[default]
    Text,
    /// One JSON object a line.
    Json,
}
