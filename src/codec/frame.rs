//! bincode, for frames between nodes. It misreads silently when a type changes, so a change to
//! any type that passes through here needs a new protocol version.

use bincode::{
    BorrowDecode,
    config::{self, Config},
    de::{
        Decoder, DecoderImpl,
        read::{Reader, SliceReader},
    },
    serde::BorrowCompat,
};
use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};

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

/// bincode counts a number at its size in memory, and one byte can stand for a `u128`.
const EXPANSION_MAX: usize = 16;

fn config() -> impl Config {
    config::standard().with_limit::<DECODED_BYTES_MAX>()
}

pub(crate) fn encode(frame: &impl Serialize) -> Bytes {
    let write = |bytes: &mut Vec<u8>| bincode::serde::encode_into_std_write(frame, bytes, config());
    scratch::written(|bytes| write(bytes).map(drop), scratch::passing)
        .expect("our frames hold only types that bincode can write")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    #[cfg(test)]
    super::fuzz::observe::<T>("bincode", bytes, |bytes| decode::<T>(bytes).is_ok());
    decode_borrowed(bytes)
}

pub(crate) fn decode_borrowed<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    let mut decoder = DecoderImpl::new(SliceReader::new(bytes), config(), ());
    // bincode allocates what a length claims before it looks for the bytes, and its limit is a
    // constant. So the part of the limit that this input cannot need is used up first.
    let unneeded = DECODED_BYTES_MAX.saturating_sub(bytes.len().saturating_mul(EXPANSION_MAX));
    decoder.claim_bytes_read(unneeded).map_err(Error::new)?;
    let BorrowCompat(frame) = BorrowCompat::<T>::borrow_decode(&mut decoder).map_err(Error::new)?;
    match decoder.reader().peek_read(1) {
        None => Ok(frame),
        Some(_) => Err(Error::new("bytes follow the frame")),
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
    fn the_densest_frames_are_within_the_limit() {
        assert_eq!(decode(&[0]), Ok(0u128));
        assert_eq!(decode(&encode(&vec![0u128; 1000])), Ok(vec![0u128; 1000]));
    }

    #[test]
    fn bytes_after_a_frame_are_refused() {
        assert_eq!(decode::<u8>(&[7]), Ok(7));
        assert!(decode::<u8>(&[7, 0]).is_err());
    }
}
