//! Users' values: states, events, messages, replies, jobs and all that workflows record.
//!
//! A value's first bytes name its encoding:
//!
//! | Encoding | Starts with | Used for |
//! |---|---|---|
//! | Readable | [`READABLE_MARK`] | Nearly all. CBOR of the forms that types have in JSON, which are the only ones that serde can read within a tagged, untagged or flattened value. |
//! | JSON | [`JSON_MARK`] | What came over HTTP, and types that write themselves only to JSON |
//! | Compact | No mark | What format 1 stored, and types that read only that: CBOR of their binary forms |
//!
//! [`FINGERPRINT_MARK`] and the [`fingerprint`] of the readable form may come before either of the
//! last two, since they do not tell sets from sequences.

mod changes;
mod codes;
mod compare;
mod read;
mod show;
#[cfg(test)]
mod tests;
mod write;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use self::{
    changes::Forms,
    read::Reader,
    show::Json,
    write::{Style, Writer, Written},
};
pub(crate) use self::{
    compare::{differs_only_in_order, fingerprint, is_same},
    show::to_json,
};
use super::{Error, cbor, scratch};

/// No value of CBOR starts with it.
const READABLE_MARK: u8 = 0xFC;

/// Nor with this.
const FINGERPRINT_MARK: u8 = 0xFD;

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
            _ => {
                let bytes = split_fingerprint(bytes).map_or(bytes, |(_, rest)| rest);
                bytes.strip_prefix(&JSON_MARK).map_or(Self::Compact(bytes), Self::Json)
            }
        }
    }
}

fn split_fingerprint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (fingerprint, rest) = bytes.strip_prefix(&[FINGERPRINT_MARK])?.split_first_chunk()?;
    Some((u64::from_be_bytes(*fingerprint), rest))
}

/// Puts the fingerprint of `readable` before another encoding of the same value, if both fit.
fn with_fingerprint(bytes: Bytes, readable: &[u8], limit: usize) -> Bytes {
    let needs_one = !is_readable(&bytes) && split_fingerprint(&bytes).is_none();
    let Some(fingerprint) = needs_one.then(|| fingerprint(readable)).flatten() else {
        return bytes;
    };
    let both = [&[FINGERPRINT_MARK][..], &fingerprint.to_be_bytes(), &bytes].concat();
    if both.len() <= limit { both.into() } else { bytes }
}

/// Refuses a value that cannot be read back, and names the field.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Bytes, Error> {
    encode_within(value, usize::MAX)
}

/// As [`encode`]. Ids, addresses and round doubles are longer in the readable encoding, so a value
/// that is over `limit` gets the compact one if that gives the same. The caller enforces the limit.
pub(crate) fn encode_within<T: Serialize + DeserializeOwned>(
    value: &T,
    limit: usize,
) -> Result<Bytes, Error> {
    encode_for(value, decode::<T>, limit)
}

/// As [`encode_within`], for a message or a reply, which nobody keeps for long.
pub(crate) fn encode_passing<T: Serialize + DeserializeOwned>(
    value: &T,
    limit: usize,
) -> Result<Bytes, Error> {
    encode_checked(value, decode::<T>, limit, scratch::passing)
}

/// As [`encode_within`], for a value that will be read by `read`.
pub(crate) fn encode_for<R: Serialize>(
    value: &(impl Serialize + ?Sized),
    read: impl Fn(&[u8]) -> Result<R, Error>,
    limit: usize,
) -> Result<Bytes, Error> {
    encode_checked(value, read, limit, Bytes::copy_from_slice)
}

/// Only for a value that is not stored, or whose reader's type is not known here.
pub(crate) fn encode_unchecked(value: &(impl Serialize + ?Sized)) -> Result<Bytes, Error> {
    encode_unchecked_within(value, usize::MAX)
}

/// As [`encode_unchecked`], and compact if it fits only so. Not if it has flattened fields, which
/// might then be lost unseen.
pub(crate) fn encode_unchecked_within(
    value: &(impl Serialize + ?Sized),
    limit: usize,
) -> Result<Bytes, Error> {
    match write_readable(value, Bytes::copy_from_slice) {
        Ok(written)
            if written.bytes.len() > limit && written.may_shrink() && !written.is_flattened =>
        {
            let compact = cbor::encode(value).ok().filter(|it| it.len() <= limit);
            Ok(compact
                .map(|it| with_fingerprint(it, &written.bytes, limit))
                .unwrap_or(written.bytes))
        }
        Ok(written) => Ok(written.bytes),
        Err(error) => cbor::encode(value).map_err(|_| error),
    }
}

