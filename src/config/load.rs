//! Reads settings from a TOML file and the environment, and says exactly what is wrong with them.
//!
//! It knows no key by name. It learns them from the settings' type, which must be a struct of
//! sections, with `#[serde(default, deny_unknown_fields)]` on it and on each section.

mod document;
mod rejection;
mod schema;
mod secrets;
#[cfg(test)]
mod tests;
mod variables;

use std::{ffi::OsString, path::Path};

use serde::{Serialize, de::DeserializeOwned};
use toml::de::DeTable;

pub(crate) use self::document::Document;
use self::{rejection::deserialize, schema::Schema};
use super::error::{ConfigError, Invalid, Origin};

pub(crate) trait Settings: Serialize + DeserializeOwned + Default {
    /// What types cannot express: ranges, and keys that depend on each other.
    fn check(&self) -> Result<(), Invalid>;
}

/// Defaults, then the file, then `GREENROOM_<SECTION>_<KEY>` variables. A fault in the file is
/// refused even where a variable overrides it.
pub(crate) fn load<T: Settings>(
    file: Option<&Path>,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<T, ConfigError> {
    let schema = Schema::of::<T>();
    let file = file.map(Document::read).transpose()?;
    let mut table = file.as_ref().map_or(Ok(DeTable::new()), |file| schema.table_of(file))?;

    // In the order of their names, so that the same environment always gives the same error.
    let mut environment: Vec<_> = environment.into_iter().collect();
    environment.sort_unstable();
    let mut overridden = Vec::new();
    for (name, text) in &environment {
        let name = name.to_string_lossy();
        let origin = || Origin::Variable(name.to_string());
        let key =
            variables::apply(&schema, &name, text, &mut table).map_err(|it| it.at(origin()))?;
        overridden.extend(key.map(|key| (key, origin())));
    }
    let settings: T = deserialize(table).map_err(|it| it.explain(&schema.defaults))?;

    settings.check().map_err(|invalid| {
        let origin = match (overridden.into_iter().rfind(|(key, _)| key == invalid.key), &file) {
            (Some((_, variable)), _) => variable,
            (None, Some(file)) => file.origin_of(invalid.key, false),
            (None, None) => Origin::Unknown,
        };
        ConfigError::from(invalid).at(origin)
    })?;
    Ok(settings)
}

#[cfg(any(test, feature = "sim"))]
impl Document {
    /// Checks the settings that a scenario holds under `table`.
    pub(crate) fn check(&self, table: &str, settings: &impl Settings) -> Result<(), ConfigError> {
        settings.check().map_err(|invalid| {
            let origin = self.origin_of(&format!("{table}.{}", invalid.key), true);
            ConfigError::from(invalid).at(origin)
        })
    }
}
