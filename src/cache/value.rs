//! A cached value: as callers see it, with its version, and as a shard holds it. The leader
//! compresses it, it travels as it is held, and the reader's node expands it.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{actor::Reason, ids::Term};

/// Leaves room in one message for the batch that a value is copied with.
pub(super) const VALUE_BYTES_MAX: usize = 8 * 1024 * 1024;

/// Smaller values shrink little, and their entry's bookkeeping not at all.
const COMPRESSED_BYTES_MIN: usize = 1024;

/// zstd's fastest ordinary level, since the shard's actor does nothing else meanwhile.
const LEVEL: i32 = 1;

/// A sample judges a value by this much of its start.
const SAMPLE_BYTES: usize = 32 * 1024;

/// A value and its version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The bytes that were stored.
    pub value: Bytes,
    /// For [`Cache::compare_and_set`](super::Cache::compare_and_set).
    pub version: Version,
}

/// Names one write. A key never has the same version twice, not even after a crash has undone a
/// write, and its later versions are greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    pub(super) term: Term,
    pub(super) sequence: u64,
}

#[cfg(test)]
impl Version {
    pub(super) const FIRST: Self = Self { term: Term(1), sequence: 1 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.term, self.sequence)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Value {
    #[serde(rename = "0", deserialize_with = "crate::codec::frame::copied")]
    bytes: Bytes,
    #[serde(rename = "1")]
    encoding: Encoding,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Encoding {
    Plain,
    /// Plain, and not worth another try.
    #[serde(rename = "Dense")]
    Incompressible,
    /// One frame, which expands to this many bytes.
    Zstd(u32),
}

impl Value {
    pub(super) fn plain(bytes: Bytes) -> Self {
        Self { bytes, encoding: Encoding::Plain }
    }

    pub(super) fn stored(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether it is large, and compression has not been tried on it.
    pub(super) fn is_to_compress(&self) -> bool {
        self.encoding == Encoding::Plain && self.bytes.len() >= COMPRESSED_BYTES_MIN
    }

    pub(super) fn saved_bytes(&self) -> usize {
        match self.encoding {
            Encoding::Zstd(length) => (length as usize).saturating_sub(self.bytes.len()),
            Encoding::Plain | Encoding::Incompressible => 0,
        }
    }

    pub(super) fn compressed(self) -> Self {
        if !self.is_to_compress() {
            return self;
        }
        match (compress(&self.bytes), u32::try_from(self.bytes.len())) {
            // Copied, because zstd's buffer is as large as the input.
            (Some(frame), Ok(length)) => {
                Self { bytes: Bytes::copy_from_slice(&frame), encoding: Encoding::Zstd(length) }
            }
            _ => Self { encoding: Encoding::Incompressible, ..self },
        }
    }

    /// About the bytes that it would have after [`Value::compressed`].
    pub(super) fn estimate(&self) -> f64 {
        let sample = &self.bytes[..self.bytes.len().min(SAMPLE_BYTES)];
        let share = compress(sample).map_or(1.0, |it| it.len() as f64 / sample.len() as f64);
        self.bytes.len() as f64 * share
    }

    /// Never makes more than the stated length, nor more than the largest value, whatever the
    /// frame holds.
    pub(super) fn expand(self) -> Result<Bytes, Reason> {
        let Encoding::Zstd(length) = self.encoding else { return Ok(self.bytes) };
        let length = length as usize;
        let cause = match zstd::bulk::decompress(&self.bytes, length.min(VALUE_BYTES_MAX)) {
            Ok(bytes) if bytes.len() == length => return Ok(bytes.into()),
            Ok(bytes) => format!("it has {}", bytes.len()),
            Err(error) => error.to_string(),
        };
        Err(Reason::Unreadable(format!("a compressed value of {length} bytes: {cause}")))
    }
}

/// `None` unless it saves an eighth, which is worth the time of every later read.
fn compress(bytes: &[u8]) -> Option<Vec<u8>> {
    let frame = zstd::bulk::compress(bytes, LEVEL).ok()?;
    (frame.len() <= bytes.len() - bytes.len() / 8).then_some(frame)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_value_that_shrinks_is_compressed() {
        let mut rng = fastrand::Rng::with_seed(1);
        let noise: Vec<_> = (0..4096).map(|_| rng.u8(..)).collect();
        for (bytes, shrinks) in [
            (vec![], false),
            (vec![7; COMPRESSED_BYTES_MIN - 1], false),
            (vec![7; COMPRESSED_BYTES_MIN], true),
            (vec![7; VALUE_BYTES_MAX], true),
            (noise, false),
        ] {
            let value = Value::plain(bytes.clone().into()).compressed();
            assert_eq!((value.saved_bytes() > 0, value.is_to_compress()), (shrinks, false));
            assert!(value.expand().unwrap() == bytes);
        }
    }

    #[test]
    fn a_frame_expands_to_its_stated_length_or_not_at_all() {
        let frame = |length| Bytes::from(compress(&vec![0; length]).unwrap());
        let too_much = VALUE_BYTES_MAX + 1;
        for (frame, stated) in [
            (frame(5000), 4999),
            (frame(5000), 5001),
            (frame(5000), u32::MAX),
            (frame(too_much), too_much as u32),
            (frame(5000).slice(..10), 5000),
            ("no frame".into(), 8),
        ] {
            assert!(matches!(
                Value { bytes: frame, encoding: Encoding::Zstd(stated) }.expand(),
                Err(Reason::Unreadable(_))
            ));
        }
    }
}
