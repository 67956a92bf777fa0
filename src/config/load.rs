//! Reads settings from a TOML file and the environment, and says exactly what is wrong with them.
//!
//! It knows no key by name. It learns them from the settings' type, which must be a struct of
//! sections, with `#[serde(default, deny_unknown_fields)]` on it and on each section.

#[cfg(any(test, feature = "sim"))]
mod document;
mod error;
mod file;
mod schema;
#[cfg(test)]
mod tests;
mod text;
mod variables;

use std::{ffi::OsString, path::Path};

use serde::{Serialize, de::DeserializeOwned};
use toml::{Table, Value};

#[cfg(any(test, feature = "sim"))]
pub(crate) use self::document::Document;
pub use self::error::ConfigError;
use self::{error::Origin, file::File, schema::Schema};

pub(crate) trait Settings: Serialize + DeserializeOwned + Default {
    /// What types cannot express: ranges, and keys that depend on each other.
    fn check(&self) -> Result<(), Invalid>;
}

/// A value of the right type that cannot be used.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Invalid {
    /// Section and key, as in "cluster.replicas".
    pub(crate) key: &'static str,
    pub(crate) problem: String,
    pub(crate) suggestion: String,
}

/// Defaults, then the file, then `GREENROOM_<SECTION>_<KEY>` variables. A fault in the file is
/// refused even where a variable overrides it.
pub(crate) fn load<T: Settings>(
    file: Option<&Path>,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<T, ConfigError> {
    let schema = Schema::of::<T>();
    let file = file.map(File::read).transpose()?;
    let mut table = file.as_ref().map_or(Ok(Table::new()), |file| file.table::<T>(&schema))?;

    let overrides = variables::overrides::<T>(&schema, environment)?;
    for set in &overrides {
        if let Value::Table(section) = table.entry(set.section).or_insert(Table::new().into()) {
            section.insert(set.key.into(), set.value.clone());
        }
    }
    let settings: T = table.try_into().map_err(|error: toml::de::Error| {
        ConfigError::new(error.message(), "check the GREENROOM_ variables against the file")
    })?;

    settings.check().map_err(|invalid| {
        let (section, key) = invalid.key.split_once('.').unwrap_or((invalid.key, ""));
        let variable = overrides.iter().rfind(|set| (set.section, set.key) == (section, key));
        let origin = match (variable, &file) {
            (Some(set), _) => Origin::Variable(set.variable.clone()),
            (None, Some(file)) => file.origin_of(section, key),
            (None, None) => Origin::Unknown,
        };
        ConfigError::from(invalid).at(origin)
    })?;
    Ok(settings)
}