/// The very bytes that format 1 has for an encoded `T`, if they give the same value. Its request
/// keys hold hashes of those.
pub(crate) fn to_compact<T: Serialize>(bytes: &[u8], decode: Decode<T>) -> Option<Bytes> {
    let value = decode(bytes).ok()?;
    let compact = cbor::encode(&value).ok()?;
    Forms::of(&value).is_kept_by(&decode(&compact).ok()?).then_some(compact)
}

/// Only to be given to [`is_same`]: the compact encoding, and it tells sets from sequences.
pub(crate) fn describe_compact(value: &(impl Serialize + ?Sized)) -> Result<Bytes, Error> {
    Ok(write(value, Style::Compact, Bytes::copy_from_slice)?.bytes)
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
        Encoded::Json(json) => read_json(json),
        Encoded::Compact(cbor) => cbor::decode(cbor),
    };
    decoded.or_else(|error| decode_again(encoded, error))
}

fn read_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    changes::trace_json();
    serde_json::from_slice(json).map_err(Error::new)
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
        read_json(&json.text).ok()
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

#[inline]
fn encode_checked<R: Serialize>(
    value: &(impl Serialize + ?Sized),
    read: impl Fn(&[u8]) -> Result<R, Error>,
    limit: usize,
    keep: fn(&[u8]) -> Bytes,
) -> Result<Bytes, Error> {
    let written = match write_readable(value, keep) {
        Ok(written) => written,
        Err(error) => return cbor::encode(value).ok().filter(|it| read(it).is_ok()).ok_or(error),
    };
    let (mut bytes, back) = match read(&written.bytes) {
        Ok(back) if is_changed(value, &written, &back) => {
            changes::least_changed(value, &read, written.bytes.clone())?
        }
        Ok(_) if written.bytes.len() <= limit || !written.may_shrink() => return Ok(written.bytes),
        Ok(back) => (written.bytes.clone(), back),
        Err(cause) => only_compact(value, &read).ok_or_else(|| refusal(value, &read, cause))?,
    };
    if bytes.len() > limit
        && let Ok(compact) = cbor::encode(value)
        && compact.len() < bytes.len()
        && read(&compact).is_ok_and(|it| Forms::of(&back).is_kept_by(&it))
    {
        bytes = compact;
    }
    Ok(with_fingerprint(bytes, &written.bytes, limit))
}

/// Costs nothing for a value that has nothing which serde is known to change.
#[inline]
fn is_changed(value: &(impl Serialize + ?Sized), written: &Written, back: &impl Serialize) -> bool {
    let differs = |back: Result<Written, Error>, bytes: &[u8]| {
        back.is_ok_and(|back| !is_same(&back.bytes, bytes))
    };
    let in_readable_form = || differs(write_readable(back, scratch::passing), &written.bytes);
    let in_compact_form = || {
        let compact = write(value, Style::Compact, scratch::passing);
        compact.is_ok_and(|it| differs(write(back, Style::Compact, scratch::passing), &it.bytes))
    };
    ((written.is_flattened || written.may_be_misread) && in_readable_form())
        || (written.has_two_forms.get() && in_compact_form())
}

#[cold]
fn only_compact<R: Serialize>(
    value: &(impl Serialize + ?Sized),
    read: impl Fn(&[u8]) -> Result<R, Error>,
) -> Option<(Bytes, R)> {
    let compact = cbor::encode(value).ok()?;
    let back = read(&compact).ok()?;
    (!Forms::of(value).is_damaged_in(&back)).then_some((compact, back))
}

#[cold]
fn refusal<R>(
    value: &(impl Serialize + ?Sized),
    read: impl Fn(&[u8]) -> Result<R, Error>,
    cause: Error,
) -> Error {
    // serde fails on a small `u128` only when it replays its buffer, where it has lost the path.
    let tagged =
        cause.is_about_width().then(|| write(value, Style::TaggedWide, Bytes::copy_from_slice));
    unreadable(tagged.and_then(|it| read(&it.ok()?.bytes).err()).unwrap_or(cause))
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error(format!("the value could not be read back: {cause}"))
}

impl Error {
    fn is_about_width(&self) -> bool {
        self.0.contains("128 is not supported")
    }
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
            let bytes = with_fingerprint(from_json(&json), &written.bytes, usize::MAX);
            Ok(Written { bytes, ..written })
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
