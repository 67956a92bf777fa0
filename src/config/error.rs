//! A refused configuration: where, what, and what to try.

use std::fmt;

use crate::codec::text::shorten;

/// A file that is no configuration can have lines, keys and values of any length.
const SHOWN_BYTES_MAX: usize = 500;

/// Why a configuration was refused.
///
/// The message gives the file and line or the environment variable, the problem, and often a fix.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    place: Option<String>,
    problem: String,
    /// The line at fault with its number, if it is safe to show.
    pub(super) snippet: Option<String>,
    suggestion: Option<String>,
}

/// A value of the right type that cannot be used.
#[derive(Debug)]
pub(crate) struct Invalid {
    /// Section and key, as in "cluster.replicas".
    pub(crate) key: &'static str,
    pub(crate) problem: String,
    pub(crate) suggestion: String,
}

impl ConfigError {
    pub(super) fn new(problem: impl Into<String>) -> Self {
        Self { place: None, problem: problem.into(), snippet: None, suggestion: None }
    }

    pub(super) fn help(self, suggestion: impl Into<String>) -> Self {
        Self { suggestion: Some(suggestion.into()), ..self }
    }

    pub(super) fn at(self, place: &str) -> Self {
        Self { place: Some(place.into()), ..self }
    }
}

impl From<Invalid> for ConfigError {
    fn from(Invalid { key, problem, suggestion }: Invalid) -> Self {
        Self::new(format!("`{key}`: {problem}")).help(suggestion)
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.place {
            write!(f, "{}: ", escaped(place))?;
        }
        f.write_str(&escaped(&self.problem))?;
        if let Some(snippet) = &self.snippet {
            write!(f, "\n  {}", escaped(snippet))?;
        }
        if let Some(suggestion) = &self.suggestion {
            write!(f, "\n  help: {}", escaped(suggestion))?;
        }
        Ok(())
    }
}

impl std::error::Error for ConfigError {}

/// Makes a user's text safe for a terminal or a log, and shows its invisible characters.
fn escaped(text: &str) -> String {
    let shown =
        |c: char| if c.is_ascii_graphic() { c.into() } else { c.escape_debug().to_string() };
    shorten(text.chars().map(shown).collect(), SHOWN_BYTES_MAX)
}
