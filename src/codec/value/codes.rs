//! What the reader and the writer agree on: the first bytes of CBOR's items, from RFC 8949, the
//! marks that name an encoding, and how deep a value may be.

use bytes::Bytes;

use crate::codec::Error;

/// No value of CBOR starts with it.
pub(super) const READABLE_MARK: u8 = 0xFC;

/// Nor with this.
pub(super) const FINGERPRINT_MARK: u8 = 0xFD;

/// CBOR's tag for embedded JSON.
pub(super) const JSON_MARK: [u8; 3] = [0xD9, 0x01, 0x06];

/// That of serde_json. It keeps any input from exhausting a thread's stack.
pub(super) const DEPTH_MAX: usize = 127;

// The major types, in the upper three bits. The lower five begin a number or a length.
pub(super) const POSITIVE: u8 = 0x00;
pub(super) const NEGATIVE: u8 = 0x20;
pub(super) const BYTES: u8 = 0x40;
pub(super) const TEXT: u8 = 0x60;
pub(super) const ARRAY: u8 = 0x80;
pub(super) const MAP: u8 = 0xA0;
pub(super) const TAG: u8 = 0xC0;

/// In the lower five bits: the items go on until [`BREAK`].
pub(super) const INDEFINITE: u8 = 31;

pub(super) const FALSE: u8 = 0xF4;
pub(super) const TRUE: u8 = 0xF5;
pub(super) const NULL: u8 = 0xF6;
pub(super) const HALF: u8 = 0xF9;
pub(super) const SINGLE: u8 = 0xFA;
pub(super) const DOUBLE: u8 = 0xFB;
pub(super) const BREAK: u8 = 0xFF;

pub(super) const TAG_BIG_POSITIVE: u64 = 2;
pub(super) const TAG_BIG_NEGATIVE: u64 = 3;
pub(super) const TAG_SET: u64 = 258;

pub(super) fn too_deep() -> Error {
    Error(format!("nested deeper than {DEPTH_MAX} levels"))
}

/// A value without its mark.
#[derive(Clone, Copy)]
pub(super) enum Encoded<'a> {
    Readable(&'a [u8]),
    Json(&'a [u8]),
    Compact(&'a [u8]),
}

impl<'a> Encoded<'a> {
    #[inline]
    pub(super) fn of(bytes: &'a [u8]) -> Self {
        match bytes {
            [READABLE_MARK, cbor @ ..] => Self::Readable(cbor),
            _ => {
                let bytes = split_fingerprint(bytes).map_or(bytes, |(_, rest)| rest);
                bytes.strip_prefix(&JSON_MARK).map_or(Self::Compact(bytes), Self::Json)
            }
        }
    }
}

pub(super) fn split_fingerprint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (fingerprint, rest) = bytes.strip_prefix(&[FINGERPRINT_MARK])?.split_first_chunk()?;
    Some((u64::from_be_bytes(*fingerprint), rest))
}

/// If it is, no release of format 1 wrote it.
pub(crate) fn is_readable(bytes: &[u8]) -> bool {
    matches!(Encoded::of(bytes), Encoded::Readable(_))
}

/// Keeps the text as it was written.
pub(crate) fn from_json(json: &[u8]) -> Bytes {
    [&JSON_MARK, json].concat().into()
}
