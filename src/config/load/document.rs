//! Any other TOML file, read and refused in the same way as a configuration.

use std::path::Path;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use super::{
    ConfigError, Settings,
    error::Origin,
    file::File,
    schema::{form_in_words, found_in_words, nearest},
};
use crate::config::Config;

pub(crate) struct Document(File);

impl Document {
    pub(crate) fn read(path: &Path) -> Result<Self, ConfigError> {
        File::read(path).map(Self)
    }

    pub(crate) fn new(name: &str, text: &str) -> Self {
        Self(File { path: name.into(), text: super::text::plain(text) })
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        DeTable::parse(&self.0.text).map_err(|error| self.0.bad_syntax(&error))?;
        toml::from_str(&self.0.text).map_err(|error| {
            explain(error.message()).at(self.0.line_at(error.span().map_or(0, |span| span.start)))
        })
    }

    /// A mistake at a dotted `path` such as `fault.2.zone`, or as near to it as the file goes.
    pub(crate) fn mistake(&self, path: &str, problem: &str, suggestion: &str) -> ConfigError {
        let (root, _) = DeTable::parse_recoverable(&self.0.text);
        let root = DeValue::Table(root.into_inner());
        let mut value = &root;
        let mut origin = Origin::File(self.0.path.clone());
        for step in path.split('.') {
            let found = step.parse::<usize>().map_or_else(|_| value.get(step), |at| value.get(at));
            let Some(found) = found else { break };
            (value, origin) = (found.get_ref(), self.0.line_at(found.span().start));
        }
        ConfigError::new(problem, suggestion).at(origin)
    }

    /// Checks a node's settings that the file holds under `table`.
    pub(crate) fn check(&self, table: &str, config: &Config) -> Result<(), ConfigError> {
        config.check().map_err(|invalid| {
            let problem = format!("`{}`: {}", invalid.key, invalid.problem);
            self.mistake(&format!("{table}.{}", invalid.key), &problem, &invalid.suggestion)
        })
    }

    /// The error for `given`, which should have been one of `names`.
    pub(crate) fn unknown(what: &str, given: &str, names: &[&str]) -> ConfigError {
        ConfigError::new(format!("there is no {what} {given:?}"), Self::suggest(given, names))
    }

    /// What to say to someone who wrote `given` in place of one of `names`.
    pub(crate) fn suggest(given: &str, names: &[&str]) -> String {
        match nearest(given, names.iter().copied()) {
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("use one of {}", names.join(", ")),
        }
    }
}

/// Puts serde's `message` into plain words.
fn explain(message: &str) -> ConfigError {
    let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    let mismatch = ["invalid type: ", "invalid value: "]
        .iter()
        .find_map(|prefix| message.strip_prefix(prefix)?.rsplit_once(", expected "));
    match (&quoted[..], mismatch) {
        (_, Some((found, form))) => ConfigError::new(
            format!("this cannot be {}", found_in_words(found)),
            format!("write {}", form_in_words(form)),
        ),
        ([given, names @ ..], _) if message.starts_with("unknown ") => {
            let what = if message.starts_with("unknown field") { "key" } else { "value" };
            ConfigError::new(format!("unknown {what} `{given}`"), Document::suggest(given, names))
        }
        ([key], _) if message.starts_with("missing field") => {
            ConfigError::new(format!("`{key}` is missing"), format!("add a line `{key} = ...`"))
        }
        _ => ConfigError::new(message, "correct it, or leave it out"),
    }
}
