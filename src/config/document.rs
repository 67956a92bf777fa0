//! A TOML file of settings or of a scenario, which finds the line of whatever is wrong in it.
//!
//! The messages are toml's and serde's. Their snippets are not used, since they would show secrets.

use std::{fs::File, io::Read, path::Path};

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::error::ConfigError;
use crate::codec::text::{self, NotText};

/// Hundreds of times a full configuration; a larger file was named by mistake.
const FILE_BYTES_MAX: u64 = 1024 * 1024;

#[derive(Default)]
pub(crate) struct Document {
    name: String,
    text: String,
}

/// serde's reason to refuse a table.
pub(super) struct Rejection {
    pub(super) error: ConfigError,
    /// Dotted, as in "cluster.replicas".
    pub(super) path: String,
    offset: usize,
}

impl Document {
    pub(crate) fn read(path: &Path) -> Result<Self, ConfigError> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
            .map_err(|cause| ConfigError::new(format!("cannot read it: {cause}")).at(&name))?;
        if bytes.len() as u64 > FILE_BYTES_MAX {
            return Err(ConfigError::new("the file is larger than 1 MiB").at(&name));
        }
        let text = text::decode(&bytes).map_err(|NotText { line, cause }| {
            ConfigError::new(cause).help("save the file as UTF-8").at(&format!("{name}:{line}"))
        })?;
        Ok(Self { name, text })
    }

    pub(super) fn table(&self) -> Result<DeTable<'_>, ConfigError> {
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let (line, column) = self.position(error.span().map_or(0, |span| span.start));
            ConfigError::new(format!("this is not TOML, at column {column}: {}", error.message()))
                .help(r#"write [section] or key = value, with text in quotes, as in "30s" or 'C:\data'"#)
                .at(&format!("{}:{line}", self.name))
        })
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        deserialize(self.table()?).map_err(|it| self.locate_offset(it.error, &it.path, it.offset))
    }

    /// Puts an error at a dotted `path` such as `fault.2.zone`, or as near to it as the file goes.
    pub(super) fn locate(&self, error: ConfigError, path: &str) -> ConfigError {
        let root = DeValue::Table(self.table().unwrap_or_default());
        let mut value = &root;
        let mut offset = None;
        for step in path.split('.') {
            let found = step.parse::<usize>().map_or_else(|_| value.get(step), |at| value.get(at));
            let Some(found) = found else { break };
            value = found.get_ref();
            offset = Some(found.span().start);
        }
        match offset {
            Some(offset) => self.locate_offset(error, path, offset),
            None if self.name.is_empty() => error,
            None => error.at(&self.name),
        }
    }

    fn locate_offset(&self, mut error: ConfigError, path: &str, offset: usize) -> ConfigError {
        let (number, _) = self.position(offset);
        let line = self.text.lines().nth(number - 1).unwrap_or_default();
        let key = path.rsplit('.').next().unwrap_or_default();
        // A line that does not begin with the key at fault may be the rest of a secret's value.
        if line.trim_start().starts_with(key) && !mentions_secret(line) {
            error.snippet = Some(format!("{number} | {line}"));
        }
        error.at(&format!("{}:{number}", self.name))
    }

    /// The line and the column, from 1. An offset past the last text counts as at its end.
    fn position(&self, offset: usize) -> (usize, usize) {
        let end = self.text.trim_end().floor_char_boundary(offset);
        let mut lines = self.text[..end].split('\n');
        (lines.clone().count(), lines.next_back().unwrap_or_default().chars().count() + 1)
    }

    /// What to say to someone who wrote `given` in place of one of `names`.
    pub(crate) fn suggest(given: &str, names: &[&str]) -> String {
        let given = given.to_lowercase();
        let near = names.iter().filter_map(|&name| {
            let distance = strsim::osa_distance(&given, name);
            (distance <= name.len().div_ceil(3)).then_some((distance, name))
        });
        match near.min() {
            Some((_, name)) => format!("did you mean `{name}`?"),
            None => format!("use one of {}", names.join(", ")),
        }
    }
}

/// For scenarios, which hold more than settings.
#[cfg(any(test, feature = "sim"))]
impl Document {
    pub(crate) fn new(name: &str, text: &str) -> Self {
        Self { name: name.into(), text: text::with_line_feeds(text) }
    }

    /// A mistake at a dotted `path` such as `fault.2.zone`.
    pub(crate) fn mistake(&self, path: &str, problem: &str, suggestion: &str) -> ConfigError {
        self.locate(ConfigError::new(problem).help(suggestion), path)
    }

    /// The error for `given`, which should have been one of `names`.
    pub(crate) fn unknown(what: &str, given: &str, names: &[&str]) -> ConfigError {
        ConfigError::new(format!("there is no {what} {given:?}")).help(Self::suggest(given, names))
    }
}

pub(super) fn deserialize<T: DeserializeOwned>(table: DeTable<'_>) -> Result<T, Box<Rejection>> {
    let from = toml::Deserializer::from(Spanned::new(0..0, table));
    serde_path_to_error::deserialize(from).map_err(|cause| Box::new(explain(cause)))
}

fn explain(cause: serde_path_to_error::Error<toml::de::Error>) -> Rejection {
    let keys = cause.path().iter().filter(|step| matches!(step, Segment::Map { .. }));
    let path = keys.map(Segment::to_string).collect::<Vec<_>>().join(".");
    let message = cause.inner().message();
    // For a name that it does not know, serde quotes that one and then all that it knows.
    let names: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    let error = match &names[..] {
        [given, known @ ..] if message.starts_with("unknown field") => {
            let within = path.rsplit_once('.').map(|(section, _)| format!(" in [{section}]"));
            ConfigError::new(format!("unknown key `{given}`{}", within.unwrap_or_default()))
                .help(Document::suggest(given, known))
        }
        [given, known @ ..] if message.starts_with("unknown variant") => {
            ConfigError::new(format!("unknown value `{given}` for `{path}`"))
                .help(Document::suggest(given, known))
        }
        _ if path.is_empty() => ConfigError::new(message),
        // serde quotes the value before it says what it expected.
        _ if mentions_secret(&path) => {
            let form = message.rsplit_once(", expected ").map_or("text", |(_, form)| form);
            ConfigError::new(format!("`{path}` has a value that cannot be used: expected {form}"))
        }
        _ => ConfigError::new(format!("`{path}`: {message}")),
    };
    Rejection { error, path, offset: cause.inner().span().map_or(0, |span| span.start) }
}

/// Whether `text` has a key, even a misspelt one, whose value must stay out of logs.
fn mentions_secret(text: &str) -> bool {
    text.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| {
        let mut secrets = ["secret", "token", "password"].into_iter();
        secrets.any(|secret| strsim::osa_distance(word, secret) <= 1)
    })
}
