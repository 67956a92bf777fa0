//! bincode, for frames between nodes. It misreads silently when a type changes, so a change to
//! any type that passes through here needs a new protocol version.

use bincode::config::{self, Config};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::Error;

/// What decoding may allocate, whatever lengths the input claims.
const DECODED_BYTES_MAX: usize = 64 * 1024 * 1024;

fn config() -> impl Config {
    config::standard().with_limit::<DECODED_BYTES_MAX>()
}

pub(crate) fn encode(frame: &impl Serialize) -> Bytes {
    bincode::serde::encode_to_vec(frame, config())
        .expect("our frames hold only types that bincode can write")
        .into()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    match bincode::serde::decode_from_slice(bytes, config()).map_err(Error::new)? {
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
