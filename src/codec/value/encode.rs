//! Chooses an encoding in which a value can be read back, and which fits its limit.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    changes::{Forms, ReadBack, least_changed},
    codes::{FINGERPRINT_MARK, from_json, is_readable, split_fingerprint},
    compare::{fingerprint, is_same},
    decode::{Decode, decode},
    write::{Source, Style, Written},
};
use crate::codec::{
    Error,
    scratch::{self, CopyOut},
};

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
pub(crate) fn encode_transient<T: Serialize + DeserializeOwned>(
    value: &T,
    limit: usize,
) -> Result<Bytes, Error> {
    encode_checked(&value, ReadBack(&lending(decode::<T>)), limit, scratch::copy_transient)
}

/// As [`encode_within`], for a value that will be read by `read`.
pub(crate) fn encode_for<R: Serialize>(
    value: &(impl Serialize + ?Sized),
    read: impl Fn(&[u8]) -> Result<R, Error>,
    limit: usize,
) -> Result<Bytes, Error> {
    encode_checked(&value, ReadBack(&lending(read)), limit, Bytes::copy_from_slice)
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
    write_within(&value, limit)
}

/// The very bytes that format 1 has for an encoded `T`, if they give the same value. Its request
/// keys hold hashes of those.
pub(crate) fn to_compact<T: Serialize>(bytes: &[u8], decode: Decode<T>) -> Option<Bytes> {
    compact_if_same(&&decode(bytes).ok()?, ReadBack(&lending(decode)))
}

/// Only to be given to [`is_same`]: the compact encoding, and it tells sets from sequences.
pub(crate) fn describe_compact(value: &(impl Serialize + ?Sized)) -> Result<Bytes, Error> {
    let value: &dyn Source = &value;
    Ok(value.write(Style::Compact, Bytes::copy_from_slice)?.bytes)
}

type Inspect<'a> = dyn FnMut(&dyn Source) + 'a;

/// `read` in the form that [`ReadBack`] takes.
fn lending<R: Serialize>(
    read: impl Fn(&[u8]) -> Result<R, Error>,
) -> impl Fn(&[u8], &mut Inspect<'_>) -> Result<(), Error> {
    move |bytes, inspect| {
        inspect(&&read(bytes)?);
        Ok(())
    }
}

fn write_within(value: &dyn Source, limit: usize) -> Result<Bytes, Error> {
    let written = match write_readable(value, Bytes::copy_from_slice) {
        Ok(written) => written,
        Err(error) => return value.to_compact().map_err(|_| error),
    };
    if written.bytes.len() > limit
        && written.may_shrink()
        && !written.is_flattened
        && let Ok(compact) = value.to_compact()
        && compact.len() <= limit
    {
        return Ok(with_fingerprint(compact, &written.bytes, limit));
    }
    Ok(written.bytes)
}

fn compact_if_same(value: &dyn Source, read: ReadBack<'_>) -> Option<Bytes> {
    let compact = value.to_compact().ok()?;
    Forms::of(value).is_kept_by(&Forms::read(read, &compact).ok()?).then_some(compact)
}

fn encode_checked(
    value: &dyn Source,
    read: ReadBack<'_>,
    limit: usize,
    copy: CopyOut,
) -> Result<Bytes, Error> {
    let written = match write_readable(value, copy) {
        Ok(written) => written,
        Err(error) => {
            return value.to_compact().ok().filter(|it| read.check(it).is_ok()).ok_or(error);
        }
    };
    let mut bytes = match read.inspect(&written.bytes, |back| is_changed(value, &written, back)) {
        Ok(true) => least_changed(value, read, written.bytes.clone())?,
        Ok(false) if written.bytes.len() <= limit || !written.may_shrink() => {
            return Ok(written.bytes);
        }
        Ok(false) => written.bytes.clone(),
        Err(cause) => {
            compact_if_undamaged(value, read).ok_or_else(|| refusal(value, read, cause))?
        }
    };
    if bytes.len() > limit
        && let Ok(compact) = value.to_compact()
        && compact.len() < bytes.len()
        && let Ok(shrunk) = Forms::read(read, &compact)
        && Forms::read(read, &bytes)?.is_kept_by(&shrunk)
    {
        bytes = compact;
    }
    Ok(with_fingerprint(bytes, &written.bytes, limit))
}

/// Costs nothing for a value that has nothing which serde is known to change.
fn is_changed(value: &dyn Source, written: &Written, back: &dyn Source) -> bool {
    let differs = |back: Result<Written, Error>, bytes: &[u8]| {
        back.is_ok_and(|back| !is_same(&back.bytes, bytes))
    };
    let in_readable_form =
        || differs(write_readable(back, scratch::copy_transient), &written.bytes);
    let in_compact_form = || {
        let compact = value.write(Style::Compact, scratch::copy_transient);
        compact
            .is_ok_and(|it| differs(back.write(Style::Compact, scratch::copy_transient), &it.bytes))
    };
    ((written.is_flattened || written.may_be_misread) && in_readable_form())
        || (written.has_two_forms.get() && in_compact_form())
}

#[cold]
fn compact_if_undamaged(value: &dyn Source, read: ReadBack<'_>) -> Option<Bytes> {
    let compact = value.to_compact().ok()?;
    let back = Forms::read(read, &compact).ok()?;
    (!Forms::of(value).is_damaged_in(&back)).then_some(compact)
}

#[cold]
fn refusal(value: &dyn Source, read: ReadBack<'_>, cause: Error) -> Error {
    // serde fails on a small `u128` only when it replays its buffer, where it has lost the path.
    if cause.is_about_width()
        && let Ok(tagged) = value.write(Style::TaggedWide, Bytes::copy_from_slice)
        && let Err(with_path) = read.check(&tagged.bytes)
    {
        return with_path.on_reading_back();
    }
    cause.on_reading_back()
}

/// In JSON if the type insists.
fn write_readable(value: &dyn Source, copy: CopyOut) -> Result<Written, Error> {
    match value.write(Style::Readable, copy)? {
        Written { needs_json: true, has_non_finite: true, .. } => {
            Err(Error::new("it can be written only as JSON, which has no NaN and no infinity"))
        }
        written @ Written { needs_json: true, .. } => {
            let json = value.to_json().map_err(Error::new)?;
            let bytes = with_fingerprint(from_json(&json), &written.bytes, usize::MAX);
            Ok(Written { bytes, ..written })
        }
        written => Ok(written),
    }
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
