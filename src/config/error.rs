//! A refused configuration: where, what, and what to try.

use std::{
    fmt::{self, Write},
    path::PathBuf,
};

/// A file that is no configuration can have lines, keys and values of any length.
const SHOWN_CHARS_MAX: usize = 500;

/// Why a configuration was refused.
///
/// The message gives the file and line or the environment variable, the problem, and a suggestion.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    origin: Origin,
    problem: String,
    suggestion: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Origin {
    Unknown,
    File(PathBuf),
    Line { file: PathBuf, number: usize, text: String },
    Variable(String),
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
    pub(super) fn new(problem: impl Into<String>, suggestion: impl Into<String>) -> Self {
        Self { origin: Origin::Unknown, problem: problem.into(), suggestion: suggestion.into() }
    }

    pub(super) fn at(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }
}

impl From<Invalid> for ConfigError {
    fn from(Invalid { key, problem, suggestion }: Invalid) -> Self {
        Self::new(format!("`{key}`: {problem}"), suggestion)
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problem = Escaped(&self.problem);
        match &self.origin {
            Origin::Unknown => write!(f, "{problem}"),
            Origin::File(file) => write!(f, "{}: {problem}", Escaped(&file.to_string_lossy())),
            Origin::Line { file, number, text } => {
                let file = file.to_string_lossy();
                let text = Escaped(text);
                write!(f, "{}:{number}: {problem}\n  {number} | {text}", Escaped(&file))
            }
            Origin::Variable(name) => {
                write!(f, "environment variable {}: {problem}", Escaped(name))
            }
        }?;
        write!(f, "\n  help: {}", Escaped(&self.suggestion))
    }
}

impl std::error::Error for ConfigError {}

/// Text that may hold a user's, made safe for a terminal or a log.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut chars = self.0.chars();
        for c in chars.by_ref().take(SHOWN_CHARS_MAX) {
            if c.is_control() || is_invisible(c) {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        chars.next().map_or(Ok(()), |_| f.write_char('…'))
    }
}

/// Spaces other than the plain one, characters without width, and those that reorder text.
pub(super) fn is_invisible(c: char) -> bool {
    c.is_whitespace() && !c.is_ascii()
        || matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{2069}' | '\u{feff}')
}
