//! Names the field at which a value could not be read or written, as in `items[2].price`.
//!
//! The path is worked out from the bytes after the failure. Tracking it on the way would compile
//! each type's `Deserialize` and `Serialize` a second time.

use serde::{Deserialize, de::IgnoredAny};

use super::read::{Item, Reader};
use crate::codec::Error;

/// A path in an error is cut to this, since it quotes the keys of maps.
const PATH_CHARS_MAX: usize = 200;

/// Longer JSON is not searched for an error that is not where it claims to be, since each step of
/// the search parses it again.
const SEARCHED_BYTES_MAX: usize = 16 * 1024;

/// Puts `path` before the cause, unless it is empty.
pub(super) fn prefixed(path: &str, cause: impl std::fmt::Display) -> Error {
    match path.strip_prefix('.').unwrap_or(path) {
        "" => Error::new(cause),
        path => Error(format!("{path:.PATH_CHARS_MAX$}: {cause}")),
    }
}

/// The path of the item that begins `unread` bytes before the end of `cbor`.
pub(super) fn in_cbor(cbor: &[u8], unread: usize) -> String {
    find(&mut Reader::new(cbor, false), unread).unwrap_or_default()
}

/// Skips one item, unless the item that is looked for is within it. Damage ends the search too.
fn find(reader: &mut Reader<'_>, unread: usize) -> Option<String> {
    if reader.unread().len() <= unread {
        return Some(String::new());
    }
    let (mut left, is_map) = match reader.item() {
        Ok(Item::Array(left) | Item::Set(left)) => (left, false),
        Ok(Item::Map(left)) => (left, true),
        Ok(_) => return None,
        Err(_) => return Some(String::new()),
    };
    let found = reader.nested(|reader| {
        let mut index = 0;
        while reader.has_next(&mut left) {
            let key = reader.unread();
            if is_map && (key.len() <= unread || IgnoredAny::deserialize(&mut *reader).is_err()) {
                return Ok(Some(key_segment(key)));
            }
            if let Some(rest) = find(reader, unread) {
                let segment = if is_map { key_segment(key) } else { format!("[{index}]") };
                return Ok(Some(segment + &rest));
            }
            index += 1;
        }
        Ok(None)
    });
    found.unwrap_or(Some(String::new()))
}

fn key_segment(cbor: &[u8]) -> String {
    match Reader::new(cbor, false).item() {
        Ok(Item::Text(key)) => format!(".{key}"),
        Ok(Item::Bool(key)) => format!(".{key}"),
        Ok(Item::Positive(key)) => format!(".{key}"),
        Ok(Item::Negative(key)) => format!(".{key}"),
        Ok(_) => ".?".into(),
        Err(_) => String::new(),
    }
}

/// The path at which `read` gave `error` for `json`.
pub(super) fn in_json(
    json: &[u8],
    error: &serde_json::Error,
    read: &mut dyn FnMut(&[u8]) -> serde_json::Result<()>,
) -> String {
    if error.is_eof() {
        return at_end_of_json(json);
    }
    // Any collection around the failure would have given the error a position.
    if error.line() == 0 {
        return String::new();
    }
    let read_so_far = shortest_failing(json, error, read);
    match read_so_far.split_last() {
        // The fault is the collection's own, and not that of its first item.
        Some((b'[' | b'{', before)) => at_end_of_json(before),
        Some((_, before)) if error.is_syntax() => at_end_of_json(before),
        // In `{"Name": content}`, the name of a variant that does not exist is no part of the path.
        Some((_, before)) if error.to_string().starts_with("unknown variant") => {
            at_end_of_json(before)
        }
        _ => at_end_of_json(read_so_far),
    }
}

/// The shortest start of `json` that gives `error`. The error's own position is only near its end:
/// serde_json may have closed the enclosing collection by then, and a type may have set another.
fn shortest_failing<'a>(
    json: &'a [u8],
    error: &serde_json::Error,
    read: &mut dyn FnMut(&[u8]) -> serde_json::Result<()>,
) -> &'a [u8] {
    let cause = |error: &serde_json::Error| {
        let position = format!(" at line {} column {}", error.line(), error.column());
        error.to_string().trim_end_matches(&position).to_owned()
    };
    let lines = json.split_inclusive(|byte| *byte == b'\n').take(error.line().saturating_sub(1));
    let position = lines.map(<[u8]>::len).sum::<usize>() + error.column();
    let end_of_token_before = |at: usize| json[..at.min(json.len())].trim_ascii_end().len();
    let last = end_of_token_before(position);
    let previous = end_of_token_before(last.saturating_sub(1));
    let mut guesses = [last, previous, last.saturating_sub(1), position + 1].into_iter();
    let mut passes = 0;
    let mut fails = json.len();
    while fails - passes > 1 {
        let length = match guesses.find(|guess| (passes + 1..fails).contains(guess)) {
            Some(guess) => guess,
            None if json.len() <= SEARCHED_BYTES_MAX => passes.midpoint(fails),
            None => break,
        };
        match read(&json[..length]) {
            Err(other) if cause(&other) == cause(error) => fails = length,
            _ => passes = length,
        }
    }
    &json[..fails]
}

/// A collection of JSON that has not been closed.
enum Open {
    Array { index: usize },
    Object { key: Option<String> },
}

fn at_end_of_json(mut json: &[u8]) -> String {
    let mut open = Vec::new();
    while let Some((first, mut rest)) = json.split_first() {
        match (first, open.last_mut()) {
            (b'[', _) => open.push(Open::Array { index: 0 }),
            (b'{', _) => open.push(Open::Object { key: None }),
            (b']' | b'}', _) => drop(open.pop()),
            (b',', Some(Open::Array { index })) => *index += 1,
            (b',', Some(Open::Object { key })) => *key = None,
            (b'"', innermost) => {
                let mut texts = serde_json::Deserializer::from_slice(json).into_iter();
                let Some(Ok(text)) = texts.next() else { break };
                rest = &json[texts.byte_offset()..];
                if let Some(Open::Object { key: key @ None }) = innermost {
                    *key = Some(text);
                }
            }
            _ => {}
        }
        json = rest;
    }
    let segment = |open: &Open| match open {
        Open::Array { index } => format!("[{index}]"),
        Open::Object { key: Some(key) } => format!(".{key}"),
        Open::Object { key: None } => String::new(),
    };
    open.iter().map(segment).collect()
}
