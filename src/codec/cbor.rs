//! CBOR, for the library's own records and calls. Users' values go through [`value`](super::value).

use bytes::Bytes;
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{
    Error,
    scratch::{self, CopyOut},
};

/// Deeper nesting is refused, so that no input can exhaust a thread's stack.
const DEPTH_MAX: usize = 128;

/// What is written must be readable, and decoding into a type can count a few levels more.
const WRITTEN_DEPTH_MAX: usize = 120;

pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Bytes, Error> {
    write(&|buffer| ciborium::into_writer(value, buffer), Bytes::copy_from_slice)
}

/// For a call, which nobody keeps for long.
pub(crate) fn encode_transient<T: Serialize + ?Sized>(value: &T) -> Result<Bytes, Error> {
    write(&|buffer| ciborium::into_writer(value, buffer), scratch::copy_transient)
}

type Append<'a> = dyn Fn(&mut Vec<u8>) -> Result<(), ciborium::ser::Error<std::io::Error>> + 'a;

fn write(append: &Append<'_>, copy: CopyOut) -> Result<Bytes, Error> {
    let mut buffer = scratch::buffer();
    append(&mut buffer).map_err(|error| match error {
        ciborium::ser::Error::Value(cause) => Error(cause),
        ciborium::ser::Error::Io(cause) => Error::new(cause),
    })?;
    match buffer.len() > WRITTEN_DEPTH_MAX && is_too_deep(&buffer) {
        true => Err(Error(format!("nested deeper than {WRITTEN_DEPTH_MAX} levels"))),
        false => Ok(scratch::finish(buffer, copy)),
    }
}

fn is_too_deep(bytes: &[u8]) -> bool {
    // Every level starts with an array, a map or a tag, so most values need not be read.
    let may_be =
        bytes.iter().filter(|byte| (0x80..0xE0).contains(*byte)).nth(WRITTEN_DEPTH_MAX).is_some();
    let read = || {
        ciborium::de::from_reader_with_recursion_limit::<IgnoredAny, _>(bytes, WRITTEN_DEPTH_MAX)
    };
    may_be && matches!(read(), Err(ciborium::de::Error::RecursionLimitExceeded))
}

pub(crate) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, Error> {
    #[cfg(test)]
    super::fuzz::observe::<T>("CBOR", bytes, |bytes| decode::<T>(bytes).is_ok());
    // Input this short cannot be too deep, and needs no 4 KiB buffer to be cleared for it.
    let value = match bytes.len() < DEPTH_MAX {
        true => ciborium::de::from_reader_with_buffer(&mut bytes, &mut [0; DEPTH_MAX]),
        false => ciborium::de::from_reader_with_recursion_limit(&mut bytes, DEPTH_MAX),
    };
    let value = value.map_err(explain)?;
    expect_end(bytes).map(|()| value)
}

fn explain(error: ciborium::de::Error<std::io::Error>) -> Error {
    use ciborium::de::Error::{Io, RecursionLimitExceeded, Semantic, Syntax};
    match error {
        Io(_) => Error::new("the value is cut short"),
        Syntax(offset) => Error(format!("not CBOR at byte {offset}")),
        Semantic(_, cause) => Error(cause),
        RecursionLimitExceeded => Error(format!("nested deeper than {DEPTH_MAX} levels")),
    }
}

pub(super) fn expect_end(rest: &[u8]) -> Result<(), Error> {
    match rest.len() {
        0 => Ok(()),
        extra => Err(Error(format!("{extra} bytes follow the value"))),
    }
}

/// One of the library's own stored records: a version byte, then CBOR.
pub(crate) trait Record: Serialize + DeserializeOwned {
    /// Raised when older code would misread the record.
    const VERSION: u8 = 1;

    fn to_record(&self) -> Bytes {
        let mut buffer = scratch::buffer();
        buffer.push(Self::VERSION);
        ciborium::into_writer(self, &mut buffer).expect("our records hold only plain data");
        scratch::finish(buffer, Bytes::copy_from_slice)
    }

    fn from_record(bytes: &[u8]) -> Result<Self, Error> {
        decode(record_body(bytes, Self::VERSION)?)
    }
}

fn record_body(record: &[u8], expected: u8) -> Result<&[u8], Error> {
    match record.split_first() {
        Some((&version, body)) if version == expected => Ok(body),
        Some((version, _)) => Err(Error(format!(
            "the record has version {version}, and this release reads version {expected}"
        ))),
        None => Err(Error::new("the record is empty")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Record for Vec<u8> {}

    #[test]
    fn deep_nesting_is_refused() {
        let error = decode::<ciborium::Value>(&[0x81; 100_000]).unwrap_err();
        assert!(error.to_string().contains("nested deeper"), "{error}");
    }

    #[test]
    fn nothing_is_written_that_is_too_deep_to_read() {
        let nested =
            |depth| (0..depth).fold(serde_json::json!(1), |inner, _| serde_json::json!([inner]));
        assert_eq!(decode(&encode(&nested(120)).unwrap()), Ok(nested(120)));
        assert!(encode(&nested(121)).is_err());
        assert!(encode(&vec![[0u8; 1]; 1000]).is_ok());
    }

    #[test]
    fn a_newer_record_is_refused_by_its_version() {
        let mut record = vec![1u8, 2].to_record().to_vec();
        assert_eq!(Vec::from_record(&record), Ok(vec![1, 2]));
        record[0] = 2;
        assert!(Vec::from_record(&record).unwrap_err().to_string().contains("version 2"));
    }
}
