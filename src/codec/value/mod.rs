//! Users' values: states, events, messages, replies, jobs and all that workflows record.
//!
//! A value's first bytes name its encoding:
//!
//! | Encoding | Starts with | Used for |
//! |---|---|---|
//! | Readable | [`READABLE_MARK`] | Nearly all. CBOR of the forms that types have in JSON, which are the only ones that serde can read within a tagged, untagged or flattened value. |
//! | JSON | [`JSON_MARK`] | What came over HTTP, and types that write themselves only to JSON |
//! | Compact | No mark | What format 1 stored, and types that read only that: CBOR of their binary forms |

mod codes;
mod compare;
mod read;
mod show;
#[cfg(test)]
mod tests;
mod write;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

pub(crate) use self::{
    compare::{differs_only_in_order, fingerprint, is_same},
    show::to_json,
};
use self::{
    read::Reader,
    show::Json,
    write::{Style, Writer, Written},
};
use super::{Error, cbor, scratch};

/// No value of CBOR starts with it.
const READABLE_MARK: u8 = 0xFC;

/// CBOR's tag for embedded JSON.
const JSON_MARK: [u8; 3] = [0xD9, 0x01, 0x06];

/// That of serde_json. It keeps any input from exhausting a thread's stack.
const DEPTH_MAX: usize = 127;

/// A path in an error is cut to this, since it quotes the keys of maps.
const PATH_CHARS_MAX: usize = 200;

/// [`decode`] for one type, where no bound says that it has one.
pub(crate) type Decode<T> = fn(&[u8]) -> Result<T, Error>;

/// A value without its mark.
#[derive(Clone, Copy)]
enum Encoded<'a> {
    Readable(&'a [u8]),
    Json(&'a [u8]),
    Compact(&'a [u8]),
}

impl<'a> Encoded<'a> {
    #[inline]
    fn of(bytes: &'a [u8]) -> Self {
        match bytes {
            [READABLE_MARK, cbor @ ..] => Self::Readable(cbor),
            _ => bytes.strip_prefix(&JSON_MARK).map_or(Self::Compact(bytes), Self::Json),
        }
    }
}

/// Refuses a value that cannot be read back, and names the field.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Bytes, Error> {
    encode_for(value, decode::<T>)
}

/// As [`encode`], for a message or a reply, which nobody keeps for long.
pub(crate) fn encode_passing<T: Serialize + DeserializeOwned>(value: &T) -> Result<Bytes, Error> {
    first_readable(value, decode::<T>, scratch::passing)
}

/// As [`encode`], for a value that will be read by `read`.
pub(crate) fn encode_for<R: Serialize>(
    value: &(impl Serialize + ?Sized),
    read: impl Fn(&[u8]) -> Result<R, Error>,
) -> Result<Bytes, Error> {
    first_readable(value, read, Bytes::copy_from_slice)
}

/// Only for a value that is not stored, or whose reader's type is not known here.
pub(crate) fn encode_unchecked(value: &(impl Serialize + ?Sized)) -> Result<Bytes, Error> {
    let written = write_readable(value, Bytes::copy_from_slice);
    written.map(|it| it.bytes).or_else(|error| cbor::encode(value).map_err(|_| error))
}

/// The very bytes that format 1 has for an encoded `T`, if they can be read back. Its request keys
/// hold hashes of those.
pub(crate) fn to_compact<T: Serialize>(bytes: &[u8], decode: Decode<T>) -> Option<Bytes> {
    let compact = cbor::encode(&decode(bytes).ok()?).ok()?;
    decode(&compact).is_ok().then_some(compact)
}

/// Only to be given to [`is_same`]: the compact encoding, and it tells sets from sequences.
pub(crate) fn describe_compact(value: &(impl Serialize + ?Sized)) -> Result<Bytes, Error> {
    Ok(write(value, Style::Compact, Bytes::copy_from_slice)?.bytes)
}

/// The readable encoding of ids and addresses is longer, so a value that format 1 took within
/// `limit` may fit only in the compact one. If it does not, it stays as it is.
pub(crate) fn shrink_to<T: Serialize>(limit: usize, bytes: Bytes, decode: Decode<T>) -> Bytes {
    let compact = (bytes.len() > limit).then(|| to_compact(&bytes, decode)).flatten();
    compact.filter(|it| it.len() <= limit).unwrap_or(bytes)
}

/// If it is, no release of format 1 wrote it.
pub(crate) fn is_readable(bytes: &[u8]) -> bool {
    matches!(Encoded::of(bytes), Encoded::Readable(_))
}

/// Keeps the text as it was written.
pub(crate) fn from_json(json: &[u8]) -> Bytes {
    [&JSON_MARK, json].concat().into()
}

/// An error names the field.
#[inline]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    #[cfg(test)]
    super::fuzz::observe::<T>("value", bytes, |bytes| decode::<T>(bytes).is_ok());
    let encoded = Encoded::of(bytes);
    let decoded = match encoded {
        Encoded::Readable(cbor) => Reader::new(cbor, true).whole(|it| T::deserialize(it)),
        Encoded::Json(json) => serde_json::from_slice(json).map_err(Error::new),
        Encoded::Compact(cbor) => cbor::decode(cbor),
    };
    decoded.or_else(|error| decode_again(encoded, error))
}

