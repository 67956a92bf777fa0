//! Spoilt archives, with checksums that are wrong and with ones that were made to fit.

use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::verify;
use crate::codec::fuzz::Target;

const ARCHIVE: &[u8] = include_bytes!("../../../../tests/fixtures/format-1/backup");

/// Magic and version.
const LEAD_BYTES: usize = 16;

/// Parts the frames' bodies in a fuzzed input, so that a mutation may change their lengths.
const SEPARATOR: u8 = 0xfe;

#[test]
fn as_they_are() {
    let target = Target::new("archives", [ARCHIVE], |bytes| verify("file", bytes).is_ok());
    target.reserving(16 * 1024 * 1024).fuzz(1000);
}

#[test]
fn with_checksums_that_fit() {
    let mut rest = &ARCHIVE[LEAD_BYTES..];
    let mut bodies = Vec::new();
    while !rest.is_empty() {
        let length = rest.get_u32() as usize;
        bodies.extend(rest[4..][..length].iter().map(|&byte| byte - u8::from(byte == SEPARATOR)));
        bodies.push(SEPARATOR);
        rest.advance(4 + length + 8);
    }
    bodies.pop();
    let read = |bodies: &[u8]| {
        let mut archive = ARCHIVE[..LEAD_BYTES].to_vec();
        let mut checksum = 0;
        for body in bodies.split(|&byte| byte == SEPARATOR) {
            checksum = xxh3_64_with_seed(body, checksum);
            archive.put_u32(body.len() as u32);
            archive.put_u32(!(body.len() as u32));
            archive.put_slice(body);
            archive.put_u64(checksum);
        }
        verify("file", &archive[..]).is_ok()
    };
    Target::new("archives' frames", [bodies], read).fuzz(1000);
}
