//! The sections and keys of a settings type, and what to say about a name that is none of them.

use serde::{Serialize, de::DeserializeOwned};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    document::Document,
    rejection::{Rejection, deserialize, nearest},
};
use crate::config::error::ConfigError;

pub(super) struct Schema {
    /// Each with its keys, in the order of their declaration.
    pub(super) sections: Vec<(String, Vec<String>)>,
    pub(super) defaults: serde_json::Value,
    /// Whether a table has the types of the settings.
    check: fn(DeTable<'_>) -> Result<(), Rejection>,
}

impl Schema {
    pub(super) fn of<T: Serialize + DeserializeOwned + Default>() -> Self {
        // By way of text, as `config check --json` writes it, so that the serializer is compiled once.
        let defaults = serde_json::to_vec(&T::default()).unwrap_or_default();
        let mut schema = Self {
            sections: Vec::new(),
            defaults: serde_json::from_slice(&defaults).unwrap_or_default(),
            check: |table| deserialize::<T>(table).map(drop),
        };
        schema.sections = (schema.names_in("").into_iter())
            .map(|section| (section.clone(), schema.names_in(&section)))
            .collect();
        schema
    }

    /// serde lists the names that it knows when it is given the empty one. So this gives the keys
    /// of a section, and for the empty section the names of all.
    fn names_in(&self, section: &str) -> Vec<String> {
        let rejection = self.accepts(section, "", DeValue::Boolean(true));
        let rejection = rejection.expect_err("settings deny unknown fields");
        rejection.names().into_iter().skip(1).map(String::from).collect()
    }

    pub(super) fn accepts(
        &self,
        section: &str,
        key: &str,
        value: DeValue<'_>,
    ) -> Result<(), Rejection> {
        let mut table = DeTable::new();
        set(&mut table, section, key, value);
        (self.check)(table)
    }

    /// Empty if there is no such section.
    pub(super) fn keys_of(&self, section: &str) -> Vec<&str> {
        let found = self.sections.iter().filter(|(name, _)| name == section);
        found.flat_map(|(_, keys)| keys).map(String::as_str).collect()
    }

    /// A file's values, once its syntax, its names and its types are right.
    pub(super) fn table_of<'a>(&self, file: &'a Document) -> Result<DeTable<'a>, ConfigError> {
        let root = file.table()?;
        // A table is in the order of the alphabet, and the first mistake in the file is wanted.
        let mut unknown = Vec::new();
        for (name, value) in &root {
            let keys = self.keys_of(name.get_ref());
            match value.get_ref().as_table().filter(|_| !keys.is_empty()) {
                Some(table) => {
                    let others = table.keys().filter(|key| !keys.contains(&&**key.get_ref()));
                    unknown.extend(others.map(|key| (key, Some(name.get_ref()), value)));
                }
                None => unknown.push((name, None, value)),
            }
        }
        if let Some((name, section, value)) =
            unknown.iter().min_by_key(|(name, ..)| name.span().start)
        {
            let error = match section {
                Some(section) => self.unknown_key(section, name.get_ref(), &|home, key| {
                    if home == *section {
                        format!("`{key}`")
                    } else {
                        format!("`{key}` under [{home}]")
                    }
                }),
                None => self.unknown_section(name.get_ref(), value.get_ref().is_table()),
            };
            return Err(error.at(file.line_at(name.span().start)));
        }
        (self.check)(root.clone())
            .map_err(|it| it.explain(&self.defaults).at(file.line_at(it.offset)))?;
        Ok(root)
    }

    /// For a name at the top of a file that opens no section. `is_table` if it was meant to.
    fn unknown_section(&self, name: &str, is_table: bool) -> ConfigError {
        let sections: Vec<_> = self.sections.iter().map(|(name, _)| name.as_str()).collect();
        if sections.contains(&name) {
            let suggestion = format!("write [{name}] once, on a line above its keys");
            return ConfigError::new(format!("`{name}` is a section"), suggestion);
        }
        let suggestion = match (nearest(name, &sections).filter(|_| is_table), self.homes_of(name))
        {
            (Some(near), _) => format!("did you mean [{near}]?"),
            (None, Some((key, homes))) => {
                format!("`{key}` belongs under [{}]", homes.join("] or ["))
            }
            (None, None) => format!("the sections are {}", sections.join(", ")),
        };
        if is_table {
            ConfigError::new(format!("unknown section [{name}]"), suggestion)
        } else {
            ConfigError::new(format!("the key `{name}` is outside any section"), suggestion)
        }
    }

    /// `spell` writes a section and key as the user would: in a file, or as a variable.
    pub(super) fn unknown_key(
        &self,
        section: &str,
        key: &str,
        spell: &dyn Fn(&str, &str) -> String,
    ) -> ConfigError {
        let keys = self.keys_of(section);
        let suggestion = match (self.homes_of(key), nearest(key, &keys)) {
            // The right name in the wrong section is likelier than a misspelling.
            (Some((found, homes)), near) if found == key || near.is_none() => {
                let homes: Vec<_> = homes.iter().map(|home| spell(home, found)).collect();
                format!("did you mean {}?", homes.join(" or "))
            }
            (_, Some(near)) => format!("did you mean {}?", spell(section, near)),
            (_, None) => format!("the keys of [{section}] are {}", keys.join(", ")),
        };
        ConfigError::new(format!("unknown key `{key}` in [{section}]"), suggestion)
    }

    /// The nearest key of any section, and the sections that have it.
    fn homes_of(&self, key: &str) -> Option<(&str, Vec<&str>)> {
        let sections = self.sections.iter().map(|(name, _)| name.as_str());
        let keys: Vec<_> = sections.clone().flat_map(|name| self.keys_of(name)).collect();
        let found = nearest(key, &keys)?;
        Some((found, sections.filter(|name| self.keys_of(name).contains(&found)).collect()))
    }
}

/// Puts a value that comes from no file into a table of sections.
pub(super) fn set<'a>(root: &mut DeTable<'a>, section: &str, key: &str, value: DeValue<'a>) {
    let name = |name: &str| Spanned::new(0..0, name.to_owned().into());
    let empty = Spanned::new(0..0, DeValue::Table(DeTable::new()));
    if let DeValue::Table(table) = root.entry(name(section)).or_insert(empty).get_mut() {
        table.insert(name(key), Spanned::new(0..0, value));
    }
}
