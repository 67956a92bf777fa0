//! `GREENROOM_<SECTION>_<KEY>`: values without TOML's quotes, so the key's type decides their form.

use std::ffi::OsStr;

use toml::{
    Spanned,
    de::{DeArray, DeTable, DeValue},
};

use super::schema::{self, Schema};
use crate::config::error::ConfigError;

const PREFIX: &str = "GREENROOM_";

/// Writes a variable's value into `table`, and returns its key as in "cluster.replicas". `None` if
/// the variable is another program's.
pub(super) fn apply<'a>(
    schema: &Schema,
    variable: &str,
    text: &'a OsStr,
    table: &mut DeTable<'a>,
) -> Result<Option<String>, ConfigError> {
    let Some(name) = variable.strip_prefix(PREFIX).map(str::to_lowercase) else { return Ok(None) };
    let splits = schema.sections.iter().filter_map(|(section, keys)| {
        let key = name.strip_prefix(section)?.strip_prefix('_')?;
        Some((keys.iter().any(|known| known == key), section, key))
    });
    // Of the sections that fit, one that has the key comes first, and then the longest.
    let Some((is_known, section, key)) = splits.max() else { return Ok(None) };
    if !is_known {
        // A Kubernetes service named, say, `greenroom-http` puts these into every pod beside it.
        if name.ends_with("_service_host") || name.contains("_port") {
            return Ok(None);
        }
        let spell = |section: &str, key: &str| format!("{PREFIX}{section}_{key}").to_uppercase();
        return Err(schema.unknown_key(section, key, &spell));
    }

    let text = text.to_str();
    let text = text.ok_or_else(|| ConfigError::new("the value is not UTF-8", "set it in UTF-8"))?;
    // A file of variables with CRLF, or a value that was read from a file, leaves a line end.
    let text = text.trim_end_matches(['\r', '\n']);
    let is_list = schema.accepts(section, key, DeValue::Array(DeArray::new())).is_ok();
    let mut rejections = Vec::new();
    for value in readings(text, is_list) {
        match schema.accepts(section, key, value.clone()) {
            Ok(()) => {
                schema::set(table, section, key, value);
                return Ok(Some(format!("{section}.{key}")));
            }
            Err(rejection) => rejections.push(rejection),
        }
    }
    // A reading of the right type says more about what is wrong.
    Err(match rejections.iter().min_by_key(|it| it.message.starts_with("invalid type")) {
        Some(likeliest) => likeliest.explain(&schema.defaults),
        None => ConfigError::new(
            format!("`{section}.{key}` has a quote or a bracket out of place"),
            r#"a list is written a,b or ["a", "b"]"#,
        ),
    })
}

/// The values that `text` may stand for. Plain text comes first, so that a name such as "1" stays
/// a name.
fn readings<'a>(text: &'a str, is_list: bool) -> Vec<DeValue<'a>> {
    let plain = |text: &'a str| Some(Spanned::new(0..0, DeValue::String(text.into())));
    let typed = |text: &'a str| DeValue::parse(text.trim()).ok();
    let list = |read: &dyn Fn(&'a str) -> Option<Spanned<DeValue<'a>>>| {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        items.map(read).collect::<Option<DeArray<'a>>>().map(DeValue::Array)
    };
    let readings = match typed(text).map(Spanned::into_inner) {
        scalar if !is_list => {
            [Some(DeValue::String(text.into())), scalar.filter(|it| !it.is_str())]
        }
        Some(array @ DeValue::Array(_)) => [Some(array), None],
        // An IPv6 address also begins with a bracket, but has no quotes.
        _ if text.contains(['"', '\'']) => [None, None],
        _ => [list(&plain), list(&typed)],
    };
    readings.into_iter().flatten().collect()
}
