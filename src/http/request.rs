//! Reads the parts of a request, and refuses bad ones with a [`Problem`].

use axum::{
    extract::{self, FromRequestParts},
    http::request::Parts,
};
use serde::de::DeserializeOwned;

use super::Problem;

/// Below the 120 levels to which a message can be sent on, with room for what wraps it.
const DEPTH_MAX: usize = 100;

/// A body that is meant as JSON, without a BOM. `blank` stands for one that is.
pub(super) fn json_text<'a>(body: &'a [u8], blank: &'a [u8]) -> Result<&'a [u8], Problem> {
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if is_too_deep(json) {
        let detail = format!("the body is nested deeper than {DEPTH_MAX} levels");
        return Err(Problem::bad_request("too_deep", detail));
    }
    Ok(if json.trim_ascii().is_empty() { blank } else { json })
}

/// serde_json counts no levels in what it skips, such as an unknown field.
fn is_too_deep(json: &[u8]) -> bool {
    let (mut depth, mut is_text, mut bytes) = (0_usize, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, is_text) {
            (b'"', _) => is_text = !is_text,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) if depth == DEPTH_MAX => return true,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

/// Reads a struct of ours. serde alone would also take a list, for the fields in their order.
pub(super) fn object<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    match json.trim_ascii_start().first() {
        Some(b'{') => serde_json::from_slice(json).map_err(|error| error.to_string()),
        _ => Err("the body must be a JSON object".into()),
    }
}

/// The route's parameters, percent-decoded.
pub(super) struct Path<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|it| Problem::bad_request("bad_path", it.body_text()))
    }
}

/// The query string. A misspelt parameter must not pass for an absent one, so `T` denies unknown
/// fields.
pub(super) struct Query<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = extract::Query::try_from_uri(&parts.uri);
        query.map(|it| Self(it.0)).map_err(|it| Problem::bad_request("bad_query", it.body_text()))
    }
}

/// Marks a route that takes no query string.
pub(super) struct NoQuery;

impl<S: Send + Sync> FromRequestParts<S> for NoQuery {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let Some(query) = parts.uri.query().filter(|it| !it.is_empty()) else { return Ok(Self) };
        let detail = format!("this route takes no query string, and got {query:?}");
        Err(Problem::bad_request("bad_query", detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_brackets_outside_text_count_as_levels() {
        let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
        let deep = nested(DEPTH_MAX + 1);
        for (json, expected) in [
            (nested(DEPTH_MAX), false),
            (deep.clone(), true),
            (format!("[{}0]", "[{}],".repeat(1000)), false),
            (format!(r#""\"{deep}""#), false),
            (format!(r#"["\\", {deep}]"#), true),
        ] {
            assert_eq!(is_too_deep(json.as_bytes()), expected, "{json}");
        }
    }
}
