//! Deserializes a TOML table, and puts what serde says about a wrong one into plain words.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;
use toml::{Spanned, de::DeTable};

use super::secrets::is_secret;
use crate::config::error::ConfigError;

/// serde's reason to refuse a table.
pub(super) struct Rejection {
    /// The keys that lead to the value.
    keys: Vec<String>,
    pub(super) message: String,
    /// Where the value is in the file.
    pub(super) offset: usize,
}

pub(super) fn deserialize<T: DeserializeOwned>(table: DeTable<'_>) -> Result<T, Rejection> {
    let from = toml::Deserializer::from(Spanned::new(0..0, table));
    serde_path_to_error::deserialize(from).map_err(|error| {
        let keys = error.path().iter().filter(|step| matches!(step, Segment::Map { .. }));
        Rejection {
            keys: keys.map(Segment::to_string).collect(),
            message: error.inner().message().into(),
            offset: error.inner().span().map_or(0, |span| span.start),
        }
    })
}

impl Rejection {
    /// The names in the message: for an unknown one, that one and then all that are known.
    pub(super) fn names(&self) -> Vec<&str> {
        self.message.split('`').skip(1).step_by(2).collect()
    }

    /// The suggestion shows the key's value in `defaults`, if it has one there.
    pub(super) fn explain(&self, defaults: &Value) -> ConfigError {
        let message = &self.message;
        let key = self.keys.last().map_or("", String::as_str);
        match self.names()[..] {
            [given, ref known @ ..] if message.starts_with("unknown field") => {
                return ConfigError::new(format!("unknown key `{given}`"), suggest(given, known));
            }
            [given, ref known @ ..] if message.starts_with("unknown variant") => {
                let problem = format!("unknown value `{given}` for `{key}`");
                return ConfigError::new(problem, suggest(given, known));
            }
            [key] if message.starts_with("missing field") => {
                let suggestion = format!("add a line `{key} = ...`");
                return ConfigError::new(format!("`{key}` is missing"), suggestion);
            }
            _ => {}
        }
        let path = self.keys.join(".");
        let mismatch = ["invalid type: ", "invalid value: "]
            .iter()
            .find_map(|prefix| message.strip_prefix(prefix)?.rsplit_once(", expected "));
        let problem = match mismatch {
            _ if is_secret(key) => format!("`{path}` has a value that cannot be used"),
            Some((found, _)) => format!("`{path}` cannot be {}", found_in_words(found)),
            None => format!("`{path}`: {message}"),
        };
        let address = Some("socket address").filter(|form| message.contains(form));
        let form = mismatch.map(|(_, form)| form).or(address).map(form_in_words);
        let suggestion = match (form, self.keys.iter().fold(defaults, |table, key| &table[key])) {
            (Some(form), Value::Null) => format!("write {form}"),
            (Some(form), default) => format!("write {form}; the default is {key} = {default}"),
            (None, Value::Null) => "correct it, or leave it out".into(),
            (None, default) => format!("the default is {key} = {default}"),
        };
        ConfigError::new(problem, suggestion)
    }
}

/// What to say to someone who wrote `given` in place of one of `names`.
pub(super) fn suggest(given: &str, names: &[&str]) -> String {
    match nearest(given, names) {
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("use one of {}", names.join(", ")),
    }
}

/// The most similar name, if it is similar enough to be a slip or a part of the other.
pub(super) fn nearest<'a>(given: &str, names: &[&'a str]) -> Option<&'a str> {
    let given = given.to_lowercase();
    let near = names.iter().filter_map(|&name| {
        let distance = strsim::osa_distance(&given, name);
        let is_part = given.len() >= 3 && (name.contains(&given) || given.contains(name));
        (distance <= name.len().div_ceil(3) || is_part).then_some((distance, name))
    });
    near.min().map(|(_, name)| name)
}

fn found_in_words(found: &str) -> String {
    match found.split_once(' ') {
        Some(("string", text)) => format!("the text {text}"),
        Some(("integer", number)) => format!("the number {number}"),
        _ if found == "sequence" => "a list".into(),
        _ if found == "map" => "a table or a date".into(),
        _ => found.replace("floating point", "the number").replace("boolean ", ""),
    }
}

fn form_in_words(form: &str) -> &str {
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
