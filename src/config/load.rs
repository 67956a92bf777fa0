//! Reads settings from a TOML file and the environment.
//!
//! It knows no key by name. It learns them from the settings' type, which must be a struct of
//! sections, with `#[serde(default, deny_unknown_fields)]` on it and on each section.

#[cfg(test)]
mod tests;

use std::{ffi::OsString, path::Path};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    document::{Document, deserialize},
    error::{ConfigError, Invalid},
};

pub(crate) trait Settings: Serialize + DeserializeOwned + Default {
    /// What types cannot express: ranges, and keys that depend on each other.
    fn check(&self) -> Result<(), Invalid>;
}

/// Defaults, then the file, then `GREENROOM_<SECTION>_<KEY>` variables.
pub(crate) fn load<T: Settings>(
    file: Option<&Path>,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<T, ConfigError> {
    let document = file.map(Document::read).transpose()?.unwrap_or_default();
    let mut table = document.table()?;
    // serde would read a list as a section's values, in the order of their declaration.
    if let Some((name, _)) = table.iter().find(|(_, value)| !value.get_ref().is_table()) {
        let error = ConfigError::new(format!("`{name}` is neither a section nor inside one"));
        return Err(document.locate(error.help("put keys under a [section]"), name.get_ref()));
    }
    // A fault in the file is refused even where a variable overrides it.
    document.parse::<T>()?;

    // By way of text, as `config check --json` writes it, so that the serializer is compiled once.
    let defaults = serde_json::to_vec(&T::default()).unwrap_or_default();
    let defaults: Map<_, _> = serde_json::from_slice(&defaults).unwrap_or_default();
    let environment: Vec<_> = environment.into_iter().collect();
    let mut overridden = Vec::new();
    for (name, text) in &environment {
        let name = name.to_string_lossy();
        let Some((section, key)) = key_of(&name, &defaults) else { continue };
        let place = format!("environment variable {name}");
        let text = text.to_str().ok_or_else(|| ConfigError::new("it is not UTF-8").at(&place))?;
        let value = value_of(text, &defaults[section][&key]);
        overridden.push((format!("{section}.{key}"), place));
        let empty = unplaced(DeValue::Table(DeTable::new()));
        let section = table.entry(unplaced(section.into())).or_insert(empty);
        if let DeValue::Table(section) = section.get_mut() {
            section.insert(unplaced(key.into()), unplaced(value));
        }
    }

    let locate = |error: ConfigError, path: &str| match overridden.iter().rfind(|it| it.0 == path) {
        Some((_, variable)) => error.at(variable),
        None => document.locate(error, path),
    };
    let settings: T = deserialize(table).map_err(|it| locate(it.error, &it.path))?;
    settings.check().map_err(|invalid| {
        let path = invalid.key;
        locate(invalid.into(), path)
    })?;
    Ok(settings)
}

/// The section and the key that a variable sets. `None` if the variable is another program's.
fn key_of<'a>(variable: &str, defaults: &'a Map<String, Value>) -> Option<(&'a str, String)> {
    let name = variable.strip_prefix("GREENROOM_")?.to_lowercase();
    let splits = defaults.keys().filter_map(|section| {
        Some((section.as_str(), name.strip_prefix(section)?.strip_prefix('_')?))
    });
    // The longest section that fits.
    let (section, key) = splits.max()?;
    // A Kubernetes service named, say, `greenroom-http` puts these into every pod beside it.
    let is_injected = name.ends_with("_service_host") || name.contains("_port");
    (!is_injected || defaults[section].get(key).is_some()).then(|| (section, key.to_owned()))
}

/// A variable has no quotes, so the key's default decides its type. A key without one takes text,
/// and a list holds text. What does not fit stays text, for serde to refuse.
fn value_of<'a>(text: &'a str, default: &Value) -> DeValue<'a> {
    // A file of variables with CRLF, or a value that was read from a file, leaves a line end.
    let text = text.trim_end_matches(['\r', '\n']);
    let plain = |text: &'a str| DeValue::String(text.into());
    match (default, DeValue::parse(text.trim()).map(Spanned::into_inner)) {
        (Value::Bool(_) | Value::Number(_), Ok(value)) => value,
        (Value::Array(_), Ok(array @ DeValue::Array(_))) => array,
        // An IPv6 address also begins with a bracket, but has no quotes.
        (Value::Array(_), _) if !text.contains(['"', '\'']) => {
            let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
            DeValue::Array(items.map(plain).map(unplaced).collect())
        }
        _ => plain(text),
    }
}

/// For what comes from no file.
fn unplaced<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}

#[cfg(any(test, feature = "sim"))]
impl Document {
    /// Checks the settings that a scenario holds under `table`.
    pub(crate) fn check(&self, table: &str, settings: &impl Settings) -> Result<(), ConfigError> {
        settings.check().map_err(|invalid| {
            let path = format!("{table}.{}", invalid.key);
            self.locate(invalid.into(), &path)
        })
    }
}
