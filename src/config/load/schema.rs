//! The sections and keys of a settings type, and what to say about names and values that miss.

use std::{fmt, iter};

use serde::de::{self, IntoDeserializer, value::MapDeserializer};

use super::{
    Settings,
    error::{ConfigError, is_secret},
};

type Names = &'static [&'static str];

pub(super) struct Schema {
    sections: Vec<Section>,
    defaults: serde_json::Value,
}

pub(super) struct Section {
    pub(super) name: &'static str,
    /// `None` for a section that takes any key.
    pub(super) keys: Option<Names>,
}

impl Schema {
    pub(super) fn of<T: Settings>() -> Self {
        let unknown = || MapDeserializer::new(iter::once(("", ())));
        let sections = expected::<T>(unknown()).unwrap_or_default().iter().map(|&name| Section {
            name,
            keys: expected::<T>(MapDeserializer::new(iter::once((name, unknown())))),
        });
        let defaults = serde_json::to_value(T::default()).unwrap_or_default();
        Self { sections: sections.collect(), defaults }
    }

    pub(super) fn sections(&self) -> impl Iterator<Item = &Section> {
        self.sections.iter()
    }

    /// For a name at the top of a file that is no section. `is_table` if it was meant to be one.
    pub(super) fn unknown_section(&self, name: &str, is_table: bool) -> ConfigError {
        let sections = || self.sections().map(|section| section.name);
        let near = nearest(name, sections()).filter(|_| is_table);
        let suggestion = match (near, self.homes_of(name)) {
            (Some(near), _) => format!("did you mean [{near}]?"),
            (None, Some((key, homes))) => format!("`{key}` belongs under {}", headers(&homes)),
            (None, None) => format!("the sections are {}", join(sections())),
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
        section: &Section,
        key: &str,
        spell: impl Fn(&str, &str) -> String,
    ) -> ConfigError {
        let keys = || section.keys.unwrap_or_default().iter().copied();
        let suggestion = match (self.homes_of(key), nearest(key, keys())) {
            // The right name in the wrong section is likelier than a misspelling.
            (Some((found, homes)), near) if found == key || near.is_none() => {
                let homes: Vec<_> = homes.iter().map(|home| spell(home, found)).collect();
                format!("did you mean {}?", homes.join(" or "))
            }
            (_, Some(near)) => format!("did you mean {}?", spell(section.name, near)),
            (_, None) => format!("the keys of [{}] are {}", section.name, join(keys())),
        };
        ConfigError::new(format!("unknown key `{key}` in [{}]", section.name), suggestion)
    }

    /// Puts serde's `message` about a value into plain words, with the form that is expected.
    pub(super) fn wrong_value(&self, section: &str, key: &str, message: &str) -> ConfigError {
        let name = format!("`{section}.{key}`");
        let example = match &self.defaults[section][key] {
            serde_json::Value::Null => None,
            default => Some(format!("the default is {key} = {default}")),
        };
        let mismatch = ["invalid type: ", "invalid value: "]
            .iter()
            .find_map(|prefix| message.strip_prefix(prefix)?.rsplit_once(", expected "));
        let (problem, form) = match mismatch {
            Some((found, form)) => {
                (format!("{name} cannot be {}", found_in_words(found)), Some(form))
            }
            None => {
                let is_address = message.contains("socket address");
                (format!("{name}: {message}"), is_address.then_some("socket address"))
            }
        };
        let form = form.map(|form| format!("write {}", form_in_words(form)));
        if is_secret(key) {
            let suggestion = form.unwrap_or_else(|| "write text in quotes".into());
            return ConfigError::new(format!("{name} has a value that cannot be used"), suggestion);
        }
        let suggestion = match (form, example) {
            (Some(form), Some(example)) => format!("{form}; {example}"),
            (form, example) => form.or(example).unwrap_or("correct it, or leave it out".into()),
        };
        ConfigError::new(problem, suggestion)
    }

    /// The nearest key of any section, and the sections that have it.
    fn homes_of(&self, key: &str) -> Option<(&'static str, Vec<&'static str>)> {
        let keys = |section: &Section| section.keys.unwrap_or_default();
        let found = nearest(key, self.sections().flat_map(keys).copied())?;
        let homes = self.sections().filter(|section| keys(section).contains(&found));
        Some((found, homes.map(|section| section.name).collect()))
    }
}

/// The most similar name, if it is similar enough to be a slip or a part of the other.
pub(super) fn nearest<'a>(given: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.to_lowercase();
    let near = names.filter_map(|name| {
        let distance = strsim::osa_distance(&given, name);
        let is_part = given.len() >= 3 && (name.contains(&given) || given.contains(name));
        (distance <= name.len().div_ceil(3) || is_part).then_some((distance, name))
    });
    near.min().map(|(_, name)| name)
}

fn join<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.collect::<Vec<_>>().join(", ")
}

fn headers(sections: &[&str]) -> String {
    format!("[{}]", sections.join("] or ["))
}

pub(super) fn found_in_words(found: &str) -> String {
    match found.split_once(' ') {
        Some(("string", text)) => format!("the text {text}"),
        Some(("integer", number)) => format!("the number {number}"),
        _ if found == "sequence" => "a list".into(),
        _ if found == "map" => "a table or a date".into(),
        _ => found.replace("floating point", "the number").replace("boolean ", ""),
    }
}

pub(super) fn form_in_words(form: &str) -> &str {
    match form {
        "u8" => "a whole number from 0 to 255, without quotes",
        "u16" => "a whole number from 0 to 65535, without quotes",
        "u32" => "a whole number from 0 to 4294967295, without quotes",
        "u64" | "usize" => "a whole number, 0 or more, without quotes",
        "i8" | "i16" | "i32" | "i64" | "isize" => "a whole number, without quotes",
        "f32" | "f64" => "a number, without quotes",
        "a boolean" => "true or false, without quotes",
        "a string" | "path string" => "text in quotes",
        "a sequence" => r#"a list, such as ["a", "b"]"#,
        "socket address" => r#"an IP address and a port, such as "127.0.0.1:7101""#,
        _ if form.starts_with("a nonzero u") => "a whole number, 1 or more, without quotes",
        _ => form,
    }
}

/// The names that `T` lists when `input` gives it a field that it does not know.
fn expected<'de, T: Settings>(input: impl IntoDeserializer<'de, Listed>) -> Option<Names> {
    T::deserialize(input.into_deserializer()).err()?.0
}

/// A serde error that keeps only that list.
#[derive(Debug, thiserror::Error)]
#[error("the known fields are {0:?}")]
struct Listed(Option<Names>);

impl de::Error for Listed {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(None)
    }

    fn unknown_field(_: &str, expected: Names) -> Self {
        Self(Some(expected))
    }
}
