//! What durations and sizes share: the spellings of their numbers, and their deserialization.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Rewrites `text` as jiff and bytesize read it: in lower case, with decimal points, and without
/// the marks that group digits.
pub(super) fn normalise(text: &str) -> Result<String, String> {
    let mut plain = String::new();
    for (at, c) in text.char_indices() {
        let digits_after = text[at + c.len_utf8()..].bytes().take_while(u8::is_ascii_digit);
        let digits_after = digits_after.take(4).count();
        let is_in_number = digits_after > 0 && plain.ends_with(|c: char| c.is_ascii_digit());
        let may_group = is_in_number && digits_after == 3;
        match c {
            ',' if may_group => {
                let fix = "leave it out, or write a point";
                return Err(format!(
                    "in {text:?}, a comma can mark thousands or a fraction: {fix}"
                ));
            }
            ',' if is_in_number => plain.push('.'),
            '_' if is_in_number => {}
            _ if c.is_whitespace() => plain.extend((!may_group).then_some(' ')),
            _ => plain.push(c.to_ascii_lowercase()),
        }
    }
    Ok(plain)
}

/// A string, or the text of a bare number where the format has those.
pub(super) fn text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    // Binary formats hold only the text that we wrote, and bincode cannot tell what comes next.
    if !from.is_human_readable() {
        return String::deserialize(from);
    }
    Ok(match Value::deserialize(from)? {
        Value::String(text) => text,
        other => other.to_string(),
    })
}