/// Tries what is slower, and keeps the path, which costs an allocation for each field.
#[cold]
fn decode_again<T: DeserializeOwned>(encoded: Encoded<'_>, first: Error) -> Result<T, Error> {
    let tracked = |mut reader: Reader<'_>| {
        // Some types take bytes only as such.
        reader.lists_bytes = false;
        reader.whole(|it| serde_path_to_error::deserialize(it).map_err(with_path))
    };
    // Some types count on what JSON does, such as turning numbers into text where they are keys.
    let by_way_of_json = |cbor| {
        let json = Json::of(Reader::new(cbor, true)).ok().filter(|json| !json.is_lossy)?;
        serde_json::from_slice(&json.text).ok()
    };
    match encoded {
        Encoded::Readable(cbor) => {
            tracked(Reader::new(cbor, true)).or_else(|error| by_way_of_json(cbor).ok_or(error))
        }
        // This also reads some that ciborium wrote and fails on, such as `()` in a tagged variant.
        Encoded::Compact(cbor) => tracked(Reader::new(cbor, false)),
        Encoded::Json(json) => {
            let mut json = serde_json::Deserializer::from_slice(json);
            let again = serde_path_to_error::deserialize::<_, T>(&mut json);
            Err(again.map_or_else(with_path, |_| first))
        }
    }
}

fn with_path<E: std::fmt::Display>(error: serde_path_to_error::Error<E>) -> Error {
    match error.path().iter().next() {
        Some(_) => {
            Error(format!("{:.PATH_CHARS_MAX$}: {}", error.path().to_string(), error.inner()))
        }
        None => Error::new(error.inner()),
    }
}

/// The value in the first encoding from which `read` gets it back.
#[inline]
fn first_readable<R: Serialize>(
    value: &(impl Serialize + ?Sized),
    read: impl Fn(&[u8]) -> Result<R, Error>,
    keep: fn(&[u8]) -> Bytes,
) -> Result<Bytes, Error> {
    let compact = || {
        let bytes = cbor::encode(value).ok()?;
        Some((read(&bytes).ok()?, bytes))
    };
    let Written { bytes, has_bytes, .. } = match write_readable(value, keep) {
        Ok(written) => written,
        Err(error) => return compact().map(|(_, compact)| compact).ok_or(error),
    };
    match read(&bytes) {
        // An untagged enum may have taken bytes for a list.
        Ok(back) if has_bytes && !is_written_as(&back, &bytes) => {
            let exact = compact().filter(|(back, _)| is_written_as(back, &bytes));
            Ok(exact.map_or(bytes, |(_, compact)| compact))
        }
        Ok(_) => Ok(bytes),
        Err(cause) => {
            compact().map(|(_, compact)| compact).ok_or_else(|| refusal(value, &read, cause))
        }
    }
}

#[cold]
fn refusal<R>(
    value: &(impl Serialize + ?Sized),
    read: impl Fn(&[u8]) -> Result<R, Error>,
    cause: Error,
) -> Error {
    // serde fails on a small `u128` only when it replays its buffer, where it has lost the path.
    let is_about_width = cause.0.contains("128 is not supported");
    let tagged = is_about_width.then(|| write(value, Style::TaggedWide, Bytes::copy_from_slice));
    let cause = tagged.and_then(|it| read(&it.ok()?.bytes).err()).unwrap_or(cause);
    Error(format!("the value could not be read back: {cause}"))
}

fn is_written_as(value: &impl Serialize, bytes: &[u8]) -> bool {
    write_readable(value, scratch::passing).is_ok_and(|it| is_same(&it.bytes, bytes))
}

/// In JSON if the type insists.
#[inline]
fn write_readable(
    value: &(impl Serialize + ?Sized),
    keep: fn(&[u8]) -> Bytes,
) -> Result<Written, Error> {
    match write(value, Style::Readable, keep)? {
        Written { needs_json: true, has_non_finite: true, .. } => {
            Err(Error::new("it can be written only as JSON, which has no NaN and no infinity"))
        }
        written @ Written { needs_json: true, .. } => {
            let json = serde_json::to_vec(value).map_err(Error::new)?;
            Ok(Written { bytes: from_json(&json), ..written })
        }
        written => Ok(written),
    }
}

#[inline]
fn write(
    value: &(impl Serialize + ?Sized),
    style: Style,
    keep: fn(&[u8]) -> Bytes,
) -> Result<Written, Error> {
    let mut written = Written::default();
    let write = |out: &mut Vec<u8>| value.serialize(&mut Writer::new(out, style, &mut written));
    match scratch::written(write, keep) {
        Ok(bytes) => Ok(Written { bytes, ..written }),
        Err(error) => Err(find_path(value, style).unwrap_or(error)),
    }
}

#[cold]
fn find_path(value: &(impl Serialize + ?Sized), style: Style) -> Option<Error> {
    let (mut out, mut written) = Default::default();
    let mut writer = Writer::new(&mut out, style, &mut written);
    serde_path_to_error::serialize(value, &mut writer).map_err(with_path).err()
}

fn too_deep() -> Error {
    Error(format!("nested deeper than {DEPTH_MAX} levels"))
}
