//! A TOML file of settings or of a scenario, which finds the line of whatever is wrong in it.

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
};

use toml::de::{DeTable, DeValue};

#[cfg(any(test, feature = "sim"))]
use super::rejection;
use super::secrets;
use crate::{
    codec::text::{self, NotText},
    config::error::{ConfigError, Origin, is_invisible},
};

/// Hundreds of times a full configuration; a larger file was named by mistake.
const FILE_BYTES_MAX: u64 = 1024 * 1024;

pub(crate) struct Document {
    path: PathBuf,
    text: String,
}

impl Document {
    pub(crate) fn read(path: &Path) -> Result<Self, ConfigError> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|it| it.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
        let whole_file = Origin::File(path.into());
        if read.map_err(|error| unreadable(path, &error).at(whole_file.clone()))? as u64
            > FILE_BYTES_MAX
        {
            return Err(ConfigError::new("the file is larger than 1 MiB", "name a TOML file")
                .at(whole_file));
        }
        let text = text::decode(&bytes).map_err(|NotText { line, cause }| {
            // In text that cannot be read, a secret could not be told from the rest of the line.
            let origin = Origin::Line { file: path.into(), number: line, text: "…".into() };
            ConfigError::new(cause, "save the file as UTF-8").at(origin)
        })?;
        Ok(Self { path: path.into(), text })
    }

    pub(super) fn table(&self) -> Result<DeTable<'_>, ConfigError> {
        Ok(DeTable::parse(&self.text).map_err(|error| self.bad_syntax(&error))?.into_inner())
    }

    /// The line of a dotted `path` such as `fault.2.zone`. If the file does not have it, that is
    /// the line of its nearest parent with `or_parent`, and otherwise just the file.
    pub(super) fn origin_of(&self, path: &str, or_parent: bool) -> Origin {
        let root = DeValue::Table(self.table().unwrap_or_default());
        let mut value = &root;
        let mut offset = None;
        for step in path.split('.') {
            let found = step.parse::<usize>().map_or_else(|_| value.get(step), |at| value.get(at));
            let Some(found) = found else {
                offset = offset.filter(|_| or_parent);
                break;
            };
            value = found.get_ref();
            offset = Some(found.span().start);
        }
        offset.map_or(Origin::File(self.path.clone()), |offset| self.line_at(offset))
    }

    pub(super) fn line_at(&self, offset: usize) -> Origin {
        let number = self.line_number(offset);
        Origin::Line {
            file: self.path.clone(),
            number,
            text: secrets::line_to_show(&self.text, number),
        }
    }

    /// From 1. An offset past the last text counts as on its line.
    fn line_number(&self, offset: usize) -> usize {
        let before = &self.text.as_bytes()[..offset.min(self.text.trim_end().len())];
        before.iter().filter(|&&byte| byte == b'\n').count() + 1
    }

    fn bad_syntax(&self, error: &toml::de::Error) -> ConfigError {
        let at = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.line_number(at) - 1).unwrap_or_default();
        let code = line.split_once('#').map_or(line, |(code, _)| code);
        let message = error.message();
        let error = if let Some(quote) = code.chars().find(|c| "“”„‘’«»".contains(*c)) {
            let problem = format!("{quote} is a typographic quote, which TOML does not take");
            ConfigError::new(problem, r#"write plain quotes: "...""#)
        } else if code.trim_start().starts_with("```") {
            ConfigError::new("this line is Markdown, from around a pasted example", "delete it")
        } else if let Some(c) = code.chars().find(|&c| is_invisible(c)) {
            let problem = format!("the line has the invisible character U+{:04X}", u32::from(c));
            ConfigError::new(problem, "delete it, or type a plain space in its place")
        } else {
            let suggestion = match code.split_once('=').map(|(_, value)| value.trim()) {
                _ if message.contains("duplicate") => "give each section and each key only once",
                Some(value) if value.starts_with('"') && value.contains('\\') => {
                    r"put text with backslashes in single quotes, as in 'C:\data'"
                }
                Some(value) if value.starts_with(|c: char| !"\"'[{".contains(c)) => {
                    r#"put text, addresses, durations and sizes in quotes, as in "30s""#
                }
                _ => {
                    r#"a line is `[section]` or `key = value`; close each " and [, and part list items with commas"#
                }
            };
            ConfigError::new(format!("this is not TOML: {message}"), suggestion)
        };
        error.at(self.line_at(at))
    }
}

/// For scenarios, which hold more than settings.
#[cfg(any(test, feature = "sim"))]
impl Document {
    pub(crate) fn new(name: &str, text: &str) -> Self {
        Self { path: name.into(), text: text::with_line_feeds(text) }
    }

    pub(crate) fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T, ConfigError> {
        rejection::deserialize(self.table()?)
            .map_err(|it| it.explain(&serde_json::Value::Null).at(self.line_at(it.offset)))
    }

    /// A mistake at a dotted `path` such as `fault.2.zone`, or as near to it as the file goes.
    pub(crate) fn mistake(&self, path: &str, problem: &str, suggestion: &str) -> ConfigError {
        ConfigError::new(problem, suggestion).at(self.origin_of(path, true))
    }

    /// The error for `given`, which should have been one of `names`.
    pub(crate) fn unknown(what: &str, given: &str, names: &[&str]) -> ConfigError {
        ConfigError::new(format!("there is no {what} {given:?}"), Self::suggest(given, names))
    }

    /// What to say to someone who wrote `given` in place of one of `names`.
    pub(crate) fn suggest(given: &str, names: &[&str]) -> String {
        rejection::suggest(given, names)
    }
}

fn unreadable(path: &Path, error: &io::Error) -> ConfigError {
    if path.is_dir() {
        ConfigError::new("this is a folder, not a file", "name the TOML file inside it")
    } else if error.kind() == ErrorKind::NotFound {
        let full = std::path::absolute(path).unwrap_or_else(|_| path.into());
        ConfigError::new("the file does not exist", format!("check the path: {}", full.display()))
    } else {
        let problem = format!("the file cannot be read: {error}");
        ConfigError::new(problem, "check its path and its permissions")
    }
}
