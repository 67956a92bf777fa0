//! The first bytes of CBOR's items, from RFC 8949.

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
