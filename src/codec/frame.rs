//! bincode, for frames between nodes. It misreads silently when a type changes, so a change to
//! any type that passes through here needs a new protocol version.

use bincode::config::{self, Config};
use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer};

use super::{Error, scratch};

/// What decoding may allocate, whatever lengths the input claims.
const DECODED_BYTES_MAX: usize = 64 * 1024 * 1024;

/// Bytes that stay where they are when a frame is decoded.
#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Raw<'a>(pub(crate) &'a [u8]);

impl Serialize for Raw<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(self.0)
    }
}

fn config() -> impl Config {
    config::standard().with_limit::<DECODED_BYTES_MAX>()
}

pub(crate) fn encode(frame: &impl Serialize) -> Bytes {
    let write = |bytes: &mut Vec<u8>| bincode::serde::encode_into_std_write(frame, bytes, config());
    scratch::written(|bytes| write(bytes).map(drop), scratch::passing)
        .expect("our frames hold only types that bincode can write")
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    match bincode::serde::borrow_decode_from_slice(bytes, config()).map_err(Error::new)? {
        (frame, read) if read == bytes.len() => Ok(frame),
        (_, read) => Err(Error(format!("{} bytes follow the frame", bytes.len() - read))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claimed_length_allocates_nothing() {
        let claims_an_exabyte = [253, 0, 0, 0, 0, 0, 0, 0, 16];
        assert!(decode::<String>(&claims_an_exabyte).is_err());
        assert!(decode::<Bytes>(&claims_an_exabyte).is_err());
    }

    #[test]
    fn bytes_after_a_frame_are_refused() {
        assert_eq!(decode::<u8>(&[7]), Ok(7));
        assert!(decode::<u8>(&[7, 0]).is_err());
    }
}
