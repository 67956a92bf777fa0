//! bincode, for frames between nodes. It misreads silently when a type changes, so a change to
//! any type that passes through here needs a new protocol version.

use bincode::{
    BorrowDecode,
    config::{self, Config},
    de::{
        Decoder, DecoderImpl,
        read::{BorrowReader, Reader},
    },
    enc::write::Writer,
    error::{DecodeError, EncodeError},
    serde::BorrowCompat,
};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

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

/// For `deserialize_with`. Left to itself, bincode first fills the memory with zeros, by a call that
/// the allocator serves slowly.
pub(crate) fn copied<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
    Raw::deserialize(from).map(|Raw(bytes)| Bytes::copy_from_slice(bytes))
}

/// bincode counts a number at its size in memory, and one byte can stand for a `u128`.
const EXPANSION_MAX: usize = 16;

fn config() -> impl Config {
    config::standard().with_limit::<DECODED_BYTES_MAX>()
}

pub(crate) fn encode(frame: &impl Serialize) -> Bytes {
    build(|bytes| append(bytes, frame))
}

/// A frame of several values, which `write` adds by [`append`].
#[inline]
pub(crate) fn build(write: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut buffer = scratch::buffer();
    write(&mut buffer);
    scratch::finish(buffer, scratch::copy_transient)
}

#[inline]
pub(crate) fn append(bytes: &mut Vec<u8>, value: &impl Serialize) {
    bincode::serde::encode_into_writer(value, Appended(bytes), config())
        .expect("our frames hold only types that bincode can write");
}

pub(crate) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, Error> {
    #[cfg(test)]
    super::fuzz::observe::<T>("bincode", bytes, |bytes| decode::<T>(bytes).is_ok());
    let frame = decode_next(&mut bytes)?;
    expect_end(bytes).map(|()| frame)
}

pub(crate) fn expect_end(rest: &[u8]) -> Result<(), Error> {
    if rest.is_empty() { Ok(()) } else { Err(Error::new("bytes follow the frame")) }
}

/// Takes one value from the front of `bytes`.
#[inline]
pub(crate) fn decode_next<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T, Error> {
    // bincode allocates what a length claims before it looks for the bytes, and its limit is a
    // constant. So the part of the limit that this input cannot need is used up first.
    let unneeded = DECODED_BYTES_MAX.saturating_sub(bytes.len().saturating_mul(EXPANSION_MAX));
    let mut decoder = DecoderImpl::new(Rest(bytes), config(), ());
    decoder.claim_bytes_read(unneeded).map_err(Error::new)?;
    let BorrowCompat(value) = BorrowCompat::<T>::borrow_decode(&mut decoder).map_err(Error::new)?;
    *bytes = decoder.reader().0;
    Ok(value)
}

struct Appended<'a>(&'a mut Vec<u8>);

impl Writer for Appended<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

/// bincode's own reader of slices does not show what it has left.
struct Rest<'a>(&'a [u8]);

impl Reader for Rest<'_> {
    #[inline]
    fn read(&mut self, bytes: &mut [u8]) -> Result<(), DecodeError> {
        bytes.copy_from_slice(self.take_bytes(bytes.len())?);
        Ok(())
    }

    #[inline]
    fn peek_read(&mut self, length: usize) -> Option<&[u8]> {
        self.0.get(..length)
    }

    #[inline]
    fn consume(&mut self, length: usize) {
        self.0 = self.0.get(length..).unwrap_or_default();
    }
}

impl<'a> BorrowReader<'a> for Rest<'a> {
    #[inline]
    fn take_bytes(&mut self, length: usize) -> Result<&'a [u8], DecodeError> {
        let additional = length.saturating_sub(self.0.len());
        self.0.split_off(..length).ok_or(DecodeError::UnexpectedEnd { additional })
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
