//! `GREENROOM_<SECTION>_<KEY>`: values without TOML's quotes, so the key's type decides their form.

use std::ffi::{OsStr, OsString};

use toml::{Table, Value};

use super::{
    Settings,
    error::{ConfigError, Origin},
    schema::{Schema, Section},
};

const PREFIX: &str = "GREENROOM_";

pub(super) struct Override {
    pub(super) variable: String,
    pub(super) section: &'static str,
    pub(super) key: &'static str,
    pub(super) value: Value,
}

/// In the order of their names, so that the same environment always gives the same error.
pub(super) fn overrides<T: Settings>(
    schema: &Schema,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<Vec<Override>, ConfigError> {
    let mut environment: Vec<_> = environment.into_iter().collect();
    environment.sort();
    let each = environment.iter().map(|(name, value)| {
        let name = name.to_string_lossy();
        read::<T>(schema, &name, value).map_err(|error| error.at(Origin::Variable(name.into())))
    });
    each.filter_map(Result::transpose).collect()
}

fn read<T: Settings>(
    schema: &Schema,
    variable: &str,
    text: &OsStr,
) -> Result<Option<Override>, ConfigError> {
    let Some(name) = variable.strip_prefix(PREFIX).map(str::to_lowercase) else { return Ok(None) };
    let splits = schema
        .sections()
        .filter_map(|section| Some((section, name.strip_prefix(section.name)?.strip_prefix('_')?)));
    let known = |&(section, key): &(&Section, &str)| {
        section.keys?.iter().copied().find(|known| *known == key)
    };
    let Some(split) = splits.max_by_key(|split| (known(split).is_some(), split.0.name.len()))
    else {
        return Ok(None);
    };
    // A Kubernetes service named, say, `greenroom-http` puts these into every pod beside it.
    let from_kubernetes = name.ends_with("_service_host") || name.contains("_port");
    let (section, key) = match known(&split) {
        None if from_kubernetes => return Ok(None),
        None => {
            let spell =
                |section: &str, key: &str| format!("{PREFIX}{section}_{key}").to_uppercase();
            return Err(schema.unknown_key(split.0, split.1, spell));
        }
        Some(key) => (split.0.name, key),
    };

    let text = text.to_str();
    let text = text.ok_or_else(|| ConfigError::new("the value is not UTF-8", "set it in UTF-8"))?;
    // A file of variables with CRLF, or a value that was read from a file, leaves a line end.
    let text = text.trim_end_matches(['\r', '\n']);
    let value = choose(text, |value| {
        let keys = Table::from_iter([(key.into(), value.clone())]);
        let tried = Table::from_iter([(section.into(), keys.into())]).try_into::<T>();
        tried.map(drop).map_err(|error| error.message().into())
    });
    let value = value.map_err(|message| schema.wrong_value(section, key, &message))?;
    Ok(Some(Override { variable: variable.into(), section, key, value }))
}

/// The first reading of `text` that fits, or why the likeliest does not. Plain text comes first, so
/// that a name such as "1" stays a name.
fn choose(text: &str, fits: impl Fn(&Value) -> Result<(), String>) -> Result<Value, String> {
    let parsed = |text: &str| text.trim().parse::<Value>().ok();
    let is_list = fits(&Value::Array(Vec::new())).is_ok();
    let readings = match parsed(text) {
        scalar if !is_list => [Some(text.into()), scalar.filter(|value| !value.is_str())],
        Some(array @ Value::Array(_)) => [Some(array), None],
        // An IPv6 address also begins with a bracket, but has no quotes.
        _ if text.contains(['"', '\'']) => {
            return Err(r#"a list is written a,b or ["a", "b"]"#.into());
        }
        _ => {
            let items = || text.split(',').map(str::trim).filter(|item| !item.is_empty());
            let typed: Option<Vec<_>> = items().map(parsed).collect();
            [Some(items().collect::<Vec<_>>().into()), typed.map(Value::Array)]
        }
    };
    let mut messages = Vec::new();
    for reading in readings.into_iter().flatten() {
        match fits(&reading) {
            Ok(()) => return Ok(reading),
            Err(message) => messages.push(message),
        }
    }
    // A reading of the right type says more about what is wrong.
    let likeliest = messages.into_iter().min_by_key(|message| message.starts_with("invalid type"));
    Err(likeliest.unwrap_or_default())
}
