//! Reads bodies that are meant as JSON. An empty body is read as the text in `blank`.

use axum::http::StatusCode;
use encoding_rs::{Encoding, UTF_8};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::problem::Problem;

/// Below the 127 levels to which a message can be sent on, with room for what wraps it.
const DEPTH_MAX: usize = 100;

/// Without a BOM, and not yet parsed.
pub(super) fn text<'a>(body: &'a [u8], blank: &'a [u8]) -> Result<&'a [u8], Problem> {
    let (encoding, mark) = Encoding::for_bom(body).unwrap_or((UTF_8, 0));
    if encoding != UTF_8 {
        let detail = format!("the body is in {}, and JSON must be in UTF-8", encoding.name());
        return Err(Problem::bad_request("bad_json", detail));
    }
    let json = &body[mark..];
    if is_too_deep(json) {
        let detail = format!("the body is nested deeper than {DEPTH_MAX} levels");
        return Err(Problem::bad_request("too_deep", detail));
    }
    Ok(if json.trim_ascii().is_empty() { blank } else { json })
}

/// The same, if it is JSON.
pub(super) fn checked<'a>(body: &'a [u8], blank: &'a [u8]) -> Result<&'a [u8], Problem> {
    let json = text(body, blank)?;
    match serde_json::from_slice::<IgnoredAny>(json) {
        Ok(_) => Ok(json.trim_ascii()),
        Err(error) => {
            Err(Problem::bad_request("bad_json", format!("the body is no JSON: {error}")))
        }
    }
}

/// Reads a struct of ours. serde alone would also take a list, for the fields in their order.
pub(super) fn fields<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    match checked(body, b"{}")? {
        json @ [b'{', ..] => serde_json::from_slice(json).map_err(unfit),
        _ => Err(unfit("the body must be a JSON object")),
    }
}

/// For JSON that is not what the route takes.
pub(super) fn unfit(why: impl ToString) -> Problem {
    Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "bad_message", why)
}

/// serde_json counts no levels in what it skips, such as an unknown field.
fn is_too_deep(json: &[u8]) -> bool {
    let mut depth = 0_usize;
    let mut is_text = false;
    let mut bytes = json.iter();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_is_dropped_and_one_of_another_encoding_is_named() {
        assert_eq!(checked("\u{feff}[1]".as_bytes(), b"").unwrap(), b"[1]");
        let refusal = format!("{:?}", checked(b"\xff\xfe1\0", b"").unwrap_err());
        assert!(refusal.contains("UTF-16LE"), "{refusal}");
    }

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
