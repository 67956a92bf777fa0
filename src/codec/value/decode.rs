//! Reads a value in whichever encoding it has.

use serde::de::DeserializeOwned;

use super::{codes::Encoded, path, read::Reader, read_log, show::Json};
use crate::codec::{Error, cbor};

/// [`decode`] for one type, where no bound says that it has one.
pub(crate) type Decode<T> = fn(&[u8]) -> Result<T, Error>;

/// A place for a value of any type, which a read that succeeds fills. Only these methods are compiled
/// for each of a user's types.
trait Destination {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error>;
    fn read_compact(&mut self, cbor: &[u8]) -> Result<(), Error>;
    fn read_json(&mut self, json: &[u8]) -> serde_json::Result<()>;
}

impl<T: DeserializeOwned> Destination for Option<T> {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        *self = Some(T::deserialize(reader)?);
        Ok(())
    }

    fn read_compact(&mut self, cbor: &[u8]) -> Result<(), Error> {
        *self = Some(cbor::decode(cbor)?);
        Ok(())
    }

    fn read_json(&mut self, json: &[u8]) -> serde_json::Result<()> {
        *self = Some(serde_json::from_slice(json)?);
        Ok(())
    }
}

/// An error names the field.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    #[cfg(test)]
    crate::codec::fuzz::observe::<T>("value", bytes, |bytes| decode::<T>(bytes).is_ok());
    let mut value = None;
    decode_into(&mut value, bytes)?;
    Ok(value.expect("a read that succeeds fills its destination"))
}

fn decode_into(value: &mut dyn Destination, bytes: &[u8]) -> Result<(), Error> {
    match Encoded::of(bytes) {
        Encoded::Readable(cbor) => {
            Reader::new(cbor, true).whole(|reader| value.read(reader)).or_else(|_| {
                read_again(value, cbor, true)
                    .or_else(|error| read_as_json(value, cbor).ok_or(error))
            })
        }
        Encoded::Json(json) => {
            read_log::note_json();
            value.read_json(json).map_err(|cause| {
                let path = path::in_json(json, &cause, &mut |start| value.read_json(start));
                path::prefixed(&path, cause)
            })
        }
        // Format 1 was read by ciborium, and some types take only what that gives them. Ours also
        // reads some values that ciborium wrote and fails on, such as `()` in a tagged variant.
        Encoded::Compact(cbor) => {
            value.read_compact(cbor).or_else(|_| read_again(value, cbor, false))
        }
    }
}

/// Gives bytes as bytes, since some types take them only as such. An error names the field.
#[cold]
fn read_again(value: &mut dyn Destination, cbor: &[u8], is_readable: bool) -> Result<(), Error> {
    let mut reader = Reader::new(cbor, is_readable);
    reader.lists_bytes = false;
    value.read(&mut reader).map_err(|cause| match reader.failed_at {
        Some(unread) => path::prefixed(&path::in_cbor(cbor, unread), cause),
        None => cause,
    })?;
    cbor::expect_end(reader.unread())
}

/// Some types count on what JSON does, such as turning numbers into text where they are keys.
#[cold]
fn read_as_json(value: &mut dyn Destination, cbor: &[u8]) -> Option<()> {
    let json = Json::of(Reader::new(cbor, true)).ok().filter(|json| !json.is_lossy)?;
    read_log::note_json();
    value.read_json(&json.text).ok()
}
